//! The host's room for guests: what is in use now, and what the starts under way have reserved.
//!
//! Guests use far less than they declare. So a start reserves only what it will take, and only until the host's own
//! figures show that. Whose start comes next is for control to say.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Remedy};
use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::memory::{MemoryReader, Space};

/// A guest's process, disk and connections to envd, and a few of its clients' connections.
const DESCRIPTORS_EACH: u64 = 16;
const DESCRIPTORS_FOR_THE_SERVER: u64 = 512;
const LEAST_FOR_A_CAPTURE_MIB: u64 = 8;
/// A guest must have room to grow to what it declares, up to one part in this many of the host.
const GROWTH_SHARE: u64 = 8;
/// Guests are evicted when less is available than the same share of the host, within these bounds.
const LEAST_FLOOR_MIB: u64 = 256;
const MOST_FLOOR_MIB: u64 = 1024;
/// Memory comes free without anybody being told.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Running at once, warm spares and builds included.
    pub max_sandboxes: Option<u64>,
    /// What starts leave free. By default that is where evictions begin.
    pub reserve_memory_mib: Option<u64>,
    pub reserve_disk_mib: u64,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            max_sandboxes: None,
            reserve_memory_mib: None,
            reserve_disk_mib: 256,
        }
    }
}

impl Capacity {
    fn reserve_mib(self, memory: Space) -> u64 {
        self.reserve_memory_mib.unwrap_or(usual_floor_mib(memory))
    }
}

fn usual_floor_mib(memory: Space) -> u64 {
    (memory.total_mib / GROWTH_SHARE).clamp(LEAST_FLOOR_MIB, MOST_FLOOR_MIB)
}

