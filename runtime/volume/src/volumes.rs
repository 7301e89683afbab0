//! The directory of a home's volumes.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_node_api::{Error, ErrorKind, Result, VolumeId};
use axum::body::Body;
use axum::http::{Request, Response};

use crate::{content, tree};

/// Holds uploads until they are whole, and deleted volumes until they are gone. No id starts with a dot.
const STAGING: &str = ".staging";

/// One directory for each volume, in which files have the uids and gids that guests see. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Volumes {
    dir: Arc<Path>,
    staging: Arc<File>,
}

impl Volumes {
    /// Makes `dir` if it is missing, and clears away what a crash left half done.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let open = |dir: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(dir.join(STAGING))?;
            // Guests can make setuid programs here, so the host's users must not get in.
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            let staging = File::open(dir.join(STAGING))?;
            for name in tree::names_in(&staging)? {
                tree::remove_all(&staging, name?.as_c_str())?;
            }
            Ok(Self { dir: dir.canonicalize()?.into(), staging: Arc::new(staging) })
        };
        open(dir.as_ref()).map_err(|error| failure(&format!("opening {}", dir.as_ref().display()), &error))
    }

    /// Makes an empty volume in which any user may write. One that exists is left as it is.
    pub async fn create(&self, volume: &VolumeId) -> Result<()> {
        let (dir, path) = (self.dir.clone(), self.dir.join(volume.as_str()));
        let create = move || {
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
                created => created?,
            }
            fs::set_permissions(&path, Permissions::from_mode(0o777))?;
            [&path, &*dir].into_iter().try_for_each(|path| File::open(path)?.sync_all())
        };
        blocking(create).await.map_err(|error| failure(&format!("creating volume {volume}"), &error))
    }

    /// Deletes a volume and its files. One that is already gone is no error.
    pub async fn delete(&self, volume: &VolumeId) -> Result<()> {
        let (staging, path) = (self.staging.clone(), self.dir.join(volume.as_str()));
        let delete = move || {
            let name = tree::random_name();
            match rustix::fs::renameat(rustix::fs::CWD, path, &staging, &name) {
                Err(rustix::io::Errno::NOENT) => Ok(()),
                moved => Ok(moved.and_then(|()| tree::remove_all(staging, &name))?),
            }
        };
        blocking(delete).await.map_err(|error| failure(&format!("deleting volume {volume}"), &error))
    }

    /// The volume's directory on the host.
    pub fn path(&self, volume: &VolumeId) -> Result<PathBuf> {
        let path = self.dir.join(volume.as_str());
        if path.is_dir() {
            Ok(path)
        } else {
            Err(Error::new(ErrorKind::NotFound, format!("there is no volume {volume}")))
        }
    }

    /// Serves E2B's volume content calls. The URI is `/file`, `/dir` or `/path` with its query.
    ///
    /// Only a volume that cannot be opened is an `Err`. Any other failure is a response, in E2B's form.
    pub async fn content(&self, volume: &VolumeId, request: Request<Body>) -> Result<Response<Body>> {
        let root =
            File::open(self.path(volume)?).map_err(|error| failure(&format!("opening volume {volume}"), &error))?;
        Ok(content::serve(root, self.staging.clone(), request).await)
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn failure(doing: &str, error: &io::Error) -> Error {
    let kind = if error.kind() == io::ErrorKind::StorageFull { ErrorKind::Exhausted } else { ErrorKind::Internal };
    Error::new(kind, format!("{doing}: {error}"))
}
