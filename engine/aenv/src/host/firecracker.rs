//! Firecracker on this host.

use std::sync::Arc;

use aenv_backend::Backend;
use anyhow::{Result, bail};

use crate::settings::Settings;

const ABSENT: &str = "this build has no Firecracker backend";

/// A line that describes it, or why it cannot be used.
pub async fn check(_settings: &Settings) -> Result<String> {
    bail!(ABSENT)
}

pub async fn setup(_settings: &Settings) -> Result<()> {
    bail!(ABSENT)
}

pub async fn open(_settings: &Settings, _host: &aenv_node::Host) -> Result<Arc<dyn Backend>> {
    bail!(ABSENT)
}
