//! Each image is mounted read-only once, for all the containers that stand on it.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use aenv_backend::on_own_thread;
use aenv_block::{BlockClient, DiskKind, DiskSpec};
use aenv_image::{FILESYSTEM_BYTES, LayerId};
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags};

use crate::idmap::IdMap;
use crate::stage::attach;

pub struct ImageMounts {
    directory: PathBuf,
    block: BlockClient,
    changing: tokio::sync::Mutex<()>,
}

impl ImageMounts {
    pub fn open(directory: PathBuf, block: BlockClient) -> Result<Self> {
        fs::create_dir_all(&directory)?;
        Ok(Self { directory, block, changing: tokio::sync::Mutex::new(()) })
    }

    pub async fn mount(&self, layers: &[LayerId], idmap: &std::sync::Arc<IdMap>) -> Result<PathBuf> {
        let target = mount_point(&self.directory, layers)?;
        if is_mounted(&target) {
            return Ok(target);
        }
        let _changing = self.changing.lock().await;
        if is_mounted(&target) {
            return Ok(target);
        }
        // The directory comes first: it is the record that a disk may be attached.
        fs::create_dir_all(&target)?;
        let name = disk_name(&target);
        let spec = DiskSpec { name, layers: layers.to_vec(), size: FILESYSTEM_BYTES, kind: DiskKind::Image };
        let (device, idmap) = (self.block.attach(spec).await?.path, idmap.clone());
        on_own_thread(move || {
            let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_set_string(&context, "source", &device)?;
            mount::fsconfig_set_flag(&context, "ro")?;
            mount::fsconfig_create(&context)?;
            let tree = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
            idmap.shift(tree.as_fd())?;
            attach(&tree, &target)?;
            Ok(target)
        })
        .await
        .context("mounting the image")
    }

    /// Unmounts the images whose top layer `chosen` picks.
    pub async fn unmount(&self, chosen: impl Fn(&str) -> bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if !chosen(&entry.file_name().to_string_lossy()) {
                continue;
            }
            let target = entry.path();
            let name = disk_name(&target);
            if is_mounted(&target) {
                let target = target.clone();
                on_own_thread(move || Ok(mount::unmount(&target, UnmountFlags::DETACH)?)).await?;
            }
            self.block.detach(&name).await?;
            fs::remove_dir(&target)?;
        }
        Ok(())
    }
}

/// An image layer's id stands for the whole chain below it.
pub fn mount_point(directory: &Path, layers: &[LayerId]) -> Result<PathBuf> {
    Ok(directory.join(layers.last().context("the snapshot has no image")?.as_str()))
}

fn disk_name(mount_point: &Path) -> String {
    format!("container-{}", mount_point.file_name().unwrap_or_default().to_string_lossy())
}

fn is_mounted(path: &Path) -> bool {
    let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
