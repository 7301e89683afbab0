//! Volumes on a filesystem that all the nodes of a cluster have mounted. Each is a plain directory.
//!
//! Such filesystems seldom have idmapped mounts, so containers' files are stored with the ids that the host sees.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_model::{BackendKind, Result};
use aenv_node_api::VolumeId;
use axum::body::Body;
use axum::http::{Request, Response};

use crate::volumes::{blocking, emptied, failure};
use crate::{content, nfs, tree};

/// Random bytes, which sign microVMs' file handles on every node.
pub(crate) const KEY: &str = ".key";
/// Has a folder for each node, for its uploads and its deleted volumes. No id starts with a dot.
const STAGING: &str = ".staging";

/// Cheap to clone.
#[derive(Clone)]
pub struct SharedVolumes {
    dir: Arc<Path>,
    staging: Arc<File>,
    first_id: u32,
    /// Equal on nodes that see the same files.
    pub identity: String,
}

impl SharedVolumes {
    /// `first_id` is what a guest's root is stored as.
    pub fn open(top: &Path, node: &str, backend: BackendKind, first_id: u32) -> Result<Self> {
        let open = || {
            // It is not made, since that would hide a filesystem which is not mounted.
            let dir = top.canonicalize()?.join(backend.to_string());
            let staging = dir.join(STAGING).join(node);
            // Guests can make setuid programs here, so the hosts' users must not get in.
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&staging)?;
            if fs::metadata(&staging)?.uid() != 0 {
                return Err(io::Error::other(
                    "root is not root there: export it with no_root_squash",
                ));
            }
            let emptied = emptied(&staging)?;
            let key = agree_on_key(&dir.join(KEY), &staging.join(KEY))?;
            Ok(Self {
                dir: dir.into(),
                staging: Arc::new(emptied),
                first_id,
                identity: format!("{:016x}", u64::from_be_bytes(nfs::digest(&[&key]))),
            })
        };
        open().map_err(|error| failure(&format!("--volumes-dir {}", top.display()), &error))
    }

    /// Absent unless the volume is one of these.
    pub fn path(&self, volume: &VolumeId) -> Option<PathBuf> {
        Some(self.dir.join(volume.as_str())).filter(|path| path.is_dir())
    }

    pub fn is_shifted(&self) -> bool {
        self.first_id != 0
    }

    /// Makes an empty volume in which any user may write. One that exists is left as it is.
    pub async fn create(&self, volume: &VolumeId) -> Result<()> {
        let path = self.dir.join(volume.as_str());
        let owner = Some(self.first_id);
        let create = move || {
            if path.exists() {
                return Ok(());
            }
            fs::create_dir(&path)?;
            std::os::unix::fs::chown(&path, owner, owner)?;
            fs::set_permissions(&path, Permissions::from_mode(0o777))?;
            File::open(path.with_file_name(""))?.sync_all()
        };
        let created = blocking(create).await;
        created.map_err(|error| failure(&format!("creating volume {volume}"), &error))
    }

    /// One that is already gone is no error.
    pub async fn delete(&self, volume: &VolumeId) -> Result<()> {
        let path = self.dir.join(volume.as_str());
        let staging = self.staging.clone();
        let delete = move || {
            let name = tree::random_name();
            match rustix::fs::renameat(rustix::fs::CWD, path, &staging, &name) {
                Err(rustix::io::Errno::NOENT) => Ok(()),
                moved => Ok(moved.and_then(|()| tree::remove_all(&staging, &name))?),
            }
        };
        let deleted = blocking(delete).await;
        deleted.map_err(|error| failure(&format!("deleting volume {volume}"), &error))
    }

    /// Those with no file in them.
    pub async fn list_empty(&self) -> Result<Vec<VolumeId>> {
        let dir = self.dir.clone();
        let list = move || {
            let is_empty = |entry: &fs::DirEntry| {
                fs::read_dir(entry.path()).is_ok_and(|mut files| files.next().is_none())
            };
            let empty = fs::read_dir(dir)?.flatten().filter(is_empty);
            Ok(Vec::from_iter(
                empty.filter_map(|it| it.file_name().to_str()?.parse().ok()),
            ))
        };
        let listed = blocking(list).await;
        listed.map_err(|error| failure("listing volumes", &error))
    }

    /// As [`Volumes::content`](crate::Volumes::content).
    pub async fn content(
        &self,
        volume: &VolumeId,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let root = File::open(self.dir.join(volume.as_str()));
        let root = root.map_err(|error| failure(&format!("opening volume {volume}"), &error))?;
        Ok(content::serve(root, self.staging.clone(), self.first_id, request).await)
    }
}

/// A link never replaces a file, so of nodes that start together the first one's key stands.
fn agree_on_key(path: &Path, draft: &Path) -> io::Result<Vec<u8>> {
    if !path.exists() {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(draft)?;
        file.write_all(&rand::random::<[u8; 32]>())?;
        file.sync_all()?;
        match fs::hard_link(draft, path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => fs::remove_file(draft)?,
        }
    }
    fs::read(path)
}
