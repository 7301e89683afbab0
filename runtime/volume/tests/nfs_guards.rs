//! What the NFS server refuses, tried with calls that Linux's client would never make.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use aenv_node_api::{SandboxId, VolumeId};
use aenv_volume::Nfs;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const NFS: u32 = 100_003;
const MOUNT: u32 = 100_005;
const GETATTR: u32 = 1;
const SETATTR: u32 = 2;
const LOOKUP: u32 = 3;
const READ: u32 = 6;
const CREATE: u32 = 8;
const REMOVE: u32 = 12;
const RENAME: u32 = 14;
const LINK: u32 = 15;
const ACCES: u32 = 13;
const EXIST: u32 = 17;
const XDEV: u32 = 18;
const STALE: u32 = 70;

fn words(values: &[u32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_be_bytes())
        .collect()
}

fn opaque(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = [&words(&[bytes.as_ref().len() as u32]), bytes.as_ref()].concat();
    encoded.resize(encoded.len().next_multiple_of(4), 0);
    encoded
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_be_bytes(bytes.as_chunks().0[index])
}

struct Fixture {
    home: tempfile::TempDir,
    nfs: Nfs,
    volumes: [(VolumeId, PathBuf); 2],
}

impl Fixture {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let nfs = Nfs::open(&home.path().join("key")).unwrap();
        let volumes = ["one", "two"].map(|name| (name.parse().unwrap(), home.path().join(name)));
        for (_, dir) in &volumes {
            fs::create_dir(dir).unwrap();
            fs::write(dir.join("file"), "inside").unwrap();
        }
        fs::write(home.path().join("outside"), "the host's").unwrap();
        nfs.export(&SandboxId::random(), &volumes).unwrap();
        Self { home, nfs, volumes }
    }

    async fn guest(&self, volumes: &[(VolumeId, PathBuf)]) -> Guest {
        let sandbox = SandboxId::random();
        self.nfs.export(&sandbox, volumes).unwrap();
        self.connect(&sandbox).await
    }

    async fn connect(&self, sandbox: &SandboxId) -> Guest {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let nfs = self.nfs.clone();
        let served = listener.accept().await.unwrap().0;
        let id = sandbox.clone();
        tokio::spawn(async move { nfs.serve(served, id).await });
        Guest {
            stream,
            sandbox: sandbox.clone(),
        }
    }
}

struct Guest {
    stream: TcpStream,
    sandbox: SandboxId,
}

impl Guest {
    /// Calls as root, and gives the reply from its RPC status on.
    async fn call(&mut self, program: u32, procedure: u32, args: &[u8]) -> Vec<u8> {
        let call = [
            &words(&[9, 0, 2, program, 3, procedure, 1, 20, 0, 0, 0, 0, 0, 0, 0]),
            args,
        ]
        .concat();
        self.stream
            .write_all(&[words(&[call.len() as u32 | 1 << 31]), call].concat())
            .await
            .unwrap();
        let mut reply = vec![0; (self.stream.read_u32().await.unwrap() ^ 1 << 31) as usize];
        self.stream.read_exact(&mut reply).await.unwrap();
        reply.split_off(20)
    }

    async fn status(&mut self, procedure: u32, args: &[&[u8]]) -> u32 {
        word(&self.call(NFS, procedure, &args.concat()).await, 1)
    }

    /// The encoded handle that MNT or LOOKUP gives, or its status.
    async fn handle(&mut self, program: u32, procedure: u32, args: &[u8]) -> Result<Vec<u8>, u32> {
        let reply = self.call(program, procedure, args).await;
        match word(&reply, 1) {
            0 => Ok(opaque(&reply[12..][..word(&reply, 2) as usize])),
            status => Err(status),
        }
    }

    async fn mount(&mut self, path: &str) -> Result<Vec<u8>, u32> {
        self.handle(MOUNT, 1, &opaque(path)).await
    }

    async fn look_up(&mut self, dir: &[u8], name: &str) -> Result<Vec<u8>, u32> {
        self.handle(NFS, LOOKUP, &[dir, &opaque(name)].concat())
            .await
    }

    async fn is_hung_up_on(&mut self) -> bool {
        let read =
            tokio::time::timeout(std::time::Duration::from_secs(60), self.stream.read_u8()).await;
        read.is_ok_and(|read| read.is_err())
    }
}

#[tokio::test]
#[ignore = "needs root and a temporary folder that gives file handles"]
async fn a_handle_works_only_for_a_sandbox_that_has_its_volume() {
    let server = Fixture::new();
    let mut both = server.guest(&server.volumes).await;
    let mut first = server.guest(&server.volumes[..1]).await;
    let one = both.mount("/one").await.unwrap();
    let two = both.mount("/two").await.unwrap();
    assert_eq!(
        (
            first.status(GETATTR, &[&one]).await,
            first.status(GETATTR, &[&two]).await
        ),
        (0, STALE)
    );
    for path in ["/two", "/", "/one/..", "/one/../two"] {
        assert_eq!(first.mount(path).await, Err(ACCES), "{path}");
    }
    for byte in 4..4 + word(&one, 0) as usize {
        let mut altered = one.clone();
        altered[byte] ^= 1;
        assert_eq!(
            first.status(GETATTR, &[&altered]).await,
            STALE,
            "byte {byte}"
        );
    }

    let file = both.look_up(&one, "file").await.unwrap();
    let name = opaque("moved");
    assert_eq!(
        both.status(RENAME, &[&one, &opaque("file"), &two, &name])
            .await,
        XDEV
    );
    assert_eq!(both.status(LINK, &[&file, &two, &name]).await, XDEV);

    server
        .nfs
        .export(&both.sandbox, &server.volumes[1..])
        .unwrap();
    assert_eq!(both.status(GETATTR, &[&file]).await, STALE);
    server.nfs.export(&both.sandbox, &[]).unwrap();
    assert!(
        both.is_hung_up_on().await && server.connect(&both.sandbox).await.is_hung_up_on().await
    );
}

