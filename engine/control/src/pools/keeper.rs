//! The task that fills the shelves, with the room that callers leave.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use aenv_node_api::{Configure, Start};
use aenv_wire::init::{Hook, Init};
use tokio::time::Instant;

use super::{Role, Shelf, ready_spares};
use crate::sandboxes::{Launch, Purpose, Slots, over_limit};
use crate::{Control, Error, ErrorKind, Held, Result};

const REHEARSAL: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

struct Rehearsed {
    spare: Launch,
    took: Duration,
}

impl Shelf {
    fn lacks(&self) -> bool {
        // One at a time is enough to build a target, or to learn whether a failure has passed.
        let probing = self.held.is_none() || self.failures > 0;
        self.ready.len() + self.starting < self.wanted && !(probing && self.starting > 0)
    }

    /// Backs off, and logs a cause only when it is new.
    pub(super) fn fail(&mut self, error: Error) {
        if self.error.is_none() {
            tracing::warn!(project = self.project, name = self.name, %error, "cannot keep sandboxes warm");
        }
        self.not_before = Instant::now() + (FIRST_RETRY * (1 << self.failures.min(8))).min(LONGEST_RETRY);
        self.failures += 1;
        self.error = Some(error);
        if self.is_warm() {
            self.wanted = self.ready.len();
        }
    }
}

impl Control {
    pub(crate) async fn keep_pools(self) {
        let mut changed = self.inner.pools.changed.subscribe();
        loop {
            let next = self.tend_shelves();
            let _ = tokio::time::timeout_at(next, changed.changed()).await;
        }
    }

    /// Starts the refills that there is room for, and says when to look again.
    fn tend_shelves(&self) -> Instant {
        let now = Instant::now();
        let slots = self.inner.sandboxes.read();
        let mut shelves = self.inner.pools.shelves.lock();
        let expired = shelves.extract_if(.., |shelf| matches!(shelf.role, Role::Warm { until } if until <= now));
        if expired.map(|shelf| shelf.ready.into_iter().for_each(|spare| self.discard_later(spare.id))).count() > 0 {
            self.inner.pools.notify();
        }

        self.end_surplus(&slots, &mut shelves);
        let mut room = self.room_for_spares(&slots, &mut shelves);
        // Owners that get no more refills in this round.
        let mut passed = HashSet::new();
        loop {
            let is_due = |shelf: &Shelf| shelf.lacks() && shelf.not_before <= now && !passed.contains(shelf.owner());
            let due = shelves.iter_mut().filter(|shelf| is_due(shelf));
            let Some(shelf) = due.min_by_key(|shelf| shelf.ready.len() + shelf.starting) else { break };
            let (this, id, project) = (self.clone(), shelf.id, shelf.project.clone());
            if let Some(held) = shelf.held.clone() {
                let has_room = room.get(shelf.owner()) != Some(&0);
                let Some(turn) = has_room.then(|| self.inner.lines.try_refill(shelf.owner())).flatten() else {
                    passed.insert(shelf.owner().to_owned());
                    continue;
                };
                room.entry(shelf.owner().to_owned()).and_modify(|room| *room -= 1);
                let spare = Launch::new(&held.target.profile, Vec::new(), &shelf.template_id, None, None);
                self.inner.unlisted.add(spare.id.clone(), &project, Purpose::Spare, &held.target.profile);
                self.inner.operations.spawn(async move {
                    let sandbox = spare.id.clone();
                    let outcome = this.start_spare(&project, spare, &held).await;
                    if outcome.is_err() {
                        this.inner.unlisted.remove(&sandbox, Purpose::Spare);
                    }
                    this.shelve(id, outcome.map(Some));
                    // Only now, so that a failure is known before the next refill begins.
                    drop(turn);
                });
            } else {
                // A finished build replaces this shelf with one that has a target.
                let name = shelf.name.clone();
                self.in_background(async move { this.shelve(id, this.resolve(&project, &name).await.map(|_| None)) });
            }
            shelf.starting += 1;
        }

        let retries = shelves.iter().filter(|shelf| shelf.lacks()).map(|shelf| shelf.not_before);
        let expiries = shelves.iter().filter_map(|shelf| match shelf.role {
            Role::Warm { until } => Some(until),
            _ => None,
        });
        retries.chain(expiries).filter(|time| *time > now).fold(now + LONGEST_RETRY, Instant::min)
    }

