//! An NFSv3 server (RFC 1813) that shows each microVM the volumes it was given, and nothing else.
//!
//! It keeps nothing of a client's but its locks, so a guest that is forked, resumed or left alone by a restart of the server
//! only has to connect and ask for those again.

mod attributes;
mod caller;
mod handle;
mod listing;
mod locks;
mod procedures;
mod rpc;
mod xdr;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_node_api::{SandboxId, VolumeId};
use aenv_wire::init::NfsMount;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub(crate) use self::handle::digest;
use self::handle::{Export, Key};
use self::locks::{Held, Reclaims};
use self::procedures::Session;

pub const NFS_PORT: u16 = aenv_wire::volume::PORT;

/// A guest that is still there connects again.
const IDLE_DEADLINE: Duration = Duration::from_secs(600);
/// A guest needs one for each mount. Past this many more, its oldest is closed.
const SPARE_CONNECTIONS: usize = 7;

/// What a guest mounts at `path` to get `volume` from the server at `address`.
pub fn nfs_mount(address: Ipv4Addr, volume: &VolumeId, path: &str) -> NfsMount {
    // Others write to a volume too, so attributes are trusted for a second and "no such file" not at all.
    let options = format!(
        "addr={address},vers=3,proto=tcp,port={NFS_PORT},mountvers=3,mountproto=tcp,mountport={NFS_PORT},\
         hard,nolock,noacl,noresvport,actimeo=1,lookupcache=positive"
    );
    NfsMount {
        source: format!("{address}:/{volume}"),
        path: path.into(),
        options,
    }
}

/// Cheap to clone. It needs root, and volumes on a filesystem with file handles, such as ext4, XFS or Btrfs.
#[derive(Clone)]
pub struct Nfs(Arc<Server>);

struct Server {
    key: Key,
    /// Changes when unsynced writes may have been lost, which tells guests to send them again.
    write_verifier: [u8; 8],
    sandboxes: Mutex<HashMap<SandboxId, Grant>>,
    reclaims: Arc<Reclaims>,
}

#[derive(Default)]
struct Grant {
    exports: Arc<[Export]>,
    /// The exports that are not shares.
    volumes: Vec<VolumeId>,
    locks: Arc<Held>,
    /// Oldest first.
    connections: VecDeque<CancellationToken>,
}

impl Nfs {
    /// `key_file` is made if it is missing. Guests' file handles are valid for as long as it is kept.
    pub fn open(key_file: &Path) -> io::Result<Self> {
        let key = Key::load_or_create(key_file).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", key_file.display()))
        })?;
        let write_verifier = digest(&[&std::fs::read("/proc/sys/kernel/random/boot_id")?]);
        Ok(Self(Arc::new(Server {
            key,
            write_verifier,
            sandboxes: Mutex::default(),
            reclaims: Arc::default(),
        })))
    }

    /// Replaces the volumes that a sandbox may reach, each given with its directory. None forgets the sandbox.
    pub fn export(&self, sandbox: &SandboxId, volumes: &[(VolumeId, PathBuf)]) -> io::Result<()> {
        self.export_with_shares(sandbox, volumes, &[])
    }

    /// Each share must be on a filesystem that holds nothing else. Its handles are the same on every host.
    pub fn export_with_shares(
        &self,
        sandbox: &SandboxId,
        volumes: &[(VolumeId, PathBuf)],
        shares: &[(VolumeId, PathBuf)],
    ) -> io::Result<()> {
        let has_any = !volumes.is_empty() || !shares.is_empty();
        let ids = volumes.iter().map(|(id, _)| id.clone()).collect();
        let volumes = volumes
            .iter()
            .map(|(id, dir)| Export::open(id, dir, &self.key_for(dir)?));
        let shares = shares
            .iter()
            .map(|(id, dir)| Export::open(id, dir, &Key::OF_SHARES));
        let exports: Arc<[Export]> = volumes.chain(shares).collect::<io::Result<_>>()?;
        let mut sandboxes = self.0.sandboxes.lock();
        if has_any {
            let grant = sandboxes.entry(sandbox.clone()).or_default();
            grant.locks.keep_only_in(&exports);
            grant.exports = exports;
            grant.volumes = ids;
        } else {
            let revoked = sandboxes.remove(sandbox);
            revoked
                .iter()
                .flat_map(|grant| &grant.connections)
                .for_each(CancellationToken::cancel);
        }
        Ok(())
    }

    /// A guest keeps its handles when it moves to another node, so shared volumes have a key beside them.
    fn key_for(&self, volume: &Path) -> io::Result<Key> {
        let shared = volume.with_file_name(crate::shared::KEY);
        match shared.exists() {
            true => Key::load_or_create(&shared),
            false => Ok(self.0.key),
        }
    }

    /// Keeps new locks in `directory` waiting until the sandbox has asked for those that it had.
    pub fn expect_locks(&self, sandbox: &SandboxId, directory: &Path) {
        self.0.reclaims.expect(directory, sandbox);
    }

    /// Locks on shares do not count.
    pub fn holds_volume_lock(&self, sandbox: &SandboxId) -> bool {
        let sandboxes = self.0.sandboxes.lock();
        let grant = sandboxes.get(sandbox);
        grant.is_some_and(|grant| grant.locks.has_any_in(&grant.volumes))
    }

    /// While this is set, every new lock waits.
    pub fn set_adopting(&self, is_adopting: bool) {
        let are_unknown = &self.0.reclaims.are_unknown;
        are_unknown.store(is_adopting, std::sync::atomic::Ordering::SeqCst);
    }

    /// Answers one connection from `sandbox` until it ends. A sandbox with no volumes is hung up on.
    pub async fn serve(&self, stream: TcpStream, sandbox: SandboxId) {
        let Some(connection) = self.admit(&sandbox) else {
            return;
        };
        let _ended = connection.drop_guard_ref();
        // However a connection ends, a guest that still needs one makes another.
        let _ = connection
            .run_until_cancelled(self.serve_connection(stream, sandbox))
            .await;
    }

    fn admit(&self, sandbox: &SandboxId) -> Option<CancellationToken> {
        let mut sandboxes = self.0.sandboxes.lock();
        let grant = sandboxes.get_mut(sandbox)?;
        let connections = &mut grant.connections;
        connections.retain(|connection| !connection.is_cancelled());
        if connections.len() >= grant.exports.len() + SPARE_CONNECTIONS {
            connections.pop_front()?.cancel();
        }
        connections.push_back(CancellationToken::new());
        connections.back().cloned()
    }

    /// One call at a time, which bounds the threads and memory that a guest can occupy.
    async fn serve_connection(&self, stream: TcpStream, sandbox: SandboxId) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut stream = BufReader::new(stream);
        loop {
            let call = timeout(IDLE_DEADLINE, rpc::read_record(&mut stream)).await??;
            let (exports, locks) = self
                .0
                .sandboxes
                .lock()
                .get(&sandbox)
                .map(|grant| (grant.exports.clone(), grant.locks.clone()))
                .unwrap_or_default();
            let session = Session {
                sandbox: sandbox.clone(),
                exports,
                write_verifier: self.0.write_verifier,
                locks,
                reclaims: self.0.reclaims.clone(),
            };
            let reply = tokio::task::spawn_blocking(move || rpc::answer(&session, &call)).await?;
            timeout(
                IDLE_DEADLINE,
                stream.write_all(&reply.ok_or(io::ErrorKind::InvalidData)?),
            )
            .await??;
        }
    }
}
