//! `POST /aenv/init`: the whole fork contract in one round trip.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// What envd must make true before a sandbox is handed out. Absent parts stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Init {
    /// Sent after every boot and restore. The node fills it in.
    pub wake: Option<Wake>,
    pub identity: Option<Identity>,
    /// Replaces the defaults of new commands.
    pub defaults: Option<Defaults>,
    /// Accounts to add if the image lacks them, each with a group, a home and passwordless sudo.
    pub accounts: Vec<String>,
    /// The `on-fork` commands, run in order after everything else. The first failure fails the call.
    pub run: Vec<Hook>,
}

/// What only the host knows when a guest wakes up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wake {
    /// Wall-clock time since the Unix epoch. Absent where the guest shares the host's clock.
    pub clock_nanos: Option<u64>,
    /// Seeds the guest's kernel, where it has its own, and envd.
    pub entropy: [u8; 32],
    /// `eth0`, where the host cannot configure it from outside.
    pub interface: Option<Interface>,
    /// Written to `/etc/resolv.conf` after a boot, unless it names them already.
    pub nameservers: Vec<Ipv4Addr>,
    /// The volumes that the guest must have, and no others. Containers get theirs from outside.
    pub nfs_mounts: Vec<NfsMount>,
    /// Paths to mount each on itself, once, and whether as read-only. Containers have that done as they boot.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub read_only: BTreeMap<String, bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
    pub mtu: u32,
    /// A service's second address, from which it reaches the rest of its [`GROUP_PREFIX`] through the gateway.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_address: Option<Ipv4Addr>,
}

pub const GROUP_PREFIX: u8 = 24;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NfsMount {
    /// `address:/export`.
    pub source: String,
    pub path: String,
    /// For the envd in a snapshot of aenv 0.1.0, which has the kernel's NFS client mount the volume.
    pub options: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    /// 32 hex digits.
    pub machine_id: String,
    /// What the hostname stands for. Absent, it is on the loopback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Ipv4Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    /// A name, a number, or either with `:group`. Root when absent.
    pub user: Option<String>,
    /// The user's home when absent.
    pub workdir: Option<String>,
}

/// A shell command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    pub command: String,
    #[serde(default)]
    pub user: Option<String>,
    pub timeout_ms: u64,
}
