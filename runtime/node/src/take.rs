//! Turning what runs for a sandbox into one manifest.

use std::sync::Arc;

use aenv_backend::{CaptureOptions, Cgroup, Manifest, Standstill, Unsettled};
use aenv_guest::Quiesce;
use anyhow::{Context, Result};
use futures::future::join_all;

use crate::guest::{Guest, gather};
use crate::guests::Guests;
use crate::member::Member;
use crate::shares::{SharedFolder, Shares};
use crate::snapshots::Snapshot;

const TRIES_TO_SETTLE: u32 = 2;

impl Guest {
    /// Brings every envd to rest, and says of each whether it is idle. After an error all take requests again.
    pub async fn quiesce(&self, options: Quiesce) -> Result<Vec<bool>> {
        let quiesce = self.members.iter().map(|it| it.link.quiesce(options));
        let outcomes = join_all(quiesce).await;
        let has_failed = outcomes.iter().any(Result::is_err);
        let mut idle = Vec::new();
        for (member, outcome) in self.members.iter().zip(outcomes) {
            if has_failed && outcome.is_ok() {
                let _ = member.reattach().await;
            }
            idle.push(outcome.map(|it| it.idle).map_err(|it| member.blame(it)));
        }
        idle.into_iter().collect()
    }

    /// With the options of each member. After an error all of them run.
    pub async fn take(
        &mut self,
        guests: &Guests,
        options: &[CaptureOptions],
    ) -> Result<Arc<Snapshot>> {
        let mut taken = self.take_once(guests, options).await;
        let settling = options.iter().map(|options| CaptureOptions {
            settle: true,
            ..*options
        });
        let settling: Vec<_> = settling.collect();
        for _ in 0..TRIES_TO_SETTLE {
            if !taken.as_ref().is_err_and(|error| error.is::<Unsettled>()) {
                break;
            }
            self.open_network().await?;
            taken = self.take_once(guests, &settling).await;
        }
        taken
    }

    async fn take_once(
        &mut self,
        guests: &Guests,
        options: &[CaptureOptions],
    ) -> Result<Arc<Snapshot>> {
        let taken = match self.network {
            Some(_) => self.take_group(guests, options).await,
            None => {
                take_one(
                    guests,
                    &mut self.members[0],
                    options[0],
                    Standstill::default(),
                )
                .await
            }
        };
        self.hold(guests);
        taken
    }

    /// No packet passes between the services from before the first stops until all have, so none is saved as having
    /// received what another has not yet sent.
    async fn take_group(
        &mut self,
        guests: &Guests,
        options: &[CaptureOptions],
    ) -> Result<Arc<Snapshot>> {
        let group = self.origin().group.clone();
        let (mut group, network) = group.zip(self.network.as_ref()).context("it is no group")?;
        let stop = options[0].stop;
        let (standstills, ready, stopped) = Standstill::of_group(self.members.len());
        let members = self.members.iter_mut().zip(options).zip(standstills);
        let captures = members
            .map(|((member, options), standstill)| take_one(guests, member, *options, standstill));
        let folders = &mut self.folders;
        let between = async {
            let written = join_all(folders.iter().map(SharedFolder::write_out)).await;
            let cut = ready.while_all_wait(network.cut()).await;
            let seal = async {
                let sealed = seal_all(&guests.shares, folders).await;
                if !stop {
                    // Whoever lets requests in again opens it too, and answers for that.
                    let _ = network.open().await;
                }
                sealed
            };
            let sealed = stopped.while_all_wait(seal).await;
            cut?;
            written.into_iter().chain([sealed]).collect::<Result<()>>()
        };
        let (captures, between) = tokio::join!(join_all(captures), between);
        self.hold(guests);

        let are_stopped: Vec<_> = captures.iter().map(|it| stop && it.is_ok()).collect();
        let mut parts = Vec::new();
        if let Err(error) = gather(captures, &mut parts).and(between) {
            self.run_again(guests, |index| are_stopped[index]).await?;
            return Err(error);
        }
        for (other, part) in group.others.iter_mut().zip(&parts[1..]) {
            other.manifest = part.manifest.clone();
        }
        for (share, folder) in group.shares.iter_mut().zip(&mut self.folders) {
            *share = guests.shares.for_snapshot(folder).await;
        }
        Ok(guests.snapshots.keep(Manifest {
            group: Some(group),
            ..Manifest::clone(&parts[0].manifest)
        }))
    }

    /// A capture does this while the guest runs. Whatever fails here, the capture reports.
    pub async fn write_out_frozen(&self, guests: &Guests) -> Result<()> {
        let cgroup = |it: &Member| guests.host.cgroups.get(it.launch.sandbox.as_str());
        let cgroups: Vec<_> = self.members.iter().map(cgroup).collect();
        join_all(cgroups.iter().map(Cgroup::freeze)).await;
        join_all(self.members.iter().map(|it| it.instance.write_out())).await;
        join_all(self.folders.iter().map(SharedFolder::write_out)).await;
        let thawed: Vec<_> = cgroups.iter().map(Cgroup::thaw).collect();
        thawed.into_iter().collect()
    }

    pub fn holds_volume_lock(&self) -> bool {
        let mut members = self.members.iter();
        members.any(|member| member.instance.holds_volume_lock())
    }

    /// For members that a capture has left standing still.
    pub async fn run_again(
        &mut self,
        guests: &Guests,
        which: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for (_, member) in self.members.iter_mut().enumerate().filter(|it| which(it.0)) {
            let record = member.instance.record();
            match guests.backend.adopt(member.launch.clone(), record).await {
                Ok(instance) => member.instance = instance,
                Err(error) => outcome = Err(member.blame(error)),
            }
        }
        self.hold(guests);
        outcome
    }
}

async fn take_one(
    guests: &Guests,
    member: &mut Member,
    options: CaptureOptions,
    standstill: Standstill,
) -> Result<Arc<Snapshot>> {
    let captured = member.instance.capture(options, standstill).await;
    let mut manifest = captured.map_err(|error| member.blame(error))?;
    if let Some(memory) = &mut manifest.memory {
        memory.platform = Some(guests.snapshots.platform.clone());
    }
    Ok(guests.snapshots.keep(manifest))
}

async fn seal_all(shares: &Shares, folders: &mut [SharedFolder]) -> Result<()> {
    for folder in folders {
        let sealed = shares.seal(folder).await;
        sealed.with_context(|| format!("saving the shared volume {}", folder.name()))?;
    }
    Ok(())
}
