use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// Somebody whom the host does not trust, and what may be used to fetch an image for them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    /// Only images fetched under the same name share layers.
    pub name: String,
    /// Whether the host's own registry logins may be used.
    pub host_logins: bool,
    /// Where a registry may be, beside the internet.
    pub host_ports: BTreeSet<u16>,
    pub private_ranges: Vec<Ipv4Net>,
}
