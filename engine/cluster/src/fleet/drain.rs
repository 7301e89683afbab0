//! What an operator does with nodes: listing them and emptying them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_api::cluster::{Drained, NodeRow};
use aenv_control::{Control, Relocation};
use aenv_model::{Result};
use aenv_node_api::{SandboxId, State};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{Fleet, Member, Placed};
use crate::internal;
use crate::placement::Want;

/// How long builds and jobs get to finish.
const PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);

impl Fleet {
    pub fn rows(&self) -> Vec<NodeRow> {
        let books = self.books();
        let rows = books.seats.iter().filter(|seat| seat.is_listed).map(|seat| {
            let (member, is_live) =
                (&seat.member, |id: &&SandboxId| books.sandboxes.get(id).is_some_and(Placed::is_live));
            NodeRow {
                name: member.name.clone(),
                address: member.remote().peer.address.clone(),
                state: books.state_of(seat).into(),
                epoch: member.epoch,
                memory_mib: member.record.memory_mib,
                used_mib: books.placement.used_mib(member.index),
                volumes: books.volumes.values().filter(|node| **node == member.name).count(),
                sandboxes: member.sandboxes.lock().iter().filter(is_live).map(ToString::to_string).collect(),
            }
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        rows
    }

    pub async fn set_drained(&self, name: &str, drained: bool) -> Result<()> {
        let index = self.books().member(name)?.index;
        const SAVE: &str = "UPDATE cluster_nodes SET drained = $2 WHERE name = $1";
        self.write(|| sqlx::query(SAVE).bind(name).bind(drained)).await?;
        self.books().change_seat(index, |seat| seat.drained = drained);
        Ok(())
    }

    pub async fn drain(&self, control: &Control, name: &str) -> Result<Drained> {
        self.set_drained(name, true).await?;
        let member = self.books().member(name)?;
        let mut drained = tokio::spawn(self.clone().empty(control.clone(), member, false)).await.map_err(internal)?;
        let books = self.books();
        let volumes = books.volumes.iter().filter(|(_, node)| *node == name);
        drained.left.extend(volumes.map(|(id, _)| format!("volume {id}: volumes do not move")));
        Ok(drained)
    }

    /// Empties each node that has been told to stop, and then ends its lease, which is what it waits for.
    pub async fn see_off_leavers(self, control: Control) {
        let mut seen = HashSet::new();
        loop {
            sleep(TICK).await;
            let books = self.books();
            let leavers = books.seats.iter().filter(|seat| seat.leaving && !seat.member.lost.is_cancelled());
            let leavers: Vec<_> = leavers.map(|seat| seat.member.clone()).collect();
            for member in leavers.iter().filter(|member| !seen.contains(&member.epoch)) {
                tokio::spawn(self.clone().see_off(control.clone(), member.clone()));
            }
            seen = leavers.iter().map(|member| member.epoch).collect();
        }
    }

    async fn see_off(self, control: Control, member: Arc<Member>) {
        let Drained { moved, left } = self.clone().empty(control.clone(), member.clone(), true).await;
        // The next scheduler carries on.
        if control.stopping().is_cancelled() {
            return;
        }
        tracing::info!("node {} is leaving, and {moved} sandboxes were taken off it", member.name);
        left.iter().for_each(|line| tracing::warn!("lost with node {}: {line}", member.name));
        let end =
            || sqlx::query("UPDATE cluster_nodes SET lost = true WHERE epoch = $1 AND leaving").bind(member.epoch);
        while end().execute(self.database()).await.is_err() {
            sleep(TICK).await;
        }
    }

    /// With `force`, a sandbox that cannot move keeps whatever can be kept. Without, it runs on.
    async fn empty(self, control: Control, member: Arc<Member>, force: bool) -> Drained {
        let (mut moved, mut stuck, mut deadline) = (0, BTreeMap::new(), Instant::now() + PATIENCE);
        loop {
            let is_starting = self.books().placement.is_starting(member.index);
            let mut live = self.placed_on(&member);
            live.retain(|placed| placed.is_live() && !stuck.contains_key(&placed.status.id));
            if live.is_empty() && !is_starting || Instant::now() > deadline || control.stopping().is_cancelled() {
                break;
            }
            let moves = stream::iter(live).map(|placed| self.clone().take_off(control.clone(), placed, force));
            for (id, outcome) in moves.buffer_unordered(member.record.info.parallelism.max(1)).collect::<Vec<_>>().await
            {
                match outcome {
                    Ok(true) => (moved, deadline) = (moved + 1, Instant::now() + PATIENCE),
                    Ok(false) => {}
                    Err(why) => drop(stuck.insert(id, why)),
                }
            }
            sleep(TICK).await;
        }
        let explain = |placed: Placed| {
            let why = match placed.status.state {
                State::Stopped => return None,
                State::Paused if placed.paused.is_some() => return None,
                State::Paused => "its pause is not in the object store yet",
                _ => stuck.get(&placed.status.id).map_or("a build or a job is still using it", String::as_str),
            };
            Some(format!("sandbox {}: {why}", placed.status.id))
        };
        Drained { moved, left: self.placed_on(&member).into_iter().filter_map(explain).collect() }
    }

    async fn take_off(self, control: Control, placed: Placed, force: bool) -> (SandboxId, Result<bool, String>) {
        let id = placed.status.id;
        if placed.has_volumes && !force {
            return (id, Err("it mounts a volume".into()));
        }
        let is_users = control.any_sandbox(&id).is_some();
        let has_room = {
            let books = self.books();
            let platform = placed.home.as_ref().and_then(|home| books.placement.platform(home.index));
            books.placement.choose(Want { platform, ..Want::default() }).is_some()
        };
        let outcome = control.relocate(id.clone(), Relocation { resume: has_room && !placed.has_volumes, force }).await;
        (id, outcome.map(|is_off| is_off && is_users).map_err(|error| error.message))
    }

    fn placed_on(&self, member: &Member) -> Vec<Placed> {
        let books = self.books();
        member.sandboxes.lock().iter().filter_map(|id| books.sandboxes.get(id)).cloned().collect()
    }
}
