//! The text of the files that tell a guest its size.
//!
//! A guest sees a machine whose other processors are offline. Its own keep the host's numbers, which are those that
//! `sched_getaffinity` and `sched_getcpu` give.

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use aenv_backend::{Cgroup, Cgroups};
use anyhow::Result;

use super::processors;

/// The unit of `/proc/stat`.
const TICK_MILLIS: u128 = 10;

/// Lines of `/proc/meminfo` that are sums of the cgroup's counters.
const COUNTED: [(&str, &[&str]); 20] = [
    ("Cached", &["file"]),
    ("Active", &["active_anon", "active_file"]),
    ("Inactive", &["inactive_anon", "inactive_file"]),
    ("Active(anon)", &["active_anon"]),
    ("Inactive(anon)", &["inactive_anon"]),
    ("Active(file)", &["active_file"]),
    ("Inactive(file)", &["inactive_file"]),
    ("Unevictable", &["unevictable"]),
    ("Dirty", &["file_dirty"]),
    ("Writeback", &["file_writeback"]),
    ("AnonPages", &["anon"]),
    ("Mapped", &["file_mapped"]),
    ("Shmem", &["shmem"]),
    ("KReclaimable", &["slab_reclaimable"]),
    ("Slab", &["slab_reclaimable", "slab_unreclaimable"]),
    ("SReclaimable", &["slab_reclaimable"]),
    ("SUnreclaim", &["slab_unreclaimable"]),
    ("KernelStack", &["kernel_stack"]),
    ("PageTables", &["pagetables"]),
    ("AnonHugePages", &["anon_thp"]),
];
/// Lines that describe the kernel, and no use of it.
const CONSTANT: [&str; 2] = ["VmallocTotal", "Hugepagesize"];

const V2_CONTROLLERS: [&str; 5] = ["cpuset", "cpu", "cpuacct", "memory", "pids"];

#[derive(Clone, Copy, Debug)]
pub enum Figure {
    Meminfo,
    Cpuinfo,
    Stat,
    Online,
    Controllers,
}

impl Figure {
    pub const ALL: [Self; 5] = [
        Self::Meminfo,
        Self::Cpuinfo,
        Self::Stat,
        Self::Online,
        Self::Controllers,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::Meminfo => "/proc/meminfo",
            Self::Cpuinfo => "/proc/cpuinfo",
            Self::Stat => "/proc/stat",
            Self::Online => "/sys/devices/system/cpu/online",
            Self::Controllers => "/proc/cgroups",
        }
    }

    pub fn name(self) -> &'static str {
        self.path().rsplit('/').next().unwrap_or_default()
    }

    /// Its name on the FUSE mount.
    pub fn file_name(self, sandbox: &str) -> String {
        format!("{sandbox}.{}", self.name())
    }

    /// From Linux 6.12 `/proc/cgroups` may leave out what v1 cannot use, and most JVMs then ignore v2's limits.
    pub fn is_needed(self) -> bool {
        static MISLEADS: LazyLock<bool> = LazyLock::new(|| {
            let lacks = |text: &str, name| !text.contains(&format!("\n{name}\t"));
            let text = fs::read_to_string(Figure::Controllers.path());
            Cgroups::host_is_unified()
                && text.is_ok_and(|text| V2_CONTROLLERS.iter().any(|name| lacks(&text, name)))
        });
        !matches!(self, Self::Controllers) || *MISLEADS
    }
}

/// The host's own files, whose form the guests' follow.
pub struct Host {
    meminfo: String,
    cpuinfo: String,
    processors: Vec<usize>,
}

impl Host {
    pub fn read() -> Result<Self> {
        let read = |figure: Figure| fs::read_to_string(figure.path());
        Ok(Self {
            meminfo: read(Figure::Meminfo)?,
            cpuinfo: read(Figure::Cpuinfo)?,
            processors: processors::usable()?,
        })
    }

    /// `reader` is the thread that asks.
    pub fn text(&self, figure: Figure, cgroup: &Cgroup, reader: u32) -> String {
        match figure {
            Figure::Meminfo => meminfo(&self.meminfo, cgroup),
            Figure::Cpuinfo => cpuinfo(&self.cpuinfo, &self.processors_of(cgroup)),
            Figure::Stat => stat(cgroup, &self.processors_of(cgroup), uptime(reader)),
            Figure::Online => ranges(&self.processors_of(cgroup)) + "\n",
            Figure::Controllers => {
                let rows = V2_CONTROLLERS.map(|name| format!("{name}\t0\t1\t1\n"));
                format!(
                    "#subsys_name\thierarchy\tnum_cgroups\tenabled\n{}",
                    rows.concat()
                )
            }
        }
    }

    fn processors_of(&self, cgroup: &Cgroup) -> Vec<usize> {
        let own = cgroup.processors();
        if own.is_empty() {
            self.processors
                .iter()
                .copied()
                .take(cgroup.cpus().max(1))
                .collect()
        } else {
            own
        }
    }
}

