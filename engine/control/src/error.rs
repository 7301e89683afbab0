pub use aenv_node_api::ErrorKind;
use aenv_node_api::{Fault, Remedy};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message for a person, and a kind for the caller's next move.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub remedy: Option<Remedy>,
    pub fault: Fault,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: None, fault: kind.into() }
    }

    /// If processes could not be saved or restored, says how `verb` does without them.
    pub(crate) fn with_way_out(mut self, verb: &str) -> Self {
        if self.remedy == Some(Remedy::WithoutMemory) {
            let cause = self.message.trim_end().trim_end_matches('.');
            self.message = format!("{cause}. `aenv {verb} --no-memory` keeps the files, without the processes");
        }
        self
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
}

impl From<aenv_node_api::Error> for Error {
    fn from(error: aenv_node_api::Error) -> Self {
        Self { kind: error.kind, message: error.message, remedy: error.remedy, fault: error.fault }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        if error.as_database_error().is_some_and(|error| error.message().contains("disk is full")) {
            let message = "the server's disk is full: make room, or run `aenv gc`, and try again";
            return Self::new(ErrorKind::Exhausted, message);
        }
        Self::internal(format!("the catalog failed: {error}"))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(format!("a record in the catalog is damaged: {error}"))
    }
}
