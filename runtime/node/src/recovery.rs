//! Start-up: checks the host against the journal.

use std::collections::HashSet;
use std::sync::Arc;

use aenv_backend::{Launch, Manifest};
use aenv_net::NetRecord;
use anyhow::Result;
use futures::{StreamExt, stream};

use crate::guests::Guests;
use crate::journal::{SANDBOXES, SNAPSHOTS};
use crate::launch::wake;
use crate::sandbox::{Guest, LockedSandbox, Phase, StoredPhase, StoredSandbox};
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
                .map(|sandbox| sandbox.id.clone())
                .collect::<HashSet<_>>(),
        )
        .await?;
    guests.host.networks.sweep().await?;
    guests.snapshots.storage.sweep().await
}

async fn find_again(guests: &Arc<Guests>, mut locked: LockedSandbox, stored: StoredPhase) {
    let phase = match stored {
        StoredPhase::Running {
            origin,
            network,
            guest,
        } => match adopt(guests, &locked, origin, network, guest).await {
            Ok(guest) => return reconnect(guests, locked, guest),
            Err(error) => {
                tracing::warn!(sandbox = %locked.sandbox.id, "a sandbox ended while no server ran: {error:#}");
                Phase::Stopped("it ended while no server ran, as when the host restarts".into())
            }
        },
        StoredPhase::Paused { manifest, own } => Phase::Paused {
            snapshot: guests.snapshots.keep(manifest),
            own,
        },
        StoredPhase::Stopped { cause } => Phase::Stopped(cause),
    };
    // With no guest to end, this cannot fail.
    let _ = locked.leave(phase).await;
}

async fn adopt(
    guests: &Guests,
    locked: &LockedSandbox,
    manifest: Arc<Manifest>,
    network: NetRecord,
    record: serde_json::Value,
) -> Result<Guest> {
    let setup = &locked.state.setup;
    // A volume may have been deleted since it was mounted.
    let mounts = setup
        .mounts
        .chunks(1)
        .flat_map(|mount| guests.volume_mounts(mount))
        .flatten()
        .collect();
    let net = Arc::new(guests.host.networks.adopt(&network, &setup.network).await?);
    let launch = Launch {
        sandbox: locked.sandbox.id.clone(),
        manifest,
        machine: setup.machine,
        net,
        mounts,
    };
    let adopted = guests.backend.adopt(launch.clone(), record).await;
    // The last server may have died while memory was short.
    let cgroup = guests.host.cgroups.get(launch.sandbox.as_str());
    let _ = cgroup
        .thaw()
        .and_then(|()| cgroup.speed_up(setup.machine.cpus));
    match adopted {
        Ok(instance) => Ok(Guest {
            stored: guests.snapshots.storage.hold(instance.holds()),
            instance,
            launch,
            reservation: guests.admission.adopt(),
            watcher: None,
        }),
        Err(error) => {
            launch.net.release().await?;
            Err(error)
        }
    }
}

/// In the background, so that one slow guest holds up no other: its own requests wait for the link.
fn reconnect(guests: &Arc<Guests>, mut locked: LockedSandbox, guest: Guest) {
    let dialer = guest.instance.dialer();
    let init = wake(&*guest.instance);
    locked.state.phase = Phase::Running(guest);
    locked.publish_status();
    guests.watch(&mut locked);
    let operations = guests.operations.clone();
    let guests = guests.clone();
    operations.spawn(async move {
        if let Err(error) = locked.sandbox.link.attach(dialer, &init).await {
            guests
                .stop(
                    &mut locked,
                    format!("it did not answer the restarted server: {error}"),
                )
                .await;
        }
    });
}
