//! `POST /aenv/quiesce`: make the guest ready for a capture.

use serde::{Deserialize, Serialize};

use crate::process::Mark;

/// envd sends what a microVM has written to its volumes, answers, then closes every host connection, this one
/// last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quiesce {
    /// Kill every process but envd, and forget every command.
    pub kill_processes: bool,
    /// Write the root filesystem's dirty pages to its disk.
    pub sync: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuiesceRequest {
    pub options: Quiesce,
    pub marks: Vec<Mark>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quiesced {
    /// envd is the only process, and remembers nothing that a client has yet to ask for.
    pub idle: bool,
}
