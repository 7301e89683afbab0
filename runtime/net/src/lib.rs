//! A network for each sandbox, with DNS, outbound NAT and a policy.
//!
//! ```text
//! container eth0 ── veth sb0 ─┐
//!                             ├─ router namespace ── veth aenv0 ── host ── the world
//! microVM eth0 ──── tap sb1 ──┘
//! ```
//!
//! Every guest has the same address, so a snapshot is right wherever it is restored. The router tells guests apart
//! by their links, and a link's device group selects its policy: starting a sandbox changes no firewall rule.

mod addresses;
mod bandwidth;
mod conntrack;
mod dns;
mod doctor;
mod gateway;
mod group;
mod guest_link;
mod host_firewall;
mod namespace;
mod netlink;
mod networks;
mod new_connections;
mod nft;
mod policy;
mod policy_chains;
mod router;
mod router_firewall;
mod rtnetlink;
mod rules;
mod sandbox;
mod slots;

use aenv_model::{Error, ErrorKind, Result};
pub use ipnet::Ipv4Net;

pub use crate::addresses::{GATEWAY, GUEST_ADDRESS, GUEST_MAC, MAX_SANDBOXES, NAMESERVER};
pub use crate::doctor::check;
pub use crate::gateway::GatewayListener;
pub use crate::group::{GroupNetwork, Membership};
pub use crate::networks::{Config, Net, NetRecord, Networks, Tap};
pub use crate::new_connections::{admit_new_connections, delay_new_connections};

/// Runs `work` off the async threads. It finishes even if the caller hangs up.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T> {
    let result = tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| match error.downcast::<Error>() {
        Ok(error) => error,
        Err(error) => Error::new(ErrorKind::Internal, format!("{error:#}")),
    })
}
