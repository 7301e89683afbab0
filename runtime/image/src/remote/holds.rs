//! How a host keeps collectors away from what it uses of a bucket: by an empty object, `holds/<holder>/<key>`.
//!
//! A host writes its hold and then looks for a [`Notice`]. A collector writes its notice and then lists the holds. So
//! one of the two sees the other.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io, thread};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::s3::S3;

pub const FOLDER: &str = "holds";
pub const NOTICE: &str = "collecting";
const HOME_FILE: &str = "holder";
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// What a collector is about to delete.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub keys: HashSet<String>,
    pub expires: SystemTime,
}

impl Notice {
    /// Whether or not it has expired.
    pub fn read(s3: &S3) -> io::Result<Option<Self>> {
        let json = s3.get(NOTICE)?;
        Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    pub fn has_expired(&self) -> bool {
        self.expires < SystemTime::now()
    }
}

/// One home's. Every call blocks.
pub struct Holds {
    s3: S3,
    store: PathBuf,
    state: Mutex<State>,
    /// Written while one is withdrawn.
    withdrawing: RwLock<()>,
}

#[derive(Default)]
struct State {
    holder: Option<String>,
    /// Those that this process has written.
    written: HashSet<String>,
    in_use: HashMap<String, usize>,
}

/// Until it is dropped the hold stays, even though the host has no copy of the thing yet.
pub struct Held {
    holds: Arc<Holds>,
    key: String,
}

impl Drop for Held {
    fn drop(&mut self) {
        let in_use = &mut self.holds.state.lock().in_use;
        match in_use.get_mut(&self.key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(in_use.remove(&self.key)),
        }
    }
}

impl Holds {
    pub fn new(s3: S3, store: &Path) -> Arc<Self> {
        // While there is room for its file.
        let _ = own_name(store);
        Arc::new(Self {
            s3,
            store: store.to_owned(),
            state: Mutex::default(),
            withdrawing: RwLock::default(),
        })
    }

    /// For a cluster's node, each time that it joins: its cluster may have withdrawn its holds meanwhile.
    pub fn write_as(&self, holder: String) {
        let mut state = self.state.lock();
        state.holder = Some(holder);
        state.written.clear();
    }

    /// If the bucket has the key when this returns, it keeps it until [`Self::keep_only`] leaves it out.
    pub fn hold(self: &Arc<Self>, key: &str) -> io::Result<Held> {
        let is_written = {
            let _not_withdrawing = self.withdrawing.read();
            let mut state = self.state.lock();
            *state.in_use.entry(key.to_owned()).or_default() += 1;
            state.written.contains(key)
        };
        let held = Held {
            holds: self.clone(),
            key: key.to_owned(),
        };
        if !is_written {
            self.write(key)?;
        }
        Ok(held)
    }

    /// Withdraws the holds on what is not wanted, and writes any that are missing for what is `relied_on`.
    pub fn keep_only(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        relied_on: Vec<String>,
    ) -> io::Result<()> {
        let folder = self.folder()?;
        let mut expected = self.state.lock().written.clone();
        expected.extend(relied_on);
        for hold in self.s3.list(&folder)? {
            let key = &hold.key[folder.len() + 1..];
            expected.remove(key);
            let _withdrawing = self.withdrawing.write();
            let is_in_use = self.state.lock().in_use.contains_key(key);
            if !is_in_use && !is_wanted(key) {
                self.state.lock().written.remove(key);
                self.s3.delete(&hold.key)?;
            }
        }
        expected.iter().try_for_each(|key| self.write(key))
    }

    fn write(&self, key: &str) -> io::Result<()> {
        self.s3
            .put(&format!("{}/{key}", self.folder()?), Vec::new())?;
        let is_doomed = |notice: Notice| notice.keys.contains(key) && !notice.has_expired();
        while Notice::read(&self.s3)?.is_some_and(is_doomed) {
            thread::sleep(LOOK_AGAIN);
        }
        self.state.lock().written.insert(key.to_owned());
        Ok(())
    }

    fn folder(&self) -> io::Result<String> {
        let holder = &mut self.state.lock().holder;
        let holder = match holder {
            Some(holder) => holder,
            None => holder.insert(own_name(&self.store)?),
        };
        Ok(format!("{FOLDER}/{holder}"))
    }
}

/// With the host's name, so that an operator can tell whose it is, and copies of a home keep apart.
fn own_name(store: &Path) -> io::Result<String> {
    let path = store.join(HOME_FILE);
    if !fs::metadata(&path).is_ok_and(|file| file.len() > 0) {
        fs::write(&path, format!("{:016x}", rand::random::<u64>()))?;
    }
    let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
    let host = host.trim().replace('/', "-");
    Ok(format!("host-{host}-{}", fs::read_to_string(path)?))
}
