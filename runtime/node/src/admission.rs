//! Whether the host has room for one more guest.
//!
//! Guests use far less than they declare, so what counts is what is free now, less all that guests which are still
//! starting have declared.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_node_api::{ErrorKind, Machine};
use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::error::refuse;

/// A guest's process, disk and connections to envd, and a few of its clients' connections.
const DESCRIPTORS_EACH: u64 = 16;
const DESCRIPTORS_FOR_THE_SERVER: u64 = 512;
const LEAST_FOR_A_CAPTURE_MIB: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Running at once, warm spares and builds included.
    pub max_sandboxes: Option<u64>,
    /// What starts leave free.
    pub reserve_memory_mib: u64,
    pub reserve_disk_mib: u64,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { max_sandboxes: None, reserve_memory_mib: 256, reserve_disk_mib: 256 }
    }
}

#[derive(Default)]
struct Taken {
    guests: u64,
    starting_mib: u64,
}

pub struct Admission {
    capacity: Capacity,
    home: PathBuf,
    /// The least of the bounds on the count, and what sets it.
    most: (u64, &'static str),
    taken: Arc<Mutex<Taken>>,
}

/// A guest's place on the host.
pub struct Ticket {
    starting_mib: u64,
    taken: Arc<Mutex<Taken>>,
}

impl Ticket {
    /// From here on the host's own figures include the guest.
    pub fn started(&mut self) {
        self.taken.lock().starting_mib -= std::mem::take(&mut self.starting_mib);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.started();
        self.taken.lock().guests -= 1;
    }
}

impl Admission {
    pub fn new(capacity: Capacity, home: &Path) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let bounds = [
            (capacity.max_sandboxes.unwrap_or(u64::MAX), "its `max-sandboxes` setting allows"),
            (
                descriptors.saturating_sub(DESCRIPTORS_FOR_THE_SERVER) / DESCRIPTORS_EACH,
                "its limit on open files allows",
            ),
            (aenv_net::MAX_SANDBOXES.into(), "it has network devices for"),
        ];
        Self {
            capacity,
            home: home.to_owned(),
            most: bounds.into_iter().fold(bounds[0], Ord::min),
            taken: Arc::default(),
        }
    }

    pub fn admit(&self, machine: Machine) -> Result<Ticket> {
        let Capacity { reserve_memory_mib, reserve_disk_mib, .. } = self.capacity;
        let (total_mib, available_mib) = memory_mib()?;
        let (wanted, needed) = (machine.memory_mib, machine.memory_mib + reserve_memory_mib);
        if wanted > total_mib {
            let message = format!("the sandbox asks for {wanted} MiB of memory, and this host has {total_mib} MiB");
            return Err(refuse(ErrorKind::Invalid, message));
        }
        let disk_mib = self.free_disk_mib()?;

        let mut taken = self.taken.lock();
        let (free_mib, (most, bound)) = (available_mib.saturating_sub(taken.starting_mib), self.most);
        let lack = if taken.guests >= most {
            format!("it runs the {most} sandboxes that {bound}")
        } else if free_mib < needed {
            format!("{free_mib} MiB of memory are free, and a start needs {wanted} MiB beside `reserve-memory`")
        } else if disk_mib < reserve_disk_mib {
            format!("its disk has {disk_mib} MiB free, less than `reserve-disk`: make room, or run `aenv gc`")
        } else {
            (taken.guests, taken.starting_mib) = (taken.guests + 1, taken.starting_mib + wanted);
            return Ok(Ticket { starting_mib: wanted, taken: self.taken.clone() });
        };
        Err(refuse(ErrorKind::Exhausted, format!("the host is full: {lack}")))
    }

    /// A capture has its guest write out what it holds, which on a full disk would lose it.
    pub fn admit_capture(&self) -> Result<()> {
        if self.is_disk_full() { Err(std::io::Error::from(rustix::io::Errno::NOSPC).into()) } else { Ok(()) }
    }

    pub fn is_disk_full(&self) -> bool {
        self.free_disk_mib().is_ok_and(|free| free < LEAST_FOR_A_CAPTURE_MIB)
    }

    fn free_disk_mib(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.home).context("cannot measure the home's disk")?;
        Ok((disk.f_bavail * disk.f_frsize) >> 20)
    }

    /// For a guest that already runs.
    pub fn adopt(&self) -> Ticket {
        self.taken.lock().guests += 1;
        Ticket { starting_mib: 0, taken: self.taken.clone() }
    }
}

/// The host's total, and what is available.
fn memory_mib() -> Result<(u64, u64)> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let kib =
        |name| text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    let (total, available) = kib("MemTotal:").zip(kib("MemAvailable:")).context("cannot read /proc/meminfo")?;
    Ok((total >> 10, available >> 10))
}
