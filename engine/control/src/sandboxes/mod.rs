//! The sandboxes that have been handed out. Operations on one take turns, in the order that they were asked for.
//!
//! Warm spares and internal sandboxes have no record, so a restart of the server removes them.

mod create;
mod eviction;
mod expiry;
mod history;
mod launch;
mod lifecycle;
mod limits;
mod record;
mod recovery;
mod relocate;
mod revoke;
mod unlisted;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use aenv_node_api::{SandboxId, State};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::OwnedMutexGuard;

pub use self::create::MAX_FORKS;
pub(crate) use self::history::Departed;
pub use self::history::{Event, Phase};
pub(crate) use self::launch::Launch;
pub use self::launch::{Internal, InternalSandbox};
pub use self::lifecycle::Connect;
pub(crate) use self::limits::over_limit;
pub use self::record::*;
pub use self::recovery::Parked;
pub use self::relocate::Relocation;
pub(crate) use self::unlisted::{Purpose, Unlisted};
use crate::{Control, Error, ErrorKind, Result, catalog};

pub(crate) type Slots = HashMap<SandboxId, Arc<Slot>>;

#[derive(Default)]
pub(crate) struct Table(RwLock<Slots>);

impl Table {
    /// While this is held, no guest takes a place. It comes before the locks of pools, volumes and unlisted guests.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Slots> {
        self.0.read()
    }
}

pub(crate) struct Slot {
    record: RwLock<Arc<Sandbox>>,
    turn: Arc<tokio::sync::Mutex<()>>,
    visits: AtomicUsize,
    last_active: Mutex<Instant>,
}

impl Slot {
    fn new(mut sandbox: Sandbox) -> Arc<Self> {
        sandbox.note_change();
        Arc::new(Self {
            record: RwLock::new(Arc::new(sandbox)),
            turn: Arc::default(),
            visits: AtomicUsize::new(0),
            last_active: Mutex::new(Instant::now()),
        })
    }

    pub(crate) fn get(&self) -> Arc<Sandbox> {
        self.record.read().clone()
    }

    fn touch(&self) {
        *self.last_active.lock() = Instant::now();
    }

    async fn turn(self: Arc<Self>) -> Turn {
        Turn { _guard: self.turn.clone().lock_owned().await, slot: self }
    }

    fn try_turn(self: Arc<Self>) -> Option<Turn> {
        Some(Turn { _guard: self.turn.clone().try_lock_owned().ok()?, slot: self })
    }
}

/// The right to change a sandbox.
struct Turn {
    slot: Arc<Slot>,
    _guard: OwnedMutexGuard<()>,
}

impl Turn {
    fn get(&self) -> Arc<Sandbox> {
        self.slot.get()
    }

    fn update(&self, change: impl FnOnce(&mut Sandbox)) {
        let mut record = self.slot.record.write();
        let sandbox = Arc::make_mut(&mut record);
        change(sandbox);
        sandbox.note_change();
    }

    fn set_state(&self, state: State) {
        self.update(|sandbox| sandbox.state = state);
    }

    fn running(&self) -> Result<Arc<Sandbox>> {
        let sandbox = self.get();
        if sandbox.state == State::Running { Ok(sandbox) } else { Err(paused(&sandbox.id)) }
    }
}

/// Traffic to a sandbox. While one exists, the sandbox is not idle.
pub struct Visit(Arc<Slot>);

impl Visit {
    pub fn sandbox(&self) -> Arc<Sandbox> {
        self.0.get()
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.touch();
        self.0.visits.fetch_sub(1, Ordering::Release);
    }
}

impl Control {
    /// A project's sandboxes in every state, oldest first.
    pub fn sandboxes(&self, project: &str) -> Vec<Sandbox> {
        let all = self.slots().into_iter().map(|slot| slot.get());
        let mut own: Vec<_> = all.filter(|sandbox| sandbox.project == project).map(Arc::unwrap_or_clone).collect();
        own.sort_by(|a, b| (a.created_at, a.index, &a.id).cmp(&(b.created_at, b.index, &b.id)));
        own
    }

