//! Emptying a node, for an operator or because it has been told to stop.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_api::cluster::Drained;
use aenv_control::{Control, Relocated, Relocation};
use aenv_model::Result;
use aenv_node_api::SandboxId;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::member::Member;
use super::record::Placed;
use super::{Fleet, Members, Shared};
use crate::internal;
use crate::placement::Want;
use crate::roster::Petition;

/// How long builds and jobs get to finish.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a sandbox gets to let go of its locks on volumes.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Drain {
    shared: Arc<Shared>,
    members: Members,
    control: Control,
}

impl Drain {
    pub fn new(fleet: &Fleet, control: &Control) -> Self {
        Self {
            shared: fleet.shared.clone(),
            members: fleet.members.clone(),
            control: control.clone(),
        }
    }

    pub async fn drain(&self, name: &str) -> Result<Drained> {
        self.members.set_drained(name, true).await?;
        let member = self.shared.state().member(name)?;
        let mut drained = tokio::spawn(self.clone().empty(member, false))
            .await
            .map_err(internal)?;
        let state = self.shared.state();
        let volumes = state.volumes.iter().filter(|(_, node)| *node == name);
        drained
            .left
            .extend(volumes.map(|(id, _)| format!("volume {id}: it is in this node's home")));
        Ok(drained)
    }

    /// Empties each node that has been told to stop, and then ends its lease or parks it, which is what it waits for.
    pub async fn empty_leaving_nodes(self) {
        let mut seen = HashSet::new();
        loop {
            sleep(TICK).await;
            let state = self.shared.state();
            let leavers = state
                .nodes
                .iter()
                .filter(|entry| entry.leaving && !entry.is_parked)
                .filter(|entry| !entry.member.lost.is_cancelled());
            let leavers: Vec<_> = leavers.map(|entry| entry.member.clone()).collect();
            for member in leavers
                .iter()
                .filter(|member| !seen.contains(&member.epoch))
            {
                tokio::spawn(self.clone().empty_and_end_lease(member.clone()));
            }
            seen = leavers.iter().map(|member| member.epoch).collect();
        }
    }

    async fn empty_and_end_lease(self, member: Arc<Member>) {
        let Drained { moved, left } = self.clone().empty(member.clone(), true).await;
        // The next scheduler carries on.
        if self.control.stopping().is_cancelled() {
            return;
        }
        tracing::info!(
            "node {} is leaving, and {moved} sandboxes were taken off it",
            member.name
        );
        left.iter()
            .for_each(|line| tracing::warn!("left on node {}: {line}", member.name));
        const END: &str = "UPDATE cluster_nodes SET lost = true WHERE epoch = $1 AND leaving";
        let is_only_copy = |placed: &Placed| !placed.takes_traffic() && placed.paused.is_none();
        let must_park = self.placed_on(&member).iter().any(is_only_copy);
        if must_park {
            self.members.sandboxes.give_up_live_on(&member).await;
        }
        let epoch = member.epoch;
        let end = || match must_park {
            true => Petition::Park { epoch }.statement(),
            false => sqlx::query(END).bind(epoch),
        };
        while end().execute(self.shared.database()).await.is_err() {
            sleep(TICK).await;
        }
    }

    /// With `force`, a sandbox that cannot move keeps whatever can be kept. Without, it runs on.
    async fn empty(self, member: Arc<Member>, force: bool) -> Drained {
        let mut moved = 0;
        let mut stuck = BTreeMap::new();
        let mut asleep = Vec::new();
        let mut locked_since = HashMap::<SandboxId, Instant>::new();
        let mut deadline = Instant::now() + PATIENCE;
        loop {
            let is_starting = self.shared.state().placement.is_starting(member.index);
            let mut live = self.placed_on(&member);
            live.retain(|placed| placed.is_live() && !stuck.contains_key(&placed.status.id));
            if live.is_empty() && !is_starting
                || Instant::now() > deadline
                || self.control.stopping().is_cancelled()
            {
                break;
            }
            // These are waited for, since control may take one for paused.
            live.retain(|placed| !placed.is_changing);
            let has_had_time = |since: &Instant| since.elapsed() > LOCK_PATIENCE;
            let moves = live.into_iter().map(|placed| {
                let is_overdue = locked_since
                    .get(&placed.status.id)
                    .is_some_and(has_had_time);
                self.clone().relocate(placed, force, !(force && is_overdue))
            });
            let moves = stream::iter(Vec::from_iter(moves));
            for (id, outcome) in moves
                .buffer_unordered(member.record.info.parallelism.max(1))
                .collect::<Vec<_>>()
                .await
            {
                match outcome {
                    Ok(Relocated::Off { failed_resume }) => {
                        moved += 1;
                        deadline = Instant::now() + PATIENCE;
                        asleep.extend(failed_resume.map(|why| {
                            format!("sandbox {id}: it is paused, as no other node could resume it: {why}")
                        }));
                    }
                    Ok(Relocated::NoUsers) => {}
                    Ok(Relocated::HoldsLock(why)) => {
                        let since = locked_since.entry(id.clone()).or_insert_with(Instant::now);
                        if has_had_time(since) && !force {
                            stuck.insert(id, why);
                        }
                    }
                    Err(why) => drop(stuck.insert(id, why)),
                }
            }
            sleep(TICK).await;
        }
        let explain = |placed: Placed| {
            let why = match stuck.get(&placed.status.id) {
                _ if placed.paused.is_some() => return None,
                _ if !placed.is_live() => "its pause is not in the object store yet",
                Some(why) => why.as_str(),
                None if placed.is_changing => "its node has not finished pausing or resuming it",
                None => "a build or a job is still using it",
            };
            Some(format!("sandbox {}: {why}", placed.status.id))
        };
        Drained {
            moved,
            left: self
                .placed_on(&member)
                .into_iter()
                .filter_map(explain)
                .chain(asleep)
                .collect(),
        }
    }

    async fn relocate(
        self,
        placed: Placed,
        force: bool,
        keeps_locks: bool,
    ) -> (SandboxId, Result<Relocated, String>) {
        let id = placed.status.id;
        if placed.has_volumes && !force {
            return (id, Err("it mounts a volume".into()));
        }
        let has_room = {
            let state = self.shared.state();
            let platform = placed
                .node
                .as_ref()
                .and_then(|node| state.placement.platform(node.index));
            state
                .placement
                .choose(Want {
                    platform,
                    ..Want::default()
                })
                .is_some()
        };
        let how = Relocation {
            resume: has_room && !placed.has_volumes,
            force,
            keeps_locks,
        };
        let outcome = self.control.sandboxes.relocate(id.clone(), how).await;
        (id, outcome.map_err(|error| error.message))
    }

    fn placed_on(&self, member: &Member) -> Vec<Placed> {
        let state = self.shared.state();
        member
            .sandboxes
            .lock()
            .iter()
            .filter_map(|id| state.sandboxes.get(id))
            .cloned()
            .collect()
    }
}
