//! A service's place in its group. It is stored with snapshots.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// In one group, its main service included.
pub const MAX_SERVICES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    /// What the others may also call it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub aliases: BTreeSet<String>,
    /// Two services reach each other if they have one of these in common.
    pub networks: BTreeSet<String>,
    /// It reaches nothing outside the group, whatever the group's policy allows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_internal: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Share>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub read_only: ReadOnly,
}

/// Paths that are each mounted on itself at a boot, and whether as read-only. One that is not is inside one that is.
pub type ReadOnly = BTreeMap<String, bool>;

/// A folder that several services have. Each copy of the group has its own, which is captured with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub name: String,
    /// Absolute, in the service.
    pub path: String,
}

impl Service {
    /// The network of a service that names none.
    pub const DEFAULT_NETWORK: &str = "default";

    pub fn reaches(&self, other: &Self) -> bool {
        !self.networks.is_disjoint(&other.networks)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.name).chain(&self.aliases)
    }
}
