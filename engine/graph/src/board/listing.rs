//! A project's names with their states. It is made anew after a change, so that asking costs little.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_control::{BuildStatus, DEFAULT_TAG, Entry, Kind, Topic};
use aenv_model::Project;
use chrono::{DateTime, Utc};

use super::datasets::{self, Dataset, Top};
use super::trace::shorten;
use super::view::{NameKind, NameState, NameView, Scores};
use super::{Attempt, Board, Facts, Pending, STRAY_FOR, Stage};
use crate::records::Space;
use crate::{Graph, Result};

#[derive(Default)]
pub(super) struct Listing {
    /// Of the names. Absent until the first is made.
    revision: Option<u64>,
    /// When a failure that nothing is left of is to go.
    expires_at: Option<DateTime<Utc>>,
    /// By name.
    pub items: Vec<Item>,
    /// The names in lower case, each ended by a line break, and where each starts.
    pub text: String,
    pub starts: Vec<usize>,
    pub datasets: Vec<Dataset>,
    /// With datasets folded, parents before their children.
    pub top: Vec<Top>,
    /// The jobs, the snapshots and the picks that start from each name.
    pub followers: HashMap<String, Vec<usize>>,
}

pub(super) struct Item {
    pub state: NameState,
    pub kind: NameKind,
    pub updated_at: DateTime<Utc>,
    pub dataset: Option<usize>,
    pub facts: Arc<Facts>,
    pub entry: Option<(Arc<Entry>, Arc<Facts>)>,
    pub attempt: Option<Arc<Attempt>>,
    pending: Option<Arc<Pending>>,
}

impl Item {
    /// Absent if nothing is left to show.
    fn new(
        entry: Option<(Arc<Entry>, Arc<Facts>)>,
        attempt: Option<Arc<Attempt>>,
        pending: Option<Arc<Pending>>,
    ) -> Option<Self> {
        let attempt = attempt.filter(|attempt| match &entry {
            Some((entry, declared)) => attempt.is_current(Some(entry), declared),
            None => attempt.is_current(None, &attempt.facts),
        });
        let declared = entry.as_ref().map(|(_, facts)| facts);
        let unsettled = attempt.as_ref().filter(|it| it.stage != Stage::Done);
        let facts = (pending.as_ref().map(|it| &it.facts))
            .or(unsettled.map(|it| &it.facts))
            .or(declared)?
            .clone();
        let state = match (unsettled.map(|it| it.stage), &pending) {
            (Some(Stage::Working), _) if facts.kind == NameKind::Job => NameState::Running,
            (Some(Stage::Working), _) => NameState::Building,
            (_, Some(pending)) if pending.skipped.is_none() => NameState::Waiting,
            (Some(Stage::Failed), _) => NameState::Failed,
            (_, Some(_)) => NameState::Skipped,
            (Some(_), None) => NameState::Cancelled,
            (None, None) if facts.is_unfinished => NameState::Cancelled,
            (None, None) => match attempt.as_ref().and_then(|it| it.run) {
                Some((_, scores)) if scores.has_failed() => NameState::Failed,
                _ => state_of(&entry.as_ref()?.0),
            },
        };
        let times = [
            entry.as_ref().map(|(entry, _)| entry.updated_at),
            (attempt.as_ref()).map(|it| it.finished_at.unwrap_or(it.started_at)),
            pending.as_ref().map(|it| it.since),
        ];
        Some(Self {
            state,
            kind: facts.kind,
            updated_at: times.into_iter().flatten().max()?,
            dataset: None,
            facts,
            entry,
            attempt,
            pending,
        })
    }

    pub fn name(&self) -> &str {
        &self.facts.name
    }

    /// Whether what is shown of it was made from what is shown of `parent`, and not from an earlier version.
    pub fn follows(&self, parent: &Item) -> bool {
        let defined = |item: &Item| item.entry.as_ref().map(|(_, facts)| facts.clone());
        let has_begun_anew = |item: &Item| {
            let attempt = item.attempt.as_ref();
            attempt.is_some_and(|it| {
                it.stage == Stage::Working || it.stage != Stage::Done && it.run.is_some()
            })
        };
        let both = defined(self).zip(defined(parent));
        let is_same = both.is_some_and(|(own, parents)| own.parents_key == parents.key);
        has_begun_anew(self) || is_same && !has_begun_anew(parent)
    }

