//! Where each sandbox is, and making that record true again when a node says otherwise.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_node::Exported;
use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{SandboxId, SandboxStatus, State};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::{Books, Fleet, Member, catalog};
use crate::internal;
use crate::protocol::Call;
use crate::remote::Failure;

#[derive(Clone, Serialize, Deserialize)]
pub struct Placed {
    #[serde(skip)]
    pub home: Option<Arc<Member>>,
    pub status: SandboxStatus,
    /// The digest of the image that it came from.
    pub image: String,
    pub has_volumes: bool,
    /// Its copy in the object store. This is erased before it may run again, so there never is a stale one.
    pub paused: Option<Arc<Exported>>,
}

impl Placed {
    pub fn in_state(mut self, state: State) -> Self {
        self.status.state = state;
        self
    }

    pub fn is_on(&self, member: &Member) -> bool {
        self.home.as_ref().is_some_and(|home| home.epoch == member.epoch)
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.status.state, State::Paused | State::Stopped)
    }

    /// Whether it counts towards its node's load. While it is being resumed, its start does.
    fn occupies(&self) -> bool {
        matches!(self.status.state, State::Running | State::Pausing)
    }

    fn agrees_with(&self, status: &SandboxStatus) -> bool {
        match status.state {
            State::Running | State::Snapshotting | State::Forking => self.status.state == State::Running,
            State::Paused => self.status.state == State::Paused && self.paused.is_some(),
            State::Stopped => false,
            State::Creating | State::Pausing | State::Resuming => true,
        }
    }

    /// What is left of it without its node.
    fn homeless(mut self, cause: String) -> Self {
        self.home = None;
        if self.paused.is_none() {
            (self.status.state, self.status.has_memory, self.status.cause) = (State::Stopped, false, Some(cause));
        }
        self
    }
}

impl Books {
    fn set_sandbox(&mut self, id: &SandboxId, new: Option<Placed>) {
        if let Some(old) = self.sandboxes.remove(id)
            && let Some(home) = &old.home
        {
            home.sandboxes.lock().remove(id);
            self.placement.vacate(home.index, if old.occupies() { old.status.machine.memory_mib } else { 0 });
        }
        let Some(new) = new else { return };
        if let Some(home) = &new.home {
            home.sandboxes.lock().insert(id.clone());
            self.placement.occupy(home.index, if new.occupies() { new.status.machine.memory_mib } else { 0 });
        }
        self.sandboxes.insert(id.clone(), new);
    }
}

impl Fleet {
    pub(super) async fn load_sandboxes(&self) -> Result<()> {
        let query = sqlx::query_as("SELECT node_epoch, record FROM cluster_sandboxes");
        let rows: Vec<(i64, String)> = query.fetch_all(self.database()).await.map_err(catalog)?;
        let mut books = self.books();
        let members = books.seats.iter().map(|seat| &seat.member).filter(|member| !member.lost.is_cancelled());
        let members: HashMap<_, _> = members.map(|member| (member.epoch, member.clone())).collect();
        for (epoch, record) in rows {
            let mut placed: Placed = serde_json::from_str(&record).map_err(catalog)?;
            placed.home = members.get(&epoch).cloned();
            if placed.home.is_none() && placed.status.state != State::Stopped {
                placed = placed.homeless("it was lost with its node".into());
            }
            books.set_sandbox(&placed.status.id.clone(), Some(placed));
        }
        Ok(())
    }

