//! The paths and headers that envd answers to.

pub const HEALTH: &str = "/health";
pub const METRICS: &str = "/metrics";
pub const ENVS: &str = "/envs";
/// The end of the latest commands' output. E2B has no such route.
pub const LOGS: &str = "/logs";
pub const FILES: &str = "/files";

pub const INIT: &str = "/aenv/init";
pub const QUIESCE: &str = "/aenv/quiesce";
pub const ARCHIVE: &str = "/aenv/archive";
/// With `?port=N` or `?socket=PATH`, upgrades the connection to a stream. What the guest sends comes in pieces, each after its length
/// in two big-endian bytes, and an empty one ends it: Firecracker's vsock carries no half close, and drops unread bytes
/// after a whole one.
pub const TUNNEL: &str = "/aenv/tunnel";

pub const START: &str = "/process.Process/Start";
pub const CONNECT: &str = "/process.Process/Connect";
pub const LIST: &str = "/process.Process/List";
pub const UPDATE: &str = "/process.Process/Update";
pub const SEND_INPUT: &str = "/process.Process/SendInput";
/// Served by the host, as a series of [`SEND_INPUT`] calls.
pub const STREAM_INPUT: &str = "/process.Process/StreamInput";
pub const SEND_SIGNAL: &str = "/process.Process/SendSignal";
pub const CLOSE_STDIN: &str = "/process.Process/CloseStdin";

pub const STAT: &str = "/filesystem.Filesystem/Stat";
pub const MAKE_DIR: &str = "/filesystem.Filesystem/MakeDir";
pub const MOVE: &str = "/filesystem.Filesystem/Move";
pub const LIST_DIR: &str = "/filesystem.Filesystem/ListDir";
pub const REMOVE: &str = "/filesystem.Filesystem/Remove";
pub const WATCH_DIR: &str = "/filesystem.Filesystem/WatchDir";
pub const CREATE_WATCHER: &str = "/filesystem.Filesystem/CreateWatcher";
pub const GET_WATCHER_EVENTS: &str = "/filesystem.Filesystem/GetWatcherEvents";
pub const REMOVE_WATCHER: &str = "/filesystem.Filesystem/RemoveWatcher";

pub mod header {
    /// On `Start`, how long the command may live. On other streams, how long the stream may.
    pub const TIMEOUT_MS: &str = "connect-timeout-ms";
    /// Seconds of silence after which a stream gets a keepalive.
    pub const KEEPALIVE: &str = "keepalive-ping-interval";
    /// On `Connect`, how many bytes of the command's output the client already has.
    pub const OFFSET: &str = "aenv-offset";
    /// The host's name for one follower of a stream. It stays the same when the host reconnects.
    pub const READER: &str = "aenv-reader";
    /// Tells one file from another that replaced it. A download that sends it fails if the file was replaced.
    pub const FILE_ID: &str = "aenv-file-id";
    /// Which service of a group a request is for. The host reads it, and envd never sees it.
    pub const SERVICE: &str = "aenv-service";
    /// Marks a refusal that changed nothing, after which the host sends the same request again.
    pub const RETRY: &str = "aenv-retry";
}
