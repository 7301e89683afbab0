//! The folders that a group's services share. Each is a filesystem of its own, captured as blocks, so that its files keep
//! their inodes in every copy of the group.

use std::collections::HashSet;
use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_backend::disk::{Disk, Disks};
use aenv_backend::layers::{self, Merged};
use aenv_backend::{Filesystem, StoredShare, VolumeMount};
use aenv_block::BlockClient;
use aenv_image::{LayerId, LayerStore};
use aenv_model::Service;
use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, UnmountFlags, move_mount, unmount};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

pub struct Shares {
    disks: Disks,
    store: LayerStore,
    mount_points: PathBuf,
    adopted: Mutex<HashSet<PathBuf>>,
}

/// One running group's copy of a share. Give it back to [`Shares::destroy`].
pub struct SharedFolder {
    /// With all the layers that have been sealed of it.
    stored: StoredShare,
    merged: Option<Merged>,
    record: ShareRecord,
    mount_point: PathBuf,
    disk: Arc<Disk>,
}

/// What a restarted server needs, to adopt one.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShareRecord {
    device: PathBuf,
    drive: String,
}

impl Shares {
    pub fn open(directory: PathBuf, block: BlockClient, store: LayerStore) -> Result<Self> {
        let mount_points = directory.join("mounts");
        fs::create_dir_all(&mount_points)?;
        Ok(Self {
            disks: Disks::open(directory, block, "share-")?,
            store,
            mount_points,
            adopted: Mutex::default(),
        })
    }

    pub async fn create(&self, stored: &StoredShare) -> Result<SharedFolder> {
        let disk = self.disks.create(&stored.content).await?;
        self.attach(stored.clone(), disk).await
    }

    pub async fn adopt(&self, origin: &StoredShare, record: &ShareRecord) -> Result<SharedFolder> {
        let (disk, layers) = self
            .disks
            .adopt(&record.device, Some(&record.drive))
            .await?;
        let mut stored = origin.clone();
        stored.content.layers = layers;
        let folder = self.attach(stored, disk).await?;
        self.adopted.lock().insert(folder.mount_point.clone());
        Ok(folder)
    }

    async fn attach(&self, stored: StoredShare, disk: Disk) -> Result<SharedFolder> {
        let record = ShareRecord {
            device: disk.device().to_owned(),
            drive: disk.drive().context("a share has no drive")?.to_owned(),
        };
        let folder = SharedFolder {
            stored,
            merged: None,
            mount_point: self.mount_points.join(&record.drive),
            record,
            disk: Arc::new(disk),
        };
        let target = folder.mount_point.clone();
        let mounted = folder.on_disk(move |disk| {
            remove_mount_point(&target)?;
            fs::create_dir(&target)?;
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            Ok(move_mount(disk.as_fd(), "", CWD, &target, flags)?)
        });
        match mounted.await {
            Ok(()) => Ok(folder),
            Err(error) => {
                let _ = self.destroy(folder).await;
                Err(error)
            }
        }
    }

    /// Only while every guest that has it stands still.
    pub async fn seal(&self, folder: &mut SharedFolder) -> Result<()> {
        folder.on_disk(Disk::write_back).await?;
        folder.stored.content.layers = self.disks.seal(&folder.record.drive).await?;
        Ok(())
    }

    /// What the last seal saved.
    pub async fn for_snapshot(&self, folder: &mut SharedFolder) -> StoredShare {
        let Filesystem { layers, mib } = &folder.stored.content;
        let layers = layers::for_snapshot(&self.store, layers, &mut folder.merged).await;
        StoredShare {
            content: Filesystem { layers, mib: *mib },
            ..folder.stored.clone()
        }
    }

    pub async fn destroy(&self, folder: SharedFolder) -> Result<()> {
        let mount_point = folder.mount_point;
        let unmount = async { spawn_blocking(move || remove_mount_point(&mount_point)).await? };
        self.disks.destroy(folder.disk, unmount).await
    }

    /// At start-up, once no guest is left but those that were adopted.
    pub async fn sweep(&self) -> Result<()> {
        let adopted = std::mem::take(&mut *self.adopted.lock());
        for entry in fs::read_dir(&self.mount_points)? {
            let mount_point = entry?.path();
            if !adopted.contains(&mount_point) {
                spawn_blocking(move || remove_mount_point(&mount_point)).await??;
            }
        }
        self.disks.sweep().await
    }
}

fn remove_mount_point(path: &Path) -> Result<()> {
    // It may be only a folder, or nothing.
    let _ = unmount(path, UnmountFlags::DETACH);
    match fs::remove_dir(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

impl SharedFolder {
    pub fn name(&self) -> &str {
        &self.stored.name
    }

    pub fn drive(&self) -> &str {
        &self.record.drive
    }

    pub fn record(&self) -> ShareRecord {
        self.record.clone()
    }

    pub fn layers(&self) -> impl Iterator<Item = &LayerId> {
        let merged = self.merged.iter().flat_map(|merged| &merged.layers);
        self.stored.content.layers.iter().chain(merged)
    }

    pub async fn write_out(&self) -> Result<()> {
        self.on_disk(Disk::write_out).await
    }

    async fn on_disk(&self, work: impl FnOnce(&Disk) -> Result<()> + Send + 'static) -> Result<()> {
        let disk = self.disk.clone();
        spawn_blocking(move || work(&disk)).await?
    }
}

/// Those of the folders that a service has.
pub fn mounts_of(service: &Service, folders: &[SharedFolder]) -> Vec<VolumeMount> {
    let mount = |share: &aenv_model::Share| {
        let folder = folders.iter().find(|folder| folder.name() == share.name)?;
        Some(VolumeMount {
            volume: folder.stored.volume.clone(),
            directory: folder.mount_point.join("fs"),
            path: share.path.clone(),
            is_share: true,
            is_shifted: false,
        })
    };
    service.shares.iter().filter_map(mount).collect()
}
