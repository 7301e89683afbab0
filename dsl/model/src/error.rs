use std::io;

use serde::{Deserialize, Serialize};

use crate::Place;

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
    /// The text of a file that is at fault.
    pub place: Option<Place>,
    /// Of a command that failed.
    pub exit_code: Option<i32>,
    #[serde(default)]
    pub output: String,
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
            ErrorKind::Invalid
            | ErrorKind::NotFound
            | ErrorKind::Conflict
            | ErrorKind::Forbidden => Self::Caller,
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
        Self {
            kind,
            message: message.into(),
            remedy: None,
            fault: kind.into(),
            place: None,
            exit_code: None,
            output: String::new(),
        }
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// A program in the sandbox failed by itself.
    pub fn guest(message: impl Into<String>) -> Self {
        Self {
            fault: Fault::Guest,
            ..Self::invalid(message)
        }
    }

    pub fn stopping() -> Self {
        Self::new(ErrorKind::Unavailable, "the server is stopping")
    }

    pub fn full_disk(cause: impl std::fmt::Display) -> Self {
        let advice = "the server's disk is full: make room, or run `aenv gc`, and try again";
        Self::new(ErrorKind::Exhausted, format!("{advice} ({cause})"))
    }

    pub fn with_remedy(self, remedy: impl Into<Option<Remedy>>) -> Self {
        Self {
            remedy: remedy.into(),
            ..self
        }
    }

    /// If processes could not be saved or restored, says how `verb` does without them.
    pub fn with_way_out(mut self, verb: &str) -> Self {
        if self.remedy == Some(Remedy::WithoutMemory) {
            let cause = self.message.trim_end().trim_end_matches('.');
            self.message = format!(
                "{cause}. `aenv {verb} --no-memory` keeps the files, without the processes"
            );
        }
        self
    }

    /// Points at `place`, unless something more exact already does.
    pub fn at(mut self, place: Place) -> Self {
        self.place.get_or_insert(place);
        self
    }

    pub fn during(mut self, what: impl std::fmt::Display) -> Self {
        self.message = format!("{what}: {}", self.message);
        self
    }

    /// Everything in one text, for a reader who does not have the file.
    pub fn in_full(&self, file: Option<&str>) -> String {
        let mut text = self.message.clone();
        if let (Some(file), Some(place)) = (file, self.place) {
            text += &format!(" (at {file}:{})", place.line);
        }
        if !self.output.is_empty() {
            text += &format!("\n{}", self.output);
        }
        text
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::full_disk(error),
            _ => Self::internal(format!("the server could not use its files: {error}")),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(format!("a record in the catalog is damaged: {error}"))
    }
}

#[cfg(feature = "sqlx")]
impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        const SQLITE_FULL: &str = "13";
        const POSTGRES_DISK_FULL: &str = "53100";
        match error
            .as_database_error()
            .and_then(|error| error.code())
            .as_deref()
        {
            Some(SQLITE_FULL | POSTGRES_DISK_FULL) => Self::full_disk(&error),
            _ => Self::internal(format!("the database failed: {error}")),
        }
    }
}

#[cfg(feature = "tokio")]
impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(format!("a task of the server ended early: {error}"))
    }
}
