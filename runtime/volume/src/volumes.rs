//! The directory of a home's volumes.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::VolumeId;
use axum::body::Body;
use axum::http::{Request, Response};
use parking_lot::Mutex;

use crate::image::{self, Image};
use crate::room::{self, Mounted};
use crate::{content, tree};

/// Holds what is not whole yet, and deleted volumes until they are gone. No id starts with a dot.
const STAGING: &str = ".staging";
const FILESYSTEMS: &str = ".filesystems";
/// By default a volume may take one part in this many of the home's disk.
const SHARE_OF_DISK: u64 = 4;
/// ext4 holds no larger file.
const MOST_MIB: u64 = 8 << 20;

/// The limit of new volumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VolumeSize {
    #[default]
    ShareOfDisk,
    /// Smaller ones grow to it.
    Mib(u64),
    /// Plain directories, as all those of aenv 0.1.0 are.
    Unlimited,
}

impl VolumeSize {
    pub const RANGE_MIB: std::ops::RangeInclusive<u64> = 16..=MOST_MIB;
}

/// A directory for each volume, in which files have the uids and gids that guests see. That of a volume with a limit is
/// a mount of its own filesystem, which is in a file beside it. Cheap to clone.
#[derive(Clone)]
pub struct Volumes {
    dir: Arc<Path>,
    staging: Arc<File>,
    size: VolumeSize,
    mounted: Arc<Mounted>,
    /// Held while a filesystem is mounted or unmounted.
    changing: Arc<Mutex<()>>,
}

