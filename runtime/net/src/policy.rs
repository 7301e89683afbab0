//! What a policy means: which names may be looked up, and the firewall rules for addresses.

use std::collections::BTreeSet;

use aenv_model::{NetworkPolicy, PRIVATE_RANGES, Result, is_private};
use ipnet::Ipv4Net;

use crate::addresses::{GATEWAY, SLOT_RANGE, UPLINK_RANGE, block};
use crate::nft::elements;
use crate::rules::{Destinations, Rules};

/// Closed whatever the rules say: siblings, the hosts' ends of uplinks, and what is not one host's address.
const RESERVED: [Ipv4Net; 6] = [
    block([0, 0, 0, 0], 8),
    block([127, 0, 0, 0], 8),
    UPLINK_RANGE,
    block([192, 0, 0, 0], 24),
    block([224, 0, 0, 0], 4),
    SLOT_RANGE,
];

/// The sets in which a policy keeps the addresses of its names, in the order of [`Policy::name_sets`].
pub const NAME_SETS: [&str; 4] = [
    "declared_allow",
    "declared_deny",
    "requested_allow",
    "requested_deny",
];

/// The destination as the sandbox wrote it, in packets of either direction.
const DESTINATION: &str = "ct original ip daddr";

#[derive(Debug)]
pub struct Policy {
    /// The declared rules, then the requested ones.
    layers: [Layer; 2],
    opened: Vec<Ipv4Net>,
    host_ports: BTreeSet<u16>,
}

#[derive(Debug)]
struct Layer {
    allow: Destinations,
    deny: Destinations,
    denies_internet: bool,
}

impl Policy {
    pub fn new(policy: &NetworkPolicy, open_ranges: &[Ipv4Net]) -> Result<Self> {
        let declared = Rules::parse(&policy.declared)?;
        let requested = Rules::parse(&policy.requested)?;
        // Allowing 0.0.0.0/0 means the internet, not the metadata service too.
        let opened = merge(
            declared
                .allow
                .blocks
                .iter()
                .chain(open_ranges)
                .filter(|block| is_private(block)),
        );
        let mut host_ports = declared.host_ports.clone();
        host_ports
            .retain(|port| requested.host_ports.is_empty() || requested.host_ports.contains(port));
        Ok(Self {
            layers: [declared, requested].map(Layer::new),
            opened,
            host_ports,
        })
    }

    /// Whether a query may leave the host. Its name alone can carry data out, so a denied one must not.
    pub fn may_resolve(&self, name: &str) -> bool {
        self.layers.iter().all(|layer| {
            layer.allow.has_name(name) || !(layer.denies_internet || layer.deny.has_name(name))
        })
    }

    /// Whether the answer for `name` may lead through `alias`, the target of a CNAME record.
    pub fn may_follow(&self, name: &str, alias: &str) -> bool {
        let passes = |layer: &Layer| {
            layer.allow.has_name(name) || layer.allow.has_name(alias) || !layer.deny.has_name(alias)
        };
        self.layers.iter().all(passes)
    }

    /// Each set of addresses that the rules consult, with the names that fill it.
    pub fn name_sets(&self) -> impl Iterator<Item = (&'static str, &Destinations)> {
        let lists = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.allow, &layer.deny]);
        NAME_SETS
            .into_iter()
            .zip(lists)
            .filter(|(_, list)| !list.names.is_empty())
    }

    /// The rules of the policy's chain. Its sets are `<chain>_<set>`.
    pub fn rules(&self, chain: &str, group: u32) -> Vec<String> {
        // A connection is judged once under each policy, so it outlasts the DNS answer that allowed it.
        let mut rules = vec![format!("ct mark {group} accept")];
        if !self.host_ports.is_empty() {
            let ports = elements(&self.host_ports);
            rules.push(format!("meta l4proto tcp {DESTINATION} {GATEWAY} ct original proto-dst {{ {ports} }} accept"));
        }
        rules.push(format!(
            "{DESTINATION} {{ {} }} goto refuse",
            elements(RESERVED)
        ));
        rules.push(format!(
            "{DESTINATION} {{ {} }} {} goto refuse",
            elements(PRIVATE_RANGES),
            outside(&self.opened)
        ));
        for (layer, sets) in self.layers.iter().zip(NAME_SETS.chunks(2)) {
            let mut not_allowed = outside(&merge(&layer.allow.blocks));
            if !layer.allow.names.is_empty() {
                not_allowed += &format!(" {DESTINATION} != @{chain}_{}", sets[0]);
            }
            if !layer.deny.blocks.is_empty() {
                let denied = elements(merge(&layer.deny.blocks));
                rules.push(format!(
                    "{DESTINATION} {{ {denied} }} {not_allowed} goto refuse"
                ));
            }
            if !layer.deny.names.is_empty() {
                rules.push(format!(
                    "{DESTINATION} @{chain}_{} {not_allowed} goto refuse",
                    sets[1]
                ));
            }
        }
        rules.push(format!("ct mark set {group} accept"));
        rules
    }

    /// Equal for policies that can share a chain and its sets.
    pub fn fingerprint(&self) -> String {
        let names = self
            .name_sets()
            .map(|(set, list)| format!("{set} {}", elements(&list.names)));
        self.rules("", 0)
            .into_iter()
            .chain(names)
            .collect::<Vec<_>>()
            .join("\n")
    }
}

