//! One command, from its start until envd forgets it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;

use aenv_wire::process::{End, ProcessConfig};
use nix::sys::signal::Signal;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, mpsc};

use super::log::Log;
use crate::clock::Clock;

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
    pub tag: Option<String>,
    pub has_terminal: bool,
    pub clock: Rc<Clock>,
    pub live: RefCell<Option<Live>>,
    pub log: RefCell<Log>,
    /// Set when the process is reaped.
    pub status: Cell<Option<ExitStatus>>,
    /// Whether the end waits for output that the process's children hold open.
    pub waits_for_children: Cell<bool>,
    /// Set once all output is in the log.
    pub outcome: Cell<Option<Outcome>>,
    /// Whether a client has followed it, and has not been told how it ended.
    pub is_unheard: Cell<bool>,
    /// Told of every change to the above.
    pub changed: Notify,
}

impl Command {
    pub fn signal(&self, signal: i32) {
        // SAFETY: killpg has no memory effects. A group that is already gone needs no signal.
        unsafe { libc::killpg(self.pid as libc::pid_t, signal) };
        if signal == libc::SIGKILL {
            self.waits_for_children.set(false);
            self.changed.notify_waiters();
        }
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
        (None, number) => Signal::try_from(number).map_or(format!("signal {number}"), |name| format!("signal {name}")),
    };
    End {
        exit_code: status.code().unwrap_or(-1),
        exited: status.code().is_some(),
        error: (!status.success()).then(|| text.clone()),
        status: text,
        signal: status.signal(),
    }
}
