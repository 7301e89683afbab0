//! Turning a microVM's disk and memory into layers.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aenv_backend::{CaptureOptions, Manifest, Memory, Standstill, layers};
use aenv_block::Attached;
use aenv_model::BackendKind;
use anyhow::{Context, Result};

use crate::api::Api;
use crate::instance::MicroVm;
use crate::jail::{OVERHEAD_BYTES, file};
use crate::start::top_of;
use crate::stored::{Detail, FORMAT};
use crate::working_set::WorkingSet;
use crate::{blocking, machine, signals};

const SAVING_DISK: &str = "saving the sandbox's disk";

impl MicroVm {
    /// After an error the guest may be left standing still.
    pub(crate) async fn take(
        &mut self,
        options: CaptureOptions,
        standstill: &Standstill,
    ) -> Result<Manifest> {
        // While the guest still runs, since this can be gigabytes.
        let drive = self.shared.block.get(&self.record.drive).await?;
        drive.flush().await.context(SAVING_DISK)?;
        standstill.ready().await;
        let memory = if options.memory {
            Some(self.take_memory(&drive, options.stop, standstill).await?)
        } else {
            signals::stop(&self.jail.process).await?;
            self.seal().await?;
            standstill.stopped().await;
            if !options.stop {
                signals::resume(&self.jail.process)?;
            }
            None
        };
        let disk = layers::for_snapshot(
            &self.shared.store,
            &self.record.disk,
            &mut self.record.merged,
        )
        .await;
        Ok(Manifest {
            backend: Some(BackendKind::Firecracker),
            disk,
            memory,
            ..Manifest::default()
        })
    }

    async fn seal(&mut self) -> Result<()> {
        self.record.disk = self
            .shared
            .block
            .seal(&self.record.drive)
            .await
            .context(SAVING_DISK)?;
        Ok(())
    }

    /// Firecracker flushes the drive as part of a snapshot. Throttling it first leaves nothing for that to do.
    async fn pause_with_drive_flushed(&self, drive: &Attached) -> Result<()> {
        let api = Api(&self.jail);
        if !drive.is_cached() {
            return api.pause().await;
        }
        api.throttle_drive(true).await?;
        drive.flush().await.context(SAVING_DISK)?;
        api.pause().await?;
        api.throttle_drive(false).await
    }

    /// Firecracker forgets which pages were dirty as it writes them. If it wrote a Diff that never reached the record,
    /// through a failure or the server's death, then this mark is there already and only a Full snapshot is right.
    fn mark_snapshot(&self) -> io::Result<bool> {
        self.jail
            .mark(&format!("snapshot-{}", self.record.snapshots))
    }

    fn discard_snapshot(&self) {
        [file::NEW_MEMORY, file::NEW_STATE]
            .iter()
            .for_each(|name| self.jail.remove(name));
    }

    /// After a resume, Firecracker 1.16.1 holds the vsock back until the guest has answered a reset that only a snapshot
    /// sends. So one is taken, though it is not wanted. It sends the reset first, even if it then fails.
    pub(crate) async fn resume_after_unfinished_capture(&self) -> Result<()> {
        let api = Api(&self.jail);
        self.mark_snapshot()?;
        self.discard_snapshot();
        let _ = api.snapshot(true).await;
        self.discard_snapshot();
        api.resume().await
    }

    /// The guest stands still only while Firecracker writes its pages, and not while they are stored.
    async fn take_memory(
        &mut self,
        drive: &Attached,
        stop: bool,
        standstill: &Standstill,
    ) -> Result<Memory> {
        let shared = self.shared.clone();
        let jail = self.jail.clone();
        // A guest that is alone runs on while it waits for its turn. A group may have more guests than there are turns.
        let mut turn = None;
        if !standstill.will_wait() {
            turn = Some(shared.snapshot_turns.acquire().await?);
        }
        let is_diff = self.mark_snapshot()?;
        self.discard_snapshot();

        self.pause_with_drive_flushed(drive).await?;
        standstill.stopped().await;
        let _turn = match turn {
            Some(turn) => turn,
            None => shared.snapshot_turns.acquire().await?,
        };
        let api = Api(&jail);
        api.snapshot(is_diff)
            .await
            .inspect_err(|_| self.discard_snapshot())
            .context("cannot save the sandbox's memory")?;
        let pages = jail.take(file::NEW_MEMORY, machine::memory_bytes(self.machine));
        let pages = pages?;
        let devices = jail.take(file::NEW_STATE, OVERHEAD_BYTES)?;
        self.seal().await?;
        let working_set = if stop {
            self.working_set(&pages)
                .await
                .inspect_err(warn_of_slow_resume)
                .ok()
        } else {
            api.resume().await?;
            None
        };

        let (state, folder) = shared.parts.create()?;
        let store = shared.store.clone();
        let programs = self.programs.clone();
        let mut stack = if is_diff {
            self.record.memory.clone()
        } else {
            Vec::new()
        };
        let stored = blocking(move || {
            save_state(devices, &folder).context("storing the sandbox's devices")?;
            programs.link_into(&folder)?;
            let top = layers::from_memory_file(&store, &pages)?;
            stack.push(top.clone());
            match layers::shorten(&store, &stack).transpose() {
                None => Ok(stack),
                Some(shorter) => store.remove(&top).map_err(Into::into).and(shorter),
            }
        });
        self.record.memory = stored
            .await
            .inspect_err(|_| _ = shared.parts.remove(&state))?;
        self.record.snapshots += 1;
        let detail = serde_json::json!(Detail {
            version: FORMAT,
            platform: self.record.platform.clone()
        });
        let layers = self.record.memory.clone();
        let memory = Memory {
            machine: self.machine,
            layers,
            state,
            earlier: Vec::new(),
            platform: None,
            detail,
        };
        if let Some(set) = working_set {
            self.keep_firecracker_for(&memory);
            let _ = shared
                .prepare_resume(&memory, &self.programs, set)
                .await
                .inspect_err(warn_of_slow_resume);
        }
        Ok(memory)
    }

    /// A restored guest resumes with the copy of Firecracker that it has now. Any other is given a new one.
    fn keep_firecracker_for(&self, paused: &Memory) {
        if let Some(loaded) = &self.origin.memory
            && self.jail.open_bound(file::MEMORY).is_ok()
            && let (Ok(from), Ok(to)) = (top_of(loaded), top_of(paused))
        {
            self.shared.copies.share(from, to);
        }
    }

    /// A guest that was booted has no memory file, and what it has just written out stands in for one.
    async fn working_set(&self, pages: &File) -> Result<WorkingSet> {
        let jail = self.jail.clone();
        let pages = pages.try_clone()?;
        let size = machine::memory_bytes(self.machine);
        blocking(move || {
            Ok(WorkingSet::of(
                &jail.open_bound(file::MEMORY).unwrap_or(pages),
                size,
            )?)
        })
        .await
    }
}

fn warn_of_slow_resume(error: &anyhow::Error) {
    tracing::warn!("a paused sandbox will be slow to resume: {error:#}");
}

fn save_state(mut state: File, folder: &Path) -> io::Result<()> {
    let mut saved = File::create(folder.join(file::STATE))?;
    saved.set_permissions(fs::Permissions::from_mode(0o644))?;
    io::copy(&mut io::Read::take(&mut state, OVERHEAD_BYTES), &mut saved).map(drop)
}
