//! A filesystem that the host mounts: the one that takes a container's writes, or a folder that a group's services share.
//!
//! It is an ext4 on a drive of the block server, as a microVM's disk is. So a capture seals the blocks that changed,
//! and each copy has the same inodes. The guest never sees the device: the host formats it, and only the host's kernel
//! writes its structures.

mod blank;
mod mounted;

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_block::{Attached, BlockClient, DiskKind, DiskSpec, LoopDevice, Transport};
use aenv_image::LayerId;
use anyhow::{Context, Result};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use self::blank::Blanks;
pub use self::blank::device_bytes;
pub use self::mounted::Disk;
use crate::Filesystem;

/// On a full home a disk's writes wait, and so does whoever ends the guest or unmounts it. Past this they are dropped.
const WRITING_OUT: Duration = Duration::from_secs(1);

pub struct Disks {
    block: BlockClient,
    /// Begins the names of its drives.
    prefix: &'static str,
    blanks: Arc<Blanks>,
    /// The drives of guests that an earlier server started.
    adopted: Mutex<HashSet<String>>,
}

impl Disks {
    pub fn open(directory: PathBuf, block: BlockClient, prefix: &'static str) -> Result<Self> {
        Ok(Self {
            block,
            prefix,
            blanks: Arc::new(Blanks::open(directory)?),
            adopted: Mutex::default(),
        })
    }

    /// A writable copy of that filesystem, or an empty one if it has no layers. Give it back to [`Self::destroy`].
    pub async fn create(&self, content: &Filesystem) -> Result<Disk> {
        let name = format!("{}{:016x}", self.prefix, rand::random::<u64>());
        let size = device_bytes(content.mib);
        let kind = DiskKind::Drive { quota: None };
        let spec = DiskSpec {
            name: name.clone(),
            layers: content.layers.clone(),
            size,
            kind,
        };
        let made = async {
            let drive = self.block.attach(spec).await?;
            let blanks = self.blanks.clone();
            let mib = content.mib;
            spawn_blocking(move || mount(drive, &blanks, mib)).await?
        };
        let made = made.await;
        if made.is_err() {
            let _ = self.block.detach(&name).await;
        }
        made
    }

    /// Finds the disk of a running guest, and the layers that have been sealed of it.
    pub async fn adopt(
        &self,
        device: &Path,
        drive: Option<&String>,
    ) -> Result<(Disk, Vec<LayerId>)> {
        let layers = match drive {
            Some(drive) => {
                self.block
                    .get(drive)
                    .await
                    .context("its disk is gone")?
                    .spec
                    .layers
            }
            None => Vec::new(),
        };
        let disk = Disk::mount(device.to_owned(), drive.cloned())?;
        disk.refuse_new_data(false)?;
        self.adopted.lock().extend(drive.cloned());
        Ok((disk, layers))
    }

    /// Only after [`Disk::write_back`]. Gives all the disk's layers.
    pub async fn seal(&self, drive: &str) -> Result<Vec<LayerId>> {
        Ok(self.block.seal(drive).await?)
    }

    /// Lets go of a disk once `end_guest` has ended whatever uses it.
    pub async fn destroy(
        &self,
        disk: Arc<Disk>,
        end_guest: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let drive = disk.drive().map(str::to_owned);
        let detach = async || match &drive {
            Some(drive) => self.block.detach(drive).await,
            None => Ok(()),
        };
        let unmount = async {
            let ended = end_guest.await;
            spawn_blocking(move || disk.discard()).await?;
            ended
        };
        let mut unmount = std::pin::pin!(unmount.fuse());
        match tokio::time::timeout(WRITING_OUT, &mut unmount).await {
            Ok(ended) => ended.and(detach().await.map_err(Into::into)),
            Err(_) => {
                let detached = detach().await;
                unmount.await.and(detached.map_err(Into::into))
            }
        }
    }

    /// At start-up: drops the drives that no guest was adopted with.
    pub async fn sweep(&self) -> Result<()> {
        let adopted = std::mem::take(&mut *self.adopted.lock());
        for name in self
            .block
            .list()
            .await?
            .into_iter()
            .map(|disk| disk.spec.name)
        {
            if name.starts_with(self.prefix) && !adopted.contains(&name) {
                self.block.detach(&name).await?;
            }
        }
        Ok(())
    }
}

/// A loop device clears itself when the guest and the server have let go, however they ended.
fn mount(drive: Attached, blanks: &Blanks, mib: u64) -> Result<Disk> {
    let file = File::options().read(true).write(true).open(&drive.path)?;
    if drive.spec.layers.is_empty() {
        blanks.write(mib, &file)?;
    }
    let over = (drive.transport == Transport::Fuse)
        .then(|| LoopDevice::writable(&file))
        .transpose()?;
    let device = over
        .as_ref()
        .map_or(drive.path, |over| over.path().to_owned());
    // Some kernels refuse to mount a device that is open for writing.
    let _attached = File::open(&device)?;
    drop((file, over));
    let disk = Disk::mount(device, Some(drive.spec.name))?;
    disk.prepare().map(|()| disk)
}
