//! Snapshots of a sandbox, and pauses.

use std::sync::Arc;

use aenv_backend::{CaptureOptions, Manifest};
use aenv_guest::{Detach, Quiesce};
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
    pub(crate) async fn capture(self: &Arc<Self>, request: Capture) -> Result<SnapshotInfo> {
        let Capture { sandbox, snapshot: id, kind } = request;
        self.check_unused(&id)?;
        let mut turn = self.turn(&sandbox).await?;
        if kind == CaptureKind::Step {
            self.wake_if_evicted(&mut turn).await?;
        }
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
        let options = CaptureOptions { memory: kind.has_memory(), stop: false, rehearse: false, step, idle };
        let taken = self.take(turn, options).await;
        self.carry_on(turn).await;
        taken
    }

    pub(crate) async fn pause(&self, id: &SandboxId, memory: bool) -> Result<()> {
        let mut turn = self.turn(id).await?;
        if turn.sandbox.is_evicted() {
            turn.sandbox.detach(Detach::Paused);
            return Ok(());
        }
        if let Phase::Paused { .. } = turn.life.phase {
            return Err(refuse(ErrorKind::Conflict, format!("sandbox {id} is already paused")));
        }
        let headroom_mib = self.admission.headroom_mib();
        let has_room_for_a_copy = headroom_mib >= turn.life.setup.machine.memory_mib
            || headroom_mib >= self.admission.gauge.size_mib(&self.host.cgroups.get(id.as_str()));
        let paused = self.save_and_stop(&mut turn, memory, has_room_for_a_copy).await?;
        // It is paused once that is recorded, whatever becomes of the guest. The next start-up sweeps what is left.
        if let Err(error) = self.leave(&mut turn, paused).await {
            tracing::warn!(sandbox = %id, "cannot clear away a paused guest: {error:#}");
        }
        Ok(())
    }

    /// Records a pause, and gives the phase that the caller is to enter. After an error the guest runs on.
    pub(crate) async fn save_and_stop(&self, turn: &mut Turn, memory: bool, rehearse: bool) -> Result<Phase> {
        turn.guest()?;
        self.admission.admit_capture()?;
        turn.show(State::Pausing);
        turn.sandbox.link.quiesce(Quiesce { kill_processes: false, sync: true }).await?;
        let paused =
            match self.take(turn, CaptureOptions { memory, stop: true, rehearse, step: false, idle: false }).await {
                Ok(snapshot) => self.record_pause(turn, snapshot).await,
                Err(error) => Err(error),
            };
        if paused.is_err() {
            self.carry_on(turn).await;
        }
        paused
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
