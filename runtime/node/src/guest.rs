//! All that runs for one sandbox. A group has several members, which start and end together.

use std::sync::Arc;

use aenv_backend::{Holds, Manifest};
use aenv_net::GroupNetwork;
use aenv_wire::init::Init;
use anyhow::Result;
use futures::future::{BoxFuture, join_all, select_all};
use tokio_util::task::AbortOnDropHandle;

use crate::admission::Reservation;
use crate::guests::Guests;
use crate::member::{Blueprint, Member, MemberRecord};
use crate::sandbox::LockedSandbox;
use crate::shares::{ShareRecord, SharedFolder, Shares};
use crate::storage::StorageRef;

pub struct Guest {
    /// The main one first. There is always that one.
    pub members: Vec<Member>,
    pub folders: Vec<SharedFolder>,
    pub shares: Arc<Shares>,
    /// Absent outside a group.
    pub network: Option<GroupNetwork>,
    pub stored: StorageRef,
    pub reservation: Reservation,
    /// Waits for the guest to end by itself.
    pub watcher: Option<AbortOnDropHandle<()>>,
}

/// Keeps what succeeded, so that it can be ended, and gives the first failure.
pub fn gather<T>(outcomes: Vec<Result<T>>, into: &mut Vec<T>) -> Result<()> {
    let mut gathered = Ok(());
    for outcome in outcomes {
        match outcome {
            Ok(value) => into.push(value),
            Err(error) => gathered = gathered.and(Err(error)),
        }
    }
    gathered
}

impl Guest {
    fn empty(guests: &Guests, reservation: Reservation) -> Self {
        Self {
            members: Vec::new(),
            folders: Vec::new(),
            shares: guests.shares.clone(),
            network: None,
            stored: guests.snapshots.storage.hold(Holds::default()),
            reservation,
            watcher: None,
        }
    }

    /// No envd need answer yet. On failure nothing is left.
    pub async fn start(
        guests: &Guests,
        locked: &LockedSandbox,
        manifest: &Arc<Manifest>,
        boot: bool,
        reservation: Reservation,
    ) -> Result<Self> {
        let volumes = guests.volume_mounts(&locked.state.setup.mounts)?;
        let mut guest = Self::empty(guests, reservation);
        let started = async {
            let shares = manifest.group.iter().flat_map(|group| &group.shares);
            let created = join_all(shares.map(|share| guests.shares.create(share))).await;
            gather(created, &mut guest.folders)?;
            let blueprints = Blueprint::all(locked, manifest, volumes, &guest.folders)?;
            let starts = blueprints.into_iter().map(|it| it.start(guests, boot));
            gather(join_all(starts).await, &mut guest.members)
        };
        let started = started.await;
        guest.complete(guests, started).await
    }

    /// Finds what an earlier server started. If any of it is gone, the rest is ended.
    pub async fn adopt(
        guests: &Guests,
        locked: &LockedSandbox,
        manifest: &Arc<Manifest>,
        members: Vec<MemberRecord>,
        folders: &[ShareRecord],
    ) -> Result<Self> {
        // A volume may have been deleted since it was mounted.
        let mounts = locked.state.setup.mounts.chunks(1);
        let volumes = mounts.flat_map(|mount| guests.volume_mounts(mount));
        let volumes = volumes.flatten().collect();
        let mut guest = Self::empty(guests, guests.admission.adopt(members.len()));
        let adopted = async {
            let shares = manifest.group.iter().flat_map(|group| &group.shares);
            for (share, record) in shares.zip(folders) {
                guest
                    .folders
                    .push(guests.shares.adopt(share, record).await?);
            }
            let blueprints = Blueprint::all(locked, manifest, volumes, &guest.folders)?;
            let adoptions = blueprints.into_iter().zip(members);
            let adoptions = adoptions.map(|(it, record)| it.adopt(guests, record));
            gather(join_all(adoptions).await, &mut guest.members)
        };
        let adopted = adopted.await;
        guest.complete(guests, adopted).await
    }

