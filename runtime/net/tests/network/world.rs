//! A host, a stand-in internet and a stand-in resolver, in namespaces of the test's own with no route out.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use aenv_model::{NetworkPolicy, NetworkRules};
use aenv_net::{Config, Net, Networks};
use aenv_node_api::SandboxId;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::resolver::Resolver;

/// The host's own address on its link to the stand-in internet.
pub const HOST: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
pub const ALPHA: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
pub const BETA: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 20);
pub const GAMMA: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 200);
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 5);
pub const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 7);
/// Each of the stand-in hosts echoes TCP and UDP here.
pub const ECHO: u16 = 7000;
/// For what must happen.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// For what must not.
pub const SILENCE: Duration = Duration::from_millis(300);

pub struct Namespace(pub File);

impl Namespace {
    pub fn new() -> Self {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        Self(thread::spawn(create).join().unwrap())
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn sh(&self, script: &str) -> String {
        self.run(|| sh(script))
    }

    /// `None` if the connection is refused. A timeout fails the test, as a refusal must be prompt.
    pub fn connect(&self, address: Ipv4Addr, port: u16) -> Option<TcpStream> {
        match self.run(|| TcpStream::connect_timeout(&(address, port).into(), PATIENCE)) {
            Ok(stream) => {
                Some(stream).inspect(|stream| stream.set_read_timeout(Some(PATIENCE)).unwrap())
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => None,
            Err(error) => panic!("connecting to {address}:{port}: {error}"),
        }
    }

    pub fn udp(&self, address: Ipv4Addr, port: u16) -> UdpSocket {
        let socket = self.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.connect((address, port)).unwrap();
        socket
    }

    /// Whether the address's echo service answers. TCP and UDP must agree.
    pub fn reaches(&self, address: Ipv4Addr) -> bool {
        let by_tcp = self
            .connect(address, ECHO)
            .is_some_and(|mut stream| echoes(&mut stream));
        assert_eq!(
            by_tcp,
            echoes_datagram(&self.udp(address, ECHO), b"hello"),
            "TCP and UDP differ for {address}"
        );
        by_tcp
    }
}

pub struct Guest {
    pub id: SandboxId,
    pub net: Net,
    pub namespace: Namespace,
}

impl std::ops::Deref for Guest {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

/// The test's thread, and every thread that it starts, is the host.
pub struct World {
    pub internet: Namespace,
    pub resolver: Resolver,
    pub runtime: Runtime,
    dir: TempDir,
}

impl World {
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("this test needs root");
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )
        .unwrap();
        let dir = tempfile::tempdir().unwrap();
        let internet = Namespace::new();
        sh(&format!(
            "mount -t tmpfs tmpfs {dir}
             echo 'nameserver 127.0.0.53' > {dir}/resolv.conf
             mount --bind {dir}/resolv.conf /etc/resolv.conf
             echo 0 > /proc/sys/net/ipv4/ip_forward
             for link in all default; do echo 1 > /proc/sys/net/ipv4/conf/$link/rp_filter; done
             ip link set lo up
             ip link add wan mtu 1400 up type veth peer name wan mtu 1400 netns /proc/{pid}/fd/{fd}
             ip address add {HOST}/24 dev wan
             ip route add default via 198.51.100.2",
            dir = dir.path().display(),
            pid = std::process::id(),
            fd = internet.0.as_raw_fd(),
        ));
        internet
            .sh("ip link set lo up; ip link set wan up; ip address add 198.51.100.2/24 dev wan");
        for address in [ALPHA, BETA, GAMMA, PRIVATE, LINK_LOCAL] {
            internet.sh(&format!("ip address add {address} dev lo"));
            internet.run(|| serve_echo((address, ECHO).into()));
        }
        eventually("the link to the internet is up", || {
            sh("ip link show wan").contains("state UP")
        });
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        Self {
            internet,
            resolver: Resolver::start("127.0.0.53:53"),
            runtime,
            dir,
        }
    }

    pub fn config(&self, home: &str) -> Config {
        Config::new(self.dir.path().join(home))
    }

    pub fn open(&self) -> Networks {
        self.must(Networks::open(self.config("home")))
    }

    pub fn must<T>(&self, work: impl Future<Output = aenv_model::Result<T>>) -> T {
        self.runtime
            .block_on(work)
            .unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn guest(&self, networks: &Networks, policy: &NetworkPolicy) -> Guest {
        let id = SandboxId::random();
        let namespace = Namespace::new();
        let net = self.must(networks.acquire(&id, policy));
        self.must(net.attach_container(namespace.0.as_fd()));
        Guest { id, net, namespace }
    }

    pub fn router(&self) -> Namespace {
        Namespace(File::open(self.config("home").dir.join("router")).unwrap())
    }

    /// Drops a server's handles as its death would, and waits until its tasks have let go of their ports.
    pub fn crash(&self, networks: Networks) {
        drop(networks);
        eventually("the server's tasks end", || {
            self.runtime.metrics().num_alive_tasks() == 0
        });
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(self.dir.path(), nix::mount::MntFlags::MNT_DETACH);
    }
}

pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never true: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

pub fn serve_echo(address: SocketAddr) {
    let tcp = TcpListener::bind(address).unwrap();
    let udp = UdpSocket::bind(address).unwrap();
    thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
        }
    });
    thread::spawn(move || {
        let mut buffer = [0; 9000];
        while let Ok((length, peer)) = udp.recv_from(&mut buffer) {
            let _ = udp.send_to(&buffer[..length], peer);
        }
    });
}

/// False if the connection is reset.
pub fn echoes(stream: &mut TcpStream) -> bool {
    let sent = rand::random::<u64>().to_be_bytes();
    let mut received = [0; 8];
    match stream
        .write_all(&sent)
        .and_then(|()| stream.read_exact(&mut received))
    {
        Ok(()) => assert_eq!(received, sent),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
            ) =>
        {
            return false;
        }
        Err(error) => panic!("echoing: {error}"),
    }
    true
}

/// False if the datagram is refused.
pub fn echoes_datagram(socket: &UdpSocket, sent: &[u8]) -> bool {
    let mut received = [0; 9000];
    match socket.send(sent).and_then(|_| socket.recv(&mut received)) {
        Ok(length) => assert_eq!(&received[..length], sent),
        Err(error) if error.kind() == ErrorKind::HostUnreachable => return false,
        Err(error) => panic!("echoing to {:?}: {error}", socket.peer_addr()),
    }
    true
}

pub fn hears_nothing(socket: &UdpSocket) -> bool {
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    socket.recv(&mut [0; 64]).is_err()
}

/// Words such as `+allowed.test -0.0.0.0/0 :8000`, for allow, deny and a host port.
pub fn policy(declared: &str, requested: &str) -> NetworkPolicy {
    let rules = |text: &str| {
        let words = |mark| {
            text.split_whitespace()
                .filter_map(move |word| word.strip_prefix(mark))
        };
        NetworkRules {
            allow: words('+').map(|word| word.parse().unwrap()).collect(),
            deny: words('-').map(|word| word.parse().unwrap()).collect(),
            host_ports: words(':').map(|port| port.parse().unwrap()).collect(),
        }
    };
    NetworkPolicy {
        declared: rules(declared),
        requested: rules(requested),
    }
}

pub fn open_policy() -> NetworkPolicy {
    NetworkPolicy::default()
}
