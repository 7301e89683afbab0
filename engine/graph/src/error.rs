use aenv_dsl::Place;
use aenv_node_api::{ErrorKind, Fault};

use crate::wire::Failure;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message for a person, with the text at fault and what a failed command left behind.
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: ErrorKind,
    pub fault: Fault,
    pub message: String,
    pub place: Option<Place>,
    pub exit_code: Option<i32>,
    pub output: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, fault: kind.into(), message: message.into(), place: None, exit_code: None, output: String::new() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// A program in the sandbox failed by itself.
    pub(crate) fn guest(message: impl Into<String>) -> Self {
        Self { fault: Fault::Guest, ..Self::invalid(message) }
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Points at `place`, unless something more exact already does.
    pub(crate) fn at(mut self, place: Place) -> Self {
        self.place.get_or_insert(place);
        self
    }

    pub(crate) fn during(mut self, what: impl std::fmt::Display) -> Self {
        self.message = format!("{what}: {}", self.message);
        self
    }

    /// Everything in one text, for a reader who does not have the file.
    pub(crate) fn in_full(&self, file: Option<&str>) -> String {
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

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Failure {
    fn from(Error { message, place, exit_code, output, .. }: Error) -> Self {
        Self { message, place, exit_code, output }
    }
}

impl From<Error> for aenv_control::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind, error.in_full(None))
    }
}

impl From<aenv_control::Error> for Error {
    fn from(error: aenv_control::Error) -> Self {
        Self { fault: error.fault, ..Self::new(error.kind, error.message) }
    }
}

impl From<aenv_node_api::Error> for Error {
    fn from(error: aenv_node_api::Error) -> Self {
        Self { fault: error.fault, ..Self::new(error.kind, error.message) }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        aenv_control::Error::from(error).into()
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        aenv_control::Error::from(error).into()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let full = error.kind() == std::io::ErrorKind::StorageFull;
        let kind = if full { ErrorKind::Exhausted } else { ErrorKind::Internal };
        Self::new(kind, format!("the server could not use its files: {error}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(format!("a task of the server ended early: {error}"))
    }
}
