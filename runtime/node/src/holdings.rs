//! How much of the home's disk each project holds.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aenv_backend::{Cgroup, Holds, Manifest};
use aenv_image::bytes_under;
use aenv_model::Project;
use aenv_node_api::{Holdings, MeasureDisk, VolumeId};

use crate::guests::Guests;
use crate::sandbox::{Phase, Sandbox, SandboxState};
use crate::storage::{Item, items};

/// What a sandbox has on disk. It is kept apart from its state, whose lock may be held for as long as a command runs.
#[derive(Clone, Default)]
pub enum Footprint {
    #[default]
    Nothing,
    Paused(Arc<Manifest>),
    Running {
        holds: Holds,
        drives: Vec<String>,
        volumes: Vec<VolumeId>,
    },
}

impl Footprint {
    pub fn of(state: &SandboxState) -> Self {
        match &state.phase {
            Phase::Running(guest) => Self::Running {
                holds: guest.holds(),
                drives: guest.drives(),
                volumes: state
                    .setup
                    .mounts
                    .iter()
                    .map(|it| it.volume.clone())
                    .collect(),
            },
            Phase::Paused { snapshot, .. } => Self::Paused(snapshot.manifest.clone()),
            Phase::Stopped(_) => Self::Nothing,
        }
    }
}

/// What running sandboxes have written that has yet to reach the home. It blocks.
pub fn unwritten_bytes(guests: &Guests) -> u64 {
    let active = guests.table.active();
    active.iter().map(|it| dirty_bytes(guests, it)).sum()
}

pub fn dirty_bytes(guests: &Guests, sandbox: &Sandbox) -> u64 {
    let cgroups = guests.cgroups_of(sandbox);
    cgroups.iter().map(Cgroup::dirty_bytes).sum()
}

/// It blocks.
pub fn measure(guests: &Guests, request: MeasureDisk) -> BTreeMap<Project, Holdings> {
    let mut by_owner = BTreeMap::<Project, Holdings>::new();
    let mut counted = HashSet::new();
    let mut newly_held = |owner: &Project, holds: &Holds| -> u64 {
        let mut sum = 0;
        for item in items(holds) {
            let path = match &item {
                Item::Layer(layer) => guests.host.store.path(layer),
                Item::Part(part) => guests.host.parts.path(part),
            };
            let is_new = counted.insert((owner.clone(), item));
            sum += if is_new { bytes_under(&path) } else { 0 };
        }
        sum
    };
    for (owner, id) in request.snapshots {
        if let Ok(snapshot) = guests.snapshots.find(&id) {
            let bytes = newly_held(&owner, &snapshot.manifest.holds());
            by_owner.entry(owner).or_default().snapshots += bytes;
        }
    }
    for (owner, holds) in guests.snapshots.imports.by_tenant() {
        let bytes = newly_held(&owner, &holds) + guests.host.store.staged_bytes(owner.as_str());
        by_owner.entry(owner).or_default().snapshots += bytes;
    }
    let mut volume_bytes = HashMap::new();
    for (owner, id) in request.volumes {
        let bytes = bytes_under(&guests.volumes.own.stored_at(&id));
        by_owner.entry(owner).or_default().volumes += bytes;
        volume_bytes.insert(id, bytes);
    }
    for sandbox in guests.table.all() {
        let owner = &sandbox.owner;
        let holdings = by_owner.entry(owner.clone()).or_default();
        let was_changing = sandbox.state().is_passing();
        let footprint = sandbox.footprint.lock().clone();
        match footprint {
            Footprint::Nothing => {}
            Footprint::Paused(manifest) => {
                holdings.sandboxes += newly_held(owner, &manifest.holds())
            }
            Footprint::Running {
                holds,
                drives,
                volumes,
            } => {
                let written = drives
                    .iter()
                    .flat_map(|it| guests.host.block.written_bytes(it));
                let written = written.sum::<u64>() + dirty_bytes(guests, &sandbox);
                let mounted: u64 = volumes.iter().filter_map(|id| volume_bytes.get(id)).sum();
                let found = newly_held(owner, &holds) + written;
                // During a capture its writes become layers that its footprint does not name yet.
                let earlier = sandbox.measured_bytes.load(Relaxed);
                let bytes = match was_changing || sandbox.state().is_passing() {
                    true => found.max(earlier),
                    false => found,
                };
                sandbox.measured_bytes.store(bytes, Relaxed);
                holdings.sandboxes += bytes;
                holdings
                    .writable
                    .insert(sandbox.id.clone(), written + mounted);
            }
        }
    }
    by_owner
}
