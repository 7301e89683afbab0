//! E2B's `process.Process` service, and the fields that make its commands durable.
//!
//! An offset counts the bytes of a command's output, over all its streams, in the order that envd read them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Empty;
use crate::json::{self, is_default};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessConfig {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: PtySize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PtySize {
    pub cols: u32,
    pub rows: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StartRequest {
    pub process: ProcessConfig,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// A pipe when absent.
    pub stdin: Option<bool>,
    pub aenv: Option<StartOptions>,
}

/// A command that has these waits longer for its client to reconnect. Its variables are never listed, and a relative
/// `cwd` starts at the default directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StartOptions {
    pub shell: Option<Shell>,
    pub keep: Keep,
}

/// Leaves the choice of a shell to envd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shell {
    /// `cmd` is a script.
    Script,
    /// An interactive login shell.
    Login,
}

/// What gives way when a command writes faster than it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    /// The command waits.
    #[default]
    All,
    /// The oldest output is dropped.
    Latest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectRequest {
    pub process: Selector,
    /// Where to start. Absent, it is where the last reader to leave stopped.
    #[serde(default)]
    pub offset: Option<u64>,
    /// Filled in by the host.
    #[serde(default)]
    pub marks: Vec<Mark>,
}

/// How far a reader had really got when it left. envd knows only what it sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub pid: u32,
    pub reader: u64,
    pub offset: u64,
}

/// A message of a `Start` or `Connect` stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessMessage {
    pub event: ProcessEvent,
    /// The offset that follows this message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// When not zero, this many bytes were dropped here, and the event's data is a notice that says so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cut: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessEvent {
    Start { pid: u32 },
    Data(Data),
    End(End),
    Keepalive(Empty),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Data {
    Stdout(#[serde(with = "json::bytes")] Vec<u8>),
    Stderr(#[serde(with = "json::bytes")] Vec<u8>),
    Pty(#[serde(with = "json::bytes")] Vec<u8>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// -1 after a signal.
    pub exit_code: i32,
    pub exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListResponse {
    pub processes: Vec<ProcessInfo>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    pub config: ProcessConfig,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Stdin(#[serde(with = "json::bytes")] Vec<u8>),
    Pty(#[serde(with = "json::bytes")] Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendInputRequest {
    pub process: Selector,
    pub input: Input,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StreamInputMessage {
    Start { process: Selector },
    Data { input: Input },
    Keepalive(Empty),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendSignalRequest {
    pub process: Selector,
    pub signal: Signal,
}

/// `SIGNAL_SIGKILL` and the like, or any signal's number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Signal {
    Number(i32),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CloseStdinRequest {
    pub process: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpdateRequest {
    pub process: Selector,
    #[serde(default)]
    pub pty: Option<Pty>,
}

/// `GET /logs` gives these, in the order that they were started. With `?bytes=N`, the newest commands share that much
/// output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommandLog {
    pub pid: u32,
    /// As a person would type it. A long one is cut.
    pub command: String,
    /// Milliseconds since 1970.
    pub started_ms: i64,
    /// How long it ran. Absent while it runs.
    pub millis: Option<u64>,
    /// `running`, or how it ended.
    pub status: String,
    /// Absent while it runs, and after a signal.
    pub exit_code: Option<i32>,
    pub killed_by: Option<Killer>,
    /// How many bytes it and its processes have written in all.
    pub written: u64,
    /// The end of it, from all streams.
    pub output: String,
}

/// What ended a command that did not end by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Killer {
    Timeout,
    Client,
    /// A container sees its host's count of such kills, so the host confirms this against the sandbox's own.
    Memory,
    #[serde(other)]
    Unknown,
}
