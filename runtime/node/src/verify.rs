//! Refusing to use a snapshot that is damaged, and finding all that are.

use std::collections::HashSet;
use std::fmt::Display;

use aenv_backend::{Holds, Manifest};
use aenv_node_api::{CaptureKind, Damage, Error, ErrorKind, Remedy, SnapshotId, Verified};
use anyhow::Result;

use crate::Shared;
use crate::capture::as_captured;
use crate::integrity::Fault;
use crate::sandbox::Phase;
use crate::storage::items;

impl Shared {
    /// With `boot`, only its files matter. `subject` names it in the error.
    pub(crate) async fn check_whole(&self, subject: impl Display, manifest: &Manifest, boot: bool) -> Result<()> {
        let integrity = &self.storage.integrity;
        let files = || as_captured(manifest, CaptureKind::Disk).holds();
        let faults = integrity.check(&if boot { files() } else { manifest.holds() }).await?;
        let Some(fault) = faults.first() else { return Ok(()) };
        let remedy = (!integrity.is_damaged(&files())).then_some(Remedy::WithoutMemory);
        Err(Error::new(ErrorKind::Internal, format!("{subject} is damaged: {fault}")).with_remedy(remedy).into())
    }

    pub(crate) fn is_damaged(&self, id: &SnapshotId) -> bool {
        let integrity = &self.storage.integrity;
        integrity.has_damage() && self.find_snapshot(id).is_ok_and(|it| integrity.is_damaged(&it.manifest.holds()))
    }

    pub(crate) async fn verify(&self) -> Result<Verified> {
        let (checked, faults) = self.storage.integrity.check_everything().await?;
        if faults.is_empty() {
            return Ok(Verified { checked, damage: Vec::new() });
        }
        let set = |holds: Holds| items(&holds).collect::<HashSet<_>>();
        let snapshots: Vec<_> =
            self.snapshots.read().iter().map(|(id, it)| (id.clone(), set(it.manifest.holds()))).collect();
        let mut sandboxes = Vec::new();
        for sandbox in self.all() {
            let holds = match &sandbox.turn().await.life.phase {
                Phase::Running(guest) => guest.instance.holds(),
                Phase::Paused { snapshot, .. } => snapshot.manifest.holds(),
                Phase::Stopped(_) => continue,
            };
            sandboxes.push((sandbox.id.clone(), set(holds)));
        }
        let describe = |Fault { item, path, problem }| Damage {
            path: path.display().to_string(),
            problem,
            snapshots: snapshots.iter().filter(|(_, held)| held.contains(&item)).map(|(id, _)| id.clone()).collect(),
            sandboxes: sandboxes.iter().filter(|(_, held)| held.contains(&item)).map(|(id, _)| id.clone()).collect(),
        };
        Ok(Verified { checked, damage: faults.into_iter().map(describe).collect() })
    }
}
