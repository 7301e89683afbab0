//! ublk: block devices that a thread of this process serves.

mod abi;
mod control;
mod queue;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use aenv_overlaybd::SECTOR;
use parking_lot::Mutex;

use self::abi::{DeviceInfo, Params};
use self::control::Control;
use crate::Context;
use crate::backing::Backing;

/// With the recovery flags a device outlives its server, and holds I/O back until the next one takes over.
const REQUIRED_FEATURES: u64 = abi::F_CMD_IOCTL_ENCODE
    | abi::F_USER_COPY
    | abi::F_USER_RECOVERY
    | abi::F_USER_RECOVERY_REISSUE;
/// How long the kernel may take to notice that a device's last server has gone.
const RECOVERY_DEADLINE: Duration = Duration::from_secs(30);
const ANY_ID: u32 = u32::MAX;

/// Whether this host can serve disks through ublk, or else why not. It adds no device.
pub fn check_ublk() -> Result<(), String> {
    usable_features().map(drop)
}

fn usable_features() -> Result<u64, String> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    if crashes_on_add(release.trim()) {
        return Err(format!(
            "adding a ublk device crashes Linux {}; change the kernel",
            release.trim()
        ));
    }
    let mut control = Control::open().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => "there is no /dev/ublk-control; try `modprobe ublk_drv`".into(),
        _ => error.to_string(),
    })?;
    match control.exchange(abi::GET_FEATURES, ANY_ID, 0u64) {
        Ok(features) if features & REQUIRED_FEATURES == REQUIRED_FEATURES => Ok(features),
        _ => Err("the ublk driver is too old; it takes Linux 6.5 or later".into()),
    }
}

fn crashes_on_add(release: &str) -> bool {
    let numbers: Vec<u32> = release
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|n| n.parse().ok())
        .collect();
    matches!(numbers[..], [6, 18, 4 | 5, ..])
        || (numbers.starts_with(&[6, 17]) && release.contains("azure"))
}

pub fn device_path(id: u32) -> PathBuf {
    format!("/dev/ublkb{id}").into()
}

/// The ublk devices of one server's folder.
pub struct Devices {
    flags: u64,
    /// Marks them, so that a later server tells them from those of other homes and other programs.
    mark: u64,
    deletions: Mutex<Vec<JoinHandle<()>>>,
}

impl Devices {
    pub fn new(dir: &Path) -> Result<Self, String> {
        let flags = usable_features()? & (REQUIRED_FEATURES | abi::F_NO_AUTO_PART_SCAN);
        let dir = dir.as_os_str().as_bytes();
        let mark = (u64::from(u32::from_be_bytes(*b"aenv")) << 32) | u64::from(crc32c::crc32c(dir));
        Ok(Self {
            flags,
            mark,
            deletions: Mutex::default(),
        })
    }

    /// Gives the new device's id. At the kernel's limit on devices the error is `QuotaExceeded`.
    ///
    /// Devices are never reused, so none can show its last user's page cache.
    pub fn add(&self, backing: Arc<Backing>) -> io::Result<u32> {
        let mut control = Control::open()?;
        let id = self.allocate(&mut control)?;
        let started = (control.exchange(abi::SET_PARAMS, id, params_for(&backing)))
            .and_then(|_| queue::serve(id, backing))
            .and_then(|()| control.command(abi::START_DEV, id))
            // A container's `/dev` need not show new devices.
            .and_then(|()| fs::metadata(device_path(id)).map(drop));
        started
            .inspect_err(|_| self.delete(id))
            .context("starting a ublk device")
            .map(|()| id)
    }

