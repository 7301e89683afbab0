//! The disks that a server has attached.

mod recovery;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use aenv_image::{LayerId, LayerStore};
use aenv_overlaybd::{Disk, Upper};
use parking_lot::{Condvar, Mutex};

use super::keeper::Keeper;
use super::record::{self, Place, Record};
use super::stacks::{SharedStack, StackCache};
use crate::backing::{Backing, Content, LostWrite};
use crate::fuse::FuseMount;
use crate::loop_device::LoopDevice;
use crate::{Attached, Context, DiskKind, DiskSpec, Error, ServerInfo, Transport, ublk};

pub struct Disks {
    uppers_dir: PathBuf,
    records_dir: PathBuf,
    mount_dir: PathBuf,
    store: LayerStore,
    wanted: Option<Transport>,
    /// Kept even when FUSE is wanted, for the devices of an earlier server.
    ublk: Result<ublk::Devices, String>,
    /// Why a device could not be made. Trying again could take a minute for each disk.
    ublk_failure: OnceLock<String>,
    fuse: Mutex<Option<Arc<FuseMount>>>,
    keeper: Arc<Keeper>,
    stacks: Mutex<StackCache>,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// The names that a request is working on. Requests about other names go ahead side by side.
    busy: Mutex<HashSet<String>>,
    freed: Condvar,
}

#[derive(Clone)]
struct Entry {
    spec: DiskSpec,
    upper: Option<LayerId>,
    backing: Arc<Backing>,
    device: Device,
    _stack: Arc<SharedStack>,
}

#[derive(Clone)]
enum Device {
    Ublk(u32),
    File {
        inode: u64,
        path: PathBuf,
        over: Option<Arc<LoopDevice>>,
    },
}

struct Claim<'a>(&'a Disks, String);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.busy.lock().remove(&self.1);
        self.0.freed.notify_all();
    }
}

impl Entry {
    fn attached(&self) -> Attached {
        let (path, transport) = match &self.device {
            Device::Ublk(id) => (ublk::device_path(*id), Transport::Ublk),
            Device::File {
                path, over: None, ..
            } => (path.clone(), Transport::Fuse),
            Device::File {
                over: Some(device), ..
            } => (device.path().to_owned(), Transport::Fuse),
        };
        Attached {
            spec: self.spec.clone(),
            path,
            transport,
        }
    }
}

impl Disks {
    /// Takes over the disks of a server that crashed, and clears away all else that it left.
    pub fn open(
        dir: &Path,
        store: LayerStore,
        wanted: Option<Transport>,
        keeper: Arc<Keeper>,
    ) -> io::Result<Self> {
        let disks = Self {
            uppers_dir: dir.join(record::UPPERS),
            records_dir: dir.join(record::RECORDS),
            mount_dir: dir.join("files"),
            store,
            wanted,
            ublk: ublk::Devices::new(dir),
            ublk_failure: OnceLock::new(),
            fuse: Mutex::default(),
            keeper,
            stacks: Mutex::default(),
            entries: Mutex::default(),
            busy: Mutex::default(),
            freed: Condvar::new(),
        };
        if let (Some(Transport::Ublk), Err(reason)) = (wanted, &disks.ublk) {
            return Err(io::Error::other(format!(
                "ublk was asked for, but {reason}"
            )));
        }
        fs::create_dir_all(&disks.uppers_dir)?;
        fs::create_dir_all(&disks.records_dir)?;
        disks.recover()?;
        disks.remove_stray_uppers()?;
        Ok(disks)
    }

    pub fn info(&self) -> ServerInfo {
        let reason = self.usable_ublk().err().map(str::to_owned);
        let transport = if reason.is_none() {
            Transport::Ublk
        } else {
            Transport::Fuse
        };
        ServerInfo {
            pid: std::process::id(),
            transport,
            reason,
        }
    }

    pub fn list(&self) -> Vec<Attached> {
        self.entries.lock().values().map(Entry::attached).collect()
    }

    pub fn get(&self, name: &str) -> Result<Attached, Error> {
        self.entry(name).map(|entry| entry.attached())
    }

