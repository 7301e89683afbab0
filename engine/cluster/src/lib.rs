//! Several hosts as one. PostgreSQL coordinates, S3 holds the bytes, and a process has one of three roles:
//!
//! - a [`node`] serves its host's sandboxes for as long as it holds its lease;
//! - a [`scheduler`] is control and the API over all of the nodes, while it holds the one lease that there is for that;
//! - a [`gateway`] passes calls to the scheduler and sandboxes' traffic to their nodes, and stores nothing.

#![forbid(unsafe_code)]

mod database;
mod fleet;
pub mod gateway;
mod lease;
pub mod node;
mod peer;
mod placement;
mod protocol;
mod remote;
mod roster;
pub mod scheduler;
mod trust;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// How a role reaches the database. It has no `Debug`, as the URL may hold a password.
#[derive(Clone)]
pub struct Config {
    /// A `postgres://` URL.
    pub database: String,
    /// How long a node or a scheduler may be silent before it is given up.
    pub lease: Duration,
}

/// Where the other roles reach this one. `own` is the address from which it reaches them.
fn address_of(
    advertise: Option<&str>,
    listening: SocketAddr,
    own: Option<IpAddr>,
) -> anyhow::Result<String> {
    Ok(match (advertise, own) {
        (Some(address), _) => address.to_owned(),
        _ if !listening.ip().is_unspecified() => listening.to_string(),
        (None, Some(own)) => SocketAddr::new(own, listening.port()).to_string(),
        (None, None) => anyhow::bail!("cannot tell this host's address: set --advertise"),
    })
}

fn internal(error: impl std::fmt::Display) -> aenv_model::Error {
    aenv_model::Error::new(aenv_model::ErrorKind::Internal, error.to_string())
}
