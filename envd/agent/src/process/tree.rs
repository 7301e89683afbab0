//! Finding every process that a command started, whatever group, session or parent it has since taken.
//!
//! A command gets a label that all its descendants inherit. In a microVM that is a cgroup. A container can make none,
//! and CRIU cannot restore the orphans of a subreaper. So there it is a hard limit on file locks: Linux does not
//! enforce that limit, CRIU restores it, and nothing in a container may raise it again, not even `sudo`.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, open};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;

const CGROUPS: &str = "/sys/fs/cgroup/commands";
/// High enough to limit nothing, and still positive to a program that reads it as a signed number.
const HIGHEST_LIMIT: u64 = 1 << 52;
/// A killed process forks no more, so a few rounds find them all. The bound is for a guest that races to prevent it.
const MAX_ROUNDS: usize = 64;
/// How long killed processes get to disappear.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Label {
    Cgroup { number: u64, procs_file: CString },
    LockLimit(u64),
}

/// Gives each command a label that no earlier one had.
#[derive(Default)]
pub struct Labels {
    issued: Cell<u64>,
}

impl Labels {
    pub fn issue(&self, owns_kernel: bool) -> Option<Label> {
        self.issued.update(|issued| issued + 1);
        let number = self.issued.get();
        owns_kernel
            .then(|| new_cgroup(number))
            .flatten()
            .or_else(|| {
                let (_, hard) = getrlimit(Resource::RLIMIT_LOCKS).ok()?;
                hard.min(HIGHEST_LIMIT)
                    .checked_sub(number)
                    .map(Label::LockLimit)
            })
    }
}

fn new_cgroup(number: u64) -> Option<Label> {
    // The kernel refuses to remove one that still has processes.
    for earlier in fs::read_dir(CGROUPS).into_iter().flatten().flatten() {
        if earlier.file_type().is_ok_and(|kind| kind.is_dir()) {
            let _ = fs::remove_dir(earlier.path());
        }
    }
    fs::create_dir_all(format!("{CGROUPS}/{number}")).ok()?;
    Some(Label::Cgroup {
        number,
        procs_file: CString::new(format!("{CGROUPS}/{number}/cgroup.procs")).ok()?,
    })
}

impl Label {
    /// Labels the calling process, without allocating. If that fails, its session and its children still lead to it.
    pub fn label_self(&self) {
        let _ = match self {
            Self::Cgroup { procs_file, .. } => {
                open(procs_file.as_c_str(), OFlag::O_WRONLY, Mode::empty())
                    .and_then(|file| nix::unistd::write(file, b"0").map(drop))
            }
            Self::LockLimit(limit) => setrlimit(Resource::RLIMIT_LOCKS, *limit, *limit),
        };
    }

    fn is_on(&self, pid: u32) -> bool {
        match self {
            Self::Cgroup { number, .. } => {
                let ours = format!("/commands/{number}");
                let cgroups = read(pid, "cgroup");
                cgroups
                    .lines()
                    .filter_map(|line| line.strip_prefix("0::"))
                    .any(|it| Path::new(it).starts_with(&ours))
            }
            Self::LockLimit(limit) => {
                let limits = read(pid, "limits");
                let soft_and_hard = limits
                    .lines()
                    .find_map(|line| line.strip_prefix("Max file locks"));
                soft_and_hard.and_then(|it| it.split_whitespace().nth(1)?.parse().ok())
                    == Some(*limit)
            }
        }
    }
}

/// A command's own process, and all that it started.
pub struct ProcessTree {
    /// Also the id of its session.
    pub leader: u32,
    pub label: Option<Label>,
}

impl ProcessTree {
    /// Signals each process once.
    pub fn signal(&self, signal: i32) {
        self.members().into_iter().for_each(|pid| send(pid, signal));
    }

    /// Kills them all before it first yields, and then waits for them to disappear.
    pub async fn kill(&self) {
        let mut killed = BTreeSet::new();
        for _ in 0..MAX_ROUNDS {
            let found: Vec<_> = self.members().difference(&killed).copied().collect();
            if found.is_empty() {
                break;
            }
            found.iter().for_each(|pid| send(*pid, libc::SIGKILL));
            killed.extend(found);
        }
        // For a guest that has unmounted `/proc`.
        self.signal_group(libc::SIGKILL);

        let started = Instant::now();
        while !killed.is_empty() && started.elapsed() < PATIENCE {
            tokio::time::sleep(Duration::from_millis(1)).await;
            killed.retain(|pid| Path::new(&format!("/proc/{pid}")).exists());
        }
    }

    pub fn signal_group(&self, signal: i32) {
        // SAFETY: killpg has no memory effects. A group that is already gone needs no signal.
        unsafe { libc::killpg(self.leader.cast_signed(), signal) };
    }

    /// Those that have the label or the session, and their descendants.
    fn members(&self) -> BTreeSet<u32> {
        let mut children: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        let mut pending = Vec::new();
        for pid in other_processes() {
            let Some((parent, session)) = parent_and_session(&read(pid, "stat")) else {
                continue;
            };
            if session == self.leader || self.label.as_ref().is_some_and(|label| label.is_on(pid)) {
                pending.push(pid);
            } else {
                children.entry(parent).or_default().push(pid);
            }
        }
        let mut members = BTreeSet::new();
        while let Some(pid) = pending.pop() {
            members.insert(pid);
            pending.extend(children.remove(&pid).unwrap_or_default());
        }
        members
    }
}

fn other_processes() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| *pid != std::process::id())
}

/// Empty if the process has gone.
fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
        .into_owned()
}

fn parent_and_session(stat: &str) -> Option<(u32, u32)> {
    // The program's name comes first, in brackets, and may hold anything. Then: state, parent, group, session.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    Some((fields.nth(1)?.parse().ok()?, fields.nth(1)?.parse().ok()?))
}

fn send(pid: u32, signal: i32) {
    // SAFETY: kill has no memory effects. A process that is already gone needs no signal.
    unsafe { libc::kill(pid.cast_signed(), signal) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_cannot_pass_for_its_parent_or_session() {
        assert_eq!(
            parent_and_session("40 (a) S 1 1 1 \n) R 7 8 9 0 -1"),
            Some((7, 9))
        );
        assert_eq!(parent_and_session(""), None);
    }
}