#[tokio::test]
#[ignore = "needs root and a temporary folder that gives file handles"]
async fn no_name_or_link_leads_out_of_a_volume() {
    let server = Fixture::new();
    let outside = server.home.path().join("outside");
    let dir = &server.volumes[0].1;
    let before = outside.metadata().unwrap();
    symlink(&outside, dir.join("link")).unwrap();
    symlink("..", dir.join("up")).unwrap();
    let mut guest = server.guest(&server.volumes[..1]).await;
    let root = guest.mount("/one").await.unwrap();

    for name in ["..", "../outside", "up/outside", outside.to_str().unwrap()] {
        assert_eq!(guest.look_up(&root, name).await, Err(ACCES), "{name}");
        assert_eq!(
            guest.status(REMOVE, &[&root, &opaque(name)]).await,
            ACCES,
            "{name}"
        );
    }
    let link = guest.look_up(&root, "link").await.unwrap();
    let up = guest.look_up(&root, "up").await.unwrap();
    assert!(guest.look_up(&up, "outside").await.is_err());
    assert_ne!(guest.status(READ, &[&link, &words(&[0, 0, 99])]).await, 0);
    let truncate = words(&[0, 0, 0, 1, 0, 0, 0, 0]);
    assert_ne!(
        guest
            .status(SETATTR, &[&link, &truncate, &words(&[0])])
            .await,
        0
    );
    assert_eq!(
        guest
            .status(CREATE, &[&root, &opaque("link"), &words(&[0]), &truncate])
            .await,
        EXIST
    );
    assert_eq!(
        guest
            .status(SETATTR, &[&link, &words(&[1, 0o777, 1, 5, 0, 0, 1, 1, 0])])
            .await,
        0
    );
    assert_eq!(
        guest.status(LINK, &[&link, &root, &opaque("second")]).await,
        0
    );
    assert!(dir.join("second").is_symlink());

    let after = outside.metadata().unwrap();
    assert_eq!(
        (after.ctime(), after.ctime_nsec(), after.nlink()),
        (before.ctime(), before.ctime_nsec(), 1)
    );
}

#[tokio::test]
#[ignore = "needs root and a temporary folder that gives file handles"]
async fn of_two_forks_that_create_a_file_exclusively_only_one_wins() {
    let server = Fixture::new();
    let mut first = server.guest(&server.volumes).await;
    let mut second = server.guest(&server.volumes).await;
    let create = [
        first.mount("/one").await.unwrap(),
        opaque("lock"),
        words(&[2, 1234, 56]),
    ]
    .concat();
    assert_eq!(first.status(CREATE, &[&create]).await, 0);
    assert_eq!(second.status(CREATE, &[&create]).await, EXIST);
    assert_eq!(first.status(CREATE, &[&create]).await, 0, "a retry");
}

#[tokio::test]
#[ignore = "needs root and a temporary folder that gives file handles"]
async fn malformed_calls_get_an_answer_and_excess_is_hung_up_on() {
    let server = Fixture::new();
    let mut guest = server.guest(&server.volumes).await;
    let root = guest.mount("/one").await.unwrap();
    let handles = [guest.look_up(&root, "file").await.unwrap(), root];
    let rng = &mut StdRng::seed_from_u64(1);
    for _ in 0..3000 {
        let mut args = handles[rng.random_range(0..2)].clone();
        for _ in 0..rng.random_range(0..14) {
            args.extend(match rng.random_range(0..12) {
                0 => opaque(["a", "b\0", "", &"c".repeat(300)][rng.random_range(0..4)]),
                1 => handles[1].clone(),
                2 => words(&[u32::MAX]),
                3 => words(&[rng.random()]),
                small => words(&[small % 3]),
            });
        }
        let reply = guest.call(NFS, rng.random_range(0..23), &args).await;
        assert!(matches!(word(&reply, 0), 0 | 3 | 4), "{reply:?}");
    }
    guest.stream.write_u32(u32::MAX).await.unwrap();
    assert!(guest.is_hung_up_on().await);

    let mut connections = Vec::new();
    // One for each mount and seven to spare are allowed.
    for _ in 0..server.volumes.len() + 8 {
        connections.push(server.connect(&guest.sandbox).await);
        assert_eq!(
            connections.last_mut().unwrap().call(NFS, 0, &[]).await,
            [0; 4]
        );
    }
    assert!(connections[0].is_hung_up_on().await);
    assert!(connections[1].mount("/two").await.is_ok());
}
