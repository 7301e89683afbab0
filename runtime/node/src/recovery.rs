//! Start-up: checks the host against the journal.

use std::collections::HashSet;
use std::sync::Arc;

use aenv_backend::{Launch, Manifest};
use aenv_net::NetRecord;
use anyhow::Result;
use futures::{StreamExt, stream};

use crate::Shared;
use crate::journal::{SANDBOXES, SNAPSHOTS};
use crate::launch::wake;
use crate::sandbox::{Guest, Phase, Record, Sandbox, StoredPhase, Turn};
use crate::storage::items;

const ADOPTIONS_AT_ONCE: usize = 16;

impl Shared {
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        // One whose files are gone is kept too, as damaged: they may be put back.
        let mut durable = HashSet::new();
        for (id, manifest) in self.journal.load::<Manifest>(SNAPSHOTS).await? {
            durable.extend(items(&manifest.holds()));
            self.add(id.parse()?, self.keep(manifest));
        }

        let mut sandboxes = Vec::new();
        for (id, Record { setup, phase }) in self.journal.load::<Record>(SANDBOXES).await? {
            if let StoredPhase::Paused { manifest, .. } = &phase {
                durable.extend(items(&manifest.holds()));
            }
            let turn = Sandbox::create(id.parse()?, setup);
            self.sandboxes.write().insert(turn.sandbox.id.clone(), turn.sandbox.clone());
            sandboxes.push((turn, phase));
        }
        stream::iter(sandboxes)
            .for_each_concurrent(ADOPTIONS_AT_ONCE, |(turn, phase)| self.find_again(turn, phase))
            .await;

        self.storage.integrity.load(durable, self.storage.held()).await?;

        let running = self.all().into_iter().filter(|sandbox| sandbox.is_running());
        self.backend.sweep(&running.map(|sandbox| sandbox.id.clone()).collect::<HashSet<_>>()).await?;
        self.host.networks.sweep().await?;
        self.storage.sweep().await
    }

    async fn find_again(self: &Arc<Self>, mut turn: Turn, stored: StoredPhase) {
        let phase = match stored {
            StoredPhase::Running { origin, network, guest } => match self.adopt(&turn, origin, network, guest).await {
                Ok(guest) => return self.reconnect(turn, guest),
                Err(error) => {
                    tracing::warn!(sandbox = %turn.sandbox.id, "a sandbox ended while no server ran: {error:#}");
                    Phase::Stopped("it ended while no server ran, as when the host restarts".into())
                }
            },
            StoredPhase::Paused { manifest, own } => Phase::Paused { snapshot: self.keep(manifest), own },
            StoredPhase::Stopped { cause } => Phase::Stopped(cause),
        };
        // With no guest to end, this cannot fail.
        let _ = self.leave(&mut turn, phase).await;
    }

    async fn adopt(
        &self,
        turn: &Turn,
        manifest: Arc<Manifest>,
        network: NetRecord,
        record: serde_json::Value,
    ) -> Result<Guest> {
        let setup = &turn.life.setup;
        // A volume may have been deleted since it was mounted.
        let mounts = setup.mounts.chunks(1).flat_map(|mount| self.volume_mounts(mount)).flatten().collect();
        let net = Arc::new(self.host.networks.adopt(&network, &setup.network).await?);
        let launch = Launch { sandbox: turn.sandbox.id.clone(), manifest, machine: setup.machine, net, mounts };
        let adopted = self.backend.adopt(launch.clone(), record).await;
        // The last server may have died while memory was short.
        let cgroup = self.host.cgroups.get(launch.sandbox.as_str());
        let _ = cgroup.thaw().and_then(|()| cgroup.speed_up(setup.machine.cpus));
        match adopted {
            Ok(instance) => Ok(Guest {
                lease: self.storage.hold(instance.holds()),
                instance,
                launch,
                ticket: self.admission.adopt(),
                watcher: None,
            }),
            Err(error) => {
                launch.net.release().await?;
                Err(error)
            }
        }
    }

    /// In the background, so that one slow guest holds up no other: its own requests wait for the link.
    fn reconnect(self: &Arc<Self>, mut turn: Turn, guest: Guest) {
        let (dialer, init) = (guest.instance.dialer(), wake(&*guest.instance));
        turn.life.phase = Phase::Running(guest);
        turn.show(aenv_node_api::State::Running);
        self.watch(&mut turn);
        let shared = self.clone();
        self.operations.spawn(async move {
            if let Err(error) = turn.sandbox.link.attach(dialer, &init).await {
                shared.bury(&mut turn, format!("it did not answer the restarted server: {error}")).await;
            }
        });
    }
}
