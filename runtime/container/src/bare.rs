//! The benchmark's floor: CRIU restoring a snapshot by itself, with nothing of aenv around it.
//!
//! A bare guest gets its own files and `/dev`, which a restore cannot do without. It has no holder, link, cgroup, disk
//! of its own, record, identity or API.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use aenv_backend::{Manifest, Memory, PartId, Parts, Process, on_own_thread};
use aenv_block::BlockClient;
use aenv_guest::Dial;
use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::backend::Layout;
use crate::criu::Criu;
use crate::dev::{self, Dev};
use crate::idmap::IdMap;
use crate::lowers::Lowers;
use crate::record::{self, Detail};
use crate::stage::{self, Root, Stage};
use crate::start::external_mounts;
use crate::{files, size};

#[derive(Clone)]
pub struct BareCriu {
    criu: Criu,
    layout: Layout,
    stage: Stage,
    lower: Vec<PathBuf>,
    memory: Memory,
}

pub struct BareGuest {
    process: Process,
    parts: Parts,
    upper: PartId,
}

impl BareCriu {
    /// `directory`, `parts` and `block` are those of a running server that has started this snapshot before.
    pub async fn new(
        criu: Criu,
        directory: &Path,
        parts: Parts,
        block: BlockClient,
        helper: &[OsString],
        manifest: Manifest,
    ) -> Result<Self> {
        let layout = Layout(directory.to_owned());
        let lowers = Lowers::open(layout.lowers(), block, Arc::new(IdMap::new(helper)?))?;
        let disks: Vec<_> = manifest
            .sealed
            .iter()
            .chain(&manifest.own)
            .cloned()
            .collect();
        let lower = lowers.mount(&manifest, &disks, &parts).await?;
        let memory = manifest.memory.context("the snapshot has no memory")?;
        let stage = Stage {
            scratch: layout.scratch(),
            parts,
            criu_notes: Arc::default(),
        };
        let mut bare = Self {
            criu,
            layout,
            stage,
            lower,
            memory,
        };
        let prober = bare.clone();
        bare.stage.criu_notes = on_own_thread(move || prober.criu.probe_kernel(&prober.stage))
            .await?
            .into();
        Ok(bare)
    }

    pub async fn restore(&self) -> Result<BareGuest> {
        let bare = self.clone();
        on_own_thread(move || bare.restore_here()).await
    }

    /// Leaves the guest running. Its images go when it is killed.
    pub async fn dump(&self, guest: &BareGuest) -> Result<()> {
        let bare = self.clone();
        let pid = guest.process.id().pid;
        let images = guest.parts.path(&guest.upper).join("images");
        on_own_thread(move || {
            fs::create_dir(&images)?;
            bare.stage.enter(|_| Ok(()))?;
            let mounts = external_mounts("/dev", dev::GUEST_ENVD, [].into_iter()).into_iter();
            let mounts = mounts.chain(size::mounts_to_dump(pid));
            let mut command = bare.criu.command();
            command.args([
                "dump",
                "--leave-running",
                "--network-lock=skip",
                &format!("--tree={pid}"),
            ]);
            command
                .args(mounts.map(|mount| format!("--external=mnt[{}]:{}", mount.path, mount.key)));
            run(command, &images)
        })
        .await
    }

    fn restore_here(&self) -> Result<BareGuest> {
        let parts = self.stage.parts.clone();
        let memory = &self.memory;
        let state = parts.path(&memory.state);
        let envd = self
            .layout
            .envd(&record::read::<Detail>(&memory.detail)?.envd);
        let (upper, folder) = parts.create()?;
        ["fs", "work"]
            .iter()
            .try_for_each(|name| fs::create_dir(folder.join(name)))?;
        files::copy_status(&fs::metadata(&self.lower[0])?, &folder.join("fs"))?;
        let mount = open_tree(
            CWD,
            &folder,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?;
        let root = Root {
            lower: self.lower.clone(),
            upper: mount,
        };
        let mut mounts = external_mounts(stage::DEV, stage::ENVD, [].into_iter());
        self.stage.enter(|run| {
            stage::mount_root(run, &root)?;
            mounts.extend(size::stage_stand_ins(run)?);
            dev::stage(
                run,
                &envd,
                memory.machine.memory_mib,
                Some(&state.join("dev")),
            )
        })?;

        let mut command = self.criu.command();
        command.args([
            "restore",
            "--restore-detached",
            "--restore-sibling",
            "--root",
            stage::ROOT,
        ]);
        command.args(
            mounts
                .iter()
                .map(|mount| format!("--external=mnt[{}]:{}", mount.key, mount.path)),
        );
        command.args(["--pidfile", "pid"]);
        run(command, &state)?;
        Ok(BareGuest {
            process: Process::open(std::fs::read_to_string("/run/pid")?.trim().parse()?)?,
            parts,
            upper,
        })
    }
}

/// On a stage.
fn run(mut criu: Command, images: &Path) -> Result<()> {
    criu.args([
        "--manage-cgroups=ignore",
        "--empty-ns",
        "net",
        "--tcp-established",
        "--file-locks",
    ]);
    criu.args(["--work-dir", "/run", "--log-file", "log", "--images-dir"])
        .arg(images);
    let status = criu
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()?;
    ensure!(
        status.success(),
        "bare CRIU failed: {}",
        fs::read_to_string("/run/log").unwrap_or_default()
    );
    Ok(())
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
