//! Which nodes there are: their leases in the database, and a watch on each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{SandboxId, State};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Books, Fleet, catalog};
use crate::internal;
use crate::peer::Peer;
use crate::placement::NodeIndex;
use crate::protocol::{Call, NodeRecord, Report};
use crate::remote::{Failure, Remote};

const TICK: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(250);
/// A node answers a watch within two seconds.
const WATCH_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a new scheduler waits for what the last one asked of a node.
const LEFTOVER_WORK: Duration = Duration::from_secs(60);

type Row = (String, String, String, i64, bool, bool, bool, bool);

/// A node during one lease.
pub struct Member {
    pub name: String,
    pub index: NodeIndex,
    pub epoch: i64,
    pub record: NodeRecord,
    /// A node that restarts may come back at another address.
    remote: Mutex<Remote>,
    pub lost: CancellationToken,
    patience: Duration,
    pub starts: Semaphore,
    /// Those whose records name it, in any state.
    pub sandboxes: Mutex<HashSet<SandboxId>>,
}

/// A node's name, and its latest lease.
pub struct Seat {
    pub member: Arc<Member>,
    /// Absent until it has first answered or failed to.
    answers: Option<bool>,
    heard_at: Instant,
    /// Whether its lease had run out in the database, when that was last read.
    has_expired: bool,
    /// What it last said of itself, as it is in its row.
    description: String,
    is_settled: bool,
    pub leaving: bool,
    pub drained: bool,
    is_compatible: bool,
    /// False once its row has gone.
    pub is_listed: bool,
}

impl Member {
    pub fn remote(&self) -> Remote {
        self.remote.lock().clone()
    }

    pub async fn until_lost<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let lost = || Err(Failure::Lost(internal(format!("node {} was lost", self.name))));
        self.lost.run_until_cancelled(call).await.unwrap_or_else(lost)
    }

    pub async fn try_call<T: DeserializeOwned>(&self, call: &Call) -> Result<T, Failure> {
        self.until_lost(self.remote().call(call)).await
    }

    /// Waits for a node that cannot be reached to come back or be lost. One that only the database hears is neither.
    pub async fn call<T: DeserializeOwned>(&self, call: &Call) -> Result<T, Failure> {
        let deadline = Instant::now() + self.patience;
        loop {
            match self.try_call(call).await {
                Err(Failure::NotSent(_)) if Instant::now() < deadline => sleep(RETRY).await,
                outcome => return outcome,
            }
        }
    }
}

impl Seat {
    /// Whether a new scheduler still waits for it. With `is_late`, it waits only for those that answer.
    pub fn is_awaited(&self, is_late: bool) -> bool {
        !self.is_settled && !self.member.lost.is_cancelled() && (!is_late || self.answers != Some(false))
    }
}

impl Books {
    pub(super) fn state_of(&self, seat: &Seat) -> &'static str {
        match seat {
            _ if seat.member.lost.is_cancelled() => "lost",
            Seat { answers: None | Some(false), .. } => "unreachable",
            Seat { leaving: true, .. } => "leaving",
            Seat { drained: true, .. } => "drained",
            Seat { is_compatible: false, .. } => "incompatible",
            _ => self.barred.get(&seat.member.name).unwrap_or(&"ready"),
        }
    }

    pub(super) fn change_seat(&mut self, index: NodeIndex, change: impl FnOnce(&mut Seat)) {
        change(&mut self.seats[index]);
        self.placement.set_open(index, self.state_of(&self.seats[index]) == "ready");
    }

    pub(super) fn member(&self, name: &str) -> Result<Arc<Member>> {
        let seat = self.seats.iter().find(|seat| seat.is_listed && seat.member.name == name);
        let unknown =
            || Error::new(ErrorKind::NotFound, format!("there is no node {name:?}: `aenv node ls` lists them"));
        seat.map(|seat| seat.member.clone()).ok_or_else(unknown)
    }
}

impl Fleet {
    pub fn bar(&self, barred: HashMap<String, &'static str>) {
        let mut books = self.books();
        books.barred = barred;
        (0..books.seats.len()).for_each(|index| books.change_seat(index, |_| {}));
    }

