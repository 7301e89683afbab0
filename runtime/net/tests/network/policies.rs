//! Policies against destinations.

use std::net::{Ipv4Addr, UdpSocket};

use aenv_model::ErrorKind;
use aenv_net::{GATEWAY, GUEST_ADDRESS, Networks};

use crate::world::*;

const DESTINATIONS: [(char, &str, Ipv4Addr); 5] = [
    ('a', "alpha.test", ALPHA),
    ('b', "www.beta.test", BETA),
    ('g', "gamma.test", GAMMA),
    ('p', "private.test", PRIVATE),
    ('l', "unnamed.test", LINK_LOCAL),
];

/// Declared rules, requested rules, the destinations whose names resolve, and those that can then be reached.
const TABLE: [(&str, &str, &str, &str); 19] = [
    ("", "", "abgp", "abg"),
    ("-0.0.0.0/0", "", "", ""),
    ("", "-0.0.0.0/0 -::/0", "", ""),
    ("-203.0.113.10", "", "abgp", "bg"),
    (
        "",
        "-203.0.113.0/25 -203.0.113.0/26 +203.0.113.20",
        "abgp",
        "bg",
    ),
    ("-0.0.0.0/0 +203.0.113.0/25", "", "", "ab"),
    ("-0.0.0.0/0 +alpha.test", "", "a", "a"),
    ("", "-0.0.0.0/0 +*.beta.test +203.0.113.200", "b", "bg"),
    ("-0.0.0.0/0 +beta.test", "", "", ""),
    ("-0.0.0.0/0 +*.test", "-0.0.0.0/0 +gamma.test", "g", "g"),
    ("-0.0.0.0/0 +alpha.test", "+gamma.test +0.0.0.0/0", "a", "a"),
    // A denied name does not resolve. Its address is closed only once it is known.
    ("-*.test +gamma.test", "", "g", "abg"),
    ("-0.0.0.0/0 +private.test", "", "p", ""),
    ("+10.9.0.0/16", "", "abgp", "abgp"),
    ("+169.254.77.7 -0.0.0.0/0", "", "", "l"),
    ("+0.0.0.0/0", "", "abgp", "abg"),
    ("", "+10.0.0.0/8 +169.254.0.0/16", "abgp", "abg"),
    ("+10.0.0.0/8", "-10.9.0.5", "abgp", "abg"),
    ("+10.0.0.0/8 +169.254.0.0/16", "", "abgp", "abgpl"),
];

/// The letters of the names that resolve, and of the addresses that answer.
fn survey(guest: &Guest) -> (String, String) {
    let resolved = DESTINATIONS
        .iter()
        .filter(|(_, name, address)| guest.resolve(name) == Some(*address));
    let resolved = resolved.map(|(letter, ..)| letter).collect();
    (
        resolved,
        DESTINATIONS
            .iter()
            .filter(|(.., address)| guest.reaches(*address))
            .map(|(letter, ..)| letter)
            .collect(),
    )
}

