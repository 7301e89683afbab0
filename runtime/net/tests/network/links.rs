//! What a guest can do with its link.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, Stdio};
use std::thread;

use aenv_net::{GATEWAY, GUEST_ADDRESS, GUEST_MAC, Networks};
use aenv_node_api::SandboxId;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::resolver::Resolver;
use crate::world::*;

#[test]
#[ignore = "needs root, ip and nft"]
fn a_container_in_a_user_namespace_gets_a_whole_network() {
    let world = World::new();
    let networks = world.open();
    let mut command = Command::new("unshare");
    command.args([
        "--user",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "echo; read -r _",
    ]);
    let mut container = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(container.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    let guest = Namespace(File::open(format!("/proc/{}/ns/net", container.id())).unwrap());
    container.wait().unwrap();
    let net = world.must(networks.acquire(&SandboxId::random(), &open_policy()));
    world.must(net.attach_container(guest.0.as_fd()));

    assert!(guest.reaches(guest.resolve("Alpha.TEST").unwrap()));
    assert_eq!(guest.resolve("large.test"), Some(GAMMA));
    assert_eq!(guest.resolve("missing.test"), None);
    assert!(guest.sh("ip link show eth0").contains("mtu 1400"));
    assert_eq!(guest.sh("ip -6 address show dev eth0"), "");
    assert!(guest.run(|| TcpListener::bind("[::1]:0")).is_ok());
    assert_eq!(
        guest.sh("cat /proc/sys/net/ipv4/ip_unprivileged_port_start"),
        "0\n"
    );
    let ping = guest.run(|| {
        socket(
            AddressFamily::Inet,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::Icmp,
        )
    });
    let ping = UdpSocket::from(ping.unwrap());
    ping.set_read_timeout(Some(PATIENCE)).unwrap();
    for address in [ALPHA, GATEWAY] {
        ping.send_to(&[8, 0, 0, 0, 0, 0, 0, 1], (address, 0))
            .unwrap();
        assert_eq!(ping.recv_from(&mut [0; 64]).unwrap().1.ip(), address);
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn siblings_that_send_from_one_address_and_port_each_get_their_own_replies() {
    let world = World::new();
    let networks = world.open();
    let guests: Vec<_> = (0..16)
        .map(|_| world.guest(&networks, &open_policy()))
        .collect();
    let bind = |guest: &Guest| guest.run(|| UdpSocket::bind((GUEST_ADDRESS, 5000)).unwrap());
    let sockets: Vec<_> = guests.iter().map(bind).collect();
    // Three fragments each.
    let payload = |number| vec![number as u8; 3000];
    for (number, socket) in sockets.iter().enumerate() {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(&payload(number), (ALPHA, ECHO)).unwrap();
    }
    for (number, socket) in sockets.iter().enumerate() {
        let mut reply = vec![0; 3000];
        socket.recv(&mut reply).unwrap();
        assert_eq!(reply, payload(number));
    }
}

fn assert_carries_bulk(guest: &Namespace) {
    let stream = guest.connect(ALPHA, ECHO).unwrap();
    let sent: Vec<u8> = (0..1_000_000_u32)
        .map(|number| (number % 251) as u8)
        .collect();
    let mut received = vec![0; sent.len()];
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).unwrap());
        (&stream).read_exact(&mut received).unwrap();
    });
    assert!(received == sent);
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_guest_learns_of_a_narrower_path() {
    let world = World::new();
    let guest = world.guest(&world.open(), &open_policy());
    sh("ip link set wan mtu 1280");
    world
        .internet
        .sh("ip route replace 198.51.100.0/24 dev wan mtu 1280 advmss 1360");
    assert_carries_bulk(&guest);
    assert!(
        guest
            .sh(&format!("ip route get {ALPHA}"))
            .contains("mtu 1280")
    );
}

fn open_tun() -> File {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")
        .unwrap()
}

fn attach_tap(tun: File, name: &str) -> nix::Result<File> {
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2]
        .copy_from_slice(&((libc::IFF_TAP | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the buffer is the size of the `ifreq` that the call expects.
    Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })
        .map(|_| tun)
}

