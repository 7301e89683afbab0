//! The tasks that keep the sets true to the names, and fill them with the room that callers leave.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::Project;
use aenv_node_api::{Configure, State};
use aenv_wire::init::{Hook, Init};
use futures::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::sets::{Purpose, SetId, Sets};
use super::{Pools, end_all};
use crate::names::NamesChanged;
use crate::sandbox::{Role, Sandbox, Stage};
use crate::table::{Row, Rows};
use crate::{Error, ErrorKind, Held, Result};

const FIRST_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

impl Pools {
    pub(crate) fn start(self: &Arc<Self>, changes: mpsc::UnboundedReceiver<NamesChanged>) {
        for project in self.names.projects() {
            for (name, _) in self.names.pools(&project) {
                self.follow_name(&mut self.sets.lock(), &project, &name);
            }
        }
        let tasks = &self.launcher.tasks;
        tasks.in_background(self.clone().follow_names(changes));
        tasks.in_background(self.clone().keep_full());
        if let Some(shortages) = self.launcher.node.memory_shortages() {
            tasks.in_background(self.clone().give_way(shortages));
        }
    }

    async fn follow_names(self: Arc<Self>, mut changes: mpsc::UnboundedReceiver<NamesChanged>) {
        while let Some(NamesChanged {
            project,
            names,
            followed,
        }) = changes.recv().await
        {
            let mut rows = self.launcher.table.lock();
            let mut sets = self.sets.lock();
            let surplus = names
                .iter()
                .flat_map(|name| self.follow_name(&mut sets, &project, name))
                .collect();
            let surplus = end_all(&mut rows, surplus);
            let launcher = self.launcher.clone();
            self.launcher.tasks.room_changed();
            self.launcher.tasks.spawn(async move {
                join_all(surplus.iter().map(|row| launcher.discard(row))).await;
                drop(followed);
            });
        }
    }

    /// When the node is short of memory, the owner with the most spares gives one up.
    async fn give_way(
        self: Arc<Self>,
        mut shortages: mpsc::UnboundedReceiver<oneshot::Sender<bool>>,
    ) {
        while let Some(reply) = shortages.recv().await {
            let this = self.clone();
            self.launcher.tasks.spawn(async move {
                let most = this
                    .ready_spares()
                    .into_values()
                    .max_by_key(Vec::len)
                    .unwrap_or_default();
                let _ = reply.send(this.end_first_of(&most).await);
            });
        }
    }

    async fn keep_full(self: Arc<Self>) {
        let mut changed = self.launcher.tasks.room_changes();
        loop {
            let next = self.tend();
            let _ = tokio::time::timeout_at(next, changed.changed()).await;
        }
    }

    /// Starts the refills that there is room for, and says when to look again.
    fn tend(self: &Arc<Self>) -> Instant {
        let now = Instant::now();
        let mut rows = self.launcher.table.lock();
        let mut sets = self.sets.lock();
        while let Some((_, id)) = sets.next_timer().filter(|(time, _)| *time <= now) {
            if sets
                .get(id)
                .is_some_and(|set| matches!(set.purpose, Purpose::Warm { until } if until <= now))
            {
                self.discard_later(&mut rows, sets.remove(id));
                self.launcher.tasks.room_changed();
            } else {
                sets.edit(id, |set| set.no_refill_before = None);
            }
        }
        for owner in sets.owners_with_spares() {
            self.end_surplus(&mut rows, &mut sets, &owner);
        }
        let no_refill_before = Some(*self.no_refill_before.lock()).filter(|time| *time > now);
        if no_refill_before.is_none() {
            self.refill(&mut rows, &mut sets);
        }
        sets.next_timer()
            .map(|(time, _)| time)
            .into_iter()
            .chain(no_refill_before)
            .fold(now + LONGEST_SLEEP, Instant::min)
    }

    /// Ends the spares that their project's limit no longer has room for.
    fn end_surplus(&self, rows: &mut Rows, sets: &mut Sets, owner: &Project) {
        let Some(limit) = self.launcher.projects.sandbox_limit(owner) else {
            return;
        };
        while rows.counts(owner).staying() > limit {
            let Some(spare) = sets
                .fullest(owner)
                .next()
                .and_then(|set| set.ready().back())
                .cloned()
            else {
                return;
            };
            sets.take_spare(&spare);
            self.discard_later(rows, vec![spare]);
        }
    }

