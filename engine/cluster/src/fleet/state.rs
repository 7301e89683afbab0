//! All that a scheduler knows of its fleet, in memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use aenv_model::{Error, ErrorKind, Mount, Result};
use aenv_node_api::{DiskSpace, Listeners, SandboxId, SnapshotId, VolumeId};
use tokio::time::Instant;

use super::member::Member;
use super::record::Placed;
use super::snapshots::Stored;
use crate::placement::{NodeIndex, Placement};

#[derive(Default)]
pub struct FleetState {
    pub placement: Placement,
    /// By [`NodeIndex`].
    pub nodes: Vec<NodeEntry>,
    /// Why Kubernetes wants nothing new on a node, by name.
    pub barred: HashMap<String, &'static str>,
    /// Changed only by [`Self::set_sandbox`] and [`Self::remove_sandbox`].
    pub sandboxes: HashMap<SandboxId, Placed>,
    pub snapshots: HashMap<SnapshotId, Arc<Stored>>,
    /// Those that are in a node's home, with that node's name.
    pub volumes: HashMap<VolumeId, String>,
    pub shared_volumes: HashSet<VolumeId>,
    /// What the nodes that see those call their filesystem.
    pub shared_filesystem: String,
    pub listeners: Listeners,
    last_version: u64,
}

/// A node's name, and its latest lease.
pub struct NodeEntry {
    pub member: Arc<Member>,
    /// Absent until it has first answered or failed to.
    pub answers: Option<bool>,
    pub heard_at: Instant,
    /// Whether its lease had run out in the database, when that was last read.
    pub has_expired: bool,
    /// What it last said of itself, as it is in its row.
    pub description: String,
    pub shared_volumes: Option<String>,
    /// As of its last report.
    pub disks: Vec<DiskSpace>,
    pub is_settled: bool,
    pub leaving: bool,
    pub drained: bool,
    /// It has stopped, and its lease lasts until it is back: see [`crate::roster`].
    pub is_parked: bool,
    /// Why its own description rules it out.
    pub unfitness: Option<String>,
    /// Why it last failed to answer.
    pub silence: Option<String>,
    /// False once its row has gone.
    pub is_listed: bool,
}

impl NodeEntry {
    /// Whether a new scheduler still waits for it. With `is_late`, it waits only for those that answer.
    pub fn is_awaited(&self, is_late: bool) -> bool {
        !self.is_settled
            && !self.is_parked
            && !self.member.lost.is_cancelled()
            && (!is_late || self.answers != Some(false))
    }
}

impl FleetState {
    pub fn state_of(&self, entry: &NodeEntry) -> &'static str {
        match entry {
            _ if entry.member.lost.is_cancelled() => "lost",
            NodeEntry {
                is_parked: true, ..
            } => "stopped",
            NodeEntry {
                answers: None | Some(false),
                ..
            } => "unreachable",
            NodeEntry { leaving: true, .. } => "leaving",
            NodeEntry { drained: true, .. } => "drained",
            _ if self.unfitness_of(entry).is_some() => "incompatible",
            _ => self.barred.get(&entry.member.name).unwrap_or(&"ready"),
        }
    }

    /// What an operator can do about its state, if anything.
    pub fn problem_of(&self, entry: &NodeEntry) -> Option<String> {
        match entry {
            _ if entry.member.lost.is_cancelled() => None,
            NodeEntry {
                is_parked: true, ..
            } => Some("its home has the only copy of some paused sandboxes: start it again, or delete them".into()),
            NodeEntry {
                silence: Some(why), ..
            } => Some(format!(
                "{why}; if it is running, give it a --listen or an --advertise that the scheduler can reach"
            )),
            _ => self.unfitness_of(entry),
        }
    }

    fn unfitness_of(&self, entry: &NodeEntry) -> Option<String> {
        let elsewhere =
            "it does not see the shared volumes: give it the other nodes' --volumes-dir";
        let lacks_volumes = || (!self.sees_shared_volumes(entry)).then(|| elsewhere.into());
        entry.unfitness.clone().or_else(lacks_volumes)
    }

    pub fn is_parked(&self, member: &Member) -> bool {
        let entry = &self.nodes[member.index];
        entry.is_parked && entry.member.epoch == member.epoch
    }

    /// Whether it has any sandbox that exists nowhere else.
    pub fn is_needed(&self, member: &Member) -> bool {
        let ids = member.sandboxes.lock();
        let mut placed = ids.iter().filter_map(|id| self.sandboxes.get(id));
        placed.any(|placed| placed.paused.is_none())
    }

    pub fn sees_shared_volumes(&self, entry: &NodeEntry) -> bool {
        self.shared_volumes.is_empty()
            || entry.shared_volumes.as_ref() == Some(&self.shared_filesystem)
    }

    /// Whether any of these keeps its sandbox on one node.
    pub fn is_pinned_by(&self, mounts: &[Mount<VolumeId>]) -> bool {
        mounts
            .iter()
            .any(|mount| self.volumes.contains_key(&mount.volume))
    }

    pub fn change_entry(&mut self, index: NodeIndex, change: impl FnOnce(&mut NodeEntry)) {
        change(&mut self.nodes[index]);
        self.placement
            .set_open(index, self.state_of(&self.nodes[index]) == "ready");
    }

    pub fn member(&self, name: &str) -> Result<Arc<Member>> {
        let entry = self
            .nodes
            .iter()
            .find(|entry| entry.is_listed && entry.member.name == name);
        let unknown = || {
            Error::new(
                ErrorKind::NotFound,
                format!("there is no node {name:?}: `aenv node ls` lists them"),
            )
        };
        entry.map(|entry| entry.member.clone()).ok_or_else(unknown)
    }

    /// The only node that will do, if volumes in a home are needed and there are any.
    pub fn volumes_node(&self, is_needed: bool) -> Result<Option<NodeIndex>> {
        let name = self.volumes.values().next().filter(|_| is_needed);
        name.map(|name| self.member(name).map(|member| member.index))
            .transpose()
    }

    /// Versions of different nodes cannot be compared, so each status that is news gets one of the fleet's.
    pub fn set_sandbox(&mut self, mut new: Placed) {
        let id = new.status.id.clone();
        match self
            .remove_sandbox(&id)
            .filter(|old| old.has_status(&new.status))
        {
            Some(old) => new.status.version = old.status.version,
            None => {
                self.last_version += 1;
                new.status.version = self.last_version;
                self.listeners.tell(&new.status);
            }
        }
        if let Some(node) = &new.node {
            node.sandboxes.lock().insert(id.clone());
            node.is_in_step.store(false, SeqCst);
            self.placement.occupy(node.index, new.load_mib());
        }
        self.sandboxes.insert(id, new);
    }

    pub fn remove_sandbox(&mut self, id: &SandboxId) -> Option<Placed> {
        let old = self.sandboxes.remove(id)?;
        if let Some(node) = &old.node {
            node.sandboxes.lock().remove(id);
            node.is_in_step.store(false, SeqCst);
            self.placement.vacate(node.index, old.load_mib());
        }
        Some(old)
    }
}
