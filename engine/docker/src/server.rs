//! What the front asks of an aenv server.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aenv_api::native::{Fork, Image, SandboxRow};
use aenv_model::Result;
use aenv_node_api::Connection;
use async_trait::async_trait;
use tokio::sync::mpsc;

pub struct Build {
    /// Of the template to make.
    pub name: String,
    pub context: PathBuf,
    pub dockerfile: PathBuf,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    pub no_cache: bool,
    pub memory_mib: u64,
}

/// Each call acts in one project, with one key.
#[async_trait]
pub trait Server: Send + Sync + 'static {
    /// A microVM's memory fixes its size.
    fn runs_microvms(&self) -> bool;

    async fn images(&self) -> Result<Vec<Image>>;
    /// Pulls nothing.
    async fn image(&self, name: &str) -> Result<Image>;
    async fn pull(&self, reference: &str) -> Result<Image>;
    /// Sends its log a line at a time. Dropping the call cancels it.
    async fn build(&self, build: Build, log: mpsc::Sender<String>) -> Result<()>;
    async fn remove_template(&self, name: &str) -> Result<()>;

    /// Gives the sandbox's id.
    async fn start(&self, request: Fork) -> Result<String>;
    async fn describe(&self, sandbox: &str) -> Result<SandboxRow>;
    async fn pause(&self, sandbox: &str, memory: bool) -> Result<()>;
    /// Does nothing to one that runs.
    async fn resume(&self, sandbox: &str, memory: bool) -> Result<()>;
    async fn snapshot_files(&self, sandbox: &str, name: &str) -> Result<()>;
    async fn delete(&self, sandbox: &str) -> Result<()>;
    fn guest(&self, sandbox: &str) -> aenv_guest::Client;
    async fn dial(&self, sandbox: &str, port: u16) -> Result<Connection>;
}