#[test]
#[ignore = "needs root, ip and nft"]
fn the_table_holds_for_new_sandboxes_and_after_a_live_change() {
    let world = World::new();
    let networks = world.open();
    for (declared, requested, resolved, reached) in TABLE {
        let policy = policy(declared, requested);
        let expected = (resolved.to_owned(), reached.to_owned());
        assert_eq!(
            survey(&world.guest(&networks, &policy)),
            expected,
            "new: {policy:?}"
        );
        let changed = world.guest(&networks, &open_policy());
        world.must(changed.net.set_policy(&policy));
        assert_eq!(survey(&changed), expected, "changed: {policy:?}");
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_live_change_cuts_the_open_connections_that_it_denies_and_no_others() {
    let world = World::new();
    let networks = world.open();
    for rules in ["-203.0.113.10", "-alpha.test", "-0.0.0.0/0 +gamma.test"] {
        let guest = world.guest(&networks, &open_policy());
        let sibling = world.guest(&networks, &open_policy());
        let connect =
            |guest: &Guest, name| guest.connect(guest.resolve(name).unwrap(), ECHO).unwrap();
        let mut cut = connect(&guest, "alpha.test");
        let mut kept = connect(&guest, "gamma.test");
        let mut siblings = connect(&sibling, "alpha.test");
        let datagrams = guest.udp(ALPHA, ECHO);
        assert!(echoes(&mut cut) && echoes_datagram(&datagrams, b"before"));
        world.must(guest.net.set_policy(&policy("", rules)));
        assert!(
            !echoes(&mut cut) && !echoes_datagram(&datagrams, b"after"),
            "{rules}"
        );
        assert!(echoes(&mut kept) && echoes(&mut siblings), "{rules}");
        world.must(guest.net.set_policy(&open_policy()));
        assert!(guest.reaches(ALPHA));
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_live_change_stops_what_flows_in() {
    let world = World::new();
    let guest = world.guest(&world.open(), &open_policy());
    let server = world
        .internet
        .run(|| UdpSocket::bind((ALPHA, 9000)).unwrap());
    let client = guest.udp(ALPHA, 9000);
    client.send(b"subscribe").unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let (_, peer) = server.recv_from(&mut [0; 64]).unwrap();
    server.send_to(b"one", peer).unwrap();
    assert_eq!(client.recv(&mut [0; 64]).unwrap(), 3);
    world.must(guest.net.set_policy(&policy("", "-0.0.0.0/0")));
    server.send_to(b"two", peer).unwrap();
    assert!(hears_nothing(&client));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_fork_can_use_an_address_that_its_parent_looked_up() {
    let world = World::new();
    let networks = world.open();
    let by_name = policy("-0.0.0.0/0 +alpha.test", "");
    let parent = world.guest(&networks, &by_name);
    assert!(!parent.reaches(ALPHA));
    assert_eq!(parent.resolve("alpha.test"), Some(ALPHA));
    world.must(parent.net.release());
    assert!(world.guest(&networks, &by_name).reaches(ALPHA));
    assert!(
        !world
            .guest(&networks, &policy("-0.0.0.0/0 +gamma.test", ""))
            .reaches(ALPHA)
    );
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_denied_name_never_leaves_the_host_and_an_alias_does_not_hide_one() {
    let world = World::new();
    let networks = world.open();
    let guest = world.guest(&networks, &policy("-0.0.0.0/0 +alias.test", ""));
    assert_eq!(guest.resolve("secret.gamma.test"), None);
    assert!(!world.resolver.was_asked("secret.gamma.test"));
    assert!(
        guest.connect(GAMMA, 53).is_none() && !echoes_datagram(&guest.udp(GAMMA, 53), b"query")
    );
    assert!(guest.reaches(guest.resolve("alias.test").unwrap()));
    assert_eq!(
        world
            .guest(&networks, &policy("-alpha.test", ""))
            .resolve("alias.test"),
        None
    );
}

#[test]
#[ignore = "needs root, ip and nft"]
fn the_host_and_siblings_stay_closed_whatever_is_allowed() {
    let world = World::new();
    let networks = world.open();
    let sibling = world.guest(&networks, &open_policy());
    sibling.run(|| serve_echo((GUEST_ADDRESS, ECHO).into()));
    serve_echo((Ipv4Addr::UNSPECIFIED, ECHO).into());
    // As Docker publishes a container's port.
    sh(&format!(
        "nft 'table ip docker {{ chain publish {{ type nat hook prerouting priority -100;
             fib daddr type local tcp dport 8080 dnat to {ALPHA}:{ECHO}; }}; }}'"
    ));
    for rules in [
        "",
        "+0.0.0.0/0 +169.254.0.0/16 +240.0.0.0/4 +198.51.100.1 +192.0.0.1",
    ] {
        let guest = world.guest(&networks, &policy(rules, ""));
        // The last three are the uplink's ends, and the sibling's address in the router.
        for address in [
            HOST,
            GATEWAY,
            [169, 254, 213, 0].into(),
            [169, 254, 213, 1].into(),
            [240, 0, 208, 1].into(),
        ] {
            assert!(!guest.reaches(address), "{address} with {rules:?}");
        }
        assert!(guest.connect(HOST, 8080).is_none());
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn only_a_declared_rule_opens_a_host_port() {
    let world = World::new();
    let networks = world.open();
    serve_echo("127.0.0.1:8001".parse().unwrap());
    serve_echo("0.0.0.0:8002".parse().unwrap());
    for (declared, requested, expected) in [
        ("", ":8001 :8002", [false, false]),
        (":8001", "", [true, false]),
        (":8001 :8002 -0.0.0.0/0", "-0.0.0.0/0", [true, true]),
        (":8001 :8002", ":8002", [false, true]),
    ] {
        let guest = world.guest(&networks, &policy(declared, requested));
        let mut streams = [8001, 8002].map(|port| guest.connect(GATEWAY, port));
        assert_eq!(
            streams
                .each_mut()
                .map(|stream| stream.as_mut().is_some_and(echoes)),
            expected,
            "{declared}"
        );
        assert!(
            guest.connect(HOST, 8002).is_none()
                && !echoes_datagram(&guest.udp(GATEWAY, 8002), b"x")
        );
        world.must(guest.net.set_policy(&open_policy()));
        assert!(!streams.iter_mut().flatten().any(echoes));
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn an_operator_can_open_a_private_range() {
    let world = World::new();
    let mut config = world.config("home");
    config.open_ranges = vec!["0.0.0.0/0".parse().unwrap()];
    let refusal = world
        .runtime
        .block_on(Networks::open(config.clone()))
        .err()
        .unwrap();
    assert_eq!(refusal.kind, ErrorKind::Invalid);
    config.open_ranges = vec!["10.9.0.0/16".parse().unwrap()];
    let networks = world.must(Networks::open(config));
    for (rules, reached) in [
        ("", "abgp"),
        ("-0.0.0.0/0", ""),
        ("-0.0.0.0/0 +private.test", "p"),
    ] {
        assert_eq!(
            survey(&world.guest(&networks, &policy("", rules))).1,
            reached,
            "{rules}"
        );
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_bad_policy_is_refused_and_the_old_one_stands() {
    let world = World::new();
    let guest = world.guest(&world.open(), &policy("-203.0.113.10", ""));
    for bad in ["+2001:db8::/32", ":0"] {
        let refusal = world
            .runtime
            .block_on(guest.net.set_policy(&policy(bad, "")))
            .unwrap_err();
        assert_eq!(refusal.kind, ErrorKind::Invalid);
    }
    assert!(!guest.reaches(ALPHA) && guest.reaches(BETA));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn the_longest_list_applies() {
    let world = World::new();
    let blocks: String = (1..10_000)
        .map(|number| format!("-198.18.{}.{} ", number / 100, number % 100 * 2))
        .collect();
    let guest = world.guest(&world.open(), &policy(&format!("{blocks} -{ALPHA}"), ""));
    assert!(!guest.reaches(ALPHA) && guest.reaches(BETA));
}