    fn allocate(&self, control: &mut Control) -> io::Result<u32> {
        let wanted = DeviceInfo {
            queues: 1,
            queue_depth: queue::DEPTH,
            max_io_bytes: queue::MAX_IO_BYTES,
            id: ANY_ID,
            flags: self.flags,
            server_flags: self.mark,
            ..DeviceInfo::default()
        };
        let is_full = |error: &io::Error| error.raw_os_error() == Some(libc::EACCES);
        let mut added = control.exchange(abi::ADD_DEV, ANY_ID, wanted);
        if added.as_ref().is_err_and(is_full) {
            self.finish_deletions();
            added = control.exchange(abi::ADD_DEV, ANY_ID, wanted);
        }
        match added {
            Err(error) if is_full(&error) => Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "the kernel allows no more ublk devices; raise /sys/module/ublk_drv/parameters/ublks_max",
            )),
            added => added.map(|info| info.id).context("adding a ublk device"),
        }
    }

    /// The devices that an earlier server of this folder left.
    pub fn left_behind(&self) -> io::Result<Vec<u32>> {
        let mut control = Control::open()?;
        let names = fs::read_dir("/sys/class/ublk-char")
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name());
        let ids = names.filter_map(|name| name.to_str()?.strip_prefix("ublkc")?.parse().ok());
        let mut info_of = |id| control.exchange(abi::GET_DEV_INFO, id, DeviceInfo::default());
        Ok(ids
            .filter(|&id| info_of(id).is_ok_and(|info| info.server_flags == self.mark))
            .collect())
    }

    /// Takes over a device that was left behind. The kernel then sends again whatever was in flight.
    pub fn recover(&self, id: u32, backing: Arc<Backing>) -> io::Result<()> {
        let mut control = Control::open()?;
        let deadline = Instant::now() + RECOVERY_DEADLINE;
        while let Err(error) = control.command(abi::START_USER_RECOVERY, id) {
            if error.kind() != io::ErrorKind::ResourceBusy || Instant::now() > deadline {
                return Err(error);
            }
            thread::sleep(Duration::from_millis(20));
        }
        queue::serve(id, backing)?;
        control.command(abi::END_USER_RECOVERY, id)
    }

    /// Returns at once: the kernel takes several grace periods to let a device go.
    pub fn delete(&self, id: u32) {
        let delete = move || {
            let deleted = Control::open().and_then(|mut control| {
                // Stopping is the slow half, and done first it does not hold the lock that adding needs.
                let _ = control.command(abi::STOP_DEV, id);
                // The plain command, which is all there is before Linux 6.9, waits until every opener has gone.
                control
                    .command(abi::DEL_DEV_ASYNC, id)
                    .or_else(|_| control.command(abi::DEL_DEV, id))
            });
            if let Err(error) = deleted {
                eprintln!("deleting ublk device {id}: {error}");
            }
        };
        let Ok(deletion) = thread::Builder::new().spawn(delete) else {
            return delete();
        };
        let mut deletions = self.deletions.lock();
        deletions.retain(|deletion| !deletion.is_finished());
        deletions.push(deletion);
    }

    pub fn finish_deletions(&self) {
        let deletions = std::mem::take(&mut *self.deletions.lock());
        deletions
            .into_iter()
            .for_each(|deletion| drop(deletion.join()));
    }
}

fn params_for(backing: &Backing) -> Params {
    const MAX_ZEROED_SECTORS: u32 = 1 << 21;
    let writable = backing.writable().is_some();
    Params {
        len: size_of::<Params>() as u32,
        types: if writable {
            abi::PARAM_BASIC | abi::PARAM_DISCARD
        } else {
            abi::PARAM_BASIC
        },
        attrs: if writable { 0 } else { abi::ATTR_READ_ONLY },
        logical_block_shift: 9,
        physical_block_shift: 12,
        optimal_io_shift: 12,
        minimal_io_shift: 12,
        max_sectors: queue::MAX_IO_BYTES / SECTOR as u32,
        sectors: backing.size() / SECTOR,
        discard_granularity: 4096,
        max_discard_sectors: MAX_ZEROED_SECTORS,
        max_write_zeroes_sectors: MAX_ZEROED_SECTORS,
        max_discard_segments: 1,
        ..Params::default()
    }
}

#[cfg(test)]
mod tests {
    use super::crashes_on_add;

    #[test]
    fn only_the_kernels_that_crash_are_avoided() {
        for release in [
            "6.18.4",
            "6.18.5-arch1-1",
            "6.18.5+deb14-amd64",
            "6.17.0-1008-azure",
        ] {
            assert!(crashes_on_add(release), "{release}");
        }
        for release in [
            "6.18.3",
            "6.18.40",
            "6.18.6-4",
            "6.17.0-8-generic",
            "6.14.0-1017-azure",
            "7.3.0",
            "",
        ] {
            assert!(!crashes_on_add(release), "{release}");
        }
    }
}