fn meminfo(host: &str, cgroup: &Cgroup) -> String {
    let memory = cgroup.memory();
    let sum = |names: &[&str]| {
        names
            .iter()
            .map(|name| memory.counters.get(name))
            .sum::<u64>()
    };
    let free = memory.limit.saturating_sub(memory.charged);
    let available =
        (free + sum(&["active_file", "inactive_file", "slab_reclaimable"])).min(memory.limit);
    let line = |line: &str| {
        let name = line.split(':').next().unwrap_or_default();
        let bytes = match name {
            _ if CONSTANT.contains(&name) => return format!("{line}\n"),
            "MemTotal" | "CommitLimit" => memory.limit,
            "MemFree" => free,
            "MemAvailable" => available,
            "Committed_AS" => memory.limit - available,
            _ => COUNTED
                .iter()
                .find(|counted| counted.0 == name)
                .map_or(0, |counted| sum(counted.1)),
        };
        format!(
            "{:<15} {:>8}{}\n",
            format!("{name}:"),
            bytes >> 10,
            if line.ends_with("kB") { " kB" } else { "" }
        )
    };
    host.lines().map(line).collect()
}

/// Each processor is shown as a core of its own, all in one socket, so that counts of cores agree with it.
fn cpuinfo(host: &str, processors: &[usize]) -> String {
    let mut text = String::new();
    for paragraph in host.split_terminator("\n\n") {
        let number = paragraph
            .lines()
            .find_map(|line| line.strip_prefix("processor")?.split_once(':'));
        let number = number.and_then(|(_, number)| number.trim().parse::<usize>().ok());
        if number.is_some_and(|number| !processors.contains(&number)) {
            continue;
        }
        for line in paragraph.lines() {
            let label = line.split(':').next().unwrap_or_default();
            let own = match label.trim_end() {
                "physical id" => Some(0),
                "core id" => number,
                "siblings" | "cpu cores" => Some(processors.len()),
                _ => None,
            };
            text += &own.map_or_else(|| format!("{line}\n"), |own| format!("{label}: {own}\n"));
        }
        text.push('\n');
    }
    text
}

/// The cgroup's time is spread evenly, since v2 does not keep it by processor.
fn stat(cgroup: &Cgroup, processors: &[usize], uptime: Duration) -> String {
    let count = processors.len() as u32;
    let busy = cgroup.cpu_time();
    let system = cgroup.system_time();
    let times = [
        busy.saturating_sub(system),
        system,
        (uptime * count).saturating_sub(busy),
    ];
    let row = |label: &str, parts: u32| {
        let [user, system, idle] = times.map(|time| (time / parts).as_millis() / TICK_MILLIS);
        format!("{label} {user} 0 {system} {idle} 0 0 0 0 0 0\n")
    };
    let rows: String = processors
        .iter()
        .map(|number| row(&format!("cpu{number}"), count))
        .collect();
    let booted = clock(libc::CLOCK_REALTIME).saturating_sub(uptime).as_secs();
    format!(
        "{}{rows}intr 0\nctxt 0\nbtime {booted}\nprocesses 0\nprocs_running 1\nprocs_blocked 0\n\
         softirq 0 0 0 0 0 0 0 0 0 0 0\n",
        row("cpu ", 1)
    )
}

/// As the reader's `/proc/uptime` has it. A restored guest has a time namespace, and `ps` needs the two to agree.
fn uptime(reader: u32) -> Duration {
    let offsets = fs::read_to_string(format!("/proc/{reader}/timens_offsets")).unwrap_or_default();
    let offset = offsets.lines().find_map(|line| {
        let mut numbers = line
            .strip_prefix("boottime")?
            .split_whitespace()
            .map(|word| word.parse::<i128>().ok());
        Some(numbers.next()?? * 1_000_000_000 + numbers.next()??)
    });
    let nanos = clock(libc::CLOCK_BOOTTIME).as_nanos() as i128 + offset.unwrap_or(0);
    Duration::from_nanos(nanos.try_into().unwrap_or(0))
}

pub fn clock(id: libc::clockid_t) -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(id, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// As the kernel writes a list of processors.
fn ranges(processors: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    processors
        .chunk_by(|one, next| one + 1 == *next)
        .map(range)
        .collect::<Vec<_>>()
        .join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processors_from_two_sockets_are_shown_as_cores_of_one() {
        let paragraph = |number: usize, socket: usize, core: usize, count: usize| {
            format!(
                "processor\t: {number}\nphysical id\t: {socket}\nsiblings\t: {count}\ncore id\t\t: {core}\n\
                 cpu cores\t: {count}\nflags\t\t: fpu\npower management:\n\n"
            )
        };
        let host: String = (0..16)
            .map(|number| paragraph(number, number / 8, number % 4, 8))
            .collect();
        assert_eq!(
            cpuinfo(&host, &[1, 13]),
            paragraph(1, 0, 1, 2) + &paragraph(13, 0, 13, 2)
        );
    }

    #[test]
    fn neighbours_are_written_as_a_range() {
        assert_eq!(ranges(&[0, 1, 2, 5, 62, 63]), "0-2,5,62-63");
    }
}
