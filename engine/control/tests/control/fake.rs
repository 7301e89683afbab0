//! A node that keeps its sandboxes in memory and records what it is asked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_node_api::*;
use aenv_wire::init::Init;
use async_trait::async_trait;
use axum::body::Body;
use parking_lot::Mutex;
use tokio::sync::{RwLock, broadcast};

#[derive(Clone)]
pub struct Guest {
    pub status: SandboxStatus,
    pub snapshot: SnapshotId,
    pub hostname: String,
    pub machine_id: String,
    pub env: BTreeMap<String, String>,
    pub network: NetworkPolicy,
    /// The variables that each hook saw.
    pub hook_runs: Vec<BTreeMap<String, String>>,
    pub configured: usize,
    pub rehearsals: usize,
}

impl Guest {
    fn init(&mut self, init: Init) -> Result<()> {
        if let Some(identity) = init.identity {
            (self.hostname, self.machine_id) = (identity.hostname, identity.machine_id);
        }
        if let Some(defaults) = init.defaults {
            self.env = defaults.env;
        }
        for hook in init.run {
            if hook.command.strip_prefix("fail in child ") == Some(&self.env["AENV_FORK_INDEX"]) {
                return Err(Error::new(ErrorKind::Invalid, "on-fork exited with 1"));
            }
            self.hook_runs.push(self.env.clone());
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct World {
    pub guests: BTreeMap<SandboxId, Guest>,
    pub snapshots: BTreeMap<SnapshotId, Option<Machine>>,
    pub volumes: BTreeSet<VolumeId>,
    /// The snapshot of every start that was asked for, in order.
    pub starts: Vec<SnapshotId>,
    pub starting: usize,
    pub most_starting: usize,
    pub fail_starts: bool,
    /// The host is full with this many.
    pub capacity: Option<usize>,
    pub most_guests: usize,
    /// Starts of these are refused, with this remedy.
    pub refused: BTreeMap<SnapshotId, Option<Remedy>>,
    pub configure_delay: Duration,
    pub fail_memory_pauses: bool,
}

pub struct FakeNode {
    pub backend: BackendKind,
    pub world: Mutex<World>,
    /// Starts wait while a test holds this for writing.
    pub gate: RwLock<()>,
    deaths: broadcast::Sender<SandboxStatus>,
}

pub const PARALLELISM: usize = 2;
/// The memory that each guest uses.
pub const GUEST_MIB: u64 = 10;

impl FakeNode {
    pub fn new(backend: BackendKind) -> Arc<Self> {
        Arc::new(Self { backend, world: Mutex::default(), gate: RwLock::default(), deaths: broadcast::channel(8).0 })
    }

    pub fn guest(&self, id: &SandboxId) -> Guest {
        self.world.lock().guests[id].clone()
    }

    pub fn ids(&self) -> BTreeSet<SandboxId> {
        self.world.lock().guests.keys().cloned().collect()
    }

    pub fn has_snapshot(&self, id: &SnapshotId) -> bool {
        self.world.lock().snapshots.contains_key(id)
    }

    pub fn crash(&self, id: &SandboxId, cause: &str) {
        let stop = |guest: &mut Guest| {
            (guest.status.state, guest.status.cause) = (State::Stopped, Some(cause.into()));
            Ok(guest.status.clone())
        };
        self.deaths.send(self.with(id, stop).unwrap()).unwrap();
    }

    fn with<T>(&self, id: &SandboxId, change: impl FnOnce(&mut Guest) -> Result<T>) -> Result<T> {
        change(self.world.lock().guests.get_mut(id).ok_or_else(not_found)?)
    }
}

fn not_found() -> Error {
    Error::new(ErrorKind::NotFound, "no such thing")
}

fn no_guest<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Internal, "this node has no real guests or images"))
}

#[async_trait]
impl Node for FakeNode {
    async fn info(&self) -> Result<NodeInfo> {
        Ok(NodeInfo { backend: self.backend, reason: "a test".into(), runtime: "1".into(), parallelism: PARALLELISM })
    }

    async fn start(&self, request: Start) -> Result<()> {
        {
            let mut world = self.world.lock();
            world.starts.push(request.snapshot.clone());
            world.starting += 1;
            world.most_starting = world.most_starting.max(world.starting);
        }
        drop(self.gate.read().await);
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mut world = self.world.lock();
        world.starting -= 1;
        if world.fail_starts {
            return Err(Error::new(ErrorKind::Internal, "the disk is full"));
        }
        if let Some(remedy) = world.refused.get(&request.snapshot) {
            return Err(Error::new(ErrorKind::Exhausted, "the host is full").with_remedy(*remedy));
        }
        if world.capacity.is_some_and(|capacity| world.guests.len() >= capacity) {
            return Err(Error::new(ErrorKind::Exhausted, "the host is full").with_remedy(Remedy::Evict));
        }
        world.snapshots.get(&request.snapshot).ok_or_else(not_found)?;
        world.most_guests = world.most_guests.max(world.guests.len() + 1);
        let (id, machine) = (request.sandbox, request.machine);
        let mut guest = Guest {
            status: SandboxStatus {
                id: id.clone(),
                state: State::Running,
                machine,
                has_memory: true,
                cause: None,
                limits_hit: Default::default(),
            },
            snapshot: request.snapshot,
            hostname: String::new(),
            machine_id: String::new(),
            env: BTreeMap::new(),
            network: request.network,
            hook_runs: Vec::new(),
            configured: 0,
            rehearsals: 0,
        };
        guest.init(request.init)?;
        assert!(world.guests.insert(id, guest).is_none(), "an id was started twice");
        Ok(())
    }

