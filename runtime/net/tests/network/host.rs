//! Living beside the host's firewall and other homes.

use aenv_net::{GATEWAY, Networks};

use crate::world::*;

fn host_state() -> String {
    sh(
        "ip -brief link; ip -4 route; nft --stateless list ruleset; grep -c nsfs /proc/self/mounts || true",
    )
}

#[test]
#[ignore = "needs root, ip and nft"]
fn homes_run_side_by_side_and_each_removes_only_its_own() {
    let world = World::new();
    let before = host_state();
    let first = world.open();
    let with_first = host_state();
    let second = world.must(Networks::open(world.config("another home")));
    let stays = world.guest(&first, &open_policy());
    let goes = world.guest(&second, &open_policy());
    assert!(stays.reaches(ALPHA) && goes.reaches(goes.resolve("alpha.test").unwrap()));
    world.must(second.shutdown());
    assert_eq!(host_state(), with_first);
    assert!(stays.reaches(ALPHA) && !goes.sh("ip link").contains("eth0"));
    world.must(first.shutdown());
    world.must(first.shutdown());
    world.must(stays.net.release());
    assert_eq!(host_state(), before);
    assert!(world.guest(&world.open(), &open_policy()).reaches(ALPHA));
}

/// `setup` makes a firewall that drops by default and forbids BETA outright. `list` prints it.
fn works_beside(world: &World, setup: &str, list: &str) {
    sh(setup);
    serve_echo("127.0.0.1:8001".parse().unwrap());
    let before = sh(list);
    world.crash(world.open());
    let with_our_rules = sh(list);
    let networks = world.open();
    assert_eq!(sh(list), with_our_rules, "a restart must add nothing");
    let guest = world.guest(&networks, &policy(":8001", ""));
    assert!(guest.reaches(ALPHA) && echoes(&mut guest.connect(GATEWAY, 8001).unwrap()));
    let forbidden = guest.udp(BETA, ECHO);
    forbidden.send(b"hello").unwrap();
    assert!(hears_nothing(&forbidden));
    world.must(networks.shutdown());
    assert_eq!(sh(list), before);
}

#[test]
#[ignore = "needs root, ip and nft"]
fn it_works_beside_nftables_that_drop_by_default() {
    let setup = format!(
        "nft 'table inet filter {{
             chain input {{ type filter hook input priority 0; policy drop; }}
             chain forward {{ type filter hook forward priority 0; policy drop; ip daddr {BETA} drop; }}
         }}'"
    );
    works_beside(
        &World::new(),
        &setup,
        "nft --stateless list table inet filter",
    );
}

fn works_beside_iptables(program: &str) {
    let world = World::new();
    assert!(
        !sh(&format!("command -v {program} || true")).is_empty(),
        "this test needs {program}"
    );
    let setup = format!(
        "{program} -P FORWARD DROP; {program} -P INPUT DROP
         {program} -N DOCKER-USER; {program} -A FORWARD -j DOCKER-USER; {program} -A DOCKER-USER -d {BETA} -j DROP
         {program} -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
    );
    works_beside(&world, &setup, &format!("{program} -S"));
}

#[test]
#[ignore = "needs root, ip, nft and iptables-nft"]
fn it_works_beside_dockers_rules() {
    works_beside_iptables("iptables-nft");
}

#[test]
#[ignore = "needs root, ip, nft and iptables-legacy"]
fn it_works_beside_dockers_rules_in_legacy_iptables() {
    works_beside_iptables("iptables-legacy");
}

#[test]
#[ignore = "needs root, ip and nft"]
fn its_rules_return_after_the_hosts_firewall_is_reloaded() {
    let world = World::new();
    let networks = world.open();
    let guest = world.guest(&networks, &open_policy());
    sh(
        "nft 'flush ruleset; table ip filter { chain forward { type filter hook forward priority 0; policy drop; }; }'",
    );
    eventually("the rules are back", || {
        sh("nft list table ip filter").contains("aenv0")
    });
    assert!(guest.reaches(ALPHA) && !guest.reaches(HOST));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn the_host_stays_closed_while_its_firewall_is_flushed_and_no_server_runs() {
    let world = World::new();
    let service = std::net::UdpSocket::bind((HOST, 7100)).unwrap();
    for flush in ["nft flush ruleset", "nft flush table ip aenv0"] {
        let networks = world.open();
        let guest = world.guest(&networks, &open_policy());
        assert!(guest.reaches(ALPHA));
        let socket = guest.udp(HOST, 7100);
        drop(guest);
        world.crash(networks);
        sh(flush);
        socket.send(b"hello").unwrap();
        assert!(hears_nothing(&service), "after {flush}");
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn its_rules_return_after_only_its_own_table_is_flushed() {
    let world = World::new();
    let networks = world.open();
    let guest = world.guest(&networks, &open_policy());
    sh("nft flush table ip aenv0");
    eventually("the rules are back", || {
        sh("nft list table ip aenv0").contains("masquerade")
    });
    assert!(guest.reaches(ALPHA) && !guest.reaches(HOST));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_host_with_no_route_out_still_serves_sandboxes() {
    let world = World::new();
    sh("ip link delete wan");
    serve_echo("127.0.0.1:8001".parse().unwrap());
    let networks = world.open();
    let guest = world.guest(&networks, &policy(":8001", ""));
    assert_eq!(guest.net.interface().mtu, 1500);
    assert_eq!(guest.resolve("alpha.test"), Some(ALPHA));
    assert!(echoes(&mut guest.connect(GATEWAY, 8001).unwrap()));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn the_doctors_check_passes_and_leaves_nothing() {
    let world = World::new();
    let before = host_state();
    world.must(aenv_net::check());
    assert_eq!(host_state(), before);
    assert_eq!(sh("cat /proc/sys/net/ipv4/ip_forward"), "0\n");
}
