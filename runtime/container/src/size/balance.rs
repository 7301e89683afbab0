//! Moving sandboxes off crowded processors, since the kernel moves no process out of its cpuset.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use aenv_backend::{Cgroup, Cgroups};

use super::figures::clock;
use super::processors::{FULL, Load, Meter, SAMPLE};

/// Looking at the sandboxes takes at most one part in this many of the host's time.
const THRIFT: u32 = 100;
/// A move must gain this much of a processor, so that noise moves nothing.
const WORTHWHILE: f64 = 0.25;
/// A sandbox that uses less of a processor than this is left where it is.
const IDLE: f64 = 0.01;

struct Sandbox {
    processors: Vec<usize>,
    /// The processors' worth of time that it got.
    used: f64,
}

pub fn run(cgroups: &Cgroups) -> anyhow::Result<()> {
    let mut meter = Meter::new()?;
    let mut earlier = (Instant::now(), HashMap::new());
    loop {
        let began = clock(libc::CLOCK_THREAD_CPUTIME_ID);
        let load = meter.sample();
        // While every processor has time to spare, nobody waits.
        let names = if load.values().any(|busy| *busy > FULL) {
            cgroups.list()
        } else {
            Vec::new()
        };
        let times: HashMap<_, _> = names
            .into_iter()
            .map(|name| (name.clone(), cgroups.get(&name).cpu_time()))
            .collect();
        let elapsed = earlier.0.elapsed();
        let active = |(name, time): (&String, &Duration)| {
            let used = time
                .saturating_sub(*earlier.1.get(name)?)
                .div_duration_f64(elapsed);
            let cgroup = (used > IDLE).then(|| cgroups.get(name))?;
            let processors = cgroup.processors();
            Some((cgroup, Sandbox { processors, used }))
        };
        let (active, mut sandboxes): (Vec<Cgroup>, Vec<Sandbox>) =
            times.iter().filter_map(active).unzip();
        earlier = (Instant::now(), times);
        for index in rearrange(&load, &mut sandboxes) {
            // It may have ended meanwhile.
            let _ = active[index].move_to(&sandboxes[index].processors);
        }
        let cost = clock(libc::CLOCK_THREAD_CPUTIME_ID) - began;
        std::thread::sleep(SAMPLE.max(cost * THRIFT / load.len().max(1) as u32));
    }
}

/// Who had a processor's time.
#[derive(Default)]
struct Shares {
    all: f64,
    largest: f64,
}

/// Gives the indexes of the sandboxes whose processors it changed.
///
/// A processor's crowd is how many processors' worth its users want. On a full one, those who want all that they can get
/// have equal shares, and the largest. So each user counts for its share over the largest.
fn rearrange(load: &Load, sandboxes: &mut [Sandbox]) -> Vec<usize> {
    let busy = |number: &usize| load.get(number).copied().unwrap_or(0.0);
    // Only the sum is known of a sandbox's time. It is taken to have run where its processors were busy.
    let share = |sandbox: &Sandbox, number: &usize| {
        sandbox.used * busy(number) / sandbox.processors.iter().map(busy).sum::<f64>().max(IDLE)
    };
    let mut full: BTreeMap<usize, Shares> = load
        .keys()
        .filter(|number| busy(number) > FULL)
        .map(|number| (*number, Shares::default()))
        .collect();
    for sandbox in sandboxes.iter() {
        for number in &sandbox.processors {
            if let Some(shares) = full.get_mut(number) {
                let share = share(sandbox, number);
                *shares = Shares {
                    all: shares.all + share,
                    largest: shares.largest.max(share),
                };
            }
        }
    }
    let mut crowds = load.clone();
    for (number, shares) in &mut full {
        // What is not these sandboxes' counts as one more user.
        let others = (busy(number) - shares.all).max(0.0);
        shares.largest = shares.largest.max(others);
        crowds.insert(*number, (shares.all + others) / shares.largest);
    }

    let mut moved = Vec::new();
    for (index, sandbox) in sandboxes.iter_mut().enumerate() {
        let mut processors = sandbox.processors.clone();
        for (place, from) in sandbox.processors.iter().enumerate() {
            let Some(shares) = full.get(from) else {
                continue;
            };
            let weight = share(sandbox, from) / shares.largest;
            let elsewhere = crowds
                .iter()
                .filter(|(number, _)| !processors.contains(number));
            let Some((&to, &crowd)) = elsewhere.min_by(|one, other| one.1.total_cmp(other.1))
            else {
                break;
            };
            let left_behind = crowds[from] - weight;
            if crowd + WORTHWHILE < left_behind {
                crowds.extend([(*from, left_behind), (to, crowd + weight)]);
                processors[place] = to;
            }
        }
        if processors != sandbox.processors {
            sandbox.processors = processors;
            moved.push(index);
        }
    }
    moved
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives where each sandbox ends up.
    fn rearranged(load: &[f64], sandboxes: &[(&[usize], f64)]) -> Vec<Vec<usize>> {
        let sandbox = |&(processors, used): &(&[usize], f64)| Sandbox {
            processors: processors.to_vec(),
            used,
        };
        let mut sandboxes: Vec<_> = sandboxes.iter().map(sandbox).collect();
        rearrange(&load.iter().copied().enumerate().collect(), &mut sandboxes);
        sandboxes
            .into_iter()
            .map(|sandbox| sandbox.processors)
            .collect()
    }

    #[test]
    fn sandboxes_that_share_a_processor_spread_over_the_idle_ones_at_once() {
        let mut places = rearranged(&[1.0, 0.0, 0.0, 0.0], &[(&[0][..], 0.25); 4]).concat();
        places.sort();
        assert_eq!(places, [0, 1, 2, 3]);
    }

    #[test]
    fn one_that_has_what_it_wants_stays() {
        assert_eq!(rearranged(&[1.0, 0.0], &[(&[0], 0.95)]), [[0]]);
        assert_eq!(rearranged(&[1.0, 0.0, 0.0], &[(&[0, 1], 1.0)]), [[0, 1]]);
        assert_eq!(
            rearranged(&[1.0, 1.0], &[(&[0], 0.5), (&[0], 0.5), (&[1], 1.0)]),
            [[0], [0], [1]]
        );
    }

    #[test]
    fn a_light_one_leaves_a_heavy_one_or_a_program_of_the_host() {
        assert_eq!(
            rearranged(&[1.0, 0.1], &[(&[0], 0.95), (&[0], 0.05)]),
            [[0], [1]]
        );
        assert_eq!(rearranged(&[1.0, 0.1], &[(&[0], 0.5)]), [[1]]);
    }

    #[test]
    fn a_full_host_is_shared_evenly() {
        let sandboxes = [vec![(&[0][..], 0.2); 5], vec![(&[1][..], 1.0)]].concat();
        assert_eq!(
            rearranged(&[1.0, 1.0], &sandboxes)
                .concat()
                .iter()
                .sum::<usize>(),
            3
        );
    }

    #[test]
    fn a_wide_one_keeps_its_count() {
        let places = rearranged(&[1.0, 1.0, 0.0, 0.0], &[(&[0, 1], 1.0), (&[0, 1], 1.0)]);
        assert_eq!(places, [[2, 3], [0, 1]]);
    }
}