impl Layer {
    fn new(Rules { allow, deny, .. }: Rules) -> Self {
        let denies_internet = covers_internet(&deny) && !covers_internet(&allow);
        Self {
            allow,
            deny,
            denies_internet,
        }
    }
}

fn covers_internet(list: &Destinations) -> bool {
    merge(list.blocks.iter().chain(&PRIVATE_RANGES).chain(&RESERVED)) == [Ipv4Net::default()]
}

/// The fewest blocks that cover the same addresses. nft refuses a set whose blocks overlap.
fn merge<'a>(blocks: impl IntoIterator<Item = &'a Ipv4Net>) -> Vec<Ipv4Net> {
    let mut merged: Vec<Ipv4Net> = Vec::new();
    for mut block in blocks
        .into_iter()
        .map(Ipv4Net::trunc)
        .collect::<BTreeSet<_>>()
    {
        if merged.last().is_some_and(|last| last.contains(&block)) {
            continue;
        }
        while let Some(both) = block.supernet()
            && merged.pop_if(|last| last.is_sibling(&block)).is_some()
        {
            block = both;
        }
        merged.push(block);
    }
    merged
}

fn outside(blocks: &[Ipv4Net]) -> String {
    if blocks.is_empty() {
        String::new()
    } else {
        format!("{DESTINATION} != {{ {} }}", elements(blocks))
    }
}

#[cfg(test)]
mod tests {
    use aenv_model::NetworkRules;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn rules(allow: &str, deny: &str) -> NetworkRules {
        let list = |text: &str| {
            text.split_whitespace()
                .map(|word| word.parse().unwrap())
                .collect()
        };
        NetworkRules {
            allow: list(allow),
            deny: list(deny),
            host_ports: Vec::new(),
        }
    }

    fn policy(declared: NetworkRules, requested: NetworkRules) -> Policy {
        Policy::new(
            &NetworkPolicy {
                declared,
                requested,
            },
            &[],
        )
        .unwrap()
    }

    #[test]
    fn a_name_resolves_only_if_both_layers_let_it() {
        for (declared, requested, expected) in [
            (rules("", ""), rules("", ""), true),
            (rules("", "203.0.113.0/24"), rules("", ""), true),
            (rules("", "0.0.0.0/0"), rules("a.org", ""), false),
            (rules("a.org", ""), rules("", "0.0.0.0/0"), false),
            (
                rules("", "0.0.0.0/1 128.0.0.0/2 192.0.0.0/3"),
                rules("", ""),
                false,
            ),
            (rules("203.0.113.0/24", "0.0.0.0/0"), rules("", ""), false),
            (rules("0.0.0.0/0", "0.0.0.0/0"), rules("", ""), true),
            (rules("*.org", "0.0.0.0/0"), rules("", ""), true),
            (rules("*.org", "0.0.0.0/0"), rules("", "a.org"), false),
            (rules("a.org", "*.org"), rules("", ""), true),
        ] {
            let policy = policy(declared, requested);
            assert_eq!(policy.may_resolve("a.org"), expected, "{policy:?}");
        }
    }

    #[test]
    fn only_policies_that_mean_the_same_share_a_chain() {
        let fingerprint = |allow, deny| policy(rules(allow, deny), rules("", "")).fingerprint();
        assert_eq!(
            fingerprint("B.org a.org", "0.0.0.0/1 128.0.0.0/1"),
            fingerprint("a.org b.org", "0.0.0.0/0")
        );
        assert_ne!(
            fingerprint("a.org", "0.0.0.0/0"),
            fingerprint("b.org", "0.0.0.0/0")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn merged_blocks_cover_the_same_addresses_once(blocks in prop::collection::vec((0..=255_u8, 1..=6_u8), 0..12)) {
            let blocks: Vec<_> = blocks.into_iter().map(|(first, prefix)| block([first, 0, 0, 0], prefix)).collect();
            let merged = merge(&blocks);
            for probe in (0..=255).map(|first| block([first, 0, 0, 0], 8)) {
                let count = |blocks: &[Ipv4Net]| blocks.iter().filter(|block| block.contains(&probe)).count();
                prop_assert_eq!(count(&merged), count(&blocks).min(1));
            }
        }
    }
}