    pub fn attach(&self, spec: DiskSpec) -> Result<Attached, Error> {
        spec.check()?;
        let _claim = self.claim(&spec.name);
        if let Ok(entry) = self.entry(&spec.name) {
            return if entry.spec == spec {
                Ok(entry.attached())
            } else {
                Err(Error::Conflict(spec.name))
            };
        }
        let stack = self.stacks.lock().open(&self.store, &spec.layers)?;
        let upper = matches!(spec.kind, DiskKind::Drive { .. }).then(LayerId::random);
        let created = upper
            .as_ref()
            .map(|id| self.create_upper(id, &spec))
            .transpose()?;
        let backing = backing_for(&spec, &stack, created);
        let device = self
            .expose(&spec, &backing)
            .inspect_err(|_| self.remove_upper(upper.as_ref()))?;
        let entry = Entry {
            spec,
            upper,
            backing,
            device,
            _stack: stack,
        };
        self.save(&entry, None)
            .inspect_err(|_| self.destroy(entry.clone()))?;
        Ok(self.publish(entry))
    }

    pub fn seal(
        &self,
        name: &str,
        lost_in_flush: Option<LostWrite>,
    ) -> Result<Vec<LayerId>, Error> {
        let _claim = self.claim(name);
        let mut entry = self.entry(name)?;
        let (Some(disk), Some(current)) = (entry.backing.writable(), entry.upper.clone()) else {
            return Err(Error::Invalid(format!(
                "{name} is read-only, so it has nothing to seal"
            )));
        };
        let lost = entry.backing.take_write_error().or(lost_in_flush);
        if let Some(lost) = lost {
            return Err(lost.into_error(name));
        }
        if disk.is_changed() {
            let next = LayerId::random();
            let upper = self.create_upper(&next, &entry.spec)?;
            (self
                .save(&entry, Some(&next))
                .and_then(|()| disk.seal(upper)))
            .inspect_err(|_| self.remove_upper(Some(&next)))
            .context(format_args!("sealing disk {name}"))?;
            // The saved record already leads here: the first of its uppers is sealed, and the second is in use.
            entry.spec.layers.push(current);
            entry.upper = Some(next);
            self.publish(entry.clone());
        }
        self.move_sealed_to_store(&entry.spec)?;
        Ok(entry.spec.layers)
    }

    pub fn detach(&self, name: &str) {
        let _claim = self.claim(name);
        let entry = self.entries.lock().remove(name);
        entry.into_iter().for_each(|entry| self.destroy(entry));
    }

    pub fn shutdown(&self) -> io::Result<()> {
        self.list()
            .iter()
            .for_each(|disk| self.detach(&disk.spec.name));
        self.ublk.iter().for_each(ublk::Devices::finish_deletions);
        FuseMount::clear(&self.mount_dir);
        self.remove_stray_uppers()
    }

