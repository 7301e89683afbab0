//! Makes what a file declares true, with the least work.
//!
//! [`client::prepare`] turns a Spec into a request that names no path of the server's. The planner, a pure function,
//! compares it with what exists. The executor then works through the plan's graph. Templates that are built on first
//! use, built in or made through E2B's API go through the same recipes and the same step cache.

#![forbid(unsafe_code)]

mod apply;
mod blobs;
mod builtin;
mod checkouts;
pub mod client;
mod content;
mod declaration;
mod digest;
mod dockerfile;
mod error;
mod grants;
mod graph;
mod integrity;
mod lazy;
mod locks;
mod mirror;
mod pins;
mod plan;
mod recipe;
mod records;
mod refresh;
mod remove;
mod results;
pub mod sdk;
mod trim;
mod turns;
mod volume_reads;
pub mod wire;
mod work;

pub use crate::builtin::builtin_specs;
pub use crate::declaration::parent_of;
pub use crate::digest::Digest;
pub use crate::error::{Error, Result};
pub use crate::graph::Graph;
pub use crate::integrity::{Damaged, Verified};
pub use crate::mirror::Mirror;
