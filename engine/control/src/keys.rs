//! API keys. The catalog keeps only hashes; the administrator's key is a file that only its owner can read.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_model::{Principal, Project};
use chrono::{DateTime, Utc};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::tasks::Tasks;
use crate::{Catalog, Config, Error, Result, random_hex};

pub const ADMIN_KEY_ID: &str = "admin";
const ADMIN_KEY_FILE: &str = "api-key";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyInfo {
    pub id: String,
    /// Absent for the administrator's.
    pub project: Option<Project>,
    pub created_at: DateTime<Utc>,
    sha256: String,
}

impl KeyInfo {
    fn new(id: String, project: Option<Project>, key: &str) -> Self {
        Self {
            id,
            project,
            created_at: Utc::now(),
            sha256: hash(key),
        }
    }

    /// Who presents `key`, if it is one of `known`.
    pub fn authenticate(known: &[Self], key: &str) -> Option<Principal> {
        let presented = hash(key);
        let key = known
            .iter()
            .find(|known| same_secret(&known.sha256, &presented))?;
        Some(
            key.project
                .clone()
                .map_or(Principal::Admin, Principal::Project),
        )
    }
}

pub struct Keys {
    home: PathBuf,
    catalog: Catalog,
    tasks: Tasks,
    known: RwLock<Vec<KeyInfo>>,
    writing: tokio::sync::Mutex<()>,
}

impl Keys {
    pub(crate) async fn load(config: &Config, catalog: Catalog, tasks: Tasks) -> Result<Arc<Self>> {
        let path = config.home.join(ADMIN_KEY_FILE);
        let stored = match fs::read_to_string(&path) {
            Ok(text) => Some(text.trim().to_owned()).filter(|key| !key.is_empty()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => {
                return Err(Error::internal(format!(
                    "cannot read {}: {error}",
                    path.display()
                )));
            }
        };
        let given = config.api_key.clone().filter(|key| !key.is_empty());
        let key = given.or_else(|| stored.clone()).unwrap_or_else(generate);
        if stored.as_ref() != Some(&key) {
            write_admin_key(&config.home, &key)?;
        }
        let mut admin = KeyInfo::new(ADMIN_KEY_ID.into(), None, &key);
        if let Ok(written) = fs::metadata(&path).and_then(|metadata| metadata.modified()) {
            admin.created_at = written.into();
        }
        let others = catalog.load("SELECT id, record FROM api_keys").await?;
        let known = std::iter::once(admin)
            .chain(others.into_iter().map(|(_, key)| key))
            .collect();
        Ok(Arc::new(Self {
            home: config.home.clone(),
            catalog,
            tasks,
            known: RwLock::new(known),
            writing: Default::default(),
        }))
    }

    pub fn authenticate(&self, key: &str) -> Option<Principal> {
        KeyInfo::authenticate(&self.known.read(), key)
    }

    pub fn list(&self) -> Vec<KeyInfo> {
        let mut keys = self.known.read().clone();
        keys.sort_by_key(|key| key.created_at);
        keys
    }

    /// The key itself is returned only here.
    pub async fn create(self: &Arc<Self>, project: Project) -> Result<(KeyInfo, String)> {
        let this = self.clone();
        self.tasks
            .finish(async move { this.issue(random_hex::<6>(), Some(project)).await })
            .await
    }

    /// Replaces a key. The old one stops working at once.
    pub async fn rotate(self: &Arc<Self>, id: &str) -> Result<(KeyInfo, String)> {
        let this = self.clone();
        let id = id.to_owned();
        let rotate = async move {
            let _writing = this.writing.lock().await;
            let project = this.key(&id)?.project;
            this.issue(id, project).await
        };
        self.tasks.finish(rotate).await
    }

    pub async fn revoke(self: &Arc<Self>, id: &str) -> Result<()> {
        let this = self.clone();
        let id = id.to_owned();
        let revoke = async move {
            let _writing = this.writing.lock().await;
            if this.key(&id)?.project.is_none() {
                return Err(Error::invalid(
                    "the administrator's key cannot be revoked: rotate it instead",
                ));
            }
            this.catalog
                .delete("DELETE FROM api_keys WHERE id = $1", &id)
                .await?;
            this.known.write().retain(|key| key.id != id);
            this.catalog.sync().await
        };
        self.tasks.finish(revoke).await
    }

    fn key(&self, id: &str) -> Result<KeyInfo> {
        let key = self.known.read().iter().find(|key| key.id == id).cloned();
        key.ok_or_else(|| Error::not_found("no key has that id"))
    }

    async fn issue(&self, id: String, project: Option<Project>) -> Result<(KeyInfo, String)> {
        const SAVE: &str =
            "INSERT INTO api_keys VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET record = $2";
        let key = generate();
        let info = KeyInfo::new(id, project, &key);
        match info.project {
            Some(_) => self.catalog.save(SAVE, &info.id, &info).await?,
            None => write_admin_key(&self.home, &key)?,
        }
        self.catalog.sync().await?;
        let mut known = self.known.write();
        known.retain(|known| known.id != info.id);
        known.push(info.clone());
        Ok((info, key))
    }
}

/// Compares in a time that does not depend on where two secrets differ.
pub fn same_secret(left: &str, right: &str) -> bool {
    left.as_bytes().ct_eq(right.as_bytes()).into()
}

/// Older E2B SDKs accept only this shape.
fn generate() -> String {
    format!("e2b_{}", random_hex::<20>())
}

fn hash(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

fn write_admin_key(home: &Path, key: &str) -> Result<()> {
    let path = home.join(ADMIN_KEY_FILE);
    let draft = path.with_extension(random_hex::<4>());
    let write = || {
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        writeln!(file, "{key}")?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        fs::File::open(home)?.sync_all()
    };
    write().map_err(|error| Error::internal(format!("cannot write {}: {error}", path.display())))
}