    fn claim(&self, name: &str) -> Claim<'_> {
        let mut busy = self.busy.lock();
        while busy.contains(name) {
            self.freed.wait(&mut busy);
        }
        busy.insert(name.into());
        Claim(self, name.into())
    }

    fn entry(&self, name: &str) -> Result<Entry, Error> {
        self.entries
            .lock()
            .get(name)
            .cloned()
            .ok_or_else(|| Error::NotFound(name.into()))
    }

    fn publish(&self, entry: Entry) -> Attached {
        let attached = entry.attached();
        self.entries.lock().insert(entry.spec.name.clone(), entry);
        attached
    }

    fn usable_ublk(&self) -> Result<&ublk::Devices, &str> {
        match (self.wanted, self.ublk_failure.get()) {
            (Some(Transport::Fuse), _) => Err("FUSE was asked for"),
            (_, Some(failure)) => Err(failure),
            _ => self.ublk.as_ref().map_err(String::as_str),
        }
    }

    fn fuse(&self) -> io::Result<Arc<FuseMount>> {
        match &mut *self.fuse.lock() {
            Some(mount) => Ok(mount.clone()),
            unmounted => {
                let mount = unmounted.insert(Arc::new(FuseMount::new(self.mount_dir.clone())?));
                self.keeper.hold(mount.device()).map(|()| mount.clone())
            }
        }
    }

    fn expose(&self, spec: &DiskSpec, backing: &Arc<Backing>) -> io::Result<Device> {
        if let (Ok(devices), DiskKind::Drive { .. } | DiskKind::Image) =
            (self.usable_ublk(), spec.kind)
        {
            match devices.add(backing.clone()) {
                Err(error) if self.wanted.is_none() => {
                    eprintln!("disk {} uses FUSE: {error}", spec.name);
                    if error.kind() != io::ErrorKind::QuotaExceeded {
                        self.ublk_failure.get_or_init(|| error.to_string());
                    }
                }
                added => return added.map(Device::Ublk),
            }
        }
        let fuse = self.fuse()?;
        let inode = fuse.add(&spec.name, spec.kind, backing.clone());
        let path = fuse.path_of(&spec.name);
        let over = (spec.kind == DiskKind::Image)
            .then(|| LoopDevice::over(&path).map(Arc::new))
            .transpose();
        Ok(Device::File {
            inode,
            path,
            over: over.inspect_err(|_| fuse.remove(&spec.name))?,
        })
    }

    fn destroy(&self, entry: Entry) {
        let name = &entry.spec.name;
        entry.backing.abandon();
        // The record goes first, as another device may soon have this id.
        let _ = fs::remove_file(Record::path(&self.records_dir, name));
        if let Device::Ublk(id) = entry.device {
            self.ublk.iter().for_each(|devices| devices.delete(id));
        } else if let Ok(fuse) = self.fuse() {
            fuse.remove(name);
        }
        self.remove_upper(entry.upper.as_ref());
    }

    fn save(&self, entry: &Entry, next_upper: Option<&LayerId>) -> io::Result<()> {
        let place = match &entry.device {
            Device::Ublk(id) => Place::Device(*id),
            Device::File { inode, over, .. } => Place::File {
                inode: *inode,
                loop_device: over.as_ref().map(|device| device.path().to_owned()),
            },
        };
        let uppers = entry.upper.iter().chain(next_upper).cloned().collect();
        Record::new(entry.spec.clone(), place, uppers).save(&self.records_dir)
    }

    fn upper_path(&self, id: &LayerId) -> PathBuf {
        self.uppers_dir.join(id.as_str())
    }

    fn create_upper(&self, id: &LayerId, spec: &DiskSpec) -> io::Result<Upper> {
        let path = self.upper_path(id);
        Ok(Upper::create(&path, spec.size)
            .context(path.display())?
            .with_quota(quota_of(spec)))
    }

    fn remove_upper(&self, id: Option<&LayerId>) {
        if let Some(Err(error)) = id.map(|id| Upper::remove(&self.upper_path(id))) {
            eprintln!("removing an upper: {error}");
        }
    }

    /// Looks at every layer, so that it also finishes what a failure or a crash interrupted.
    fn move_sealed_to_store(&self, spec: &DiskSpec) -> io::Result<()> {
        let mut sealed = spec
            .layers
            .iter()
            .map(|id| (self.upper_path(id), id))
            .filter(|(path, _)| path.exists());
        sealed.try_for_each(|(path, id)| self.store.adopt_as(&path, id))
    }

    fn remove_stray_uppers(&self) -> io::Result<()> {
        let in_use: HashSet<_> = self
            .entries
            .lock()
            .values()
            .filter_map(|entry| entry.upper.clone())
            .collect();
        for entry in fs::read_dir(&self.uppers_dir)? {
            let path = entry?.path();
            let id = path
                .file_stem()
                .and_then(|stem| stem.to_str()?.parse::<LayerId>().ok());
            if !id.is_some_and(|id| in_use.contains(&id)) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn quota_of(spec: &DiskSpec) -> Option<u64> {
    match spec.kind {
        DiskKind::Drive { quota } => quota,
        DiskKind::Image | DiskKind::Memory => None,
    }
}

fn backing_for(spec: &DiskSpec, shared: &SharedStack, upper: Option<Upper>) -> Arc<Backing> {
    let lower = shared.stack.clone().with_size(spec.size);
    let content = match upper {
        Some(upper) => Content::Writable(Box::new(Disk::new(lower, upper))),
        None => Content::ReadOnly(lower),
    };
    Arc::new(Backing::new(&spec.name, content))
}
