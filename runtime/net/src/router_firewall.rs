//! The router's rules that are the same for every sandbox.

use anyhow::{Context, Result};

use crate::addresses::{GATEWAY, GROUP_RANGE, GUEST_ADDRESS, SLOT_RANGE, Slot, Uplink};
use crate::nft;

pub const TABLE: &str = "aenv";
/// The router's end of the uplink.
pub const UPLINK: &str = "uplink";
/// The device group of links that wait to be deleted. Higher groups are policies.
pub const RELEASED_GROUP: u32 = 1;
/// From a sender's link, its address and the receiver's, to the receiver's slot.
pub const GROUP_PAIRS: &str = "group_pairs";
/// From a service's slot to its address in its group.
pub const GROUP_ADDRESSES: &str = "group_addresses";

/// Rewrites the shared chains in one transaction. Policies and services stay, so running sandboxes notice nothing.
/// Groups are cut until they are adopted, so that no entry outlasts its slots.
pub fn install(uplink: Uplink) -> Result<()> {
    nft::apply(&script(uplink))
        .context("cannot add the router's rules; `aenv doctor` says what the kernel lacks")?;
    // Each sender that a guest invents would take an entry in the ARP table that the whole host shares.
    let arp = format!(
        "table arp {TABLE}\nflush table arp {TABLE}\n\
         table arp {TABLE} {{\n chain input {{\n type filter hook input priority 0\n\
         iifname != \"{UPLINK}\" arp saddr ip != {GUEST_ADDRESS} drop\n }}\n}}\n"
    );
    if let Err(error) = nft::apply(&arp) {
        tracing::warn!("guests' ARP requests are not filtered: {error:#}");
    }
    Ok(())
}

/// Lets every sandbox reach this TCP port of the router itself.
pub fn open_service(port: u16) -> Result<()> {
    nft::apply(&format!("add element ip {TABLE} services {{ {port} }}\n"))
}

fn script(uplink: Uplink) -> String {
    let host = uplink.host_address();
    let masked_address = uplink.masked_address();
    let router = uplink.router_address();
    let guest_bits = GUEST_ADDRESS.to_bits();
    let slots = nft::elements(
        Slot::all().map(|slot| format!("\"{}\" : {}", slot.link_name(), slot.address())),
    );
    let chains = [
        (
            "refuse",
            "",
            "meta l4proto tcp reject with tcp reset\nreject with icmp type admin-prohibited"
                .to_owned(),
        ),
        // Untracked, so that a connection which was restored is like any other. Nothing else is.
        (
            "within_group",
            "",
            format!(
                "ip daddr set iif . ip saddr . ip daddr map @{GROUP_PAIRS} notrack accept
                 drop"
            ),
        ),
        // The guest's address becomes its slot's, before fragments are joined and connections tracked.
        (
            "arrive",
            "type filter hook prerouting priority -450",
            format!(
                "iifname \"{UPLINK}\" accept
                 iifgroup {RELEASED_GROUP} drop
                 ip saddr {GROUP_RANGE} goto within_group
                 ip saddr != {GUEST_ADDRESS} drop
                 ip saddr set iifname map @slots accept
                 drop"
            ),
        ),
        // And back again, also as the source of the packet that an ICMP error quotes. All that goes to the host
        // is masked, so that only a host with our rules in place takes it.
        (
            "depart",
            "type filter hook postrouting priority 300",
            format!(
                "oifname \"{UPLINK}\" ip saddr {router} ip saddr set {masked_address} accept
                 oifname \"{UPLINK}\" drop
                 ip daddr != {SLOT_RANGE} accept
                 oifgroup {RELEASED_GROUP} drop
                 ct state untracked ip daddr set ip daddr map @{GROUP_ADDRESSES} accept
                 ct state untracked drop
                 icmp type {{ destination-unreachable, time-exceeded }} @th,160,32 set {guest_bits}
                 ip daddr set {GUEST_ADDRESS}"
            ),
        ),
        (
            "host_ports",
            "type nat hook prerouting priority -100",
            format!("ip daddr {GATEWAY} tcp dport != @services dnat to {host}"),
        ),
        (
            "outbound",
            "type nat hook postrouting priority 100",
            format!("oifname \"{UPLINK}\" masquerade"),
        ),
        (
            "input",
            "type filter hook input priority 0; policy drop",
            format!(
                "iifname \"{UPLINK}\" drop
                 ct state invalid,related drop
                 ip daddr != {GATEWAY} goto refuse
                 udp dport 53 accept
                 tcp dport @services accept
                 icmp type echo-request accept
                 goto refuse"
            ),
        ),
        // Replies meet the policy too, so that a change of policy stops a download.
        (
            "forward",
            "type filter hook forward priority 0; policy drop",
            format!(
                "ct state untracked iifname != \"{UPLINK}\" oifname != \"{UPLINK}\" accept
                 iifname \"{UPLINK}\" oifname != \"{UPLINK}\" ct state related accept
                 ct state invalid,related drop
                 iifname \"{UPLINK}\" ct direction reply oifgroup vmap @policies
                 iifname \"{UPLINK}\" drop
                 oifname != \"{UPLINK}\" goto refuse
                 iifgroup vmap @policies"
            ),
        ),
        // Firecracker runs in this namespace, and must not be able to start a connection from it.
        (
            "output",
            "type filter hook output priority 0; policy drop",
            "ct state established,related accept".to_owned(),
        ),
    ];
    let mut script = format!(
        "table ip {TABLE} {{
             map slots {{ type ifname : ipv4_addr; elements = {{ {slots} }}; }}
             map policies {{ type devgroup : verdict; }}
             set services {{ type inet_service; elements = {{ 53 }}; }}
             map {GROUP_PAIRS} {{ type iface_index . ipv4_addr . ipv4_addr : ipv4_addr; }}
             map {GROUP_ADDRESSES} {{ type ipv4_addr : ipv4_addr; }}
         }}
         flush map ip {TABLE} {GROUP_PAIRS}
         flush map ip {TABLE} {GROUP_ADDRESSES}\n"
    );
    for (name, hook, rules) in chains {
        script += &format!(
            "table ip {TABLE} {{\nchain {name} {{\n{hook}\n}}\n}}\nflush chain ip {TABLE} {name}\n"
        );
        script.extend(
            rules
                .lines()
                .map(|rule| format!("add rule ip {TABLE} {name} {}\n", rule.trim())),
        );
    }
    script
}
