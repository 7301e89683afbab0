//! Snapshots of a sandbox, and pauses.

use std::sync::Arc;

use aenv_backend::{CaptureOptions, Manifest};
use aenv_guest::Quiesce;
use aenv_node_api::{Capture, CaptureKind, ErrorKind, SandboxId, SnapshotId, SnapshotInfo, State};
use anyhow::Result;

use crate::Shared;
use crate::error::{blame_memory, refuse};
use crate::journal::SANDBOXES;
use crate::launch::wake;
use crate::sandbox::{Phase, Record, Turn};
use crate::snapshots::Snapshot;

/// A pause is a snapshot already, so capturing a paused sandbox stores nothing new.
pub fn as_captured(pause: &Manifest, kind: CaptureKind) -> Manifest {
    Manifest { memory: pause.memory.clone().filter(|_| kind.has_memory()), ..pause.clone() }
}

impl Shared {
    pub(crate) async fn capture(&self, request: Capture) -> Result<SnapshotInfo> {
        let Capture { sandbox, snapshot: id, kind } = request;
        self.check_unused(&id)?;
        let mut turn = self.turn(&sandbox).await?;
        let taken = match &turn.life.phase {
            Phase::Paused { snapshot, .. } => Ok(self.keep(as_captured(&snapshot.manifest, kind))),
            _ => self.capture_running(&mut turn, kind).await,
        };
        drop(turn);
        self.add_captured(id, taken?, kind).await
    }

    pub(crate) async fn add_captured(
        &self,
        id: SnapshotId,
        snapshot: Arc<Snapshot>,
        kind: CaptureKind,
    ) -> Result<SnapshotInfo> {
        // A fork's children hold what they need of it, and none of them would outlive the host.
        if kind.is_fork() { Ok(self.add(id, snapshot)) } else { self.add_durably(id, snapshot).await }
    }

    async fn capture_running(&self, turn: &mut Turn, kind: CaptureKind) -> Result<Arc<Snapshot>> {
        turn.guest()?;
        self.admission.admit_capture()?;
        turn.show(if kind.is_fork() { State::Forking } else { State::Snapshotting });
        // Any snapshot but that of a fork with memory may be booted from its files alone.
        let (step, sync) = (kind == CaptureKind::Step, kind != CaptureKind::Fork);
        let idle = turn.sandbox.link.quiesce(Quiesce { kill_processes: step, sync }).await?.idle;
        let taken = self.take(turn, CaptureOptions { memory: kind.has_memory(), stop: false, step, idle }).await;
        self.carry_on(turn).await;
        taken
    }

    pub(crate) async fn pause(&self, id: &SandboxId, memory: bool) -> Result<()> {
        let mut turn = self.turn(id).await?;
        if let Phase::Paused { .. } = turn.life.phase {
            return Err(refuse(ErrorKind::Conflict, format!("sandbox {id} is already paused")));
        }
        turn.guest()?;
        self.admission.admit_capture()?;
        turn.show(State::Pausing);
        turn.sandbox.link.quiesce(Quiesce { kill_processes: false, sync: true }).await?;
        let paused = match self.take(&mut turn, CaptureOptions { memory, stop: true, step: false, idle: false }).await {
            Ok(snapshot) => self.record_pause(&mut turn, snapshot).await,
            Err(error) => Err(error),
        };
        match paused {
            Ok(phase) => self.leave(&mut turn, phase).await,
            Err(error) => {
                self.carry_on(&mut turn).await;
                Err(error)
            }
        }
    }

    async fn take(&self, turn: &mut Turn, options: CaptureOptions) -> Result<Arc<Snapshot>> {
        let guest = turn.guest()?;
        let taken = guest.instance.capture(options).await.map(|mut manifest| {
            manifest.memory.iter_mut().for_each(|memory| memory.platform = Some(self.platform.clone()));
            self.keep(manifest)
        });
        guest.lease = self.storage.hold(guest.instance.holds());
        if options.memory { taken.map_err(blame_memory) } else { taken }
    }

    /// If the pause cannot be made durable, the stopped guest is set running again.
    async fn record_pause(&self, turn: &mut Turn, snapshot: Arc<Snapshot>) -> Result<Phase> {
        let paused = Phase::Paused { snapshot: snapshot.clone(), own: true };
        let record = Record { setup: turn.life.setup.clone(), phase: paused.stored() };
        let recorded = async {
            self.storage.sync(&snapshot.lease).await?;
            self.journal.save(SANDBOXES, turn.sandbox.id.as_str(), &record).await?;
            self.journal.sync().await
        };
        let Err(error) = recorded.await else { return Ok(paused) };
        self.storage.mark_unsynced(&snapshot.lease);
        let guest = turn.guest()?;
        guest.instance = self.backend.adopt(guest.launch.clone(), guest.instance.record()).await?;
        guest.lease = self.storage.hold(guest.instance.holds());
        Err(error)
    }

    /// Lets requests reach a guest that runs on after a capture.
    async fn carry_on(&self, turn: &mut Turn) {
        let link = turn.sandbox.link.clone();
        let Ok(guest) = turn.guest() else { return };
        if let Err(error) = link.attach(guest.instance.dialer(), &wake(&*guest.instance)).await {
            self.bury(turn, format!("it did not come back from a snapshot: {error}")).await;
        } else if let Err(error) = self.save(turn).await {
            tracing::warn!(sandbox = %turn.sandbox.id, "{error:#}");
        }
    }
}
