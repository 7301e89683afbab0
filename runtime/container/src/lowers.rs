//! The read-only filesystems under containers: images, and the disks of templates' steps. Each is mounted once, so all
//! who stand on it share its page cache.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_backend::disk::device_bytes;
use aenv_backend::{Filesystem, Manifest, Parts, on_own_thread};
use aenv_block::{BlockClient, DiskKind, DiskSpec};
use aenv_image::{FILESYSTEM_BYTES, LayerId};
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags};

use crate::idmap::IdMap;
use crate::stage::attach;

pub struct Lowers {
    directory: PathBuf,
    block: BlockClient,
    idmap: Arc<IdMap>,
    changing: tokio::sync::Mutex<()>,
}

impl Lowers {
    pub fn open(directory: PathBuf, block: BlockClient, idmap: Arc<IdMap>) -> Result<Self> {
        fs::create_dir_all(&directory)?;
        Ok(Self {
            directory,
            block,
            idmap,
            changing: tokio::sync::Mutex::new(()),
        })
    }

    /// Gives overlayfs's lower directories for a manifest's image and files, with these disks on top. Lowest first.
    pub async fn mount(
        &self,
        manifest: &Manifest,
        sealed: &[Filesystem],
        parts: &Parts,
    ) -> Result<Vec<PathBuf>> {
        let image = self
            .mount_once(&manifest.disk, FILESYSTEM_BYTES, Some(self.idmap.clone()))
            .await;
        let mut lower = vec![image.context("mounting the image")?];
        lower.extend(
            manifest
                .files
                .iter()
                .map(|part| parts.path(part).join("fs")),
        );
        for disk in sealed {
            let mounted = self
                .mount_once(&disk.layers, device_bytes(disk.mib), None)
                .await;
            lower.push(mounted.context("mounting the template's files")?.join("fs"));
        }
        Ok(lower)
    }

    /// An image has guests' ids, and needs the map. A guest's disk was written with the host's.
    async fn mount_once(
        &self,
        layers: &[LayerId],
        size: u64,
        idmap: Option<Arc<IdMap>>,
    ) -> Result<PathBuf> {
        // A layer is the top of only one stack.
        let target = self
            .directory
            .join(layers.last().context("it has no layers")?.as_str());
        if is_mounted(&target) {
            return Ok(target);
        }
        let _changing = self.changing.lock().await;
        if is_mounted(&target) {
            return Ok(target);
        }
        // The directory comes first: it is the record that a disk may be attached.
        fs::create_dir_all(&target)?;
        let spec = DiskSpec {
            name: disk_name(&target),
            layers: layers.to_vec(),
            size,
            kind: DiskKind::Image,
        };
        let device = self.block.attach(spec).await?.path;
        on_own_thread(move || {
            let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_set_string(&context, "source", &device)?;
            mount::fsconfig_set_flag(&context, "ro")?;
            if idmap.is_none() {
                // It was sealed while it was mounted, with an empty journal.
                mount::fsconfig_set_flag(&context, "noload")?;
            }
            mount::fsconfig_create(&context)?;
            let tree = mount::fsmount(
                &context,
                FsMountFlags::FSMOUNT_CLOEXEC,
                MountAttrFlags::MOUNT_ATTR_RDONLY,
            )?;
            idmap.map(|idmap| idmap.shift(tree.as_fd())).transpose()?;
            attach(&tree, &target)?;
            Ok(target)
        })
        .await
    }

    /// Unmounts those whose top layer `chosen` picks.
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

fn disk_name(mount_point: &Path) -> String {
    format!(
        "container-{}",
        mount_point
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
    )
}

fn is_mounted(path: &Path) -> bool {
    let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
