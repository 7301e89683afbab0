//! How much memory guests may take: what the host has, within the limit of every cgroup that bears on them.
//!
//! Guests' cgroups are not below the server's, so that they outlive it. Whoever limits the server means them too, and
//! so they count against that limit.

use std::fs;
use std::path::{Path, PathBuf};

use aenv_backend::{Cgroup, Cgroups};
use anyhow::{Context, Result};

#[derive(Clone, Copy)]
pub struct Space {
    pub total_mib: u64,
    pub available_mib: u64,
}

/// A cgroup's files and counters.
struct Names {
    limits: &'static [&'static str],
    charged: &'static str,
    reclaimable: &'static [&'static str],
}

const V1: Names = Names {
    limits: &["memory.limit_in_bytes"],
    charged: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};
const V2: Names = Names {
    limits: &["memory.max", "memory.high"],
    charged: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

pub struct MemoryReader {
    names: &'static Names,
    /// The parent of the home's guests.
    guests: PathBuf,
    /// The server's cgroup and those above it, but for the top one, which has the guests too.
    server: Vec<PathBuf>,
}

impl MemoryReader {
    pub fn new(cgroups: &Cgroups) -> Self {
        let is_unified = Cgroups::host_is_unified();
        let guests = cgroups.get("").directory("memory");
        let top = guests.parent().unwrap_or(&guests);
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let wanted = if is_unified { "" } else { "memory" };
            controllers
                .split(',')
                .any(|name| name == wanted)
                .then(|| top.join(path.trim_start_matches('/')))
        });
        let server = own
            .iter()
            .flat_map(|own| own.ancestors())
            .take_while(|cgroup| *cgroup != top);
        let server = server.map(Path::to_owned).collect();
        Self {
            names: if is_unified { &V2 } else { &V1 },
            guests,
            server,
        }
    }

    pub fn read(&self) -> Result<Space> {
        let mut space = host()?;
        let host_mib = space.total_mib;
        let above_guests = self.guests.ancestors().take(2).map(|cgroup| (cgroup, true));
        for (cgroup, has_guests) in
            above_guests.chain(self.server.iter().map(|cgroup| (cgroup.as_path(), false)))
        {
            let limit = self
                .names
                .limits
                .iter()
                .filter_map(|name| number(&cgroup.join(name)))
                .min();
            let Some(limit_mib) = limit.map(|bytes| bytes >> 20).filter(|mib| *mib < host_mib)
            else {
                continue;
            };
            let used_mib = self.used_mib(cgroup)
                + if has_guests {
                    0
                } else {
                    self.used_mib(&self.guests)
                };
            space.total_mib = space.total_mib.min(limit_mib);
            space.available_mib = space.available_mib.min(limit_mib.saturating_sub(used_mib));
        }
        Ok(space)
    }

    /// Quick, and with its page cache.
    pub fn charged_mib(&self, guest: &Cgroup) -> u64 {
        number(&guest.directory("memory").join(self.names.charged)).unwrap_or(0) >> 20
    }

    /// What a guest's end could free. Its cgroup is not charged for what it shares with a snapshot.
    pub fn size_mib(&self, guest: &Cgroup) -> u64 {
        let anonymous = |pid| {
            figure(
                &fs::read_to_string(format!("/proc/{pid}/status")).ok()?,
                "RssAnon:",
            )
        };
        let anonymous_kib: u64 = guest.processes().into_iter().filter_map(anonymous).sum();
        self.used_mib(&guest.directory("memory"))
            .max(anonymous_kib >> 10)
    }

    fn used_mib(&self, cgroup: &Path) -> u64 {
        let counters = fs::read_to_string(cgroup.join("memory.stat")).unwrap_or_default();
        let reclaimable = self
            .names
            .reclaimable
            .iter()
            .filter_map(|name| figure(&counters, name))
            .sum();
        number(&cgroup.join(self.names.charged))
            .unwrap_or(0)
            .saturating_sub(reclaimable)
            >> 20
    }
}

pub fn host() -> Result<Space> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let figures = figure(&text, "MemTotal:").zip(figure(&text, "MemAvailable:"));
    let (total_kib, available_kib) = figures.context("cannot read /proc/meminfo")?;
    Ok(Space {
        total_mib: total_kib >> 10,
        available_mib: available_kib >> 10,
    })
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The number after a line's first word.
fn figure(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}