pub struct Admission {
    pub memory_reader: MemoryReader,
    capacity: Capacity,
    home: PathBuf,
    /// The least of the bounds on the count, and what sets it.
    most: (u64, &'static str),
    reservations: Arc<Reservations>,
    /// A fair lock, so that small starts cannot keep a large one waiting for ever.
    front: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Reservations {
    taken: Mutex<Taken>,
    reservation_ended: Notify,
}

#[derive(Clone, Copy, Default)]
struct Taken {
    guests: u64,
    /// Of groups, beside their main ones. Each has descriptors and a network of its own.
    other_services: u64,
    reserved_mib: u64,
}

#[derive(Clone, Copy)]
pub struct Demand {
    pub declared_mib: u64,
    /// What the start itself will take.
    pub cost_mib: u64,
    pub other_services: u64,
    pub was_evicted: bool,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Granted,
    /// It fits unless the starts under way take what they have reserved, which they may not.
    Undecided,
}

/// A guest's room on the host.
pub struct Reservation {
    other_services: u64,
    reserved_mib: u64,
    reservations: Arc<Reservations>,
}

impl Reservation {
    /// From here on the host's own figures include the guest.
    pub fn started(&mut self) {
        self.reservations.taken.lock().reserved_mib -= std::mem::take(&mut self.reserved_mib);
        self.reservations.reservation_ended.notify_waiters();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut taken = self.reservations.taken.lock();
        taken.guests -= 1;
        taken.other_services -= self.other_services;
        drop(taken);
        self.started();
    }
}

impl Admission {
    pub fn new(capacity: Capacity, home: &Path, memory_reader: MemoryReader) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let bounds = [
            (
                capacity.max_sandboxes.unwrap_or(u64::MAX),
                "its `max-sandboxes` setting allows",
            ),
            (
                descriptors.saturating_sub(DESCRIPTORS_FOR_THE_SERVER) / DESCRIPTORS_EACH,
                "its limit on open files allows",
            ),
            (aenv_net::MAX_SANDBOXES.into(), "it has network devices for"),
        ];
        Self {
            memory_reader,
            capacity,
            home: home.to_owned(),
            most: bounds.into_iter().fold(bounds[0], Ord::min),
            reservations: Arc::default(),
            front: Default::default(),
        }
    }

    /// Waits only for other starts to end. One of those may lower the cost, by loading what they share.
    pub async fn admit(&self, demand: impl Fn() -> Demand) -> Result<Reservation> {
        let _front = self.front.lock().await;
        loop {
            let ended = self.reservations.reservation_ended.notified();
            if let Some(reservation) = self.reserve(demand())? {
                return Ok(reservation);
            }
            let _ = timeout(LOOK_AGAIN, ended).await;
        }
    }

    fn reserve(&self, demand: Demand) -> Result<Option<Reservation>> {
        let disk = self.disk()?;
        // Memory is read under the lock, or a start that ended meanwhile would be in neither figure.
        let mut taken = self.reservations.taken.lock();
        if self.decide(demand, *taken, self.memory_reader.read()?, disk)? == Verdict::Undecided {
            return Ok(None);
        }
        taken.guests += 1;
        taken.other_services += demand.other_services;
        taken.reserved_mib += demand.cost_mib;
        Ok(Some(Reservation {
            other_services: demand.other_services,
            reserved_mib: demand.cost_mib,
            reservations: self.reservations.clone(),
        }))
    }

    /// What no eviction can mend comes first, so that no spare is ended in vain.
    fn decide(
        &self,
        demand: Demand,
        taken: Taken,
        memory: Space,
        disk: Space,
    ) -> Result<Verdict, Error> {
        let declared_mib = demand.declared_mib;
        let reserve_disk_mib = self.capacity.reserve_disk_mib;
        let Space {
            total_mib,
            available_mib,
        } = memory;
        if declared_mib > total_mib {
            let message = format!(
                "the sandbox asks for {declared_mib} MiB of memory, and this host has {total_mib} MiB"
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let (wanted_mib, reserve_memory_mib) = self.needs(demand, taken, memory);
        let needed_mib = wanted_mib.saturating_add(reserve_memory_mib);
        let needs = || {
            format!(
                "a start needs {wanted_mib} MiB beside the {reserve_memory_mib} MiB of `reserve-memory`"
            )
        };
        let (most, bound) = self.most;
        let eviction = Some(if taken.guests > 0 {
            Remedy::Evict
        } else {
            Remedy::Wait
        });

        let (lack, remedy) = if needed_mib > total_mib {
            (
                format!("it has {total_mib} MiB of memory in all, and {}", needs()),
                None,
            )
        } else if reserve_disk_mib > disk.total_mib {
            (
                format!(
                    "its disk has {} MiB in all, less than `reserve-disk`",
                    disk.total_mib
                ),
                None,
            )
        } else if disk.available_mib < reserve_disk_mib {
            (
                format!(
                    "its disk has {} MiB free, less than `reserve-disk`",
                    disk.available_mib
                ),
                Some(Remedy::Wait),
            )
        } else if taken.guests + taken.other_services + demand.other_services >= most {
            (
                format!("it runs the {most} sandboxes that {bound}"),
                eviction.filter(|_| most > demand.other_services),
            )
        } else if available_mib < needed_mib {
            let free = Remedy::Free {
                memory_mib: needed_mib - available_mib,
            };
            let remedy = if taken.guests > 0 { free } else { Remedy::Wait };
            (
                format!(
                    "{available_mib} MiB of memory are available, and {}",
                    needs()
                ),
                Some(remedy),
            )
        } else if available_mib - needed_mib < taken.reserved_mib {
            return Ok(Verdict::Undecided);
        } else {
            return Ok(Verdict::Granted);
        };
        let advice = match remedy {
            Some(Remedy::Evict | Remedy::Free { .. }) => {
                "Delete or pause a sandbox, or try again when one has ended"
            }
            Some(_) if disk.available_mib < reserve_disk_mib => {
                "Ending sandboxes may not help: make room, or run `aenv gc`"
            }
            Some(_) => "No sandbox holds any of it: try again when other programs use less",
            None => "Waiting will not help: change that limit",
        };
        Err(Error::new(
            ErrorKind::Exhausted,
            format!("the host is full: {lack}. {advice}"),
        )
        .with_remedy(remedy))
    }

    /// What a start wants, and what it must leave free. A guest that was evicted need leave none if it is alone.
    fn needs(&self, demand: Demand, taken: Taken, memory: Space) -> (u64, u64) {
        if demand.was_evicted && taken.guests == 0 {
            return (demand.cost_mib, 0);
        }
        let growth_mib = demand.declared_mib.min(memory.total_mib / GROWTH_SHARE);
        (
            demand.cost_mib.max(growth_mib),
            self.capacity.reserve_mib(memory),
        )
    }

    pub fn has_memory_for(&self, demand: Demand) -> Result<bool> {
        let taken = self.reservations.taken.lock();
        let memory = self.memory_reader.read()?;
        let (wanted_mib, reserve_mib) = self.needs(demand, *taken, memory);
        Ok(memory.available_mib >= wanted_mib.saturating_add(reserve_mib))
    }

    /// How much guests can still take before some are evicted.
    pub fn headroom_mib(&self) -> u64 {
        let Ok(memory) = self.memory_reader.read() else {
            return u64::MAX;
        };
        memory.available_mib.saturating_sub(
            self.capacity
                .reserve_mib(memory)
                .min(usual_floor_mib(memory)),
        )
    }

    pub fn guests(&self) -> u64 {
        self.reservations.taken.lock().guests
    }

    /// A capture has its guest write out what it holds, which on a full disk would lose it.
    pub fn admit_capture(&self) -> Result<()> {
        if self.is_disk_full() {
            Err(std::io::Error::from(rustix::io::Errno::NOSPC).into())
        } else {
            Ok(())
        }
    }

    pub fn disk_space(&self) -> Result<aenv_node_api::DiskSpace> {
        let disk = self.disk()?;
        Ok(aenv_node_api::DiskSpace {
            total: disk.total_mib << 20,
            free: disk
                .available_mib
                .saturating_sub(self.capacity.reserve_disk_mib)
                << 20,
        })
    }

    pub fn is_disk_full(&self) -> bool {
        self.disk()
            .is_ok_and(|disk| disk.available_mib < LEAST_FOR_A_CAPTURE_MIB)
    }

    fn disk(&self) -> Result<Space> {
        let disk = rustix::fs::statvfs(&self.home).context("cannot measure the home's disk")?;
        let mib = |blocks: u64| (blocks * disk.f_frsize) >> 20;
        Ok(Space {
            total_mib: mib(disk.f_blocks),
            available_mib: mib(disk.f_bavail),
        })
    }

    /// For a guest that already runs.
    pub fn adopt(&self, members: usize) -> Reservation {
        let other_services = members as u64 - 1;
        let mut taken = self.reservations.taken.lock();
        taken.guests += 1;
        taken.other_services += other_services;
        Reservation {
            other_services,
            reserved_mib: 0,
            reservations: self.reservations.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST_MIB: u64 = 24 << 10;
    const ROOMY: Space = Space {
        total_mib: HOST_MIB,
        available_mib: HOST_MIB - 1024,
    };

    fn admission(capacity: Capacity) -> Admission {
        let memory_reader = MemoryReader::new(&aenv_backend::Cgroups::named("unused"));
        Admission {
            most: (2000, "the test allows"),
            ..Admission::new(capacity, Path::new("/"), memory_reader)
        }
    }

    /// How many children are admitted, if each goes on using what its start cost.
    fn fill(demand: Demand) -> (u64, Space) {
        let admission = admission(Capacity::default());
        let mut taken = Taken::default();
        let mut memory = ROOMY;
        while admission.decide(demand, taken, memory, ROOMY).is_ok() {
            taken.guests += 1;
            memory.available_mib -= demand.cost_mib;
        }
        (taken.guests, memory)
    }

    #[test]
    fn children_count_for_what_they_use_and_leave_room_to_grow() {
        assert_eq!(
            fill(Demand {
                declared_mib: 2048,
                cost_mib: 5,
                other_services: 0,
                was_evicted: false
            })
            .0,
            2000
        );
        assert_eq!(
            fill(Demand {
                declared_mib: HOST_MIB,
                cost_mib: 5,
                other_services: 0,
                was_evicted: false
            })
            .0,
            2000
        );
        let (heavy, left) = fill(Demand {
            declared_mib: 2048,
            cost_mib: 1024,
            other_services: 0,
            was_evicted: false,
        });
        assert_eq!((heavy, left.available_mib), (21, 2048));
    }

    #[test]
    fn reservations_delay_a_start_and_never_refuse_it() {
        let admission = admission(Capacity::default());
        let demand = Demand {
            declared_mib: 8192,
            cost_mib: 6000,
            other_services: 0,
            was_evicted: false,
        };
        let decide = |guests| {
            admission.decide(
                demand,
                Taken {
                    guests,
                    other_services: 0,
                    reserved_mib: guests * 6000,
                },
                ROOMY,
                ROOMY,
            )
        };
        assert_eq!(
            [2, 3, 9].map(decide),
            [
                Ok(Verdict::Granted),
                Ok(Verdict::Undecided),
                Ok(Verdict::Undecided)
            ]
        );
    }

    #[test]
    fn a_refusal_says_what_could_help() {
        let short = Space {
            available_mib: 100,
            ..ROOMY
        };
        let demand = Demand {
            declared_mib: 512,
            cost_mib: 5,
            other_services: 0,
            was_evicted: false,
        };
        let remedy = |capacity, guests, memory, disk| {
            admission(capacity)
                .decide(
                    demand,
                    Taken {
                        guests,
                        other_services: 0,
                        reserved_mib: 0,
                    },
                    memory,
                    disk,
                )
                .unwrap_err()
                .remedy
        };
        let usual = Capacity::default();
        assert_eq!(
            remedy(usual, 1, short, ROOMY),
            Some(Remedy::Free {
                memory_mib: 512 + 1024 - 100
            })
        );
        assert_eq!(remedy(usual, 2000, ROOMY, ROOMY), Some(Remedy::Evict));
        assert_eq!(remedy(usual, 0, short, ROOMY), Some(Remedy::Wait));
        assert_eq!(remedy(usual, 1, short, short), Some(Remedy::Wait));
        assert_eq!(
            remedy(
                Capacity {
                    reserve_memory_mib: Some(HOST_MIB),
                    ..usual
                },
                1,
                ROOMY,
                ROOMY
            ),
            None
        );
        assert_eq!(
            remedy(
                Capacity {
                    reserve_disk_mib: HOST_MIB + 1,
                    ..usual
                },
                1,
                ROOMY,
                ROOMY
            ),
            None
        );
    }
}