    /// The owners of shelves that have a limit, each with that limit.
    fn limited_owners(&self, shelves: &[Shelf]) -> Vec<(String, usize)> {
        let owners: HashSet<_> = shelves.iter().map(Shelf::owner).collect();
        owners.into_iter().filter_map(|owner| Some((owner.to_owned(), self.sandbox_limit(owner)?))).collect()
    }

    /// Ends the spares that their project's limit no longer has room for.
    fn end_surplus(&self, slots: &Slots, shelves: &mut [Shelf]) {
        for (owner, limit) in self.limited_owners(shelves) {
            let surplus = self.census(slots, &owner).staying().saturating_sub(limit);
            if surplus == 0 {
                continue;
            }
            for spare in ready_spares(shelves).remove(&owner).into_iter().flatten().take(surplus) {
                if shelves.iter_mut().any(|shelf| shelf.give_up(&spare)) {
                    self.discard_later(spare);
                }
            }
        }
    }

    /// How many more spares each owner that has a limit may start. Shelves that will get none are told so.
    fn room_for_spares(&self, slots: &Slots, shelves: &mut [Shelf]) -> HashMap<String, usize> {
        let mut rooms = HashMap::new();
        for (owner, limit) in self.limited_owners(shelves) {
            let census = self.census(slots, &owner);
            for shelf in shelves.iter_mut().filter(|shelf| shelf.owner() == owner) {
                if census.staying() < limit || !shelf.lacks() || shelf.held.is_none() || shelf.starting > 0 {
                    shelf.capped = None;
                    continue;
                }
                let error = over_limit("project", &owner, limit, census.staying(), shelf.wanted - shelf.ready.len());
                if shelf.is_warm() {
                    shelf.fail(error);
                    self.inner.pools.notify();
                } else if shelf.capped.replace(error).is_none() {
                    self.inner.pools.notify();
                }
            }
            rooms.insert(owner, limit.saturating_sub(census.staying() + census.leaving));
        }
        rooms
    }

    /// Its `on-fork` commands wait for the claim, when they can see their final values. An empty command is run
    /// now, so that the claimer's first does not wait for the pages and files that every command needs.
    async fn start_spare(&self, project: &str, spare: Launch, held: &Held) -> Result<Rehearsed> {
        let profile = &held.target.profile;
        self.check_profile(project, profile)?;
        let launch = Launch { mounts: self.mounts(project, &profile.mounts)?, ..spare };
        self.node().start(Start { is_spare: true, ..launch.request(project, &held.target.snapshot, profile) }).await?;
        let rehearsal = Hook { command: ":".into(), user: None, timeout_ms: REHEARSAL.as_millis() as u64 };
        let init = Some(Init { run: vec![rehearsal], ..Init::default() });
        let began = Instant::now();
        match self.node().configure(Configure { sandbox: launch.id.clone(), network: None, mounts: None, init }).await {
            // An image need not have a shell.
            Err(error) if error.kind != ErrorKind::Invalid => {
                self.discard(&launch.id).await;
                Err(error.into())
            }
            _ => Ok(Rehearsed { spare: launch, took: began.elapsed() }),
        }
    }

    fn shelve(&self, id: u64, outcome: Result<Option<Rehearsed>>) {
        let mut shelves = self.inner.pools.shelves.lock();
        let unwanted = match (shelves.iter_mut().find(|shelf| shelf.id == id), outcome) {
            (None, outcome) => outcome.ok().flatten().map(|rehearsed| rehearsed.spare),
            (Some(shelf), Err(error)) => {
                shelf.starting -= 1;
                shelf.fail(error);
                None
            }
            (Some(shelf), Ok(rehearsed)) => {
                shelf.starting -= 1;
                // `warm` has given up on the rest after a failure, and its caller is yet to hear why.
                if !shelf.is_warm() {
                    (shelf.failures, shelf.error) = (0, None);
                }
                if let Some(Rehearsed { spare, took }) = rehearsed {
                    shelf.ready.push_back(spare);
                    shelf.rehearsal = took;
                }
                if shelf.ready.len() > shelf.wanted { shelf.ready.pop_back() } else { None }
            }
        };
        if let Some(spare) = unwanted {
            self.discard_later(spare.id);
        }
        self.inner.pools.notify();
    }
}
