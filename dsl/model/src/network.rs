//! Where a sandbox may connect to.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

/// Closed unless a declared rule or the operator names a part of them.
pub const PRIVATE_RANGES: [Ipv4Net; 6] = [
    Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10),
    // Azure's host agent, at an address that looks public.
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 16, 0, 0), 12),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 0, 0), 16),
];

pub fn is_private(block: &Ipv4Net) -> bool {
    PRIVATE_RANGES.iter().any(|private| private.contains(block))
}

/// Traffic leaves only if every set of rules lets it, so adding a set can only narrow the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    /// From the template or the operator. Only these can open what is closed by default.
    pub declared: NetworkRules,
    /// From API requests.
    pub requested: NetworkRules,
}

/// `allow` beats `deny`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkRules {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<Rule>,
    /// TCP ports of the host that the sandbox may reach.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub host_ports: Vec<u16>,
}

impl NetworkRules {
    /// In `allow`, and in `deny`.
    pub const MOST_ENTRIES: usize = 10_000;

    /// The error names the entry and the fix.
    pub fn parse(allow: &[impl AsRef<str>], deny: &[impl AsRef<str>]) -> Result<Self> {
        let rules = Self {
            allow: parse_all("allow", allow)?,
            deny: parse_all("deny", deny)?,
            host_ports: Vec::new(),
        };
        rules.check().map(|()| rules)
    }

    /// What no single rule can tell.
    pub fn check(&self) -> Result<()> {
        if self.host_ports.contains(&0) {
            return Err(Error::invalid("0 is not a host port: ports are 1 to 65535"));
        }
        if let Some(rule) = self
            .allow
            .iter()
            .find(|rule| rule.destination == Destination::Ipv6)
        {
            return Err(refusal(
                "allow",
                &rule.text,
                "sandboxes have no IPv6; give an IPv4 address or a domain",
            ));
        }
        for (verb, count) in [("allow", self.allow.len()), ("deny", self.deny.len())] {
            let most = Self::MOST_ENTRIES;
            if count > most {
                return Err(Error::invalid(format!(
                    "`{verb}` has {count} entries and the limit is {most}: use wider ones"
                )));
            }
        }
        Ok(())
    }
}

fn parse_all(verb: &str, entries: &[impl AsRef<str>]) -> Result<Vec<Rule>> {
    let parse = |entry: &str| entry.parse().map_err(|advice| refusal(verb, entry, advice));
    entries.iter().map(|entry| parse(entry.as_ref())).collect()
}

fn refusal(verb: &str, entry: &str, advice: &str) -> Error {
    Error::invalid(format!(
        "cannot {verb} {:?}: {advice}",
        &entry[..entry.floor_char_boundary(300)]
    ))
}

/// An entry of `allow` or `deny`. It is stored and shown as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    text: String,
    destination: Destination,
}

/// In a normal form, so that equal meanings compare equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Block(Ipv4Net),
    /// No sandbox reaches any.
    Ipv6,
    /// In lower case: `example.com`, `*.example.com` or `*`.
    Name(String),
}

impl Rule {
    pub fn everything() -> Self {
        Self {
            text: "0.0.0.0/0".into(),
            destination: Destination::Block(Ipv4Net::default()),
        }
    }

    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    pub fn block(&self) -> Option<Ipv4Net> {
        match self.destination {
            Destination::Block(block) => Some(block),
            _ => None,
        }
    }
}

impl std::str::FromStr for Rule {
    /// How to write it instead.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let trimmed = text.trim();
        let destination = match trimmed
            .parse::<IpNet>()
            .or_else(|_| trimmed.parse::<IpAddr>().map(IpNet::from))
        {
            Ok(IpNet::V4(block)) => Destination::Block(block.trunc()),
            Ok(IpNet::V6(_)) => Destination::Ipv6,
            Err(_) => Destination::Name(parse_name(trimmed)?),
        };
        Ok(Self {
            text: text.to_owned(),
            destination,
        })
    }
}

impl TryFrom<String> for Rule {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let pattern = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let name = pattern.strip_prefix("*.").unwrap_or(&pattern);
    let is_label =
        |label: &str| (1..=MAX_LABEL_LEN).contains(&label.len()) && label.bytes().all(is_name_byte);
    let last_label = name
        .split('/')
        .next()
        .and_then(|host| host.rsplit('.').next())
        .unwrap_or_default();
    if pattern == "*" {
        Ok(pattern)
    } else if name.contains("://") {
        Err("give only the domain, such as example.com, not a URL")
    } else if name.contains(':') {
        Err("a rule covers every port; give only the address or the domain")
    } else if !last_label.is_empty() && last_label.bytes().all(|byte| byte.is_ascii_digit()) {
        Err("an address looks like 203.0.113.7, and a CIDR block like 203.0.113.0/24")
    } else if name.contains('*') {
        Err(
            "a wildcard stands only for the first labels, as in *.example.com; for addresses use a CIDR block",
        )
    } else if !name.is_ascii() {
        Err("write an international domain in its xn-- form")
    } else if name.len() > MAX_NAME_LEN || !name.split('.').all(is_label) {
        Err("give an address, a CIDR block, a domain such as example.com, or *.example.com")
    } else {
        Ok(pattern)
    }
}

pub fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}