/// Unlike the C library's calls, these change only the calling thread.
fn become_user(id: u32) {
    for call in [libc::SYS_setresgid, libc::SYS_setresuid] {
        // SAFETY: the call takes three integers.
        Errno::result(unsafe { libc::syscall(call, id, id, id) }).unwrap();
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_tap_serves_its_owner_and_no_other_user() {
    let world = World::new();
    let networks = world.open();
    let net = world.must(networks.acquire(&SandboxId::random(), &policy(&format!("-{BETA}"), "")));
    let tap = world.must(net.attach_vm(5000, 5000));
    let jail = Namespace(File::open(&tap.netns).unwrap());
    let open_as = |user| {
        jail.run(|| {
            let tun = open_tun();
            become_user(user);
            attach_tap(tun, &tap.name)
        })
    };
    assert_eq!(open_as(5001).unwrap_err(), Errno::EPERM);

    // A second tap, and threads that copy frames as a VMM does, make a namespace into a microVM.
    let guest = Namespace::new();
    let outer = open_as(5000).unwrap();
    let inner = guest.run(|| attach_tap(open_tun(), "eth0").unwrap());
    for (mut from, mut to) in [
        (outer.try_clone().unwrap(), inner.try_clone().unwrap()),
        (inner, outer),
    ] {
        thread::spawn(move || {
            let mut frame = [0; 2048];
            while let Ok(length) = from.read(&mut frame) {
                let _ = to.write(&frame[..length]);
            }
        });
    }
    let aenv_wire::init::Interface {
        address,
        prefix,
        gateway,
        mtu,
        ..
    } = tap.interface;
    guest.sh(&format!(
        "ip link set eth0 address {GUEST_MAC} mtu {mtu} up
         ip address add {address}/{prefix} dev eth0
         ip route add default via {gateway}"
    ));
    assert!(guest.reaches(guest.resolve("alpha.test").unwrap()));
    assert!(!guest.reaches(BETA));
    assert_carries_bulk(&guest);
    let from_jail = jail.run(|| TcpStream::connect_timeout(&(ALPHA, ECHO).into(), SILENCE));
    assert!(
        from_jail.is_err(),
        "the VMM's own sockets must reach nothing"
    );
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_gateway_listener_knows_its_caller_whatever_the_policy() {
    let world = World::new();
    let networks = world.open();
    let listener = world.must(networks.listen(2049));
    for rules in ["", "-0.0.0.0/0", ":2049"] {
        let guest = world.guest(&networks, &policy(rules, ""));
        let _stream = guest.connect(GATEWAY, listener.address().port()).unwrap();
        assert_eq!(
            world.runtime.block_on(listener.accept()).unwrap().1,
            guest.id
        );
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_guest_cannot_send_from_another_address() {
    let world = World::new();
    let guest = world.guest(&world.open(), &open_policy());
    let sink = world
        .internet
        .run(|| UdpSocket::bind((ALPHA, 9000)).unwrap());
    // The next sandbox's address in the router, and a public one.
    for source in ["240.1.208.0", "203.0.113.99"] {
        guest.sh(&format!("ip address add {source} dev eth0"));
        guest.run(|| {
            UdpSocket::bind((source, 0))
                .unwrap()
                .send_to(b"forged", (ALPHA, 9000))
                .unwrap()
        });
    }
    assert!(hears_nothing(&sink));
    guest.udp(ALPHA, 9000).send(b"honest").unwrap();
    sink.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(sink.recv_from(&mut [0; 64]).unwrap().1.ip(), HOST);
}

#[test]
#[ignore = "needs root, ip and nft"]
fn configured_resolvers_are_tried_in_turn() {
    let world = World::new();
    let second = Resolver::start("127.0.0.1:5302");
    let mut config = world.config("home");
    config.resolvers = vec![
        "127.0.0.1:5301".parse().unwrap(),
        "127.0.0.1:5302".parse().unwrap(),
    ];
    let networks = world.must(Networks::open(config));
    assert_eq!(
        world.guest(&networks, &open_policy()).resolve("alpha.test"),
        Some(ALPHA)
    );
    assert!(second.was_asked("alpha.test") && !world.resolver.was_asked("alpha.test"));
}
