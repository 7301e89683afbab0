//! The words that the language, control and the nodes share. Nothing here does I/O.

#![forbid(unsafe_code)]

mod error;
mod grants;
mod machine;
mod mount;
mod network;
mod place;
mod platform;
mod project;
mod service;
mod upstream;

pub use crate::error::{Error, ErrorKind, Fault, Remedy, Result};
pub use crate::grants::Grants;
pub use crate::machine::{BackendKind, Machine};
pub use crate::mount::Mount;
pub use crate::network::{
    Destination, NetworkPolicy, NetworkRules, PRIVATE_RANGES, Rule, is_name_byte, is_private,
};
pub use crate::place::Place;
pub use crate::platform::Platform;
pub use crate::project::{Authority, Principal, Project, check_catalog_name};
pub use crate::service::{MAX_SERVICES, ReadOnly, Service, Share};
pub use crate::upstream::{Header, Upstream};
