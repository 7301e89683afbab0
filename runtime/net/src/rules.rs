//! A set of rules, as the firewall and the resolver look things up in it.

use std::collections::BTreeSet;

use aenv_model::{Destination, NetworkRules, Result, Rule};
use ipnet::Ipv4Net;

/// One set of rules in a normal form, so that equal meanings compare equal.
#[derive(Debug, PartialEq)]
pub(crate) struct Rules {
    pub allow: Destinations,
    pub deny: Destinations,
    pub host_ports: BTreeSet<u16>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Destinations {
    pub blocks: BTreeSet<Ipv4Net>,
    /// In lower case: `example.com`, `*.example.com` or `*`.
    pub names: BTreeSet<String>,
}

impl Rules {
    pub fn parse(rules: &NetworkRules) -> Result<Self> {
        rules.check()?;
        Ok(Self {
            allow: Destinations::of(&rules.allow),
            deny: Destinations::of(&rules.deny),
            host_ports: rules.host_ports.iter().copied().collect(),
        })
    }
}

impl Destinations {
    fn of(rules: &[Rule]) -> Self {
        let mut destinations = Self::default();
        for rule in rules {
            match rule.destination() {
                Destination::Block(block) => drop(destinations.blocks.insert(*block)),
                Destination::Name(name) => drop(destinations.names.insert(name.clone())),
                Destination::Ipv6 => {}
            }
        }
        destinations
    }

    /// `name` is in lower case, with no final dot.
    pub fn has_name(&self, name: &str) -> bool {
        let mut wildcards = name
            .match_indices('.')
            .map(|(dot, _)| format!("*{}", &name[dot..]));
        self.names.contains(name)
            || self.names.contains("*")
            || wildcards.any(|wildcard| self.names.contains(&wildcard))
    }
}

#[cfg(test)]
mod tests {
    use aenv_model::{ErrorKind, is_name_byte};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn allowing(entries: &[&str]) -> Result<Destinations> {
        NetworkRules::parse(entries, &[""; 0]).map(|rules| Destinations::of(&rules.allow))
    }

    #[test]
    fn spellings_of_one_destination_are_equal() {
        let untidy = allowing(&[
            " Example.COM. ",
            "10.1.2.3/8",
            "203.0.113.7",
            "*.A.org",
            "example.com",
        ]);
        assert_eq!(
            untidy.unwrap(),
            allowing(&["*.a.org", "203.0.113.7/32", "10.0.0.0/8", "example.com"]).unwrap()
        );
    }

    #[test]
    fn a_wildcard_covers_subdomains_and_nothing_else() {
        let names = allowing(&["*.example.com", "exact.org"]).unwrap();
        for name in ["a.example.com", "a.b.example.com", "exact.org"] {
            assert!(names.has_name(name), "{name}");
        }
        for name in [
            "example.com",
            "badexample.com",
            "a.example.com.evil.org",
            "a.exact.org",
            "",
        ] {
            assert!(!names.has_name(name), "{name}");
        }
        assert!(allowing(&["*"]).unwrap().has_name("anything.org"));
    }

    #[test]
    fn a_bad_entry_is_named_with_its_fix() {
        for (entry, advice) in [
            ("https://example.com/x", "not a URL"),
            ("example.com:443", "every port"),
            ("10.0.0.256", "an address looks like"),
            ("10.0.0.0/33", "an address looks like"),
            ("10.0.*.*", "use a CIDR block"),
            ("a*.example.com", "first labels"),
            ("bücher.example", "xn--"),
            ("2001:db8::/32", "no IPv6"),
            ("", "give an address"),
            ("a..b", "give an address"),
            ("a }; flush ruleset", "give an address"),
        ] {
            let error = allowing(&[entry]).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Invalid);
            assert!(
                error.message.contains(entry) && error.message.contains(advice),
                "{error}"
            );
        }
    }

    #[test]
    fn ports_and_sizes_are_checked_and_denying_ipv6_is_not_an_error() {
        assert!(Rules::parse(&NetworkRules::parse(&[""; 0], &["::/0"]).unwrap()).is_ok());
        assert!(
            Rules::parse(&NetworkRules {
                host_ports: vec![0],
                ..Default::default()
            })
            .is_err()
        );
        assert!(
            allowing(&["a.org"; NetworkRules::MOST_ENTRIES + 1])
                .unwrap_err()
                .message
                .contains("limit")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_accepted_name_has_only_a_names_characters(entry in "[a-cA1.*/: é\"\n-]{0,8}") {
            for name in allowing(&[&entry]).unwrap_or_default().names {
                prop_assert!(name.trim_start_matches('*').bytes().all(|byte| is_name_byte(byte) || byte == b'.'));
            }
        }
    }
}
