//! Finding all that is damaged, and what stands on it.

use std::collections::HashSet;

use aenv_backend::Holds;
use aenv_node_api::{Damage, Verified};
use anyhow::Result;

use crate::guests::Guests;
use crate::integrity::Fault;
use crate::sandbox::Phase;
use crate::storage::items;

pub async fn verify(guests: &Guests) -> Result<Verified> {
    let (checked, faults) = guests
        .snapshots
        .storage
        .integrity
        .check_everything()
        .await?;
    if faults.is_empty() {
        return Ok(Verified {
            checked,
            damage: Vec::new(),
        });
    }
    let set = |holds: Holds| items(&holds).collect::<HashSet<_>>();
    let snapshots: Vec<_> = guests
        .snapshots
        .all()
        .into_iter()
        .map(|(id, it)| (id, set(it.manifest.holds())))
        .collect();
    let mut sandboxes = Vec::new();
    for sandbox in guests.table.all() {
        let holds = match &sandbox.lock().await.state.phase {
            Phase::Running(guest) => guest.holds(),
            Phase::Paused { snapshot, .. } => snapshot.manifest.holds(),
            Phase::Stopped(_) => continue,
        };
        sandboxes.push((sandbox.id.clone(), set(holds)));
    }
    let describe = |Fault {
                        item,
                        path,
                        problem,
                    }| Damage {
        path: path.display().to_string(),
        problem,
        snapshots: snapshots
            .iter()
            .filter(|(_, held)| held.contains(&item))
            .map(|(id, _)| id.clone())
            .collect(),
        sandboxes: sandboxes
            .iter()
            .filter(|(_, held)| held.contains(&item))
            .map(|(id, _)| id.clone())
            .collect(),
    };
    Ok(Verified {
        checked,
        damage: faults.into_iter().map(describe).collect(),
    })
}
