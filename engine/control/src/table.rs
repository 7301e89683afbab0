//! Every sandbox that control knows of: those that were handed out, warm spares, and those of builds and jobs.
//!
//! Each is here from before it starts until it is gone, so that limits, volumes and grants know of it. Every change goes
//! through [`Rows::update`], which keeps the indexes true, so no lookup costs more for sandboxes that are idle.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Instant;

use aenv_model::Project;
use aenv_node_api::{SandboxId, SandboxStatus, State, Usage};
use chrono::{DateTime, Utc};
use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::sync::Notify;

use crate::sandbox::{Role, Sandbox, Stage};
use crate::{Changes, Phase, Topic};

const PHASES_KEPT: usize = 500;

/// A sandbox's place in a list, which never changes: when it was created, in microseconds, and its id.
pub type Cursor = (i64, SandboxId);

pub(crate) struct Row {
    sandbox: RwLock<Arc<Sandbox>>,
    /// Fair, so operations happen in the order that they were asked for.
    pub operations: Arc<tokio::sync::Mutex<()>>,
    pub visits: AtomicUsize,
    pub last_active: Mutex<DateTime<Utc>>,
    /// The latest sample that somebody asked for.
    pub usage: Mutex<Option<(Instant, Usage)>>,
}

impl Row {
    pub fn get(&self) -> Arc<Sandbox> {
        self.sandbox.read().clone()
    }

    pub fn touch(&self) {
        *self.last_active.lock() = Utc::now();
    }
}

/// The guests of a project and its `.dev`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Counts {
    pub listed: usize,
    pub working: usize,
    pub spares: usize,
    pub dev_spares: usize,
    pub leaving: usize,
}

impl Counts {
    pub fn staying(self) -> usize {
        self.listed + self.working + self.spares + self.dev_spares
    }

    /// Those that do not give way to a start. A project's spares never give way to its `.dev`.
    pub fn firm_against(self, project: &Project) -> usize {
        self.listed + self.working + if project.is_dev() { self.spares } else { 0 }
    }

    fn of(&mut self, sandbox: &Sandbox) -> Option<&mut usize> {
        match sandbox.role {
            Role::Listed => sandbox.takes_room().then_some(&mut self.listed),
            _ if sandbox.stage == Stage::Ending => Some(&mut self.leaving),
            Role::Work => Some(&mut self.working),
            Role::Spare if sandbox.project.is_dev() => Some(&mut self.dev_spares),
            Role::Spare => Some(&mut self.spares),
        }
    }
}

/// Which of a project's listed sandboxes a page is to have. Stopped ones are on none.
pub struct PageQuery<'a> {
    pub running: bool,
    pub paused: bool,
    pub newest_first: bool,
    pub after: Option<Cursor>,
    pub limit: usize,
    pub matches: &'a dyn Fn(&Sandbox) -> bool,
}

/// How many sandboxes of a project are shown. Each is counted once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub running: usize,
    pub paused: usize,
    pub stopped: usize,
    /// Of jobs.
    pub children: usize,
}

impl Tally {
    pub fn total(self) -> usize {
        self.running + self.paused + self.stopped + self.children
    }
}

#[derive(Default)]
struct ProjectRows {
    all: HashSet<SandboxId>,
    shown: BTreeSet<(DateTime<Utc>, u32, SandboxId)>,
    children: usize,
    running: BTreeSet<Cursor>,
    paused: BTreeSet<Cursor>,
    by_idempotency_key: HashMap<String, SandboxId>,
    claimed_by_pool: HashMap<String, usize>,
}

#[derive(Default)]
pub(crate) struct Rows {
    by_id: HashMap<SandboxId, Arc<Row>>,
    by_project: HashMap<Project, ProjectRows>,
    by_owner: HashMap<Project, Counts>,
    by_due_time: BTreeSet<(DateTime<Utc>, SandboxId)>,
    /// When a user's sandbox last had each volume mounted while it ran, as of its last change.
    last_mounted: HashMap<(Project, String), DateTime<Utc>>,
    due_sooner: Arc<Notify>,
    phases: HashMap<Project, VecDeque<Phase>>,
    changes: Changes,
}

