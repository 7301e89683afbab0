//! Start-up: checks the host against the journal.

use std::collections::HashSet;
use std::sync::Arc;

use aenv_backend::Manifest;
use anyhow::Result;
use futures::{StreamExt, stream};

use crate::guest::Guest;
use crate::guests::Guests;
use crate::journal::{SANDBOXES, SNAPSHOTS};
use crate::member::MemberRecord;
use crate::sandbox::{LockedSandbox, Phase, StoredPhase, StoredSandbox};
use crate::storage::items;

const ADOPTIONS_AT_ONCE: usize = 16;

pub async fn recover(guests: &Arc<Guests>) -> Result<()> {
    // One whose files are gone is kept too, as damaged: they may be put back.
    let mut durable = HashSet::new();
    for (id, manifest) in guests.journal.load::<Manifest>(SNAPSHOTS).await? {
        durable.extend(items(&manifest.holds()));
        guests
            .snapshots
            .add(id.parse()?, guests.snapshots.keep(manifest));
    }

    let mut sandboxes = Vec::new();
    for (id, StoredSandbox { setup, phase }) in
        guests.journal.load::<StoredSandbox>(SANDBOXES).await?
    {
        if let StoredPhase::Paused { manifest, .. } = &phase {
            durable.extend(items(&manifest.holds()));
        }
        sandboxes.push((guests.table.add(id.parse()?, setup)?, phase));
    }
    stream::iter(sandboxes)
        .for_each_concurrent(ADOPTIONS_AT_ONCE, |(locked, phase)| {
            find_again(guests, locked, phase)
        })
        .await;

    guests
        .snapshots
        .storage
        .integrity
        .load(durable, guests.snapshots.storage.held())
        .await?;

    let running = guests
        .table
        .all()
        .into_iter()
        .filter(|sandbox| sandbox.has_guest());
    guests
        .backend
        .sweep(
            &running
                .flat_map(|sandbox| sandbox.member_ids())
                .collect::<HashSet<_>>(),
        )
        .await?;
    guests.shares.sweep().await?;
    guests.host.networks.sweep().await?;
    guests.snapshots.storage.sweep().await
}

async fn find_again(guests: &Arc<Guests>, mut locked: LockedSandbox, stored: StoredPhase) {
    let phase = match stored {
        StoredPhase::Running {
            origin,
            network,
            guest,
            others,
            shares,
        } => {
            let main = MemberRecord { network, guest };
            let members = std::iter::once(main).chain(others).collect();
            match Guest::adopt(guests, &locked, &origin, members, &shares).await {
                Ok(guest) => return reconnect(guests, locked, guest),
                Err(error) => {
                    tracing::warn!(sandbox = %locked.sandbox.id, "a sandbox ended while no server ran: {error:#}");
                    Phase::Stopped("it ended while no server ran, as when the host restarts".into())
                }
            }
        }
        StoredPhase::Paused { manifest, own } => Phase::Paused {
            snapshot: guests.snapshots.keep(manifest),
            own,
        },
        StoredPhase::Stopped { cause } => Phase::Stopped(cause),
    };
    // With no guest to end, this cannot fail.
    let _ = locked.leave(phase).await;
}

/// In the background, so that one slow guest holds up no other: its own requests wait for the link.
fn reconnect(guests: &Arc<Guests>, mut locked: LockedSandbox, guest: Guest) {
    locked.state.phase = Phase::Running(guest);
    locked.publish_status();
    guests.watch(&mut locked);
    let operations = guests.operations.clone();
    let guests = guests.clone();
    operations.spawn(async move {
        let Ok(guest) = locked.guest() else { return };
        if let Err(error) = guest.reattach().await {
            let cause = format!("it did not answer the restarted server: {error:#}");
            guests.stop(&mut locked, cause).await;
        }
    });
}
