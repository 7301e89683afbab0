//! Keeps a full home from damaging containers' disks.
//!
//! A disk is sparse, so a write that it has accepted needs room in the home when the kernel writes it out, up to half a
//! minute later. So as the room runs out, disks are written out at once, and then refuse new data.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_backend::disk::Disk;
use anyhow::Result;
use parking_lot::Mutex;

const FLOOR: u64 = 128 << 20;
/// The watch assumes that nothing fills the home faster.
const BYTES_A_SECOND: f64 = 4e9;
const SOONEST: Duration = Duration::from_millis(20);
const LATEST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Room {
    disks: Mutex<Vec<Weak<Disk>>>,
}

impl Room {
    /// The watch ends when this is dropped.
    pub fn watch(home: PathBuf) -> Arc<Self> {
        let room = Arc::new(Self::default());
        let weak = Arc::downgrade(&room);
        std::thread::spawn(move || {
            let mut is_full = false;
            while let Some(wait) = weak.upgrade().map(|room| room.look(&home, &mut is_full)) {
                std::thread::sleep(wait.unwrap_or(LATEST));
            }
        });
        room
    }

    pub fn protect(&self, disk: Disk) -> Arc<Disk> {
        let disk = Arc::new(disk);
        let mut disks = self.disks.lock();
        if disks.len() == disks.capacity() {
            disks.retain(|disk| disk.strong_count() > 0);
        }
        disks.push(Arc::downgrade(&disk));
        disk
    }

    /// Says when to look again.
    fn look(&self, home: &Path, is_full: &mut bool) -> Result<Duration> {
        let status = rustix::fs::statvfs(home)?;
        let free = status.f_bavail * status.f_frsize;
        let spare = free.saturating_sub(FLOOR + unwritten_bytes()?);
        let was_full = std::mem::replace(is_full, free < FLOOR);
        if *is_full && !was_full {
            tracing::warn!(
                "the home's disk is full: containers can write no new data until there is room"
            );
        }
        if spare == 0 || was_full {
            let disks = self.disks.lock().clone();
            for disk in disks.iter().filter_map(Weak::upgrade) {
                if let Err(error) = disk
                    .refuse_new_data(*is_full)
                    .and_then(|()| disk.write_out())
                {
                    tracing::debug!("cannot protect {}: {error:#}", disk.device().display());
                }
            }
        }
        Ok(Duration::from_secs_f64(spare as f64 / BYTES_A_SECOND).clamp(SOONEST, LATEST))
    }
}

/// Over the whole host, and so no less than what the disks hold.
fn unwritten_bytes() -> Result<u64> {
    Ok(meminfo_bytes(["Dirty", "Writeback"])?.iter().sum())
}

pub fn meminfo_bytes<const N: usize>(names: [&str; N]) -> Result<[u64; N]> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let kib = |name| {
        let rest = text
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    Ok(names.map(|name| kib(name).unwrap_or(0) << 10))
}
