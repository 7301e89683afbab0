//! The host's side of envd.
//!
//! A node keeps one [`Link`] to each sandbox, which hides captures from the requests that pass through it. Everyone
//! else uses a [`Client`], which runs commands and moves files over any [`Transport`].

#![forbid(unsafe_code)]

mod client;
mod link;
mod message;

pub use aenv_wire::archive::{Extract, Pack};
pub use aenv_wire::filesystem::{Entry, FileType};
pub use aenv_wire::process::{CommandLog, PtySize};
pub use aenv_wire::quiesce::Quiesce;
pub use aenv_wire::{ENVD_PORT, ENVD_VERSION};

pub use crate::client::{Client, Command, Control, Event, Exit, Output, Process, Transport};
pub use crate::link::{Detach, Dial, Link};