    /// Every project's, in no order.
    pub fn all_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.slots().iter().map(|slot| slot.get()).collect()
    }

    /// A project's sandbox, in any state.
    pub fn sandbox(&self, project: &str, id: &SandboxId) -> Result<Arc<Sandbox>> {
        self.any_sandbox(id).filter(|sandbox| sandbox.project == project).ok_or_else(|| no_sandbox(id))
    }

    /// For traffic, which names no project.
    pub fn any_sandbox(&self, id: &SandboxId) -> Option<Arc<Sandbox>> {
        self.slot(id).map(|slot| slot.get())
    }

    /// Any project's sandbox that matches and has not stopped.
    pub fn find_sandbox(&self, matches: impl Fn(&Sandbox) -> bool) -> Option<Arc<Sandbox>> {
        let mut all = self.slots().into_iter().map(|slot| slot.get());
        all.find(|sandbox| sandbox.state != State::Stopped && matches(sandbox))
    }

    /// Admits traffic, first waking the sandbox if it is paused and traffic may wake it.
    pub async fn visit(&self, id: &SandboxId) -> Result<Visit> {
        let slot = self.slot(id).ok_or_else(|| no_sandbox(id))?;
        slot.visits.fetch_add(1, Ordering::AcqRel);
        let visit = Visit(slot);
        let sandbox = visit.sandbox();
        match sandbox.state {
            State::Running | State::Snapshotting | State::Forking => {}
            State::Stopped => return Err(gone(&sandbox)),
            _ => self.operate(&sandbox.project, id, |this, turn| async move { this.wake(&turn).await }).await?,
        }
        Ok(visit)
    }

    /// How many of a project's sandboxes each pool has out.
    pub(crate) fn claimed(&self, project: &str) -> HashMap<String, usize> {
        let mut claimed = HashMap::new();
        for sandbox in self.slots().iter().map(|slot| slot.get()) {
            if let Some(pool) = sandbox.pool.as_ref().filter(|_| sandbox.project == project && sandbox.is_live()) {
                *claimed.entry(pool.clone()).or_default() += 1;
            }
        }
        claimed
    }

    fn slot(&self, id: &SandboxId) -> Option<Arc<Slot>> {
        self.inner.sandboxes.0.read().get(id).cloned()
    }

    fn slots(&self) -> Vec<Arc<Slot>> {
        self.inner.sandboxes.0.read().values().cloned().collect()
    }

    /// Waits for a turn at a sandbox that is then running or paused.
    async fn turn(&self, project: &str, id: &SandboxId) -> Result<Turn> {
        let slot = self.slot(id).filter(|slot| slot.get().project == project).ok_or_else(|| no_sandbox(id))?;
        let turn = slot.turn().await;
        let sandbox = turn.get();
        if sandbox.state == State::Stopped { Err(gone(&sandbox)) } else { Ok(turn) }
    }

    /// Runs an operation in its turn, and to its end.
    async fn operate<T, F>(
        &self,
        project: &str,
        id: &SandboxId,
        operation: impl FnOnce(Control, Turn) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (this, project, id) = (self.clone(), project.to_owned(), id.clone());
        self.detach(async move {
            let turn = this.turn(&project, &id).await?;
            operation(this, turn).await
        })
        .await
    }

    async fn save(&self, turn: &Turn) -> Result<()> {
        self.save_all(&[turn]).await
    }

    async fn save_all(&self, turns: &[&Turn]) -> Result<()> {
        for batch in turns.chunks(catalog::BATCH) {
            let records = batch.iter().map(|turn| serde_json::to_string(&turn.get()));
            let records = records.collect::<Result<Vec<_>, _>>()?;
            const SAVE: &str =
                "INSERT INTO sandboxes VALUES {} ON CONFLICT (id) DO UPDATE SET record = excluded.record";
            let rows = batch.iter().zip(records).map(|(turn, record)| [turn.get().id.to_string(), record]);
            catalog::with_rows(SAVE, rows).execute(self.database()).await?;
        }
        Ok(())
    }

    async fn erase(&self, id: &SandboxId) -> Result<()> {
        catalog::delete(self.database(), "DELETE FROM sandboxes WHERE id = $1", id.as_str()).await
    }
}

fn no_sandbox(id: &SandboxId) -> Error {
    Error::not_found(format!("sandbox {id} was not found"))
}

fn gone(sandbox: &Sandbox) -> Error {
    match &sandbox.cause {
        Some(cause) => Error::not_found(format!("sandbox {} was not found: it stopped ({cause})", sandbox.id)),
        None => no_sandbox(&sandbox.id),
    }
}

fn paused(id: &SandboxId) -> Error {
    Error::new(ErrorKind::NotRunning, format!("sandbox {id} is paused: resume it first"))
}
