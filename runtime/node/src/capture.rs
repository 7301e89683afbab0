//! Snapshots of a sandbox, and pauses.

use std::sync::Arc;

use aenv_backend::CaptureOptions;
use aenv_guest::{Detach, Quiesce};
use aenv_model::{BackendKind, ErrorKind};
use aenv_node_api::{Capture, CaptureKind, Captured, Pause, SandboxStatus, State};
use anyhow::Result;

use crate::error::{refuse, suggest_without_memory};
use crate::guests::Guests;
use crate::holdings;
use crate::journal::SANDBOXES;
use crate::sandbox::{LockedSandbox, Phase, StoredSandbox};
use crate::snapshots::{Snapshot, as_captured};

impl Guests {
    pub async fn capture(self: &Arc<Self>, request: Capture) -> Result<Captured> {
        let Capture {
            sandbox,
            snapshot: id,
            kind,
        } = request;
        self.snapshots.check_unused(&id)?;
        let mut locked = self.table.lock(&sandbox).await?;
        if kind == CaptureKind::Step {
            self.wake_if_evicted(&mut locked).await?;
        }
        let taken = match &locked.state.phase {
            Phase::Paused { snapshot, .. } => {
                Ok(self.snapshots.keep(as_captured(&snapshot.manifest, kind)))
            }
            _ => self.capture_running(&mut locked, kind).await,
        };
        let status = locked.publish_status();
        drop(locked);
        Ok(Captured {
            snapshot: self.snapshots.add_captured(id, taken?, kind).await?,
            status,
        })
    }

    async fn capture_running(
        &self,
        locked: &mut LockedSandbox,
        kind: CaptureKind,
    ) -> Result<Arc<Snapshot>> {
        locked.guest()?;
        self.admission.admit_capture()?;
        locked.begin(if kind.is_fork() {
            State::Forking
        } else {
            State::Snapshotting
        });
        // Any snapshot but that of a fork with memory may be booted from its files alone.
        let step = kind == CaptureKind::Step;
        let sync = kind != CaptureKind::Fork;
        let quiesce = Quiesce {
            kill_processes: step,
            sync,
        };
        let idle = locked.guest()?.quiesce(quiesce).await?;
        let options = idle.into_iter().map(|idle| CaptureOptions {
            memory: kind.has_memory(),
            stop: false,
            test_restore: false,
            step,
            idle,
            settle: false,
        });
        let taken = self.take(locked, options.collect()).await;
        self.reopen_link(locked).await;
        taken
    }

    pub async fn pause(
        &self,
        Pause {
            sandbox: id,
            memory,
            wakes_on_use,
            keeps_locks,
        }: Pause,
    ) -> Result<SandboxStatus> {
        let mut locked = self.table.lock(&id).await?;
        let why = match wakes_on_use && memory {
            true => Detach::Moving,
            false => Detach::Paused,
        };
        if locked.sandbox.is_evicted() {
            locked.sandbox.detach(why);
            return Ok(locked.publish_status());
        }
        if let Phase::Paused { .. } = locked.state.phase {
            return Err(refuse(
                ErrorKind::Conflict,
                format!("sandbox {id} is already paused"),
            ));
        }
        // One that is paused for filling the disk would go on doing so for as long as its cache takes to write out.
        let unwritten = holdings::dirty_bytes(self, &locked.sandbox);
        let is_container = self.backend.kind() == BackendKind::Container;
        if is_container && unwritten > self.admission.disk_space()?.free / 4 {
            locked.guest()?.write_out_frozen(self).await?;
        }
        let headroom_mib = self.admission.headroom_mib();
        let members = locked.guest()?.members.iter();
        let declared_mib: u64 = members.map(|it| it.launch.machine.memory_mib).sum();
        let has_room_for_a_copy =
            headroom_mib >= declared_mib || headroom_mib >= self.size_mib(&locked.sandbox);
        let paused = self
            .save_and_stop(&mut locked, memory, has_room_for_a_copy, keeps_locks)
            .await?;
        locked.sandbox.detach(why);
        // It is paused once that is recorded, whatever becomes of the guest. The next start-up sweeps what is left.
        if let Err(error) = locked.leave(paused).await {
            tracing::warn!(sandbox = %id, "cannot clear away a paused guest: {error:#}");
        }
        Ok(locked.publish_status())
    }

    /// Records a pause, and gives the phase that the caller is to enter. After an error the guest runs on.
    pub async fn save_and_stop(
        &self,
        locked: &mut LockedSandbox,
        memory: bool,
        test_restore: bool,
        keeps_locks: bool,
    ) -> Result<Phase> {
        locked.guest()?;
        if keeps_locks && locked.guest()?.holds_volume_lock() {
            return Err(has_a_lock());
        }
        self.admission.admit_capture()?;
        locked.begin(State::Pausing);
        let quiesce = Quiesce {
            kill_processes: false,
            sync: true,
        };
        let members = locked.guest()?.quiesce(quiesce).await?.len();
        let options = CaptureOptions {
            memory,
            stop: true,
            test_restore,
            step: false,
            idle: false,
            settle: false,
        };
        let paused = match self.take(locked, vec![options; members]).await {
            // Only now that it stands still is the answer certain.
            Ok(_) if keeps_locks && locked.guest()?.holds_volume_lock() => {
                let running = locked.guest()?.run_again(self, |_| true).await;
                running.and(Err(has_a_lock()))
            }
            Ok(snapshot) => self.record_pause(locked, snapshot).await,
            Err(error) => Err(error),
        };
        if paused.is_err() {
            self.reopen_link(locked).await;
        }
        paused
    }

    async fn take(
        &self,
        locked: &mut LockedSandbox,
        options: Vec<CaptureOptions>,
    ) -> Result<Arc<Snapshot>> {
        let taken = locked.guest()?.take(self, &options).await;
        if options.iter().any(|options| options.memory) {
            taken.map_err(suggest_without_memory)
        } else {
            taken
        }
    }

    /// If the pause cannot be made durable, the stopped guest is set running again.
    async fn record_pause(
        &self,
        locked: &mut LockedSandbox,
        snapshot: Arc<Snapshot>,
    ) -> Result<Phase> {
        let paused = Phase::Paused {
            snapshot: snapshot.clone(),
            own: true,
        };
        let record = StoredSandbox {
            setup: locked.state.setup.clone(),
            phase: paused.stored(),
        };
        let recorded = async {
            self.snapshots.storage.sync(&snapshot.stored).await?;
            self.journal
                .save(SANDBOXES, locked.sandbox.id.as_str(), &record)
                .await?;
            self.journal.sync().await
        };
        let Err(error) = recorded.await else {
            return Ok(paused);
        };
        locked.guest()?.run_again(self, |_| true).await?;
        Err(error)
    }

    /// Lets requests reach a guest that runs on after a capture.
    async fn reopen_link(&self, locked: &mut LockedSandbox) {
        let Ok(guest) = locked.guest() else { return };
        if let Err(error) = guest.reattach().await {
            self.stop(
                locked,
                format!("it did not come back from a snapshot: {error:#}"),
            )
            .await;
        } else if let Err(error) = self.save(locked).await {
            tracing::warn!(sandbox = %locked.sandbox.id, "{error:#}");
        }
    }
}

fn has_a_lock() -> anyhow::Error {
    let why =
        "it has a lock on a file of a volume, which another sandbox could take during a pause";
    refuse(ErrorKind::Conflict, why)
}