    async fn configure(&self, request: Configure) -> Result<()> {
        let delay = self.world.lock().configure_delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        self.with(&request.sandbox, |guest| {
            if request.init.as_ref().is_some_and(|init| matches!(&init.run[..], [hook] if hook.command == ":")) {
                guest.rehearsals += 1;
                return Ok(());
            }
            guest.configured += 1;
            guest.network = request.network.unwrap_or(guest.network.clone());
            guest.init(request.init.unwrap_or_default())
        })
    }

    async fn capture(&self, request: Capture) -> Result<SnapshotInfo> {
        let machine = self.with(&request.sandbox, |guest| Ok(guest.status.machine))?;
        let memory = request.kind.has_memory().then_some(machine);
        self.world.lock().snapshots.insert(request.snapshot.clone(), memory);
        self.snapshot(request.snapshot).await
    }

    async fn pause(&self, sandbox: SandboxId, memory: bool) -> Result<()> {
        if memory && self.world.lock().fail_memory_pauses {
            return Err(Error::new(ErrorKind::Internal, "a process cannot be dumped"));
        }
        self.with(&sandbox, |guest| {
            assert_eq!(guest.status.state, State::Running);
            (guest.status.state, guest.status.has_memory) = (State::Paused, memory);
            Ok(())
        })
    }

    async fn resume(&self, request: Resume) -> Result<()> {
        self.with(&request.sandbox, |guest| {
            assert_eq!(guest.status.state, State::Paused);
            guest.status.state = State::Running;
            Ok(())
        })
    }

    async fn rollback(&self, request: Start) -> Result<()> {
        self.kill(request.sandbox.clone()).await?;
        self.start(request).await
    }

    async fn kill(&self, sandbox: SandboxId) -> Result<()> {
        self.world.lock().guests.remove(&sandbox).map(drop).ok_or_else(not_found)
    }

    async fn sandbox(&self, sandbox: SandboxId) -> Result<SandboxStatus> {
        self.with(&sandbox, |guest| Ok(guest.status.clone()))
    }

    async fn sandboxes(&self) -> Result<Vec<SandboxStatus>> {
        Ok(self.world.lock().guests.values().map(|guest| guest.status.clone()).collect())
    }

    fn deaths(&self) -> broadcast::Receiver<SandboxStatus> {
        self.deaths.subscribe()
    }

    async fn snapshot(&self, id: SnapshotId) -> Result<SnapshotInfo> {
        self.snapshots().await?.into_iter().find(|snapshot| snapshot.id == id).ok_or_else(not_found)
    }

    async fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let snapshots = self.world.lock().snapshots.clone().into_iter();
        Ok(snapshots.map(|(id, memory)| SnapshotInfo { id, backend: Some(self.backend), memory }).collect())
    }

    async fn delete_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        self.world.lock().snapshots.remove(&snapshot).map(drop).ok_or_else(not_found)
    }

    async fn create_volume(&self, volume: VolumeId) -> Result<()> {
        self.world.lock().volumes.insert(volume);
        Ok(())
    }

    async fn delete_volume(&self, volume: VolumeId) -> Result<()> {
        self.world.lock().volumes.take(&volume).map(drop).ok_or_else(not_found)
    }

    async fn publish(&self, _: Publish) -> Result<u64> {
        no_guest()
    }

    async fn unpublish(&self, _: Publication) -> Result<()> {
        no_guest()
    }

    async fn fetch_published(&self, _: Publication, _: SnapshotId) -> Result<Option<String>> {
        Ok(None)
    }

    async fn shortfall(&self) -> Result<u64> {
        Ok(0)
    }

    async fn make_room(&self) -> Result<()> {
        Ok(())
    }

    async fn resolve_image(&self, _: ImageSource) -> Result<String> {
        no_guest()
    }

    async fn import_image(&self, _: ImportImage, _: Progress) -> Result<ImportedImage> {
        no_guest()
    }

    async fn usage(&self, sandbox: SandboxId) -> Result<Vec<Usage>> {
        self.with(&sandbox, |_| Ok(vec![Usage { memory_used: GUEST_MIB << 20, ..Usage::default() }]))
    }

    async fn volume_content(&self, _: VolumeId, _: http::Request<Body>) -> Result<http::Response<Body>> {
        no_guest()
    }

    async fn envd(&self, _: SandboxId, _: http::Request<Body>) -> Result<http::Response<Body>> {
        no_guest()
    }

    async fn dial(&self, _: SandboxId, _: u16) -> Result<Connection> {
        no_guest()
    }
}