    pub(super) fn placed(&self, id: &SandboxId) -> Result<Placed> {
        let placed = self.books().sandboxes.get(id).cloned();
        placed.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("sandbox {id} was not found")))
    }

    /// The node to ask about a sandbox.
    pub(super) fn home(&self, id: &SandboxId) -> Result<Arc<Member>> {
        let Placed { home, status, .. } = self.placed(id)?;
        home.ok_or_else(|| {
            let what = status.cause.map_or("is paused".into(), |cause| format!("has stopped: {cause}"));
            Error::new(ErrorKind::NotRunning, format!("sandbox {id} {what}"))
        })
    }

    /// Writes the database, and then the books.
    pub(super) async fn record(&self, placed: Placed) -> Result<()> {
        const SAVE: &str = "INSERT INTO cluster_sandboxes VALUES ($1, $2, $3, $4)
            ON CONFLICT (id) DO UPDATE SET node_epoch = $2, running = $3, record = $4";
        let (id, epoch) = (placed.status.id.clone(), placed.home.as_ref().map_or(0, |home| home.epoch));
        let is_running = placed.status.state == State::Running;
        let record = serde_json::to_string(&placed).map_err(catalog)?;
        self.write(|| sqlx::query(SAVE).bind(id.as_str()).bind(epoch).bind(is_running).bind(&record)).await?;
        self.books().set_sandbox(&id, Some(placed));
        Ok(())
    }

    /// Records what has already happened. If the database fails, the next scheduler learns it from the node.
    pub(super) async fn note(&self, placed: Placed) {
        let status = placed.status.clone();
        if let Err(error) = self.record(placed.clone()).await {
            tracing::warn!(sandbox = %status.id, %error, "cannot record where a sandbox is");
            self.books().set_sandbox(&status.id, Some(placed));
        }
        if status.state == State::Stopped {
            let _ = self.0.deaths.send(status);
        }
    }

    /// Runs an operation in the sandbox's turn, and to its end.
    pub(super) async fn operate<F>(&self, id: SandboxId, operation: impl FnOnce(Self) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (fleet, operation) = (self.clone(), operation(self.clone()));
        let task = tokio::spawn(async move {
            let _turn = fleet.0.turns.lock(id.as_str()).await;
            let outcome = operation.await;
            // Its node may have been given up before the record named it.
            if fleet.home(&id).is_ok_and(|home| home.lost.is_cancelled()) {
                fleet.settle(&id).await;
            }
            outcome
        });
        task.await.map_err(internal)?
    }

    pub(super) async fn pause_now(&self, id: &SandboxId, memory: bool) -> Result<()> {
        let home = self.home(id)?;
        // From here gateways leave its traffic to the scheduler, which may wake it.
        self.record(self.placed(id)?.in_state(State::Pausing)).await?;
        let paused = home.call::<()>(&Call::Pause { sandbox: id.clone(), memory }).await;
        self.settle(id).await;
        match self.placed(id)?.status {
            SandboxStatus { state: State::Paused, .. } => Ok(()),
            status => Err(paused.err().map_or_else(|| internal(status.cause.unwrap_or_default()), Error::from)),
        }
    }

    pub(super) async fn kill_now(&self, id: &SandboxId) -> Result<()> {
        let placed = self.placed(id)?;
        if let Some(home) = &placed.home {
            let kill = Call::Kill(id.clone());
            // A paused copy on a node that does not answer is removed when it does.
            let killed = if placed.is_live() { home.call::<()>(&kill).await } else { home.try_call(&kill).await };
            match killed {
                Err(Failure::Refused(error)) if error.kind != ErrorKind::NotFound => return Err(error),
                Err(Failure::Cut(error) | Failure::NotSent(error)) if placed.is_live() => return Err(error),
                _ => {}
            }
        }
        self.write(|| sqlx::query("DELETE FROM cluster_sandboxes WHERE id = $1").bind(id.as_str())).await?;
        self.books().set_sandbox(id, None);
        Ok(())
    }

    /// Takes its node's word for a sandbox's state, and copies a pause to the object store. The caller has the turn.
    pub(super) async fn settle(&self, id: &SandboxId) {
        let (Ok(home), Ok(mut placed)) = (self.home(id), self.placed(id)) else { return };
        let status = match home.call::<SandboxStatus>(&Call::Sandbox(id.clone())).await {
            Ok(status) => status,
            Err(Failure::Lost(_)) => {
                return self.note(placed.homeless(format!("it was lost with its node, {}", home.name))).await;
            }
            Err(Failure::Refused(error)) if error.kind == ErrorKind::NotFound => {
                return self.note(placed.homeless(format!("its node, {}, no longer has it", home.name))).await;
            }
            Err(_) => return,
        };
        placed = match status.state {
            State::Creating | State::Pausing | State::Resuming => return,
            State::Running | State::Snapshotting | State::Forking => {
                Placed { status, paused: None, ..placed }.in_state(State::Running)
            }
            // What the node keeps of it is a stray from here on.
            State::Stopped => {
                placed.status.limits_hit = status.limits_hit;
                placed.homeless(status.cause.unwrap_or_default())
            }
            State::Paused if placed.paused.is_some() => Placed { status, ..placed },
            State::Paused => {
                let _keeping = self.0.parts.read().await;
                let exported = self.export(&home, Call::ExportPaused(id.clone())).await.map(Arc::new);
                let warn = |error: &Error| tracing::warn!(sandbox = %id, %error, "a pause is only on its node so far");
                return self.note(Placed { status, paused: exported.inspect_err(warn).ok(), ..placed }).await;
            }
        };
        self.note(placed).await;
    }

    /// Starts a repair for each sandbox that the node and the books disagree about. The list may be out of date, so a
    /// repair waits for no operation, and asks again.
    pub(super) fn compare_sandboxes(&self, member: &Arc<Member>, listed: &[SandboxStatus]) -> Vec<JoinHandle<()>> {
        let mut books = self.books();
        let mut doubtful = member.sandboxes.lock().clone();
        for status in listed {
            match books.sandboxes.get_mut(&status.id).filter(|placed| placed.is_on(member)) {
                Some(placed) if placed.agrees_with(status) => {
                    placed.status.limits_hit.add(status.limits_hit);
                    doubtful.remove(&status.id)
                }
                _ => doubtful.insert(status.id.clone()),
            };
        }
        drop(books);
        let repair = |id: SandboxId| {
            let (turn, fleet, member) = (self.0.turns.try_lock(id.as_str())?, self.clone(), member.clone());
            Some(tokio::spawn(async move {
                let _turn = turn;
                match fleet.placed(&id).is_ok_and(|placed| placed.is_on(&member)) {
                    true => fleet.settle(&id).await,
                    false => drop(member.try_call::<()>(&Call::Kill(id)).await),
                }
            }))
        };
        doubtful.into_iter().filter_map(repair).collect()
    }
}
