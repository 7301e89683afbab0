//! The planner: from what a file declares and what exists, to what has to be done and why. It does no I/O.

mod explain;
mod inherited;
mod inputs;
mod planner;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_control::Entry;
use aenv_dsl::Kind;
use petgraph::graph::DiGraph;

use self::inherited::Inherited;
pub(crate) use self::inputs::{Context, Keys};
pub(crate) use self::planner::plan;
use crate::Digest;
use crate::declaration::Head;
use crate::recipe::Recipe;
use crate::results::Picks;
use crate::wire::{Action, Change};

/// A project, as it is now.
#[derive(Default)]
pub(crate) struct Observed {
    pub runtime: String,
    pub names: HashMap<String, Arc<Entry>>,
    /// The names whose snapshots or results are known to be damaged.
    pub damaged: HashSet<String>,
    /// Each volume's file.
    pub volumes: HashMap<String, Option<String>>,
    /// The pins that a refresh has moved.
    pub moved: HashMap<String, String>,
    pub builtins: HashMap<String, Keys>,
    /// How many sandboxes have each [`children_owner`].
    pub children: HashMap<String, u32>,
    /// By [`version_name`], the volumes that have changed since a node read them.
    pub outdated: HashMap<String, Vec<String>>,
}

/// The owner of the running children of one version of a fork.
pub(crate) fn children_owner(name: &str, build: Digest) -> String {
    format!("{name}@{build:.16}")
}

#[derive(Clone, Debug)]
pub(crate) struct Planned {
    pub recipe: Arc<Recipe>,
    pub context: Context,
    pub keys: Keys,
    pub action: Action,
    pub reason: String,
    /// Whether what was built before is of no use.
    pub rebuild: bool,
    /// Its own cached steps are not to be used.
    pub forced: bool,
    /// What it hands down, which is also what its own sandboxes have.
    pub inherited: Inherited,
    pub picks: Picks,
}

impl Planned {
    /// Applying it only records it.
    pub fn is_deferred(&self) -> bool {
        self.recipe.lazy && self.rebuild && !self.forced
    }

    pub fn reads_volumes(&self) -> bool {
        self.recipe.reads_volumes() || (self.recipe.kind == Kind::Template && self.inherited.serves)
    }

    pub fn volumes(&self) -> impl Iterator<Item = &str> {
        self.inherited
            .mounts
            .iter()
            .map(|mount| mount.volume.as_str())
    }
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// An edge leads from a node to one that needs it.
    pub dag: DiGraph<Planned, ()>,
    /// What the file owns and no longer declares.
    pub removals: Vec<Change>,
}

impl Plan {
    pub fn changes(&self) -> Vec<Change> {
        let declared = self.dag.node_weights().map(|node| Change {
            kind: node.recipe.kind,
            name: node.recipe.name.clone(),
            action: node.action,
            reason: node.reason.clone(),
        });
        declared.chain(self.removals.iter().cloned()).collect()
    }
}

/// The removal of everything that `file` owns, with the reasons left to fill in.
pub(crate) fn owned(observed: &Observed, file: &str) -> Vec<Change> {
    let names = observed
        .names
        .values()
        .filter(|entry| entry.definition.file.as_deref() == Some(file));
    let volumes = observed
        .volumes
        .iter()
        .filter(|(_, owner)| owner.as_deref() == Some(file));
    let mut owned: Vec<_> = (names.map(|entry| (kind_of(entry), entry.name())))
        .chain(volumes.map(|(name, _)| (Kind::Volume, name.as_str())))
        .collect();
    owned.sort_unstable();
    let removal = |(kind, name): (Kind, &str)| Change {
        kind,
        name: name.into(),
        action: Action::Remove,
        reason: String::new(),
    };
    owned.into_iter().map(removal).collect()
}

fn kind_of(entry: &Entry) -> Kind {
    match entry.definition.kind {
        aenv_control::Kind::Template => match Head::read(entry) {
            Ok(Some(head)) if head.is_group => Kind::Group,
            _ => Kind::Template,
        },
        aenv_control::Kind::Snapshot => Kind::Snapshot,
        aenv_control::Kind::Pool => Kind::Pool,
        aenv_control::Kind::Fork => Kind::Fork,
    }
}
