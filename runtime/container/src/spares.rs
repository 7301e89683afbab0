//! Empty disks, made ahead of the starts that will need them.
//!
//! Each size has as many as its largest recent burst of starts took. They are made only between bursts, and end with
//! the server as any disk without a guest does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::disk::{Disk, Disks};

/// Starts that are closer together than this are one burst.
const LULL: Duration = Duration::from_millis(250);
/// Spares of a size that nobody has asked for in this time are given up.
const KEPT_FOR: Duration = Duration::from_secs(120);
const LOWEST_PRIORITY: i32 = 19;

pub struct Spares {
    disks: Disks,
    most: usize,
    /// By size in MiB, and absent once closed.
    shelves: Mutex<Option<HashMap<u64, Shelf>>>,
    changed: Condvar,
}

struct Shelf {
    ready: Vec<Disk>,
    wanted: usize,
    burst: usize,
    last_asked: Instant,
}

impl Spares {
    /// Keeps at most `most` of each size, until it is closed.
    pub fn keep(disks: Disks, most: usize) -> Arc<Self> {
        let spares = Arc::new(Self { disks, most, shelves: Some(HashMap::new()).into(), changed: Condvar::new() });
        let keeper = spares.clone();
        std::thread::spawn(move || keeper.restock());
        spares
    }

    /// Makes one if none is ready. It blocks.
    pub fn take(&self, mib: u64) -> Result<Disk> {
        let spare = self.shelves.lock().as_mut().and_then(|shelves| {
            let now = Instant::now();
            let shelf = shelves.entry(mib).or_insert(Shelf { ready: Vec::new(), wanted: 0, burst: 0, last_asked: now });
            shelf.burst = if now - shelf.last_asked < LULL { shelf.burst + 1 } else { 1 };
            (shelf.wanted, shelf.last_asked) = (shelf.wanted.max(shelf.burst).min(self.most), now);
            shelf.ready.pop()
        });
        self.changed.notify_one();
        spare.map_or_else(|| self.disks.create(mib), Ok)
    }

    /// It blocks.
    pub fn close(&self) {
        self.shelves.lock().take();
        self.changed.notify_one();
    }

    fn restock(&self) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), LOWEST_PRIORITY);
        let mut guard = self.shelves.lock();
        while let Some(shelves) = guard.as_mut() {
            let unused: Vec<_> = shelves.extract_if(|_, shelf| shelf.last_asked.elapsed() > KEPT_FOR).collect();
            let last_asked = shelves.values().map(|shelf| shelf.last_asked).max();
            let lacking = shelves.iter().find(|(_, shelf)| shelf.ready.len() < shelf.wanted).map(|(mib, _)| *mib);
            match (last_asked.map(|last| last + LULL).filter(|lull| *lull > Instant::now()), lacking) {
                _ if !unused.is_empty() => MutexGuard::unlocked(&mut guard, || drop(unused)),
                (Some(lull), _) => MutexGuard::unlocked(&mut guard, || std::thread::sleep(lull - Instant::now())),
                (None, Some(mib)) => MutexGuard::unlocked(&mut guard, || self.add(mib)),
                (None, None) => drop(self.changed.wait_for(&mut guard, KEPT_FOR)),
            }
        }
    }

    fn add(&self, mib: u64) {
        let made = self.disks.create(mib).and_then(|disk| disk.warm_up().map(|()| disk));
        if let Some(shelf) = self.shelves.lock().as_mut().and_then(|shelves| shelves.get_mut(&mib)) {
            match made {
                Ok(disk) => shelf.ready.push(disk),
                // The start that needs it will meet the same error, and report it.
                Err(_) => shelf.wanted = shelf.ready.len(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn a_burst_is_restocked_up_to_the_limit_and_no_disk_is_used_twice() {
        if !rustix::process::geteuid().is_root() {
            return eprintln!("skipped: loop devices need root");
        }
        let home = tempfile::tempdir().unwrap();
        let spares = Spares::keep(Disks::open(home.path().into()).unwrap(), 2);
        let attached = || {
            let devices = fs::read_dir("/sys/block").unwrap().flatten();
            let files = devices.flat_map(|device| fs::read_to_string(device.path().join("loop/backing_file")));
            files.filter(|file| Path::new(file).starts_with(home.path())).count()
        };
        let settles_at = |count| (0..1000).map(|_| std::thread::sleep(LULL / 10)).any(|()| attached() == count);
        let use_three = || {
            for disk in (0..3).map(|_| spares.take(16).unwrap()).collect::<Vec<_>>() {
                fs::File::create_new(disk.tree().join("used")).unwrap();
            }
        };
        // The first of all formats a blank, which a busy host may take a lull to do.
        (0..3).for_each(|_| use_three());
        assert!(settles_at(2));
        use_three();
        assert!(settles_at(2));
        spares.close();
        assert!(settles_at(0));
    }
}