    /// Steps and children come and go without a new listing.
    pub fn latest_attempt(&self, board: &Board) -> Option<Arc<Attempt>> {
        let listed = self.attempt.as_ref()?;
        let state = board.state.lock();
        let latest = state.attempts.get(self.name());
        let latest = latest.filter(|it| it.started_at == listed.started_at);
        Some(latest.unwrap_or(listed).clone())
    }

    fn note(&self, attempt: Option<&Attempt>) -> Option<String> {
        let of_version = || {
            let versions = &self.entry.as_ref()?.0.versions;
            versions.last()?.error.as_deref().map(shorten)
        };
        let scores = attempt.and_then(|it| it.run).map(|(_, scores)| scores);
        let of_children = || {
            scores
                .filter(|it| it.has_failed())
                .map(|it| match it.unscored {
                    0 => "every child failed".to_owned(),
                    _ => "no child has a score".to_owned(),
                })
        };
        let of_attempt = attempt.and_then(|it| it.note.clone());
        match self.state {
            NameState::Running | NameState::Building => of_attempt,
            NameState::Failed => of_attempt.or_else(of_children).or_else(of_version),
            NameState::Skipped => self.pending.as_ref()?.skipped.clone(),
            NameState::Cancelled => Some("it was cut short, and the next apply goes on".to_owned()),
            NameState::Waiting | NameState::Ready | NameState::Lazy => None,
        }
    }
}

/// By the catalog alone.
pub fn state_of(entry: &Entry) -> NameState {
    let definition = &entry.definition;
    let any = |status| entry.versions.iter().any(|build| build.status == status);
    if definition.kind == Kind::Fork || entry.target(DEFAULT_TAG).is_some() {
        NameState::Ready
    } else if definition.declaration.is_some() {
        NameState::Lazy
    } else if any(BuildStatus::Ready) {
        NameState::Ready
    } else if any(BuildStatus::Waiting) || any(BuildStatus::Building) {
        NameState::Building
    } else {
        NameState::Failed
    }
}

impl Listing {
    pub fn find(&self, name: &str) -> Option<&Item> {
        let index = self.items.binary_search_by(|item| item.name().cmp(name));
        Some(&self.items[index.ok()?])
    }

    pub fn view(&self, item: &Item, board: &Board) -> NameView {
        let attempt = item.latest_attempt(board);
        let attempt = attempt.as_deref();
        NameView {
            name: item.name().to_owned(),
            kind: item.kind,
            state: item.state,
            note: item.note(attempt),
            is_built: item
                .entry
                .as_ref()
                .is_some_and(|(entry, _)| entry.target(DEFAULT_TAG).is_some()),
            from: item.facts.from.clone(),
            file: item.facts.file.clone(),
            updated_at: item.updated_at,
            started_at: attempt.map(|it| it.started_at),
            finished_at: attempt.and_then(|it| it.finished_at),
            scores: attempt.and_then(|it| it.run).map(|(_, scores)| scores),
            dataset: item.dataset.map(|at| self.datasets[at].pattern.clone()),
            members: None,
            depth: 0,
        }
    }

