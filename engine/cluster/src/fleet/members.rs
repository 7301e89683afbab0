//! Which nodes there are, by their leases in the database.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::cluster::NodeRow;
use aenv_model::Result;
use aenv_node_api::SandboxId;
use tokio::time::{Instant, sleep};

use super::Shared;
use super::member::Member;
use super::record::Placed;
use super::sandboxes::Sandboxes;
use super::snapshots::Snapshots;
use super::state::{FleetState, NodeEntry};
use super::watch::Watch;
use crate::placement::NodeIndex;
use crate::protocol::NodeRecord;

const TICK: Duration = Duration::from_millis(500);

struct Row {
    name: String,
    address: String,
    description: String,
    epoch: i64,
    lost: bool,
    leaving: bool,
    drained: bool,
    has_expired: bool,
    is_parked: bool,
}

#[derive(Clone)]
pub struct Members {
    pub(super) shared: Arc<Shared>,
    pub(super) sandboxes: Sandboxes,
    pub(super) snapshots: Snapshots,
}

impl Members {
    pub fn rows(&self) -> Vec<NodeRow> {
        let state = self.shared.state();
        let rows = state
            .nodes
            .iter()
            .filter(|entry| entry.is_listed)
            .map(|entry| {
                let member = &entry.member;
                let is_live =
                    |id: &&SandboxId| state.sandboxes.get(id).is_some_and(Placed::is_live);
                NodeRow {
                    name: member.name.clone(),
                    address: member.remote().peer.address.clone(),
                    state: state.state_of(entry).into(),
                    problem: state.problem_of(entry),
                    epoch: member.epoch,
                    memory_mib: member.record.memory_mib,
                    used_mib: state.placement.used_mib(member.index),
                    volumes: state
                        .volumes
                        .values()
                        .filter(|node| **node == member.name)
                        .count(),
                    sandboxes: member
                        .sandboxes
                        .lock()
                        .iter()
                        .filter(is_live)
                        .map(ToString::to_string)
                        .collect(),
                }
            });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        rows
    }

    pub async fn set_drained(&self, name: &str, drained: bool) -> Result<()> {
        let index = self.shared.state().member(name)?.index;
        const SAVE: &str = "UPDATE cluster_nodes SET drained = $2 WHERE name = $1";
        self.shared
            .write(|| sqlx::query(SAVE).bind(name).bind(drained))
            .await?;
        self.shared
            .state()
            .change_entry(index, |entry| entry.drained = drained);
        Ok(())
    }

    pub fn bar(&self, barred: HashMap<String, &'static str>) {
        let mut state = self.shared.state();
        state.barred = barred;
        (0..state.nodes.len()).for_each(|index| state.change_entry(index, |_| {}));
    }

    pub(super) async fn keep(self) {
        let lease = self.shared.config.lease;
        // Nodes cannot renew while the database is away, so they get a whole lease from its return or from a takeover.
        let mut steady_since = Instant::now();
        loop {
            sleep(TICK).await;
            let asked = Instant::now();
            let read = self.read().await;
            if read.is_err() || asked.elapsed() > lease / 4 {
                steady_since = Instant::now();
            }
            match read {
                Ok(joined) => joined.into_iter().for_each(|member| self.follow(member)),
                Err(error) => tracing::warn!(%error, "cannot read the nodes' leases"),
            }
            if let Err(error) = self.look_after_parked().await {
                tracing::warn!(%error, "cannot end the lease of a node that has stopped");
            }
            if steady_since.elapsed() > lease {
                let asked = Instant::now();
                let given_up = self.give_up_silent_members().await;
                if given_up.is_err() || asked.elapsed() > lease / 4 {
                    steady_since = Instant::now();
                }
            }
        }
    }

    /// A node that the database or this scheduler has heard within a lease runs on, so it must not be given up.
    async fn give_up_silent_members(&self) -> sqlx::Result<()> {
        const GIVE_UP: &str =
            "UPDATE cluster_nodes SET lost = true WHERE epoch = $1 AND expires_at < now()";
        const FORGET: &str =
            "DELETE FROM cluster_nodes WHERE lost AND expires_at < now() - interval '1 day'";
        let is_silent = |entry: &&NodeEntry| {
            entry.has_expired
                && entry.heard_at.elapsed() > self.shared.config.lease
                && !entry.member.lost.is_cancelled()
        };
        let silent: Vec<_> = self
            .shared
            .state()
            .nodes
            .iter()
            .filter(is_silent)
            .map(|entry| entry.member.epoch)
            .collect();
        for epoch in silent {
            sqlx::query(GIVE_UP)
                .bind(epoch)
                .execute(self.shared.database())
                .await?;
        }
        sqlx::query(FORGET)
            .execute(self.shared.database())
            .await
            .map(drop)
    }

