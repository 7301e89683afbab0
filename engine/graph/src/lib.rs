//! Makes what a file declares true, with the least work.
//!
//! [`client::prepare`] turns a Spec into a request that names no path of the server's. The planner, a pure function,
//! compares it with what exists. The executor then works through the plan's graph. Templates that are built on first
//! use, built in or made through E2B's API go through the same recipes and the same step cache.

#![forbid(unsafe_code)]

mod apply;
mod blobs;
mod board;
mod build_permits;
mod builtin;
mod checkouts;
pub mod client;
mod collector;
mod content;
mod declaration;
mod digest;
mod disk_shares;
mod dockerfile;
mod grants;
mod graph;
mod image_templates;
mod integrity;
mod lazy;
mod limits;
mod marks;
mod mirror;
mod outdated;
mod patterns;
mod pins;
mod plan;
mod recipe;
mod records;
mod refresh;
mod remove;
mod results;
pub mod sdk;
mod upstreams;
mod volume_reads;
pub mod wire;
mod work;

use aenv_model::{Error, Result};

pub use crate::board::{state_of, view};
pub use crate::builtin::{built_in_names, builtin_specs};
pub use crate::collector::Collector;
pub use crate::digest::Digest;
pub use crate::graph::Graph;
pub use crate::image_templates::{ImageTemplates, Source};
pub use crate::integrity::{Damaged, Verified};
pub use crate::mirror::Mirror;
pub use crate::patterns::is_pattern;
pub use crate::work::{BUILDER_PACKAGES, BUILDER_SUITE};
