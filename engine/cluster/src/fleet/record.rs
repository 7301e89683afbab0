//! The fleet's record of one sandbox: its node, and that node's last word on it. It is stored as JSON.

use std::sync::Arc;

use aenv_node::Exported;
use aenv_node_api::{SandboxStatus, State};
use serde::{Deserialize, Serialize};

use super::member::Member;

#[derive(Clone, Serialize, Deserialize)]
pub struct Placed {
    #[serde(skip)]
    pub node: Option<Arc<Member>>,
    /// Its version is the fleet's.
    pub status: SandboxStatus,
    /// The version that its node gave the status.
    #[serde(skip)]
    pub node_version: u64,
    /// Its node may have been asked to pause, resume or roll it back, and has not said how that ended.
    #[serde(default)]
    pub is_changing: bool,
    /// The digest of the image that it came from.
    pub image: String,
    /// It mounts a volume that is in its node's home.
    pub has_volumes: bool,
    /// Its copy in the object store. This is erased before it may run again, so there never is a stale one.
    pub paused: Option<Arc<Exported>>,
}

impl Placed {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        let mut placed: Self = serde_json::from_str(json)?;
        // Earlier releases stored a passing state in place of the flag.
        placed.is_changing |= placed.status.state().is_passing();
        Ok(placed)
    }

    pub fn with_status(self, status: SandboxStatus) -> Self {
        Self {
            node_version: status.version,
            status,
            is_changing: false,
            ..self
        }
    }

    /// Whatever their versions.
    pub fn has_status(&self, status: &SandboxStatus) -> bool {
        self.status
            == SandboxStatus {
                version: self.status.version,
                ..status.clone()
            }
    }

    pub fn is_on(&self, member: &Member) -> bool {
        self.node
            .as_ref()
            .is_some_and(|node| node.epoch == member.epoch)
    }

    /// Whether it may have a guest, now or without being asked.
    pub fn is_live(&self) -> bool {
        self.is_changing || self.status.is_active()
    }

    /// Whether gateways may send its traffic straight to its node, which wakes one that it has evicted.
    pub fn takes_traffic(&self) -> bool {
        !self.is_changing && self.status.is_active()
    }

    /// What it adds to its node's load. While it is being resumed, its start counts instead.
    pub fn load_mib(&self) -> u64 {
        if self.status.is_active() {
            self.status.machine.memory_mib
        } else {
            0
        }
    }

    /// Whether nothing is to be done about a status in its node's list.
    pub fn agrees_with(&self, status: &SandboxStatus) -> bool {
        let is_kept = status.is_active() || self.paused.is_some();
        status.state().is_passing() || is_kept && !self.is_changing && self.has_status(status)
    }

    /// What is left of it without its node.
    pub fn without_node(mut self, cause: String) -> Self {
        self.node = None;
        self.is_changing = false;
        if self.paused.is_none() && self.status.state() != State::Stopped {
            self.status.is_lost = true;
            self.status.cause = Some(cause);
            self.status.has_memory = false;
            // Listeners have been told of it, and would count it twice.
            self.status.passed = None;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::state::FleetState;

    /// As the first releases wrote it.
    fn stored(state: &str, paused: &str) -> Placed {
        let json = format!(
            r#"{{"status": {{"id": "a", "state": "{state}", "has_memory": true, "cause": null,
                "machine": {{"cpus": 1, "memory_mib": 64, "disk_mib": 1024}},
                "limits_hit": {{"memory": false, "processes": false, "disk": false}}}},
            "image": "sha256:0", "has_volumes": false, "paused": {paused}}}"#
        );
        Placed::read(&json).unwrap()
    }

    #[test]
    fn an_earlier_release_s_record_takes_traffic_only_if_it_was_running() {
        assert!(stored("running", "null").takes_traffic());
        for state in ["pausing", "resuming"] {
            let placed = stored(state, "null");
            assert!(placed.is_live() && !placed.takes_traffic(), "{state}");
            assert!(
                !placed.agrees_with(&stored("running", "null").status),
                "{state}"
            );
        }
    }

    #[test]
    fn only_a_pause_in_the_object_store_outlasts_its_node() {
        let copy = r#"{"parts": [], "version": 1, "content": {}}"#;
        assert_eq!(
            stored("paused", copy)
                .without_node("lost".into())
                .status
                .state(),
            State::Paused
        );
        for state in ["running", "resuming", "paused"] {
            let lost = stored(state, "null").without_node("lost".into());
            assert_eq!(lost.status.state(), State::Stopped, "{state}");
            assert_eq!(lost.status.cause.as_deref(), Some("lost"));
            assert!(!lost.is_live());
        }
    }

    #[test]
    fn an_evicted_sandbox_is_live_and_needs_no_copy() {
        let mut placed = stored("paused", "null");
        assert!(!placed.is_live() && !placed.agrees_with(&placed.status));
        placed.status.is_evicted = true;
        assert!(placed.takes_traffic() && placed.agrees_with(&placed.status));
    }

    #[test]
    fn the_version_rises_only_when_the_status_differs() {
        let mut state = FleetState::default();
        let mut changes = state.listeners.add();
        for (name, node_version) in [("running", 0), ("running", 900), ("paused", 7)] {
            let mut placed = stored(name, "null");
            placed.status.version = node_version;
            state.set_sandbox(placed);
        }
        let told: Vec<_> = std::iter::from_fn(|| changes.try_recv().ok())
            .map(|it| (it.state(), it.version))
            .collect();
        assert_eq!(told, [(State::Running, 1), (State::Paused, 2)]);
    }
}
