//! The rules in the host's own namespace: a table for each uplink, and a way through firewalls that drop by default.
//!
//! Anyone may flush these rules. That cuts sandboxes off and opens nothing: see [`Uplink::masked_address`].

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::addresses::Uplink;
use crate::nft::{self, Chain};

/// Replaces the uplink's table and lets its traffic past the host's other firewalls.
pub fn install(uplink: Uplink) -> Result<()> {
    nft::apply(&table(uplink)).context("cannot add the host's rules for sandboxes")?;
    repair(uplink)
}

/// Puts back what a reload of the host's firewall took away. It changes nothing if all is in place.
pub fn repair(uplink: Uplink) -> Result<()> {
    let chains = nft::chains()?;
    // A flush of the table alone leaves its chains, empty.
    let arrival = chains
        .iter()
        .find(|chain| chain.table == uplink.name() && chain.name == "arrive");
    if !arrival.is_some_and(|chain| our_rules(uplink, chain).is_ok_and(|rules| !rules.is_empty())) {
        nft::apply(&table(uplink))?;
    }
    // An accept in our table cannot overrule a drop in another. Appending leaves the owner's own rules in charge.
    let dropping = chains
        .iter()
        .filter(|chain| chain.policy.as_deref() == Some("drop"));
    let results = dropping
        .map(|chain| admit(uplink, chain))
        .chain([admit_legacy(uplink)]);
    for error in results.filter_map(Result::err) {
        tracing::warn!(
            "the host's firewall may drop sandboxes' traffic; accept {} in it: {error:#}",
            uplink.name()
        );
    }
    Ok(())
}

pub fn remove(uplink: Uplink) -> Result<()> {
    for chain in nft::chains()?
        .iter()
        .filter(|chain| !link_keys(chain).is_empty() && chain.table != uplink.name())
    {
        let delete =
            |handle| json!({ "delete": { "rule": rule_in(chain, json!({ "handle": handle })) } });
        // Another home's table may go at any moment, and has none of our rules.
        let deletions: Vec<_> = our_rules(uplink, chain)
            .unwrap_or_default()
            .into_iter()
            .map(delete)
            .collect();
        if !deletions.is_empty() {
            nft::json(&deletions)?;
        }
    }
    for (chain, direction) in legacy_rules() {
        if legacy_rule("-C", chain, direction, uplink).is_ok() {
            legacy_rule("-D", chain, direction, uplink)?;
        }
    }
    nft::apply(&format!(
        "table ip {0}\ndelete table ip {0}\n",
        uplink.name()
    ))
}

/// The router has applied each sandbox's policy, and sends to the host's end of the uplink only what `host_ports` opens.
fn table(uplink: Uplink) -> String {
    let name = uplink.name();
    let host = uplink.host_address();
    let router = uplink.router_address();
    let masked_address = uplink.masked_address();
    format!(
        r#"
table ip {name}
delete table ip {name}
table ip {name} {{
    # Before fragments are joined and connections tracked.
    chain arrive {{
        type filter hook prerouting priority -450
        iifname "{name}" ip saddr {masked_address} ip saddr set {router} comment "{name}"
    }}
    # Before any DNAT, so that ports which Docker publishes on the host's addresses are closed too.
    chain guard {{
        type filter hook prerouting priority -150
        iifname != "{name}" accept
        ip saddr != {router} drop
        ip daddr {host} accept
        fib daddr type != {{ local, broadcast, multicast }} accept
        meta l4proto tcp reject with tcp reset
        reject with icmp type admin-prohibited
    }}
    chain host_ports {{
        type nat hook prerouting priority -110
        iifname "{name}" ip daddr {host} meta l4proto tcp dnat to 127.0.0.1
    }}
    chain input {{
        type filter hook input priority -10
        iifname "{name}" ct status dnat accept
        iifname "{name}" drop
    }}
    chain forward {{
        type filter hook forward priority -10
        oifname "{name}" ct state established,related accept
        oifname "{name}" drop
        iifname "{name}" ct state invalid drop
    }}
    chain outbound {{
        type nat hook postrouting priority 100
        ip saddr {router} oifname != "{name}" masquerade
    }}
}}
"#
    )
}

/// The ways in which a packet of ours meets this chain.
fn link_keys(chain: &Chain) -> &'static [&'static str] {
    match (chain.family.as_str(), chain.hook.as_deref()) {
        ("ip" | "inet", Some("forward")) => &["iifname", "oifname"],
        ("ip" | "inet", Some("input")) => &["iifname"],
        _ => &[],
    }
}

/// The rules are ones that iptables can read back, since the chain may be its own.
fn admit(uplink: Uplink, chain: &Chain) -> Result<()> {
    if link_keys(chain).is_empty() || !our_rules(uplink, chain)?.is_empty() {
        return Ok(());
    }
    let accept = |key| {
        let link = json!({ "match": { "op": "==", "left": { "meta": { "key": key } }, "right": uplink.name() } });
        let rule = json!({ "comment": uplink.name(), "expr": [link, { "counter": null }, { "accept": null }] });
        json!({ "add": { "rule": rule_in(chain, rule) } })
    };
    nft::json(&link_keys(chain).iter().map(accept).collect::<Vec<_>>()).map(drop)
}

fn rule_in(chain: &Chain, mut rule: Value) -> Value {
    rule["family"] = json!(chain.family);
    rule["table"] = json!(chain.table);
    rule["chain"] = json!(chain.name);
    rule
}

/// The handles of a chain's rules that have the uplink's name as their comment.
fn our_rules(uplink: Uplink, chain: &Chain) -> Result<Vec<u64>> {
    let list = json!({ "list": { "chain": { "family": chain.family, "table": chain.table, "name": chain.name } } });
    let objects = nft::json(&[list])?;
    let ours = objects
        .iter()
        .map(|object| &object["rule"])
        .filter(|rule| rule["comment"] == uplink.name());
    Ok(ours.filter_map(|rule| rule["handle"].as_u64()).collect())
}

/// None unless the host uses iptables' older back end, whose rules nft cannot see.
fn legacy_rules() -> impl Iterator<Item = (&'static str, &'static str)> {
    let tables =
        std::fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    let in_use = tables.lines().any(|table| table == "filter")
        && aenv_programs::find("iptables-legacy").is_some();
    [("FORWARD", "-i"), ("FORWARD", "-o"), ("INPUT", "-i")]
        .into_iter()
        .filter(move |_| in_use)
}

fn admit_legacy(uplink: Uplink) -> Result<()> {
    for (chain, direction) in legacy_rules() {
        let drops = iptables_legacy(&["-S", chain])?.starts_with(&format!("-P {chain} DROP"));
        if drops && legacy_rule("-C", chain, direction, uplink).is_err() {
            legacy_rule("-A", chain, direction, uplink)?;
        }
    }
    Ok(())
}

fn legacy_rule(action: &str, chain: &str, direction: &str, uplink: Uplink) -> Result<String> {
    iptables_legacy(&[action, chain, direction, &uplink.name(), "-j", "ACCEPT"])
}

fn iptables_legacy(arguments: &[&str]) -> Result<String> {
    let program =
        aenv_programs::find("iptables-legacy").context("iptables-legacy is not installed")?;
    nft::run(Command::new(program).arg("--wait").args(arguments), "")
}