    fn refill(self: &Arc<Self>, rows: &mut Rows, sets: &mut Sets) {
        // Owners that get no more refills in this round.
        let mut passed = HashSet::new();
        while let Some(id) = sets.emptiest(|owner| !passed.contains(owner)) {
            let Some(set) = sets.get(id) else { return };
            let this = self.clone();
            if let Some(held) = set.held.clone() {
                let owner = set.project.owner();
                let counts = rows.counts(&owner);
                let limit = self.launcher.projects.sandbox_limit(&owner);
                let has_room = limit.is_none_or(|limit| counts.staying() + counts.leaving < limit);
                let permit = if has_room {
                    self.queues.try_refill(&owner)
                } else {
                    None
                };
                let Some(permit) = permit else {
                    passed.insert(owner);
                    continue;
                };
                let profile = held.target.profile.clone();
                let row = rows.insert(Sandbox::new(
                    Role::Spare,
                    &set.project,
                    &set.template_id,
                    profile,
                    None,
                    None,
                ));
                self.launcher.tasks.spawn(async move {
                    let outcome = this.start_spare(&row, &held).await;
                    this.spare_started(id, row, outcome);
                    // Only now, so that a failure is known before the next refill begins.
                    drop(permit);
                });
            } else {
                // A finished build replaces this set with one that has a target.
                let project = set.project.clone();
                let name = set.name.clone();
                self.launcher.tasks.in_background(async move {
                    let built = this.names.resolve(&project, &name).await;
                    this.sets.lock().edit(id, |set| {
                        set.starting -= 1;
                        built.map(drop).unwrap_or_else(|error| set.fail(error));
                    });
                    this.launcher.tasks.room_changed();
                });
            }
            sets.edit(id, |set| set.starting += 1);
        }
    }

    /// Its `on-fork` commands wait for the claim, when they can see their final values. An empty command is run
    /// now, so that the claimer's first does not wait for the pages and files that every command needs. Gives how long
    /// that took.
    async fn start_spare(&self, row: &Row, held: &Held) -> Result<Duration> {
        let spare = row.get();
        self.launcher
            .check_profile(&spare.project, &spare.profile)?;
        self.launcher
            .ask(self.launcher.start_request(&spare, &held.target.snapshot)?)
            .await?;
        let empty = Hook {
            command: ":".into(),
            user: None,
            timeout_ms: FIRST_COMMAND_TIMEOUT.as_millis() as u64,
        };
        let init = Some(Init {
            run: vec![empty],
            ..Init::default()
        });
        let began = Instant::now();
        match self
            .launcher
            .ask(Configure {
                sandbox: spare.id.clone(),
                network: None,
                mounts: None,
                upstreams: None,
                init,
            })
            .await
        {
            // An image need not have a shell.
            Err(error) if error.kind != ErrorKind::Invalid => Err(error),
            _ => Ok(began.elapsed()),
        }
    }

    fn spare_started(&self, id: SetId, row: Arc<Row>, outcome: Result<Duration>) {
        let mut rows = self.launcher.table.lock();
        let mut sets = self.sets.lock();
        rows.update(&row, Sandbox::hand_out);
        let spare = row.get();
        let outcome = outcome.and_then(|took| match spare.state() {
            State::Stopped => Err(Error::internal("a warm sandbox stopped as it started")),
            _ => Ok(took),
        });
        let is_wanted = sets.edit(id, |set| {
            set.starting -= 1;
            match outcome {
                Ok(took) => set.first_command = took,
                Err(error) => {
                    set.fail(error);
                    return false;
                }
            }
            // `warm` has given up on the rest after a failure, and its caller is yet to hear why.
            if !set.is_warm() {
                set.failures = 0;
                set.error = None;
            }
            set.ready().len() < set.wanted
        });
        if is_wanted == Some(true) && spare.stage != Stage::Ending {
            sets.put_spare(id, spare.id.clone());
        } else {
            // A grant's revocation may have discarded it before the node had it.
            let row = if rows.has(&row) {
                row
            } else {
                rows.insert(Sandbox::clone(&spare))
            };
            self.discard_later(&mut rows, vec![row.get().id.clone()]);
        }
        self.launcher.tasks.room_changed();
    }
}
