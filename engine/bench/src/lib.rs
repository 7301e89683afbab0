//! Times a private server beside its baselines, in turns, so that both see the same machine.
//!
//! Every stopwatch runs from the request until a command has succeeded in the last child.
//!
//! The baselines start guests with no jail, so only `aenv bench` may call this crate, and never a server.

#![forbid(unsafe_code)]

mod bare;
mod peers;
mod report;
mod subject;
mod suites;
mod templates;
mod timing;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use aenv_block::Transport;
use aenv_container::Criu;
use anyhow::Result;
use bytes::Bytes;
use serde_json::Value;

pub use crate::report::Row;
pub use crate::suites::{Options, measure};

/// A client of the server that is measured. Any answer but a success is an error.
#[async_trait::async_trait(?Send)]
pub trait Server {
    async fn get(&self, route: &str) -> Result<Bytes>;

    /// Each `{}` of `route` takes the next of `values`.
    async fn post(&self, route: &str, values: &[&str], body: Value) -> Result<Bytes>;

    /// Applies a `.aenv.kdl` file.
    async fn apply(&self, file: &Path) -> Result<()>;

    fn sandbox(&self, id: &str, token: Option<&str>) -> aenv_guest::Client;

    async fn delete(&self, id: &str) -> Result<()>;

    async fn delete_all(&self) -> Result<()>;
}

/// How that server is set up, so that the baselines can restore its snapshots.
pub struct Setup<'a> {
    /// With no symbolic link in it.
    pub home: PathBuf,
    pub block_transport: Option<Transport>,
    pub block_helper: Vec<OsString>,
    pub container_helper: Vec<OsString>,
    pub container_directory: PathBuf,
    /// Not called for microVMs, whose host may have no CRIU.
    pub find_criu: &'a dyn Fn() -> Result<Criu>,
}

/// Reports progress. Unlike `eprintln!`, it does not panic when nobody reads.
fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
