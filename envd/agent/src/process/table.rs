//! Every command that envd remembers, and the reaping of all children.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use aenv_wire::process::{CommandLog, ListResponse, Mark, ProcessInfo, Selector};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::Interest;

use super::command::Command;
use super::tree::Labels;
use crate::agent::Agent;
use crate::error::{Code, Failure, Result};

/// How many ended commands keep their exit status, and how much output they keep between them.
const MAX_ENDED: usize = 1024;
const MAX_ENDED_OUTPUT: u64 = 8 << 20;
/// How many commands `logs` gives.
const LOGGED_COMMANDS: usize = 50;
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Processes {
    pub(super) labels: Labels,
    running: RefCell<BTreeMap<u32, Rc<Command>>>,
    /// Oldest first.
    ended: RefCell<VecDeque<Rc<Command>>>,
    started: Cell<u64>,
}

fn matches(command: &Command, selector: &Selector) -> bool {
    match selector {
        Selector::Pid(pid) => command.pid == *pid,
        Selector::Tag(tag) => command.tag.as_ref() == Some(tag),
    }
}

impl Processes {
    pub(super) fn next_number(&self) -> u64 {
        self.started.replace(self.started.get() + 1)
    }

    pub(super) fn insert(&self, command: Rc<Command>) {
        self.running.borrow_mut().insert(command.pid, command);
    }

    pub(super) fn mark_ended(&self, command: &Rc<Command>) {
        let removed = self
            .running
            .borrow_mut()
            .extract_if(.., |_, other| Rc::ptr_eq(other, command))
            .next();
        if removed.is_none() {
            return;
        }
        let mut ended = self.ended.borrow_mut();
        ended.push_back(command.clone());
        let now = command.clock.now();
        let is_awaited = |command: &Command| command.log.borrow().is_awaited(now);
        if ended.len() > MAX_ENDED
            && let Some(oldest) = ended.iter().position(|command| !is_awaited(command))
        {
            ended.remove(oldest);
        }
        let mut total = 0;
        for command in ended.iter().rev() {
            total += command.log.borrow().size();
            if total > MAX_ENDED_OUTPUT && !is_awaited(command) {
                command.log.borrow_mut().discard();
            }
        }
    }

    pub(super) fn running(&self, selector: &Selector) -> Result<Rc<Command>> {
        self.running
            .borrow()
            .values()
            .rfind(|command| matches(command, selector))
            .cloned()
            .ok_or_else(|| {
                let message = match selector {
                    Selector::Pid(pid) => format!("process with pid {pid} not found"),
                    Selector::Tag(tag) => format!("process with tag '{tag}' not found"),
                };
                Failure::new(Code::NotFound, message)
            })
    }

    pub(super) fn running_or_ended(&self, selector: &Selector) -> Result<Rc<Command>> {
        let ended = || {
            self.ended
                .borrow()
                .iter()
                .rfind(|command| matches(command, selector))
                .cloned()
        };
        self.running(selector)
            .or_else(|failure| ended().ok_or(failure))
    }

    pub(super) fn remembered_pids(&self) -> Vec<u32> {
        let ended = self.ended.borrow();
        self.running
            .borrow()
            .keys()
            .copied()
            .chain(ended.iter().map(|command| command.pid))
            .collect()
    }

    pub fn list(&self) -> ListResponse {
        let describe = |command: &Rc<Command>| {
            let config = command.live.borrow().as_ref()?.config.clone();
            Some(ProcessInfo {
                config,
                pid: command.pid,
                tag: command.tag.clone(),
            })
        };
        ListResponse {
            processes: self
                .running
                .borrow()
                .values()
                .filter_map(describe)
                .collect(),
        }
    }

    /// Of the commands that run, and then the latest to end. The newest share `bytes` of output.
    pub fn logs(&self, mut bytes: usize) -> Vec<CommandLog> {
        let running = self.running.borrow();
        let ended = self.ended.borrow();
        // A server writes on after the command that started it has ended, and no number of later ones hides that.
        let (outlived, others): (Vec<_>, Vec<_>) = ended
            .iter()
            .rev()
            .partition(|command| command.history.written_later.get() > 0);
        let outlived = outlived.into_iter().take(LOGGED_COMMANDS / 2);
        let mut commands: Vec<_> = (running.values().chain(outlived).chain(others))
            .filter(|command| !["", ":"].contains(&command.history.text.as_str()))
            .take(LOGGED_COMMANDS)
            .collect();
        commands.sort_by_key(|command| Reverse(command.history.number));
        let mut logs = Vec::new();
        for command in commands {
            let log = command.to_log(bytes);
            bytes = bytes.saturating_sub(log.output.len());
            logs.push(log);
        }
        logs.reverse();
        logs
    }

    pub fn apply(&self, marks: &[Mark]) {
        for mark in marks {
            if let Ok(command) = self.running_or_ended(&Selector::Pid(mark.pid)) {
                command
                    .log
                    .borrow_mut()
                    .mark(mark.reader, mark.offset, command.clock.now());
                command.changed.notify_waiters();
            }
        }
    }

    /// Whether every other process has ended, and no command's end is still news to its client.
    pub fn are_done_with(&self) -> bool {
        !self.reap()
            && self.running.borrow().is_empty()
            && !self.ended.borrow().iter().any(|it| it.is_unheard.get())
    }

    /// Kills every other process, waits until they are gone, and forgets every command.
    pub async fn kill_all(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            self.running
                .borrow()
                .values()
                .for_each(|command| command.tree.signal_group(libc::SIGKILL));
            // Anywhere but at the root of a pid namespace, "every process" would reach far beyond the sandbox.
            if crate::is_init() {
                // SAFETY: kill has no memory effects.
                unsafe { libc::kill(-1, libc::SIGKILL) };
            }
            let has_children = self.reap();
            if !has_children {
                self.running.take();
                self.ended.take();
                return Ok(());
            }
            if started.elapsed() > KILL_TIMEOUT {
                return Err(Failure::new(
                    Code::Internal,
                    "a process in the sandbox does not die when killed",
                ));
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Collects every dead child, orphans included, and returns whether live ones remain.
    fn reap(&self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call. nix's wrapper would lose children killed by a real-time signal.
            let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) };
            if pid <= 0 {
                return pid == 0;
            }
            if let Some(command) = self.running.borrow().get(&(pid as u32))
                && command.status.get().is_none()
            {
                let status = ExitStatus::from_raw(status);
                let now = command.clock.now();
                command.history.end(status, now);
                command.status.set(Some(status));
                command.changed.notify_waiters();
            }
        }
    }
}

/// Call it before any other thread exists: they must all block `SIGCHLD`.
pub fn reap_children(agent: Rc<Agent>) -> io::Result<()> {
    let mask = SigSet::from(Signal::SIGCHLD);
    mask.thread_block()?;
    let signals = SignalFd::with_flags(&mask, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let signals = crate::readiness::register(signals, Interest::READABLE)?;
    tokio::task::spawn_local(async move {
        while let Ok(mut ready) = signals.readable().await {
            while let Ok(Some(_)) = signals.get_ref().read_signal() {}
            ready.clear_ready();
            agent.processes.reap();
        }
    });
    Ok(())
}
