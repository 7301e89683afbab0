//! Reading the entries of `allow` and `deny`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use aenv_node_api::{Error, ErrorKind, NetworkRules, Result};
use ipnet::{IpNet, Ipv4Net};

const MAX_ENTRIES: usize = 10_000;
const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

/// Checks rules without applying them. The error names the entry and the fix.
pub fn validate(rules: &NetworkRules) -> Result<()> {
    Rules::parse(rules).map(drop)
}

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
        if rules.host_ports.contains(&0) {
            return Err(invalid("0 is not a host port: ports are 1 to 65535".to_owned()));
        }
        Ok(Self {
            allow: Destinations::parse("allow", &rules.allow)?,
            deny: Destinations::parse("deny", &rules.deny)?,
            host_ports: rules.host_ports.iter().copied().collect(),
        })
    }
}

impl Destinations {
    fn parse(verb: &str, entries: &[String]) -> Result<Self> {
        if entries.len() > MAX_ENTRIES {
            let count = entries.len();
            return Err(invalid(format!(
                "`{verb}` has {count} entries and the limit is {MAX_ENTRIES}: use wider ones"
            )));
        }
        let mut parsed = Self::default();
        for entry in entries {
            let refuse =
                |reason| invalid(format!("cannot {verb} {:?}: {reason}", &entry[..entry.floor_char_boundary(300)]));
            let text = entry.trim();
            match text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
                Ok(IpNet::V4(block)) => drop(parsed.blocks.insert(block.trunc())),
                Ok(IpNet::V6(_)) if verb == "deny" => {}
                Ok(IpNet::V6(_)) => return Err(refuse("sandboxes have no IPv6; give an IPv4 address or a domain")),
                Err(_) => drop(parsed.names.insert(parse_name(text).map_err(refuse)?)),
            }
        }
        Ok(parsed)
    }

    /// `name` is in lower case, with no final dot.
    pub fn has_name(&self, name: &str) -> bool {
        let mut wildcards = name.match_indices('.').map(|(dot, _)| format!("*{}", &name[dot..]));
        self.names.contains(name)
            || self.names.contains("*")
            || wildcards.any(|wildcard| self.names.contains(&wildcard))
    }
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let pattern = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let name = pattern.strip_prefix("*.").unwrap_or(&pattern);
    let is_label = |label: &str| (1..=MAX_LABEL_LEN).contains(&label.len()) && label.bytes().all(is_name_byte);
    let last_label = name.split('/').next().and_then(|host| host.rsplit('.').next()).unwrap_or_default();
    if pattern == "*" {
        Ok(pattern)
    } else if name.contains("://") {
        Err("give only the domain, such as example.com, not a URL")
    } else if name.contains(':') {
        Err("a rule covers every port; give only the address or the domain")
    } else if !last_label.is_empty() && last_label.bytes().all(|byte| byte.is_ascii_digit()) {
        Err("an address looks like 203.0.113.7, and a CIDR block like 203.0.113.0/24")
    } else if name.contains('*') {
        Err("a wildcard stands only for the first labels, as in *.example.com; for addresses use a CIDR block")
    } else if !name.is_ascii() {
        Err("write an international domain in its xn-- form")
    } else if name.len() > MAX_NAME_LEN || !name.split('.').all(is_label) {
        Err("give an address, a CIDR block, a domain such as example.com, or *.example.com")
    } else {
        Ok(pattern)
    }
}

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn allowing(entries: &[&str]) -> Result<Destinations> {
        Destinations::parse("allow", &entries.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    #[test]
    fn spellings_of_one_destination_are_equal() {
        let untidy = allowing(&[" Example.COM. ", "10.1.2.3/8", "203.0.113.7", "*.A.org", "example.com"]);
        assert_eq!(untidy.unwrap(), allowing(&["*.a.org", "203.0.113.7/32", "10.0.0.0/8", "example.com"]).unwrap());
    }

    #[test]
    fn a_wildcard_covers_subdomains_and_nothing_else() {
        let names = allowing(&["*.example.com", "exact.org"]).unwrap();
        for name in ["a.example.com", "a.b.example.com", "exact.org"] {
            assert!(names.has_name(name), "{name}");
        }
        for name in ["example.com", "badexample.com", "a.example.com.evil.org", "a.exact.org", ""] {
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
            assert!(error.message.contains(entry) && error.message.contains(advice), "{error}");
        }
    }

    #[test]
    fn ports_and_sizes_are_checked_and_denying_ipv6_is_not_an_error() {
        assert!(validate(&NetworkRules { deny: vec!["::/0".into()], ..Default::default() }).is_ok());
        assert!(validate(&NetworkRules { host_ports: vec![0], ..Default::default() }).is_err());
        assert!(allowing(&["a.org"; MAX_ENTRIES + 1]).unwrap_err().message.contains("limit"));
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
