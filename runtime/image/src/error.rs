use std::fmt::Display;
use std::io;

use aenv_model::{Error, ErrorKind, Result};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub fn not_found(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::NotFound, message)
}

pub fn internal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Internal, message)
}

pub trait Context<T> {
    /// Puts `subject` before the error's message.
    fn context(self, subject: impl Display) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(|error| {
            let kind = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::Exhausted,
                _ => ErrorKind::Internal,
            };
            Error::new(kind, format!("{subject}: {error}"))
        })
    }
}

impl<T> Context<T> for Result<T> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(|error| Error::new(error.kind, format!("{subject}: {error}")))
    }
}

/// Runs file work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| internal(error.to_string()))?
}