/// Its lock comes before those of pools, names and volumes, and is never held across a wait.
pub(crate) struct Table(Mutex<Rows>);

impl Table {
    pub fn new(changes: Changes) -> Self {
        Self(Mutex::new(Rows {
            changes,
            ..Rows::default()
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Rows> {
        self.0.lock()
    }

    pub fn row(&self, id: &SandboxId) -> Option<Arc<Row>> {
        self.lock().row(id)
    }
}

impl Rows {
    pub fn row(&self, id: &SandboxId) -> Option<Arc<Row>> {
        self.by_id.get(id).cloned()
    }

    pub fn has(&self, row: &Arc<Row>) -> bool {
        self.by_id
            .get(&row.get().id)
            .is_some_and(|current| Arc::ptr_eq(current, row))
    }

    /// It takes the place of any with the same id, as a claim does of its spare.
    pub fn insert(&mut self, mut sandbox: Sandbox) -> Arc<Row> {
        if let Some(old) = self.row(&sandbox.id) {
            self.remove(&old);
        }
        self.note_change(&mut sandbox);
        self.index(&sandbox);
        let id = sandbox.id.clone();
        let row = Arc::new(Row {
            sandbox: RwLock::new(Arc::new(sandbox)),
            operations: Arc::default(),
            visits: AtomicUsize::new(0),
            last_active: Mutex::new(Utc::now()),
            usage: Mutex::default(),
        });
        self.by_id.insert(id, row.clone());
        row
    }

    pub fn remove(&mut self, row: &Arc<Row>) {
        if self.has(row) {
            let sandbox = row.get();
            self.unindex(&sandbox);
            self.by_id.remove(&sandbox.id);
            self.changes.announce(&sandbox.project, Topic::Sandboxes);
            if self
                .by_project
                .get(&sandbox.project)
                .is_some_and(|rows| rows.all.is_empty())
            {
                self.by_project.remove(&sandbox.project);
            }
        }
    }

    pub fn update(&mut self, row: &Arc<Row>, change: impl FnOnce(&mut Sandbox)) {
        let is_current = self.has(row);
        let mut record = row.sandbox.write();
        if is_current {
            self.unindex(&record);
        }
        let sandbox = Arc::make_mut(&mut record);
        change(sandbox);
        self.note_change(sandbox);
        if is_current {
            self.index(sandbox);
        }
    }

    /// Keeps a status, unless a newer one has been heard. Gives the row that it is about.
    pub fn hear(&mut self, status: SandboxStatus) -> Option<Arc<Row>> {
        let row = self.row(&status.id)?;
        if row.get().version() < status.version {
            self.update(&row, |sandbox| sandbox.follow(status));
        }
        Some(row)
    }

    pub fn all(&self) -> Vec<Arc<Row>> {
        self.by_id.values().cloned().collect()
    }

    /// Those that have a sandbox.
    pub fn projects(&self) -> Vec<Project> {
        self.by_project.keys().cloned().collect()
    }

    /// In every role and state.
    pub fn of_project(&self, project: &Project) -> Vec<Arc<Row>> {
        let ids = self
            .by_project
            .get(project)
            .into_iter()
            .flat_map(|rows| &rows.all);
        ids.filter_map(|id| self.row(id)).collect()
    }

    pub fn counts(&self, owner: &Project) -> Counts {
        self.by_owner.get(owner).copied().unwrap_or_default()
    }

    pub fn tally(&self, project: &Project) -> Tally {
        let tally = |rows: &ProjectRows| Tally {
            running: rows.running.len(),
            paused: rows.paused.len(),
            stopped: rows.shown.len() - rows.running.len() - rows.paused.len() - rows.children,
            children: rows.children,
        };
        self.by_project.get(project).map(tally).unwrap_or_default()
    }

    pub fn shown(&self, project: &Project, newest_first: bool, limit: usize) -> Vec<Arc<Sandbox>> {
        let Some(rows) = self.by_project.get(project) else {
            return Vec::new();
        };
        let places: Box<dyn Iterator<Item = _>> = match newest_first {
            true => Box::new(rows.shown.iter().rev()),
            false => Box::new(rows.shown.iter()),
        };
        let rows = places.take(limit).filter_map(|(.., id)| self.by_id.get(id));
        rows.map(|row| row.get()).collect()
    }

    pub fn phases(&self, project: &Project) -> Vec<Phase> {
        let phases = self.phases.get(project);
        phases.into_iter().flatten().copied().collect()
    }

    /// How many sandboxes a pool has out.
    pub fn claimed(&self, project: &Project, pool: &str) -> usize {
        self.by_project
            .get(project)
            .and_then(|rows| rows.claimed_by_pool.get(pool))
            .copied()
            .unwrap_or(0)
    }

    pub fn with_idempotency_key(&self, project: &Project, key: &str) -> Option<Arc<Row>> {
        self.row(self.by_project.get(project)?.by_idempotency_key.get(key)?)
    }

    pub fn page(&self, project: &Project, query: &PageQuery<'_>) -> Vec<Arc<Sandbox>> {
        let Some(rows) = self.by_project.get(project) else {
            return Vec::new();
        };
        let after = query
            .after
            .as_ref()
            .map_or(Bound::Unbounded, Bound::Excluded);
        let mut page = Vec::new();
        for (cursors, _) in [(&rows.running, query.running), (&rows.paused, query.paused)]
            .iter()
            .filter(|it| it.1)
        {
            let cursors: Box<dyn Iterator<Item = &Cursor>> = match query.newest_first {
                true => Box::new(cursors.range((Bound::Unbounded, after)).rev()),
                false => Box::new(cursors.range((after, Bound::Unbounded))),
            };
            let sandboxes = cursors
                .filter_map(|(_, id)| self.by_id.get(id))
                .map(|row| row.get());
            page.extend(
                sandboxes
                    .filter(|sandbox| (query.matches)(sandbox))
                    .take(query.limit),
            );
        }
        page.sort_by_cached_key(|sandbox| sandbox.cursor());
        if query.newest_first {
            page.reverse();
        }
        page.truncate(query.limit);
        page
    }

    /// Those whose time has come. Each is due again only after its next update.
    pub fn take_due(&mut self, now: DateTime<Utc>) -> Vec<Arc<Row>> {
        let mut due = Vec::new();
        while self.next_due_time().is_some_and(|time| time <= now) {
            due.extend(
                self.by_due_time
                    .pop_first()
                    .and_then(|(_, id)| self.row(&id)),
            );
        }
        due
    }

    /// Whether a row's time has come. If so, it is due again only after its next update.
    pub fn claim_due(&mut self, row: &Row, now: DateTime<Utc>) -> bool {
        let sandbox = row.get();
        let time = sandbox.due_time().filter(|time| *time <= now);
        time.is_some_and(|time| self.by_due_time.remove(&(time, sandbox.id.clone())))
    }

    pub fn next_due_time(&self) -> Option<DateTime<Utc>> {
        self.by_due_time.first().map(|(time, _)| *time)
    }

    /// Hears when [`Self::next_due_time`] moves closer.
    pub fn due_sooner(&self) -> Arc<Notify> {
        self.due_sooner.clone()
    }

    /// Whether a sandbox that no file keeps has run with the volume mounted, at any time since then.
    pub fn was_mounted_since(&self, project: &Project, volume: &str, since: DateTime<Utc>) -> bool {
        let running = self
            .by_project
            .get(project)
            .into_iter()
            .flat_map(|rows| &rows.running);
        let mut running = running
            .filter_map(|(_, id)| self.by_id.get(id))
            .map(|row| row.get());
        self.last_mounted
            .get(&(project.clone(), volume.to_owned()))
            .is_some_and(|last| *last >= since)
            || running.any(|sandbox| sandbox.owner.is_none() && sandbox.mounts(volume))
    }

    /// Whoever hears of it has to wait for the table, and so sees the change whole.
    fn note_change(&mut self, sandbox: &mut Sandbox) {
        sandbox.note_change();
        for phase in std::mem::take(&mut sandbox.ended_phases) {
            let phases = self.phases.entry(sandbox.project.clone()).or_default();
            if phases.len() == PHASES_KEPT {
                phases.pop_front();
            }
            phases.push_back(phase);
        }
        self.changes.announce(&sandbox.project, Topic::Sandboxes);
    }

    fn index(&mut self, sandbox: &Sandbox) {
        if let Some(count) = self
            .by_owner
            .entry(sandbox.project.owner())
            .or_default()
            .of(sandbox)
        {
            *count += 1;
        }
        if let Some(time) = sandbox.due_time() {
            if self.next_due_time().is_none_or(|next| time < next) {
                self.due_sooner.notify_one();
            }
            self.by_due_time.insert((time, sandbox.id.clone()));
        }
        let rows = self.by_project.entry(sandbox.project.clone()).or_default();
        rows.all.insert(sandbox.id.clone());
        if let Some(place) = place_among_shown(sandbox) {
            rows.shown.insert(place);
            rows.children += usize::from(sandbox.child.is_some());
        }
        if sandbox.role != Role::Listed || sandbox.state() == State::Stopped {
            return;
        }
        let cursors = if sandbox.is_live() {
            &mut rows.running
        } else {
            &mut rows.paused
        };
        cursors.insert(sandbox.cursor());
        if let Some(idempotency) = &sandbox.idempotency {
            rows.by_idempotency_key
                .insert(idempotency.key.clone(), sandbox.id.clone());
        }
        if let Some(pool) = sandbox.pool.as_ref().filter(|_| sandbox.takes_room()) {
            *rows.claimed_by_pool.entry(pool.clone()).or_default() += 1;
        }
    }

    fn unindex(&mut self, sandbox: &Sandbox) {
        if let Some(count) = self
            .by_owner
            .entry(sandbox.project.owner())
            .or_default()
            .of(sandbox)
        {
            *count -= 1;
        }
        if let Some(time) = sandbox.due_time() {
            self.by_due_time.remove(&(time, sandbox.id.clone()));
        }
        let rows = self.by_project.entry(sandbox.project.clone()).or_default();
        rows.all.remove(&sandbox.id);
        if let Some(place) = place_among_shown(sandbox) {
            rows.shown.remove(&place);
            rows.children -= usize::from(sandbox.child.is_some());
        }
        if sandbox.role != Role::Listed || sandbox.state() == State::Stopped {
            return;
        }
        let cursors = if sandbox.is_live() {
            &mut rows.running
        } else {
            &mut rows.paused
        };
        cursors.remove(&sandbox.cursor());
        if let Some(idempotency) = &sandbox.idempotency {
            rows.by_idempotency_key.remove(&idempotency.key);
        }
        if let Some(pool) = sandbox.pool.as_ref().filter(|_| sandbox.takes_room()) {
            rows.claimed_by_pool
                .entry(pool.clone())
                .and_modify(|claimed| *claimed -= 1);
        }
        for mount in sandbox
            .profile
            .mounts
            .iter()
            .filter(|_| sandbox.is_live() && sandbox.owner.is_none())
        {
            self.last_mounted
                .insert((sandbox.project.clone(), mount.volume.clone()), Utc::now());
        }
    }
}

/// A job's child leaves the list as soon as its work is done.
fn place_among_shown(sandbox: &Sandbox) -> Option<(DateTime<Utc>, u32, SandboxId)> {
    let is_done = sandbox.child.is_some() && sandbox.stage == Stage::Ending;
    (sandbox.is_shown() && !is_done)
        .then(|| (sandbox.created_at, sandbox.index, sandbox.id.clone()))
}