    pub(super) async fn keep_members(self) {
        let lease = self.0.config.lease;
        // Nodes cannot renew while the database is away, so they get a whole lease from its return or from a takeover.
        let mut steady_since = Instant::now();
        loop {
            sleep(TICK).await;
            let asked = Instant::now();
            let read = self.read_members().await;
            if read.is_err() || asked.elapsed() > lease / 4 {
                steady_since = Instant::now();
            }
            match read {
                Ok(joined) => joined.into_iter().for_each(|member| self.follow(member)),
                Err(error) => tracing::warn!(%error, "cannot read the nodes' leases"),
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
        const GIVE_UP: &str = "UPDATE cluster_nodes SET lost = true WHERE epoch = $1 AND expires_at < now()";
        const FORGET: &str = "DELETE FROM cluster_nodes WHERE lost AND expires_at < now() - interval '1 day'";
        let is_silent = |seat: &&Seat| {
            seat.has_expired && seat.heard_at.elapsed() > self.0.config.lease && !seat.member.lost.is_cancelled()
        };
        let silent: Vec<_> = self.books().seats.iter().filter(is_silent).map(|seat| seat.member.epoch).collect();
        for epoch in silent {
            sqlx::query(GIVE_UP).bind(epoch).execute(self.database()).await?;
        }
        sqlx::query(FORGET).execute(self.database()).await.map(drop)
    }

    /// Makes the seats match the rows, and gives the members that are new.
    pub(super) async fn read_members(&self) -> Result<Vec<Arc<Member>>> {
        const READ: &str =
            "SELECT name, address, record, epoch, lost, leaving, drained, expires_at < now() FROM cluster_nodes";
        let rows: Vec<Row> = sqlx::query_as(READ).fetch_all(self.database()).await.map_err(catalog)?;
        let (config, mut books, mut joined) = (&self.0.config, self.books(), Vec::new());
        let indexes: HashMap<_, _> = books.seats.iter().map(|it| (it.member.name.clone(), it.member.index)).collect();
        books.seats.iter_mut().for_each(|seat| seat.is_listed = false);
        for (name, address, description, epoch, lost, leaving, drained, has_expired) in rows {
            let known = indexes.get(&name).map(|index| books.seats[*index].member.clone());
            let member = match known {
                Some(member) if member.epoch == epoch => member,
                known => {
                    known.iter().for_each(|member| member.lost.cancel());
                    let Ok(record) = serde_json::from_str::<NodeRecord>(&description) else { continue };
                    let index = known.map_or_else(|| books.placement.add_node(), |member| member.index);
                    books.placement.describe(index, record.memory_mib, record.info.parallelism);
                    books.placement.remove_copies_on(index);
                    let is_compatible =
                        record.info.backend == self.0.info.backend && record.object_store == config.object_store;
                    if !is_compatible && !lost {
                        tracing::warn!("node {name} is not used: its backend or its object store is not the cluster's");
                    }
                    let (peer, secret) = (Peer::new(address.clone()), config.secret.clone());
                    let remote =
                        Remote { name: name.clone(), peer, secret, epoch, scheduler: Some(config.leadership.clone()) };
                    let starts = Semaphore::new(record.info.parallelism.max(1));
                    let (remote, (lost, sandboxes)) = (Mutex::new(remote), Default::default());
                    let patience = config.patience();
                    let member =
                        Arc::new(Member { name, index, epoch, record, remote, lost, patience, starts, sandboxes });
                    let (answers, is_settled, is_listed) = (None, false, true);
                    let seat = Seat {
                        member: member.clone(),
                        answers,
                        heard_at: Instant::now(),
                        has_expired,
                        description: String::new(),
                        is_settled,
                        leaving,
                        drained,
                        is_compatible,
                        is_listed,
                    };
                    match books.seats.get_mut(index) {
                        Some(old) => *old = seat,
                        None => books.seats.push(seat),
                    }
                    joined.push(member.clone());
                    member
                }
            };
            if lost {
                member.lost.cancel();
            }
            let mut remote = member.remote.lock();
            if remote.peer.address != address {
                remote.peer = Peer::new(address);
            }
            // A node that restarts keeps its epoch, and may have been upgraded or given another processor.
            if books.seats[member.index].description != description {
                let record = serde_json::from_str::<NodeRecord>(&description).ok();
                books.placement.set_platform(member.index, record.and_then(|record| record.platform));
                books.seats[member.index].description = description;
            }
            books.seats[member.index].has_expired = has_expired;
            // Only this scheduler changes `drained`, and it may have done so since the rows were read.
            books.change_seat(member.index, |seat| (seat.leaving, seat.is_listed) = (leaving, true));
        }
        Ok(joined)
    }

    /// Keeps the books true to a member until it is lost, and then gives up what ran on it.
    pub(super) fn follow(&self, member: Arc<Member>) {
        let fleet = self.clone();
        tokio::spawn(async move {
            if !member.lost.is_cancelled() {
                tracing::info!("node {} has joined", member.name);
                member.lost.run_until_cancelled(fleet.watch(&member)).await;
                tracing::warn!("node {} is lost, or has left", member.name);
            }
            let sandboxes: Vec<_> = member.sandboxes.lock().iter().cloned().collect();
            for id in sandboxes {
                let _turn = fleet.0.turns.lock(id.as_str()).await;
                fleet.settle(&id).await;
            }
        });
    }

    async fn watch(&self, member: &Arc<Member>) {
        let (mut deaths, mut has_listed, mut is_settled, began) = (None, false, false, Instant::now());
        loop {
            let round = async {
                if !has_listed {
                    self.compare_snapshots(member).await?;
                    has_listed = true;
                }
                member.try_call::<Report>(&Call::Watch { deaths }).await
            };
            let silent = || Err(Failure::Cut(internal(format!("node {} is silent", member.name))));
            let report = timeout(WATCH_TIMEOUT, round).await.unwrap_or_else(|_| silent()).map_err(Error::from);
            if let Ok(Report { sandboxes, .. }) = &report {
                let repairs = self.compare_sandboxes(member, sandboxes);
                if !is_settled {
                    let is_busy = sandboxes.iter().any(|it| matches!(it.state, State::Pausing | State::Resuming));
                    let _ = timeout(LEFTOVER_WORK, futures::future::join_all(repairs)).await;
                    is_settled = !is_busy || began.elapsed() > LEFTOVER_WORK;
                }
            }
            self.books().change_seat(member.index, |seat| {
                if seat.member.epoch == member.epoch {
                    if let Some(error) = report.as_ref().err().filter(|_| seat.answers != Some(false)) {
                        tracing::warn!("{error}");
                    }
                    if report.is_ok() {
                        seat.heard_at = Instant::now();
                    }
                    (seat.answers, seat.is_settled) = (Some(report.is_ok()), is_settled);
                }
            });
            deaths = report.ok().filter(|_| is_settled).map(|report| report.deaths);
            if deaths.is_none() {
                sleep(RETRY).await;
            }
        }
    }
}
