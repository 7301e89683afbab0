//! A group: services that are built, started and captured together.

use aenv_model::{NetworkRules, Place};
use serde::{Deserialize, Serialize};

use super::{Build, Machine, Settings, Source, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// In the order written. Names and aliases are host names without repeats, and `after` has no cycle.
    pub services: Vec<Service>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lazy: bool,
    /// The policy of every service's steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_network: Option<NetworkRules>,
    /// Mounts and `on-fork` are the main service's. The network policy holds for all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    /// Its names, networks and shares.
    pub member: aenv_model::Service,
    pub place: Place,
    pub source: Source,
    pub source_place: Place,
    #[serde(default, skip_serializing_if = "is_default")]
    pub machine: Machine,
    /// Without `network`, which is the group's to set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub build: Build,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<After>,
    /// Where Compose would mount something. They are made before the steps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<Folder>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Folder {
    /// Absolute.
    pub path: String,
    /// Otherwise one that the image has is left as it is.
    pub is_emptied: bool,
    pub mode: u32,
    /// It belongs to the service's user, and otherwise to root.
    pub is_users: bool,
}

/// What a service waits for before it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct After {
    /// The name of another service, not an alias.
    pub service: String,
    pub condition: Condition,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// Its `start`s have been launched.
    Started,
    /// Every `ready` of it has passed. For Compose's `service_healthy`, it must have a [`Probe::Health`](super::Probe).
    Ready,
    /// Its `start`s have all exited with 0.
    Completed,
}

/// Which of `names` is the sandbox that callers see: `main`, else `default`, else the first.
pub fn main_service<'a>(names: impl Iterator<Item = &'a str> + Clone) -> usize {
    let position = |wanted| names.clone().position(|name| name == wanted);
    position("main")
        .or_else(|| position("default"))
        .unwrap_or(0)
}
