//! The benchmark's floor: CRIU restoring a snapshot with nothing of aenv around it.
//!
//! A bare guest gets its own files and `/dev`, which a restore cannot do without. It has no link, cgroup, disk
//! limit, record, identity or API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use aenv_backend::{Manifest, PartId, Parts, Process, on_own_thread};
use aenv_guest::Dial;
use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::backend::Layout;
use crate::dev::{self, Dev};
use crate::instance::Detail;
use crate::stage::{self, Root, Stage};
use crate::{criu, files, images};

#[derive(Clone)]
pub struct BareCriu {
    criu: PathBuf,
    layout: Layout,
    stage: Stage,
    manifest: Arc<Manifest>,
}

pub struct BareGuest {
    process: Process,
    parts: Parts,
    upper: PartId,
}

impl BareCriu {
    /// `directory` and `parts` are those of a running server that has started this snapshot before.
    pub async fn new(criu: PathBuf, directory: &Path, parts: Parts, manifest: Manifest) -> Result<Self> {
        let layout = Layout(directory.to_owned());
        let stage = Stage { scratch: layout.scratch(), parts, criu_notes: Arc::default() };
        let mut bare = Self { criu, layout, stage, manifest: Arc::new(manifest) };
        let prober = bare.clone();
        bare.stage.criu_notes = on_own_thread(move || criu::probe_kernel(&prober.criu, &prober.stage)).await?.into();
        Ok(bare)
    }

    pub async fn restore(&self) -> Result<BareGuest> {
        let bare = self.clone();
        on_own_thread(move || bare.restore_here()).await
    }

    fn restore_here(&self) -> Result<BareGuest> {
        let parts = self.stage.parts.clone();
        let memory = self.manifest.memory.as_ref().context("the snapshot has no memory")?;
        let (state, envd) = (parts.path(&memory.state), self.layout.envd(&Detail::read(&memory.detail)?.envd));
        let image = images::mount_point(&self.layout.images(), &self.manifest.disk)?;
        let (upper, folder) = parts.create()?;
        ["fs", "work"].iter().try_for_each(|name| fs::create_dir(folder.join(name)))?;
        files::copy_status(&fs::metadata(&image)?, &folder.join("fs"))?;
        let mount = open_tree(CWD, &folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        let root = Root { image, lower: self.manifest.files.clone(), upper: Some(mount) };
        self.stage.enter(|run| {
            self.stage.mount_root(run, &root)?;
            dev::stage(run, &envd, memory.machine.memory_mib, Some(&state.join("dev")))
        })?;

        let mut command = criu::command(&self.criu);
        command.args(["restore", "--restore-detached", "--restore-sibling", "--root", stage::ROOT]);
        command.args(["--manage-cgroups=ignore", "--empty-ns", "net", "--tcp-established", "--file-locks"]);
        command.args([
            "--external",
            &format!("mnt[dev]:{}", stage::DEV),
            "--external",
            &format!("mnt[envd]:{}", stage::ENVD),
        ]);
        command.args(["--work-dir", "/run", "--log-file", "log", "--pidfile", "pid", "--images-dir"]).arg(state);
        let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        ensure!(status.success(), "bare CRIU failed: {}", std::fs::read_to_string("/run/log").unwrap_or_default());
        Ok(BareGuest { process: Process::open(std::fs::read_to_string("/run/pid")?.trim().parse()?)?, parts, upper })
    }
}

impl BareGuest {
    pub fn dialer(&self) -> Result<Arc<dyn Dial>> {
        Ok(Arc::new(Dev::of(self.process.id().pid)?))
    }

    pub async fn kill(self) -> Result<()> {
        self.process.kill().await?;
        Ok(self.parts.remove(&self.upper)?)
    }
}

impl Drop for BareGuest {
    /// Nothing else knows of a bare guest, so an interrupted benchmark must not leave it running.
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.process, rustix::process::Signal::KILL);
    }
}
