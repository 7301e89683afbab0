use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message for a person, and a kind for the caller's next move.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    #[serde(default)]
    pub remedy: Option<Remedy>,
    #[serde(default)]
    pub fault: Fault,
}

/// Whose fault a failure was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// A program in the sandbox failed by itself. Only this can be the result of a job's child.
    Guest,
    /// The request is wrong, and would fail again.
    Caller,
    /// The same request may work later, or on another node.
    #[default]
    Host,
}

impl From<ErrorKind> for Fault {
    /// Never the guest's: only whoever ran its program can know that.
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Invalid | ErrorKind::NotFound | ErrorKind::Conflict | ErrorKind::Forbidden => Self::Caller,
            ErrorKind::NotRunning
            | ErrorKind::Exhausted
            | ErrorKind::PortClosed
            | ErrorKind::Unavailable
            | ErrorKind::NeverAnswered
            | ErrorKind::Internal => Self::Host,
        }
    }
}

/// What could make a call that failed succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// Its processes could not be saved or restored, and its files alone may be.
    WithoutMemory,
    /// Room may come, and ending a sandbox would make none.
    Wait,
    /// Ending another sandbox makes room, and so may waiting.
    Evict,
    /// As `Evict`, if the sandboxes that end hold this much between them.
    Free { memory_mib: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    NotFound,
    /// The sandbox is paused or stopped, and the call needs it running.
    NotRunning,
    /// The call does not fit the current state, such as pausing twice.
    Conflict,
    /// The request is at fault, a failing `on-fork` command included.
    Invalid,
    /// The project lacks a grant.
    Forbidden,
    /// There is no room. Without a [`Remedy`], nothing that control can do would make any.
    Exhausted,
    /// Nothing listens on that port.
    PortClosed,
    /// A guest was started, and its envd could not be reached. It has done nothing.
    NeverAnswered,
    /// The server is stopping, and did nothing.
    Unavailable,
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: None, fault: kind.into() }
    }

    pub fn with_remedy(self, remedy: impl Into<Option<Remedy>>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }
}
