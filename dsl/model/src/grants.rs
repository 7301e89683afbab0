//! A set of grants: those that a project has, that something needs, or that are to be added or taken away.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{Error, NetworkRules, Result, Rule, is_private};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grants {
    pub host_ports: BTreeSet<u16>,
    pub private_ranges: BTreeSet<Ipv4Net>,
    /// Pulling with the server's registry logins.
    pub server_logins: bool,
    /// Building Dockerfiles, where the server has a builder on its host.
    pub dockerfiles: bool,
    /// `nesting`, where sandboxes are containers.
    pub nesting: bool,
}

impl Grants {
    /// What it takes to declare these rules.
    pub fn for_network(rules: &NetworkRules) -> Self {
        Self {
            host_ports: rules.host_ports.iter().copied().collect(),
            private_ranges: rules
                .allow
                .iter()
                .filter_map(Rule::block)
                .filter(is_private)
                .collect(),
            ..Self::default()
        }
    }

    /// An address or a CIDR block.
    pub fn parse_range(text: &str) -> Result<Ipv4Net> {
        let block = text.parse::<Rule>().ok().and_then(|rule| rule.block());
        block.ok_or_else(|| {
            Error::invalid(format!("{text:.100} is not a range, such as 10.9.0.0/16"))
        })
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn with(mut self, more: &Self) -> Self {
        self.host_ports.extend(&more.host_ports);
        self.private_ranges.extend(&more.private_ranges);
        self.server_logins |= more.server_logins;
        self.dockerfiles |= more.dockerfiles;
        self.nesting |= more.nesting;
        self
    }

    /// Those of these that `held` does not cover.
    pub fn beyond(&self, held: &Self) -> Self {
        let ranges = Ipv4Net::aggregate(&held.private_ranges.iter().copied().collect());
        let is_beyond = |range: &Ipv4Net| !ranges.iter().any(|held| held.contains(range));
        Self {
            host_ports: &self.host_ports - &held.host_ports,
            private_ranges: self
                .private_ranges
                .iter()
                .copied()
                .filter(is_beyond)
                .collect(),
            server_logins: self.server_logins && !held.server_logins,
            dockerfiles: self.dockerfiles && !held.dockerfiles,
            nesting: self.nesting && !held.nesting,
        }
    }

    /// Refuses to cut a hole in a range, rather than leave the hole open.
    pub fn without(self, less: &Self) -> Result<Self> {
        let rest = self.beyond(less);
        for range in &less.private_ranges {
            if let Some(wider) = rest
                .private_ranges
                .iter()
                .find(|wider| wider.contains(range))
            {
                let message = format!(
                    "{range} is part of the grant {wider}: revoke that, and grant what is to stay"
                );
                return Err(Error::invalid(message));
            }
        }
        Ok(rest)
    }

    /// Takes out of `rules` whatever rests on one of these.
    pub fn close_in(&self, rules: &mut NetworkRules) {
        rules
            .host_ports
            .retain(|port| !self.host_ports.contains(port));
        rules.allow.retain(|rule| {
            rule.block()
                .is_none_or(|block| !self.private_ranges.contains(&block))
        });
    }

    pub fn check(&self) -> Result<()> {
        if self.host_ports.contains(&0) {
            return Err(Error::invalid("0 is not a host port: ports are 1 to 65535"));
        }
        match self.private_ranges.iter().find(|range| !is_private(range)) {
            Some(range) => Err(Error::invalid(format!(
                "{range} is not inside a private range, such as 10.0.0.0/8"
            ))),
            None => Ok(()),
        }
    }
}

/// As the flags of `aenv project grant`.
impl std::fmt::Display for Grants {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut flags: Vec<_> = self
            .host_ports
            .iter()
            .map(|port| format!("--host-port {port}"))
            .collect();
        flags.extend(
            self.private_ranges
                .iter()
                .map(|range| format!("--private-range {range}")),
        );
        flags.extend(self.server_logins.then(|| "--server-logins".to_owned()));
        flags.extend(self.dockerfiles.then(|| "--dockerfiles".to_owned()));
        flags.extend(self.nesting.then(|| "--nesting".to_owned()));
        f.write_str(&flags.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(text: &str) -> Grants {
        let allow: Vec<_> = text.split(',').collect();
        Grants::for_network(&NetworkRules::parse(&allow, &[""; 0]).unwrap())
    }

    #[test]
    fn only_what_opens_a_closed_range_needs_a_grant() {
        let needs = ranges("0.0.0.0/0,203.0.113.7,*.example.com, 10.9.1.2/16 ,192.168.7.7");
        assert_eq!(
            needs.to_string(),
            "--private-range 10.9.0.0/16 --private-range 192.168.7.7/32"
        );
        assert_eq!(
            needs.beyond(&ranges("10.9.0.0/17,10.9.128.0/17")),
            ranges("192.168.7.7")
        );
        assert_eq!(
            needs.beyond(&ranges("10.9.0.0/17,192.168.0.0/16")),
            ranges("10.9.0.0/16")
        );
    }

    #[test]
    fn a_revocation_leaves_nothing_of_its_range() {
        let held = ranges("10.1.0.0/16,10.2.0.0/16,192.168.0.0/24");
        assert_eq!(
            held.clone().without(&ranges("10.0.0.0/8")),
            Ok(ranges("192.168.0.0/24"))
        );
        assert!(
            held.without(&ranges("10.1.2.3"))
                .unwrap_err()
                .message
                .contains("10.1.0.0/16")
        );
    }
}