impl Volumes {
    /// Makes `dir` if it is missing, and clears away what a crash left half done.
    pub fn open(dir: impl AsRef<Path>, size: VolumeSize) -> Result<Self> {
        let open = |dir: &Path| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(dir.join(STAGING))?;
            // Guests can make setuid programs here, so the host's users must not get in.
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            let staging = Arc::new(emptied(&dir.join(STAGING))?);
            let mounted = Arc::default();
            room::watch(dir.to_owned(), &mounted)?;
            Ok(Self {
                dir: dir.canonicalize()?.into(),
                staging,
                size,
                mounted,
                changing: Arc::default(),
            })
        };
        open(dir.as_ref())
            .map_err(|error| failure(&format!("opening {}", dir.as_ref().display()), &error))
    }

    /// One that cannot be mounted is tried again when it is used.
    pub async fn mount_all(&self) {
        let volumes = self.clone();
        let mount = move || {
            for error in volumes
                .with_images()?
                .iter()
                .filter_map(|volume| volumes.path(volume).err())
            {
                tracing::warn!("{error}");
            }
            Ok(())
        };
        let _ = blocking(mount).await;
    }

    /// With no guest left.
    pub async fn unmount_all(&self) -> Result<()> {
        let volumes = self.clone();
        let unmount = move || {
            let _changing = volumes.changing.lock();
            volumes
                .with_images()?
                .iter()
                .try_for_each(|volume| volumes.unmount(volume))
        };
        blocking(unmount)
            .await
            .map_err(|error| failure("unmounting volumes", &error))
    }

    /// Makes an empty volume in which any user may write. One that exists is left as it is.
    pub async fn create(&self, volume: &VolumeId) -> Result<()> {
        let volumes = self.clone();
        let id = volume.clone();
        let create = move || {
            let Image { file, shown, .. } = volumes.image(&id);
            if file.exists() || shown.exists() {
                return Ok(());
            }
            if let Some(mib) = volumes.new_size_mib()? {
                let scratch = volumes.dir.join(STAGING).join(tree::random_name());
                image::format(&file, mib, &scratch).and(fs::remove_dir_all(scratch))?;
                volumes
                    .mount(&id)
                    .inspect_err(|_| _ = volumes.remove(&id))?;
            } else {
                fs::create_dir(&shown)?;
                fs::set_permissions(&shown, Permissions::from_mode(0o777))?;
                File::open(shown)?.sync_all()?;
            }
            File::open(&volumes.dir)?.sync_all()
        };
        blocking(create)
            .await
            .map_err(|error| failure(&format!("creating volume {volume}"), &error))
    }

    /// Deletes a volume and its files. One that is already gone is no error.
    pub async fn delete(&self, volume: &VolumeId) -> Result<()> {
        let volumes = self.clone();
        let id = volume.clone();
        let deleted = blocking(move || volumes.remove(&id)).await;
        deleted.map_err(|error| failure(&format!("deleting volume {volume}"), &error))
    }

    /// Those with no file in them.
    pub async fn list_empty(&self) -> Result<Vec<VolumeId>> {
        let volumes = self.clone();
        let list = move || {
            let names = fs::read_dir(&volumes.dir)?.flatten();
            let ids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            let is_empty = |id: &VolumeId| {
                let files = volumes.path(id).ok().and_then(|it| fs::read_dir(it).ok());
                files.is_some_and(|mut files| files.next().is_none())
            };
            Ok(ids.filter(is_empty).collect())
        };
        blocking(list)
            .await
            .map_err(|error| failure("listing volumes", &error))
    }

    /// The file or the folder of the home that has its bytes.
    pub fn stored_at(&self, volume: &VolumeId) -> PathBuf {
        let Image { file, shown, .. } = self.image(volume);
        if file.exists() { file } else { shown }
    }

    /// The volume's directory on the host.
    pub fn path(&self, volume: &VolumeId) -> Result<PathBuf> {
        let Image {
            file,
            inside,
            shown,
        } = self.image(volume);
        if file.exists() {
            self.mount(volume)
                .map_err(|error| failure(&format!("mounting volume {volume}"), &error))?;
        } else if !shown.is_dir() || inside.exists() {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no volume {volume}"),
            ));
        }
        Ok(shown)
    }

    /// Serves E2B's volume content calls. The URI is `/file`, `/dir` or `/path` with its query.
    ///
    /// Only a volume that cannot be opened is an `Err`. Any other failure is a response, in E2B's form.
    pub async fn content(
        &self,
        volume: &VolumeId,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let path = self.path(volume)?;
        let image = self.mounted.lock().get(volume).cloned();
        let open = || match &image {
            // An upload is renamed into place, which works only within one mount.
            Some(image) => Ok((
                File::open(image.files())?,
                Arc::new(File::open(image.staging())?),
            )),
            None => Ok((File::open(&path)?, self.staging.clone())),
        };
        let (root, staging) =
            open().map_err(|error| failure(&format!("opening volume {volume}"), &error))?;
        Ok(content::serve(root, staging, 0, request).await)
    }

    fn image(&self, volume: &VolumeId) -> Image {
        let shown = self.dir.join(volume.as_str());
        let inside = self.dir.join(FILESYSTEMS).join(volume.as_str());
        Image {
            file: shown.with_extension(image::EXTENSION),
            inside,
            shown,
        }
    }

    fn with_images(&self) -> io::Result<Vec<VolumeId>> {
        let paths = fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path());
        let images = paths.filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == image::EXTENSION)
        });
        Ok(images
            .filter_map(|path| path.file_stem()?.to_str()?.parse().ok())
            .collect())
    }

    fn new_size_mib(&self) -> io::Result<Option<u64>> {
        Ok(match self.size {
            VolumeSize::ShareOfDisk => {
                let disk = rustix::fs::statvfs(&*self.dir)?;
                let share_mib = ((disk.f_blocks * disk.f_frsize) >> 20) / SHARE_OF_DISK;
                Some(share_mib.clamp(*VolumeSize::RANGE_MIB.start(), MOST_MIB))
            }
            VolumeSize::Mib(mib) => Some(mib),
            VolumeSize::Unlimited => None,
        })
    }

    fn mount(&self, volume: &VolumeId) -> io::Result<()> {
        let is_ready = || self.mounted.lock().contains_key(volume);
        if is_ready() {
            return Ok(());
        }
        let _changing = self.changing.lock();
        if is_ready() {
            return Ok(());
        }
        let image = self.image(volume);
        if !image.is_mounted() {
            image.mount(if let VolumeSize::Mib(mib) = self.size {
                mib
            } else {
                0
            })?;
        }
        // The last server may have died while the home was full.
        let _ = image.refuse_new_data(false);
        emptied(&image.staging())?;
        self.mounted.lock().insert(volume.clone(), Arc::new(image));
        Ok(())
    }

    fn unmount(&self, volume: &VolumeId) -> io::Result<()> {
        self.mounted.lock().remove(volume);
        self.image(volume).unmount()
    }

    fn remove(&self, volume: &VolumeId) -> io::Result<()> {
        let Image {
            file,
            inside,
            shown,
        } = self.image(volume);
        let has_image = file.exists() || inside.exists();
        let name = tree::random_name();
        let _changing = has_image.then(|| self.changing.lock());
        if has_image {
            self.unmount(volume)?;
        }
        match rustix::fs::renameat(
            rustix::fs::CWD,
            if has_image { file } else { shown },
            &self.staging,
            &name,
        ) {
            Err(rustix::io::Errno::NOENT) => Ok(()),
            moved => Ok(moved.and_then(|()| tree::remove_all(&self.staging, &name))?),
        }
    }
}

pub(crate) fn emptied(folder: &Path) -> io::Result<File> {
    let folder = File::open(folder)?;
    for name in tree::names_in(&folder)? {
        tree::remove_all(&folder, name?.as_c_str())?;
    }
    Ok(folder)
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub(crate) fn failure(doing: &str, error: &io::Error) -> Error {
    let kind = if error.kind() == io::ErrorKind::StorageFull {
        ErrorKind::Exhausted
    } else {
        ErrorKind::Internal
    };
    Error::new(kind, format!("{doing}: {error}"))
}