    /// Only declarations that have changed since `self` are read.
    fn renewed(&self, revision: u64, entries: Vec<Arc<Entry>>, board: &Board) -> Self {
        let (mut attempts, mut pending) = {
            let state = board.state.lock();
            (state.attempts.clone(), state.pending.clone())
        };
        let mut known = self
            .items
            .iter()
            .filter_map(|it| it.entry.as_ref())
            .peekable();
        let mut items = Vec::with_capacity(entries.len());
        for entry in entries {
            while known
                .next_if(|(old, _)| old.name() < entry.name())
                .is_some()
            {}
            let facts = match known.next_if(|(old, _)| Arc::ptr_eq(old, &entry)) {
                Some((_, facts)) => facts.clone(),
                None => Arc::new(Facts::read(&entry)),
            };
            let attempt = attempts.remove(entry.name());
            let pending = pending.remove(entry.name());
            items.extend(Item::new(Some((entry, facts)), attempt, pending));
        }
        let undefined: HashSet<_> = attempts.keys().chain(pending.keys()).cloned().collect();
        for name in undefined {
            items.extend(Item::new(
                None,
                attempts.remove(&name),
                pending.remove(&name),
            ));
        }
        items.sort_by(|a, b| a.name().cmp(b.name()));

        let mut listing = Self {
            revision: Some(revision),
            datasets: datasets::gather(&mut items),
            ..Self::default()
        };
        for (index, item) in items.iter().enumerate() {
            listing.starts.push(listing.text.len());
            listing.text += &item.name().to_lowercase();
            listing.text.push('\n');
            if let Some(from) = &item.facts.from
                && (matches!(item.kind, NameKind::Job | NameKind::Snapshot)
                    || item.facts.pick.is_some())
            {
                listing
                    .followers
                    .entry(from.clone())
                    .or_default()
                    .push(index);
            }
        }
        let strays = items
            .iter()
            .filter(|it| it.entry.is_none() && it.facts.file.is_none());
        listing.expires_at = strays.map(|it| it.updated_at + STRAY_FOR).min();
        listing.top = datasets::fold(&items, &listing.datasets);
        listing.items = items;
        listing
    }
}

impl Graph {
    pub(super) async fn listing(&self, project: &Project) -> Result<(Arc<Listing>, Arc<Board>)> {
        let board = self.loaded_board(project).await?;
        let graph = self.clone();
        let project = project.clone();
        // In a task of its own, so that a caller who hangs up wastes none of the work.
        let renew = async move {
            let mut listing = board.listing.lock().await;
            if graph.renew(&project, &board, &mut listing).await? {
                graph.count_old_jobs(&project, &board, &listing).await;
                graph.renew(&project, &board, &mut listing).await?;
            }
            Ok((listing.clone(), board.clone()))
        };
        tokio::spawn(renew).await?
    }

    /// Reads new declarations ahead of the first who asks.
    pub(crate) fn prepare_listings(&self, projects: Vec<Project>) {
        let graph = self.clone();
        let prepare = async move {
            for project in projects {
                let _ = graph.listing(&project).await;
            }
        };
        let stopping = self.control().stopping().clone();
        tokio::spawn(stopping.run_until_cancelled_owned(prepare));
    }

    /// Says whether it had to.
    async fn renew(
        &self,
        project: &Project,
        board: &Arc<Board>,
        listing: &mut Arc<Listing>,
    ) -> Result<bool> {
        let revision = self.control().changes().revisions(project).of(Topic::Names);
        let has_expired = listing.expires_at.is_some_and(|at| at < Utc::now());
        if listing.revision == Some(revision) && !has_expired {
            return Ok(false);
        }
        let entries = self.control().names.list(project);
        let old = listing.clone();
        let board = board.clone();
        let renewed = tokio::task::spawn_blocking(move || old.renewed(revision, entries, &board));
        *listing = Arc::new(renewed.await?);
        Ok(true)
    }

    /// A job has results and no attempt if the server ended under it, or if an earlier release ran it.
    async fn count_old_jobs(&self, project: &Project, board: &Board, listing: &Listing) {
        for item in listing.items.iter().filter(|it| it.attempt.is_none()) {
            let Some(key) = item.entry.as_ref().and_then(|(_, facts)| facts.run) else {
                continue;
            };
            let Ok(job) = self.job_results(project, item.name()).await else {
                continue;
            };
            let total = job.children.len() as u32 + job.unfinished;
            let attempt = Arc::new(Attempt {
                facts: item.facts.clone(),
                stage: Stage::Done,
                on_first_use: false,
                started_at: item.updated_at,
                finished_at: None,
                note: None,
                run: Some((key, Scores::of(total, &job.children))),
            });
            {
                let attempts = &mut board.state.lock().attempts;
                let is_newer = |it: &Arc<Attempt>| {
                    it.stage == Stage::Working || it.finished_at > Some(item.updated_at)
                };
                if attempts.get(item.name()).is_some_and(is_newer) {
                    continue;
                }
                attempts.insert(item.name().to_owned(), attempt.clone());
            }
            self.announce(project, Topic::Names);
            // If this fails, the next server counts them again.
            let _ = self
                .records(project, Space::Attempt)
                .put(item.name(), &attempt)
                .await;
        }
    }
}
