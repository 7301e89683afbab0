//! One command, from its start until envd forgets it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;

use aenv_wire::process::{End, ProcessConfig};
use nix::sys::signal::Signal;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, mpsc};

use super::history::History;
use super::log::Log;
use super::tree::ProcessTree;
use crate::clock::Clock;

/// How much of a command's output `logs` gives.
const LOGGED_BYTES: usize = 16 << 10;

/// An end of a pipe, or a terminal's master.
pub type Descriptor = Rc<AsyncFd<File>>;

#[derive(Clone, Copy)]
pub enum Outcome {
    Finished(ExitStatus),
    TimedOut,
}

/// What goes when the command ends. The configuration may hold secrets.
pub struct Live {
    pub config: ProcessConfig,
    pub input: Option<mpsc::Sender<Vec<u8>>>,
    pub terminal: Option<Descriptor>,
}

pub struct Command {
    /// Also its session's and its process group's id.
    pub pid: u32,
    pub tree: ProcessTree,
    pub tag: Option<String>,
    pub has_terminal: bool,
    pub history: History,
    pub clock: Rc<Clock>,
    pub live: RefCell<Option<Live>>,
    pub log: RefCell<Log>,
    /// Set when the process is reaped.
    pub status: Cell<Option<ExitStatus>>,
    /// The last of what was written after its end, by the processes that it left running.
    pub later_output: RefCell<VecDeque<u8>>,
    /// Set once all output is in the log.
    pub outcome: Cell<Option<Outcome>>,
    /// Whether a client has followed it, and has not been told how it ended.
    pub is_unheard: Cell<bool>,
    /// Told of every change to the above.
    pub changed: Notify,
}

impl Command {
    pub fn add_later_output(&self, bytes: &[u8]) {
        let written = &self.history.written_later;
        written.set(written.get() + bytes.len() as u64);
        let mut later = self.later_output.borrow_mut();
        let bytes = &bytes[bytes.len().saturating_sub(LOGGED_BYTES)..];
        let excess = (later.len() + bytes.len()).saturating_sub(LOGGED_BYTES);
        later.drain(..excess);
        later.extend(bytes);
    }

    /// The end of all that it and its processes have written.
    pub fn last_output(&self, bytes: usize) -> Vec<u8> {
        let bytes = bytes.min(LOGGED_BYTES);
        let later = self.later_output.borrow();
        let mut output = self.log.borrow().tail(bytes.saturating_sub(later.len()));
        output.extend(later.range(later.len().saturating_sub(bytes)..));
        output
    }

    pub async fn wait_for<T>(&self, value: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            if let Some(value) = value(self) {
                return value;
            }
            self.changed.notified().await;
        }
    }
}

pub fn describe(status: ExitStatus) -> End {
    let text = match (status.code(), status.signal().unwrap_or(0)) {
        (Some(code), _) => format!("exit status {code}"),
        (None, number) => Signal::try_from(number)
            .map_or(format!("signal {number}"), |name| format!("signal {name}")),
    };
    End {
        exit_code: status.code().unwrap_or(-1),
        exited: status.code().is_some(),
        error: (!status.success()).then(|| text.clone()),
        status: text,
        signal: status.signal(),
    }
}
