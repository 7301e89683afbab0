//! The host's processors, how busy they are, and which of them a new sandbox gets.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity};

/// The kernel counts in hundredths of a second, so a shorter time tells little.
pub const SAMPLE: Duration = Duration::from_millis(100);
/// A processor that is busier than this has no time to spare.
pub const FULL: f64 = 0.85;

/// The share of the time that each processor was busy.
pub type Load = BTreeMap<usize, f64>;

/// Those that the server may run on, which leaves out what the operator has set apart.
pub fn usable() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Some(rustix::process::getpid()))?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|number| allowed.is_set(*number))
        .collect())
}

pub struct Meter {
    /// The idle and the total ticks of each usable processor, at the last sample.
    ticks: BTreeMap<usize, (u64, u64)>,
}

impl Meter {
    pub fn new() -> Result<Self> {
        Ok(Self {
            ticks: usable()?
                .into_iter()
                .map(|number| (number, (0, 0)))
                .collect(),
        })
    }

    /// The load since the last call. A processor that has gone offline is left out.
    pub fn sample(&mut self) -> Load {
        let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
        let row = |line: &str| {
            let (number, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
            let number = number.parse().ok()?;
            let ticks: Vec<u64> = ticks
                .split(' ')
                .take(8)
                .filter_map(|word| word.parse().ok())
                .collect();
            let idle = ticks.get(3..5)?.iter().sum();
            let total = ticks.iter().sum();
            let (was_idle, was_total) =
                std::mem::replace(self.ticks.get_mut(&number)?, (idle, total));
            let idle = idle.saturating_sub(was_idle);
            let total = total.saturating_sub(was_total);
            Some((
                number,
                total.saturating_sub(idle) as f64 / total.max(1) as f64,
            ))
        };
        stat.lines().filter_map(row).collect()
    }
}

/// Deals processors out in turn, so that idle sandboxes that wake together are already apart.
pub struct Placer {
    meter: Meter,
    load: Load,
    sampled: Instant,
    next: usize,
}

impl Placer {
    pub fn new() -> Result<Self> {
        let mut meter = Meter::new()?;
        Ok(Self {
            load: meter.sample(),
            meter,
            sampled: Instant::now(),
            next: 0,
        })
    }

    /// All that there are, if that is fewer.
    pub fn choose(&mut self, count: usize) -> Vec<usize> {
        if self.sampled.elapsed() > SAMPLE {
            self.load = self.meter.sample();
            self.sampled = Instant::now();
        }
        let chosen = assign_processors(&self.load, self.next, count);
        self.next = chosen.last().map_or(0, |last| last + 1);
        chosen
    }
}

/// Passes over full processors, unless they are most: a burst of starts would then swamp the few others.
fn assign_processors(load: &Load, next: usize, count: usize) -> Vec<usize> {
    let mut turns: Vec<usize> = load
        .range(next..)
        .chain(load.range(..next))
        .map(|(number, _)| *number)
        .collect();
    let is_full = |number: &usize| load[number] > FULL;
    if 2 * turns.iter().filter(|number| is_full(number)).count() <= turns.len() {
        turns.sort_by_key(is_full);
    }
    turns.truncate(count);
    turns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processors_are_dealt_in_turn_and_a_few_full_ones_last() {
        let load = Load::from([(1, 0.0), (2, 1.0), (3, 0.3), (6, 0.0)]);
        assert_eq!(assign_processors(&load, 2, 1), [3]);
        assert_eq!(assign_processors(&load, 4, 2), [6, 1]);
        assert_eq!(assign_processors(&load, 7, 9), [1, 3, 6, 2]);
        assert_eq!(
            assign_processors(&Load::from([(0, 1.0), (1, 1.0), (2, 0.0)]), 0, 2),
            [0, 1]
        );
    }
}
