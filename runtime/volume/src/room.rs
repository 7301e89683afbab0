//! Keeps a full home from damaging volumes.
//!
//! A volume's file is sparse, so a write that it has accepted needs room in the home when the kernel writes it out. So
//! as the room runs out, volumes are written out at once, and then refuse new data.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use aenv_node_api::VolumeId;
use parking_lot::Mutex;

use crate::image::Image;

const FLOOR: u64 = 128 << 20;
/// The watch assumes that nothing fills the home faster.
const BYTES_A_SECOND: f64 = 4e9;
const SOONEST: Duration = Duration::from_millis(20);
const LATEST: Duration = Duration::from_secs(1);

pub type Mounted = Mutex<HashMap<VolumeId, Arc<Image>>>;

/// The watch ends when `mounted` is dropped.
pub fn watch(home: PathBuf, mounted: &Arc<Mounted>) -> io::Result<()> {
    let mounted = Arc::downgrade(mounted);
    let watch = move || {
        let mut is_full = false;
        while let Some(images) = mounted
            .upgrade()
            .map(|it| it.lock().values().cloned().collect::<Vec<_>>())
        {
            let wait = if images.is_empty() {
                Ok(LATEST)
            } else {
                look(&home, &images, &mut is_full)
            };
            thread::sleep(wait.unwrap_or(LATEST));
        }
    };
    thread::Builder::new().spawn(watch).map(drop)
}

/// Says when to look again.
fn look(home: &Path, images: &[Arc<Image>], is_full: &mut bool) -> io::Result<Duration> {
    let status = rustix::fs::statvfs(home)?;
    let free = status.f_bavail * status.f_frsize;
    let spare = free.saturating_sub(FLOOR + unwritten_bytes()?);
    let was_full = std::mem::replace(is_full, free < FLOOR);
    if spare == 0 || was_full {
        for image in images {
            if let Err(error) = image.refuse_new_data(*is_full) {
                tracing::debug!(%error, "cannot protect {}", image.file.display());
            }
        }
    }
    Ok(Duration::from_secs_f64(spare as f64 / BYTES_A_SECOND).clamp(SOONEST, LATEST))
}

/// Over the whole host, and so no less than what the volumes hold.
fn unwritten_bytes() -> io::Result<u64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let figures = text.lines().filter_map(|line| {
        line.strip_prefix("Dirty:")
            .or(line.strip_prefix("Writeback:"))
    });
    Ok(figures
        .filter_map(|rest| rest.split_whitespace().next()?.parse::<u64>().ok())
        .sum::<u64>()
        << 10)
}
