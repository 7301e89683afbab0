//! What the guest's kernel says is in use.

use std::cell::Cell;
use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use aenv_wire::{FULL_DISK_BYTES, Metrics};

use crate::error::{Context, Result};

#[derive(Default)]
pub struct Meter {
    /// The busy and total ticks at the previous sample.
    ticks: Cell<(u64, u64)>,
    inherited_oom_kills: Cell<u64>,
}

impl Meter {
    /// What a fork's parent ran out of is not the fork's.
    pub fn restart(&self) {
        self.inherited_oom_kills.set(oom_kills());
    }

    fn cpu_percent(&self, stat: &str) -> f64 {
        let fields = stat.split_whitespace().skip(1).take(8);
        let ticks: Vec<u64> = fields.filter_map(|field| field.parse().ok()).collect();
        let total: u64 = ticks.iter().sum();
        let idle_and_waiting: u64 = ticks.iter().skip(3).take(2).sum();
        let busy = total - idle_and_waiting;
        let (busy_before, total_before) = self.ticks.replace((busy, total));
        let share = busy.saturating_sub(busy_before) as f64
            / total.saturating_sub(total_before).max(1) as f64;
        (share.min(1.0) * 10_000.0).round() / 100.0
    }
}

pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
        .unwrap_or(0)
}

fn is_out_of_processes() -> Option<bool> {
    let most: u64 = fs::read_to_string("/proc/sys/kernel/threads-max")
        .ok()?
        .trim()
        .parse()
        .ok()?;
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let threads: u64 = load.split_once('/')?.1.split(' ').next()?.parse().ok()?;
    // A user's own limit is half of the kernel's.
    Some(threads >= most / 2)
}

pub fn sample(meter: &Meter) -> Result<Metrics> {
    let stat = fs::read_to_string("/proc/stat").doing("read /proc/stat")?;
    let meminfo = fs::read_to_string("/proc/meminfo").doing("read /proc/meminfo")?;
    let memory = |name: &str| {
        let kib = meminfo.lines().find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        });
        kib.unwrap_or(0u64).saturating_mul(1024)
    };
    let disk = nix::sys::statvfs::statvfs("/").doing("measure the root filesystem")?;
    let disk_taken = disk.blocks().saturating_sub(disk.blocks_free()) * disk.fragment_size();
    let disk_used = disk_taken.saturating_sub(crate::reserved_blocks::bytes());
    let disk_available = disk.blocks_available() * disk.fragment_size();
    Ok(Metrics {
        ts: SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |since| since.as_secs() as i64),
        cpu_count: stat
            .lines()
            .skip(1)
            .filter(|line| line.starts_with("cpu"))
            .count() as u32,
        cpu_used_pct: meter.cpu_percent(&stat),
        mem_total: memory("MemTotal:"),
        mem_used: memory("MemTotal:").saturating_sub(memory("MemAvailable:")),
        mem_cache: memory("Cached:"),
        disk_used,
        // Blocks held back to limit the disk are not the sandbox's.
        disk_total: disk_used + disk_available,
        out_of_memory: oom_kills() > meter.inherited_oom_kills.get(),
        out_of_processes: is_out_of_processes().unwrap_or(false),
        out_of_disk: disk_available < FULL_DISK_BYTES || disk.files() > 0 && disk.files_free() == 0,
    })
}
