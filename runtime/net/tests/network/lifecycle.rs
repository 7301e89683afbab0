//! Releasing, restarting and shutting down.

use std::net::UdpSocket;
use std::os::fd::AsFd;

use aenv_model::ErrorKind;
use aenv_net::{GUEST_ADDRESS, MAX_SANDBOXES, NetRecord};
use aenv_node_api::SandboxId;

use crate::world::*;

#[test]
#[ignore = "needs root, ip and nft"]
fn release_stops_traffic_at_once_and_then_removes_the_link() {
    let world = World::new();
    let networks = world.open();
    let guest = world.guest(&networks, &open_policy());
    let socket = guest.udp(ALPHA, ECHO);
    assert!(echoes_datagram(&socket, b"before"));
    world.must(guest.net.release());
    assert!(socket.send(b"after").is_err() || hears_nothing(&socket));
    eventually("the link is gone", || !guest.sh("ip link").contains("eth0"));
    world.must(guest.net.release());
    assert_eq!(
        world
            .runtime
            .block_on(guest.net.set_policy(&open_policy()))
            .unwrap_err()
            .kind,
        ErrorKind::NotRunning
    );
}

#[test]
#[ignore = "needs root, ip and nft"]
fn attaching_again_moves_the_network() {
    let world = World::new();
    let guest = world.guest(&world.open(), &policy("-203.0.113.20", ""));
    let restored = Namespace::new();
    world.must(guest.net.attach_container(restored.0.as_fd()));
    assert!(restored.reaches(ALPHA) && !restored.reaches(BETA));
    assert!(!guest.sh("ip link").contains("eth0"));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_full_home_says_so_and_a_reused_slot_inherits_no_connection() {
    let world = World::new();
    let networks = world.open();
    let server = world
        .internet
        .run(|| UdpSocket::bind((ALPHA, 9000)).unwrap());
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let bind = |guest: &Guest| guest.run(|| UdpSocket::bind((GUEST_ADDRESS, 5000)).unwrap());
    let first = world.guest(&networks, &open_policy());
    bind(&first).send_to(b"subscribe", (ALPHA, 9000)).unwrap();
    let (_, peer) = server.recv_from(&mut [0; 64]).unwrap();

    let acquire = || {
        world
            .runtime
            .block_on(networks.acquire(&SandboxId::random(), &open_policy()))
    };
    assert!((1..MAX_SANDBOXES).all(|_| acquire().is_ok()));
    assert_eq!(acquire().err().unwrap().kind, ErrorKind::Exhausted);
    world.must(first.net.release());
    let second = world.guest(&networks, &open_policy());
    let socket = bind(&second);
    server.send_to(b"for the first", peer).unwrap();
    assert!(hears_nothing(&socket));
    world.must(first.net.release());
    assert!(second.reaches(ALPHA));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_restarted_server_adopts_what_it_recorded_and_sweeps_the_rest() {
    let world = World::new();
    let networks = world.open();
    let by_name = policy("-0.0.0.0/0 +alpha.test", "");
    let kept = world.guest(&networks, &by_name);
    let orphan = world.guest(&networks, &open_policy());
    let mut stream = kept
        .connect(kept.resolve("alpha.test").unwrap(), ECHO)
        .unwrap();
    let stored = serde_json::to_string(&kept.net.record()).unwrap();
    assert_eq!(
        stored,
        format!(r#"{{"version":1,"sandbox":"{}","slot":0}}"#, kept.id)
    );
    let kept_id = kept.id;
    let kept = kept.namespace;
    let orphan = orphan.namespace;
    world.crash(networks);
    assert!(
        echoes(&mut stream) && kept.reaches(ALPHA) && !kept.reaches(BETA) && orphan.reaches(BETA)
    );

    let networks = world.open();
    let newcomer = world.guest(&networks, &policy("-203.0.113.10", ""));
    let adopt = |text: &str| {
        world
            .runtime
            .block_on(networks.adopt(&serde_json::from_str::<NetRecord>(text).unwrap(), &by_name))
    };
    assert_eq!(
        adopt(&stored.replace(kept_id.as_str(), "another"))
            .err()
            .unwrap()
            .kind,
        ErrorKind::NotFound
    );
    assert_eq!(
        adopt(&stored.replace(":1,", ":2,")).err().unwrap().kind,
        ErrorKind::Invalid
    );
    let net = adopt(&stored).unwrap();
    assert_eq!(world.must(networks.sweep()), 1);
    assert!(!orphan.sh("ip link").contains("eth0"));
    assert!(echoes(&mut stream) && kept.reaches(ALPHA) && !kept.reaches(BETA));
    assert_eq!(kept.resolve("alpha.test"), Some(ALPHA));
    assert!(newcomer.reaches(BETA) && !newcomer.reaches(ALPHA));
    world.must(net.set_policy(&open_policy()));
    assert!(kept.reaches(BETA));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn unused_policies_do_not_pile_up() {
    let world = World::new();
    let networks = world.open();
    let guest = world.guest(&networks, &policy("-0.0.0.0/0 +alpha.test", ""));
    for number in 0..135 {
        let net = world.must(networks.acquire(
            &SandboxId::random(),
            &policy(&format!("-{number}.test"), ""),
        ));
        world.must(net.release());
    }
    // The idle ones, the newest, and the one in use.
    assert_eq!(
        world
            .router()
            .sh("nft list chains")
            .matches("chain policy_")
            .count(),
        128 + 2
    );
    assert!(guest.reaches(guest.resolve("alpha.test").unwrap()) && !guest.reaches(BETA));
    assert!(world.guest(&networks, &open_policy()).reaches(BETA));
}
