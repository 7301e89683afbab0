//! Several hosts as one. PostgreSQL coordinates, S3 holds the bytes, and a process has one of three roles:
//!
//! - a [`node`] serves its host's sandboxes over HTTP for as long as it holds its lease;
//! - a [`scheduler`] is control and the API over all of the nodes, while it holds the one lease that there is for that;
//! - a [`gateway`] passes calls to the scheduler and sandboxes' traffic to their nodes, and keeps nothing.

#![forbid(unsafe_code)]

mod database;
mod fleet;
pub mod gateway;
mod lease;
pub mod node;
mod peer;
pub mod placement;
mod protocol;
mod remote;
pub mod scheduler;

use std::time::Duration;

/// What every role is told. It has no `Debug`, as the URL may hold a password.
#[derive(Clone)]
pub struct Config {
    /// A `postgres://` URL.
    pub database: String,
    /// How long a node or a scheduler may be silent before it is given up.
    pub lease: Duration,
    /// The `host:port` at which the other roles reach this one, if that is not where it listens.
    pub advertise: Option<String>,
}

fn internal(error: impl std::fmt::Display) -> aenv_model::Error {
    aenv_model::Error::new(aenv_model::ErrorKind::Internal, error.to_string())
}
