//! Snapshots that the node has found damaged. They keep their names and files, which may yet be put right.

use aenv_node_api::SnapshotId;

use crate::{Control, Entry, Error};

impl Control {
    /// Whether what a file declared under this name has to be built again.
    pub fn is_damaged(&self, entry: &Entry) -> bool {
        entry.definition.target.as_ref().is_some_and(|target| self.node().is_damaged(&target.snapshot))
    }

    /// The project's names that stand for a snapshot.
    pub fn names_of(&self, project: &str, snapshot: &SnapshotId) -> Vec<String> {
        let mut entries = self.entries(project);
        entries.retain(|entry| entry.snapshots().any(|own| own == snapshot));
        entries.iter().map(|entry| entry.name().to_owned()).collect()
    }

    /// The node knows a snapshot only by its id. This adds its names, and what mends it.
    pub(crate) fn explain_damage(&self, project: &str, snapshot: &SnapshotId, mut error: Error) -> Error {
        if !self.node().is_damaged(snapshot) {
            return error;
        }
        let names = self.names_of(project, snapshot);
        if !names.is_empty() {
            let is_declared = |name: &String| self.named(project, name).is_some_and(|it| it.definition.file.is_some());
            let advice = match names.iter().any(is_declared) {
                true => "`aenv apply` builds it again",
                false => "Make it again, or put that back from a backup",
            };
            let quoted: Vec<_> = names.iter().map(|name| format!("{name:?}")).collect();
            error.message = format!("{}: {}. {advice}", quoted.join(", "), error.message);
        }
        error
    }
}
