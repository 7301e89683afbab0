//! The benchmark's floor: Firecracker restoring a snapshot with nothing of aenv around it.
//!
//! A bare guest gets a drive of its own and the shared memory file, which a restore cannot do without. It has no jail,
//! link, cgroup, record, identity or API.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_backend::{Manifest, Parts};
use aenv_block::{BlockClient, DiskKind, DiskSpec};
use aenv_guest::Dial;
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::api::Api;
use crate::jail::{Jail, file};
use crate::stored::{self, Detail};
use crate::vsock::Vsock;
use crate::{programs, start};

pub struct BareFirecracker {
    block: BlockClient,
    disk: DiskSpec,
    memory: PathBuf,
    snapshot: PathBuf,
}

pub struct BareGuest {
    jail: Arc<Jail>,
    block: BlockClient,
    drive: String,
    _folder: TempDir,
}

impl BareFirecracker {
    /// `block` and `parts` are those of a running server.
    pub async fn new(block: BlockClient, parts: &Parts, manifest: &Manifest) -> Result<Self> {
        let memory = manifest
            .memory
            .as_ref()
            .context("the snapshot has no memory")?;
        let size = stored::read::<Detail>(&memory.detail)?.platform.drive_bytes;
        let kind = DiskKind::Drive { quota: None };
        Ok(Self {
            disk: DiskSpec {
                name: String::new(),
                layers: manifest.disk.clone(),
                size,
                kind,
            },
            memory: block.attach(start::memory_file(memory)?).await?.path,
            snapshot: parts.path(&memory.state),
            block,
        })
    }

    pub async fn restore(&self) -> Result<BareGuest> {
        let folder = tempfile::tempdir()?;
        let drive = start::new_drive_name(&SandboxId::random());
        let attached = self
            .block
            .attach(DiskSpec {
                name: drive.clone(),
                ..self.disk.clone()
            })
            .await?;
        symlink(attached.path, folder.path().join(file::DRIVE))?;
        symlink(&self.memory, folder.path().join(file::MEMORY))?;
        symlink(
            self.snapshot.join(file::STATE),
            folder.path().join(file::STATE),
        )?;
        let jail = Arc::new(
            Jail::unconfined(&self.snapshot.join(programs::FIRECRACKER), folder.path()).await?,
        );
        let guest = BareGuest {
            jail,
            block: self.block.clone(),
            drive,
            _folder: folder,
        };
        // As root, Firecracker makes the tap itself.
        Api(&guest.jail).load("tap0").await.map(|()| guest)
    }
}

impl BareGuest {
    pub fn dialer(&self) -> Arc<dyn Dial> {
        Arc::new(Vsock(self.jail.clone()))
    }

    pub async fn kill(self) -> Result<()> {
        self.jail.process.kill().await?;
        Ok(self.block.detach(&self.drive).await?)
    }
}

impl Drop for BareGuest {
    /// Nothing else knows of a bare guest, so an interrupted benchmark must not leave it running.
    fn drop(&mut self) {
        let _ =
            rustix::process::pidfd_send_signal(&self.jail.process, rustix::process::Signal::KILL);
    }
}
