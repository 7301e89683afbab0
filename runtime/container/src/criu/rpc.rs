//! The messages of CRIU's RPC that aenv uses. The tags are CRIU's.

use prost::Message;

pub const DUMP: i32 = 1;
pub const RESTORE: i32 = 2;
pub const NOTIFY: i32 = 6;

pub const IGNORE_CGROUPS: i32 = 0;
pub const SKIP_NETWORK_LOCK: i32 = 3;

#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "2")]
    pub options: Option<Options>,
    #[prost(bool, tag = "3")]
    pub notify_success: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Options {
    #[prost(int32, required, tag = "1")]
    pub images_dir_fd: i32,
    #[prost(int32, tag = "2")]
    pub pid: i32,
    #[prost(bool, tag = "3")]
    pub leave_running: bool,
    #[prost(bool, tag = "5")]
    pub tcp_established: bool,
    #[prost(bool, tag = "8")]
    pub file_locks: bool,
    #[prost(int32, tag = "9")]
    pub log_level: i32,
    #[prost(string, tag = "10")]
    pub log_file: String,
    #[prost(bool, tag = "12")]
    pub notify_scripts: bool,
    #[prost(string, tag = "13")]
    pub root: String,
    #[prost(int32, optional, tag = "17")]
    pub work_dir_fd: Option<i32>,
    #[prost(bool, tag = "18")]
    pub link_remap: bool,
    #[prost(bool, tag = "26")]
    pub restore_sibling: bool,
    #[prost(int32, optional, tag = "34")]
    pub manage_cgroups_mode: Option<i32>,
    #[prost(uint32, tag = "35")]
    pub ghost_limit: u32,
    #[prost(string, repeated, tag = "36")]
    pub irmap_scan_paths: Vec<String>,
    #[prost(string, repeated, tag = "37")]
    pub external: Vec<String>,
    #[prost(uint32, tag = "38")]
    pub empty_namespaces: u32,
    #[prost(uint32, tag = "45")]
    pub seize_timeout_seconds: u32,
    #[prost(bool, tag = "46")]
    pub tcp_skip_in_flight: bool,
    #[prost(int32, tag = "64")]
    pub network_lock: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Response {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(bool, required, tag = "2")]
    pub success: bool,
    #[prost(message, optional, tag = "5")]
    pub notify: Option<Notify>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Notify {
    #[prost(string, tag = "1")]
    pub script: String,
    #[prost(int32, tag = "2")]
    pub pid: i32,
}