    /// The services reach each other only once all are there: one that is not would reset the others' connections.
    async fn complete(mut self, guests: &Guests, begun: Result<()>) -> Result<Self> {
        self.hold(guests);
        let completed = async {
            begun?;
            let nets: Vec<_> = self
                .members
                .iter()
                .filter_map(|member| Some((&*member.launch.net, member.service.as_ref()?)))
                .collect();
            self.network = nets
                .split_first()
                .map(|(main, others)| GroupNetwork::new(*main, others));
            self.open_network().await
        };
        match completed.await {
            Ok(()) => Ok(self),
            Err(error) => {
                let _ = self.end().await;
                Err(error)
            }
        }
    }

    pub fn main(&self) -> &Member {
        &self.members[0]
    }

    /// What it was started from.
    pub fn origin(&self) -> &Arc<Manifest> {
        &self.main().launch.manifest
    }

    pub fn holds(&self) -> Holds {
        let mut holds = Holds::default();
        for member in &self.members {
            holds.add(member.instance.holds());
        }
        let shared = self.folders.iter().flat_map(SharedFolder::layers);
        holds.layers.extend(shared.cloned());
        holds
    }

    /// The block server's names of all that it writes to.
    pub fn drives(&self) -> Vec<String> {
        let own = self.members.iter().filter_map(|it| it.instance.drive());
        let shared = self.folders.iter().map(|it| it.drive().to_owned());
        own.chain(shared).collect()
    }

    /// After anything that may have changed what it stands on.
    pub fn hold(&mut self, guests: &Guests) {
        self.stored = guests.snapshots.storage.hold(self.holds());
    }

    pub async fn open_network(&self) -> Result<()> {
        if let Some(network) = &self.network {
            network.open().await?;
        }
        Ok(())
    }

    /// What each service but the main one is told when that one is told `init`.
    pub fn inits_beside(&self, init: &Init) -> Vec<(&Member, Init)> {
        let others = self.members.iter().enumerate().skip(1);
        let others = others.zip(self.origin().other_services());
        let pair = others.map(|((index, member), stored)| match &init.identity {
            Some(identity) => (
                member,
                member.init_beside(index, identity, &stored.defaults),
            ),
            None => (member, Init::default()),
        });
        pair.collect()
    }

    pub async fn initialize(&self, init: Init) -> Result<()> {
        let others = self.inits_beside(&init).into_iter();
        let others = join_all(others.map(|(member, init)| member.initialize(init)));
        // The main service's `on-fork` commands may need the others.
        let (others, main) = if init.run.is_empty() {
            tokio::join!(others, self.main().initialize(init))
        } else {
            (others.await, self.main().initialize(init).await)
        };
        others.into_iter().chain([main]).collect()
    }

    /// Lets requests, and a group's packets, reach guests that have been stopped for a moment.
    pub async fn reattach(&self) -> Result<()> {
        self.open_network().await?;
        let attached = join_all(self.members.iter().map(Member::reattach)).await;
        attached.into_iter().collect()
    }

    /// Resolves with the cause when any member ends.
    pub fn exited(&self) -> BoxFuture<'static, String> {
        let watch = |member: &Member| {
            let exited = member.instance.exited();
            let name = member.service.as_ref().map(|service| service.name.clone());
            Box::pin(async move {
                let cause = exited.await;
                match name {
                    Some(name) => format!("service {name}: {cause}"),
                    None => cause,
                }
            })
        };
        let first = select_all(self.members.iter().map(watch));
        Box::pin(async { first.await.0 })
    }

    /// Returns once nothing of it is left.
    pub async fn end(self) -> Result<()> {
        drop(self.watcher);
        drop(self.network);
        let end = |member: Member| async move {
            let killed = member.instance.kill().await;
            (killed, member.launch.net.release().await)
        };
        let mut killed = Ok(());
        let mut released = Ok(());
        for (kill, release) in join_all(self.members.into_iter().map(end)).await {
            killed = killed.and(kill);
            released = released.and(release);
        }
        for folder in self.folders {
            killed = killed.and(self.shares.destroy(folder).await);
        }
        if killed.is_err() {
            // It may still be using its files, which the next start-up will sweep.
            std::mem::forget(self.stored);
        }
        released?;
        killed
    }
}
