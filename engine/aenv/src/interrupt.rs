//! Ctrl-C and `kill`, for verbs that tidy up first.

use std::process::ExitCode;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// From its making on, those signals no longer end the process by themselves.
pub struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
}

impl Interrupts {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// The number of the next signal.
    pub async fn next(&mut self) -> i32 {
        tokio::select! {
            _ = self.interrupt.recv() => libc::SIGINT,
            _ = self.terminate.recv() => libc::SIGTERM,
        }
    }
}

/// What a shell reports for a process that the signal ended.
pub fn exit_code(signal: i32) -> ExitCode {
    ExitCode::from(128 + signal as u8)
}