    /// One is given up once nothing needs its home.
    pub(super) async fn look_after_parked(&self) -> sqlx::Result<()> {
        const GIVE_UP: &str = "UPDATE cluster_nodes SET lost = true, expires_at = now()
            WHERE epoch = $1 AND expires_at = 'infinity'";
        let parked: Vec<_> = {
            let state = self.shared.state();
            let parked = state.nodes.iter().filter(|entry| entry.is_parked);
            parked.map(|entry| entry.member.clone()).collect()
        };
        for member in parked {
            self.sandboxes.note_pauses_on(&member).await;
            if !self.shared.state().is_needed(&member) {
                let give_up = sqlx::query(GIVE_UP).bind(member.epoch);
                give_up.execute(self.shared.database()).await?;
            }
        }
        Ok(())
    }

    /// Makes the entries match the rows, and gives the members that are new.
    pub(super) async fn read(&self) -> Result<Vec<Arc<Member>>> {
        const READ: &str =
            "SELECT name, address, record, epoch, lost, leaving, drained, expires_at < now(),
            expires_at = 'infinity' FROM cluster_nodes";
        let rows: Vec<_> = sqlx::query_as(READ)
            .fetch_all(self.shared.database())
            .await?;
        let mut state = self.shared.state();
        let mut joined = Vec::new();
        let known: HashMap<_, _> = state
            .nodes
            .iter()
            .map(|it| (it.member.name.clone(), it.member.clone()))
            .collect();
        state
            .nodes
            .iter_mut()
            .for_each(|entry| entry.is_listed = false);
        for (name, address, description, epoch, lost, leaving, drained, has_expired, is_parked) in
            rows
        {
            let row = Row {
                name,
                address,
                description,
                epoch,
                lost,
                leaving,
                drained,
                has_expired,
                is_parked,
            };
            let member = match known.get(&row.name) {
                Some(member) if member.epoch == row.epoch => member.clone(),
                earlier => {
                    earlier.iter().for_each(|member| member.lost.cancel());
                    let Some(member) = self.add(&mut state, &row, earlier.map(|it| it.index))
                    else {
                        continue;
                    };
                    joined.push(member.clone());
                    member
                }
            };
            self.update(&mut state, &member, row);
        }
        Ok(joined)
    }

    /// `index` is that of the name's earlier lease. A row that cannot be read gives no member.
    fn add(
        &self,
        state: &mut FleetState,
        row: &Row,
        index: Option<NodeIndex>,
    ) -> Option<Arc<Member>> {
        let config = &self.shared.config;
        let record: NodeRecord = serde_json::from_str(&row.description).ok()?;
        let index = index.unwrap_or_else(|| state.placement.add_node());
        state
            .placement
            .describe(index, record.memory_mib, record.info.parallelism);
        state.placement.remove_copies_on(index);
        let member = Arc::new(Member::new(
            config,
            &row.name,
            &row.address,
            index,
            row.epoch,
            record,
        ));
        let entry = NodeEntry {
            member: member.clone(),
            answers: None,
            heard_at: Instant::now(),
            has_expired: row.has_expired,
            description: String::new(),
            shared_volumes: None,
            disks: Vec::new(),
            is_settled: false,
            leaving: row.leaving,
            drained: row.drained,
            is_parked: row.is_parked,
            unfitness: None,
            silence: None,
            is_listed: true,
        };
        match state.nodes.get_mut(index) {
            Some(old) => *old = entry,
            None => state.nodes.push(entry),
        }
        Some(member)
    }

    pub(super) fn follow(&self, member: Arc<Member>) {
        let Self {
            shared,
            sandboxes,
            snapshots,
        } = self.clone();
        tokio::spawn(
            Watch {
                shared,
                sandboxes,
                snapshots,
                member,
            }
            .run(),
        );
    }

    fn update(&self, state: &mut FleetState, member: &Member, row: Row) {
        if row.lost {
            member.lost.cancel();
        }
        member.set_address(row.address);
        // A node that restarts keeps its epoch, and may have been upgraded or given another processor.
        if state.nodes[member.index].description != row.description
            && let Ok(record) = serde_json::from_str::<NodeRecord>(&row.description)
        {
            let entry = &mut state.nodes[member.index];
            entry.unfitness = self.unfitness(&record);
            if let Some(why) = entry.unfitness.as_ref().filter(|_| !row.lost) {
                tracing::warn!("node {} is not used: {why}", row.name);
            }
            entry.shared_volumes = record.shared_volumes;
            state.placement.set_platform(member.index, record.platform);
        }
        // Only this scheduler changes `drained`, and it may have done so since the rows were read.
        state.change_entry(member.index, |entry| {
            entry.description = row.description;
            entry.has_expired = row.has_expired;
            entry.is_parked = row.is_parked;
            entry.leaving = row.leaving;
            entry.is_listed = true;
        });
    }

    fn unfitness(&self, record: &NodeRecord) -> Option<String> {
        let backend = self.shared.info.backend;
        let object_store = &self.shared.config.object_store;
        if record.info.backend != backend {
            let own = record.info.backend;
            Some(format!(
                "its backend is {own}, and the cluster's is {backend}"
            ))
        } else if record.object_store != *object_store {
            let own = &record.object_store;
            Some(format!(
                "its object store is {own}, and the cluster's is {object_store}"
            ))
        } else {
            let refusal = record.bucket_refusal.as_ref()?;
            Some(format!("{refusal}, and start the node again"))
        }
    }
}
