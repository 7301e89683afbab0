//! API keys. The catalog keeps only hashes; the administrator's key is a file that only its owner can read.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use chrono::{DateTime, Utc};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sqlx::AnyPool;
use subtle::ConstantTimeEq;

use crate::{Config, Control, Error, Project, Result, catalog, random_hex};

pub const ADMIN_KEY_ID: &str = "admin";
const ADMIN_KEY_FILE: &str = "api-key";

/// Whose key a request carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    Admin,
    Project(String),
}

impl Principal {
    pub fn may_act_in(&self, project: Project<'_>) -> bool {
        match self {
            Self::Admin => true,
            Self::Project(own) => Project::of(own).covers(project),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyInfo {
    pub id: String,
    /// Absent for the administrator's.
    pub project: Option<String>,
    pub created_at: DateTime<Utc>,
    sha256: String,
}

impl KeyInfo {
    fn new(id: String, project: Option<String>, key: &str) -> Self {
        Self { id, project, created_at: Utc::now(), sha256: hash(key) }
    }

    /// Who presents `key`, if it is one of `known`.
    pub fn authenticate(known: &[Self], key: &str) -> Option<Principal> {
        let presented = hash(key);
        let key = known.iter().find(|known| same_secret(&known.sha256, &presented))?;
        Some(key.project.clone().map_or(Principal::Admin, Principal::Project))
    }
}

pub(crate) struct Keys {
    known: RwLock<Vec<KeyInfo>>,
    writing: tokio::sync::Mutex<()>,
}

impl Keys {
    pub(crate) async fn load(database: &AnyPool, config: &Config) -> Result<Self> {
        let path = config.home.join(ADMIN_KEY_FILE);
        let stored = match fs::read_to_string(&path) {
            Ok(text) => Some(text.trim().to_owned()).filter(|key| !key.is_empty()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(Error::internal(format!("cannot read {}: {error}", path.display()))),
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
        let others = catalog::load(database, "SELECT id, record FROM api_keys").await?;
        let known = std::iter::once(admin).chain(others.into_iter().map(|(_, key)| key)).collect();
        Ok(Self { known: RwLock::new(known), writing: Default::default() })
    }
}

impl Control {
    pub fn authenticate(&self, key: &str) -> Option<Principal> {
        KeyInfo::authenticate(&self.inner.keys.known.read(), key)
    }

    pub fn keys(&self) -> Vec<KeyInfo> {
        let mut keys = self.inner.keys.known.read().clone();
        keys.sort_by_key(|key| key.created_at);
        keys
    }

    /// The key itself is returned only here.
    pub async fn create_key(&self, project: &str) -> Result<(KeyInfo, String)> {
        Project::parse(project)?;
        let (this, project) = (self.clone(), project.to_owned());
        self.detach(async move { this.issue_key(random_hex::<6>(), Some(project)).await }).await
    }

    /// Replaces a key. The old one stops working at once.
    pub async fn rotate_key(&self, id: &str) -> Result<(KeyInfo, String)> {
        let (this, id) = (self.clone(), id.to_owned());
        self.detach(async move {
            let _writing = this.inner.keys.writing.lock().await;
            let project = this.key(&id)?.project;
            this.issue_key(id, project).await
        })
        .await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        let (this, id) = (self.clone(), id.to_owned());
        self.detach(async move {
            let _writing = this.inner.keys.writing.lock().await;
            if this.key(&id)?.project.is_none() {
                return Err(Error::invalid("the administrator's key cannot be revoked: rotate it instead"));
            }
            catalog::delete(this.database(), "DELETE FROM api_keys WHERE id = $1", &id).await?;
            this.inner.keys.known.write().retain(|key| key.id != id);
            this.sync_catalog().await
        })
        .await
    }

    fn key(&self, id: &str) -> Result<KeyInfo> {
        let key = self.inner.keys.known.read().iter().find(|key| key.id == id).cloned();
        key.ok_or_else(|| Error::not_found("no key has that id"))
    }

    async fn issue_key(&self, id: String, project: Option<String>) -> Result<(KeyInfo, String)> {
        const SAVE: &str = "INSERT INTO api_keys VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET record = $2";
        let key = generate();
        let info = KeyInfo::new(id, project, &key);
        match info.project {
            Some(_) => catalog::save(self.database(), SAVE, &info.id, &info).await?,
            None => write_admin_key(self.home(), &key)?,
        }
        self.sync_catalog().await?;
        let mut known = self.inner.keys.known.write();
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
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        writeln!(file, "{key}")?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        fs::File::open(home)?.sync_all()
    };
    write().map_err(|error| Error::internal(format!("cannot write {}: {error}", path.display())))
}
