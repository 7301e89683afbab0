//! Sets of spares, and the indexes that keep a claim and a refill from costing more with more pools.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use aenv_model::{Machine, Project};
use aenv_node_api::{SandboxId, SnapshotId};
use tokio::time::Instant;

use crate::{Error, Held, Target, VolumeUse};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub(super) type SetId = u64;
/// Everything else about a spare can be changed when it is claimed.
type Suits = (Project, SnapshotId, Machine);

/// The spares of one version of one name.
pub(super) struct SpareSet {
    pub project: Project,
    pub name: String,
    pub template_id: String,
    /// Absent for a pool whose target is yet to be built.
    pub held: Option<Held>,
    pub purpose: Purpose,
    /// How many it should have. A claim or a failure lowers it for `warm`, which is not refilled.
    pub wanted: usize,
    ready: VecDeque<SandboxId>,
    pub starting: usize,
    /// How long the newest spare took over its empty command, which is about what a claimer's first will need.
    pub first_command: Duration,
    pub no_refill_before: Option<Instant>,
    pub failures: u32,
    pub error: Option<Error>,
    pub volumes: Option<VolumeUse>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Pool,
    /// A pool's next version, filling before the switch.
    NextVersion,
    Warm {
        until: Instant,
    },
}

impl SpareSet {
    pub fn ready(&self) -> &VecDeque<SandboxId> {
        &self.ready
    }

    pub fn is_warm(&self) -> bool {
        matches!(self.purpose, Purpose::Warm { .. })
    }

    pub fn suits(&self, target: &Target) -> bool {
        self.suits_key() == Some(suits(&self.project, target))
    }

    pub fn lacks(&self) -> bool {
        // One at a time is enough to build a target, or to learn whether a failure has passed.
        let is_probing = self.held.is_none() || self.failures > 0;
        self.ready.len() + self.starting < self.wanted && !(is_probing && self.starting > 0)
    }

    /// Backs off, and logs a cause only when it is new.
    pub fn fail(&mut self, error: Error) {
        if self.error.is_none() {
            tracing::warn!(project = %self.project, name = self.name, %error, "cannot keep sandboxes warm");
        }
        self.no_refill_before =
            Some(Instant::now() + (FIRST_RETRY * (1 << self.failures.min(8))).min(LONGEST_RETRY));
        self.failures += 1;
        self.error = Some(error);
        if self.is_warm() {
            self.wanted = self.ready.len();
        }
    }

    fn suits_key(&self) -> Option<Suits> {
        self.held
            .as_ref()
            .map(|held| suits(&self.project, &held.target))
    }

    fn timers(&self) -> impl Iterator<Item = Instant> + use<> {
        let expiry = match self.purpose {
            Purpose::Warm { until } => Some(until),
            _ => None,
        };
        expiry.into_iter().chain(self.no_refill_before)
    }
}

fn suits(project: &Project, target: &Target) -> Suits {
    (
        project.clone(),
        target.snapshot.clone(),
        target.profile.machine,
    )
}

/// Ordered sets under keys. A key is here only while its set has something.
struct Index<K, V>(HashMap<K, BTreeSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V: Ord> Index<K, V> {
    fn set(&mut self, key: K, value: V, is_member: bool) {
        if is_member {
            self.0.entry(key).or_default().insert(value);
        } else if let Some(values) = self.0.get_mut(&key) {
            values.remove(&value);
            if values.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    fn get(&self, key: &K) -> impl DoubleEndedIterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten()
    }
}

#[derive(Default)]
pub(super) struct Sets {
    by_id: HashMap<SetId, SpareSet>,
    last_id: SetId,
    by_name: Index<(Project, String), SetId>,
    by_spare: HashMap<SandboxId, SetId>,
    /// Those with a spare ready. False comes first, for the ones that would expire.
    with_spares: Index<Suits, (bool, SetId)>,
    /// The same by owner, with whether they are `.dev`'s and how many they have: the last gives way first.
    fullest: Index<Project, (bool, usize, SetId)>,
    /// By owner, those that may be refilled now, with whether they are built and how many they have or await.
    lacking: Index<Project, (bool, usize, SetId)>,
    timers: BTreeSet<(Instant, SetId)>,
}

impl Sets {
    pub fn add(&mut self, project: &Project, name: &str, purpose: Purpose) -> SetId {
        let set = SpareSet {
            project: project.clone(),
            name: name.to_owned(),
            template_id: String::new(),
            held: None,
            purpose,
            wanted: 0,
            ready: VecDeque::new(),
            starting: 0,
            first_command: Duration::ZERO,
            no_refill_before: None,
            failures: 0,
            error: None,
            volumes: None,
        };
        self.last_id += 1;
        self.by_name
            .set((project.clone(), name.to_owned()), self.last_id, true);
        self.index(self.last_id, &set, true);
        self.by_id.insert(self.last_id, set);
        self.last_id
    }

    /// Gives its spares.
    pub fn remove(&mut self, id: SetId) -> Vec<SandboxId> {
        let Some(set) = self.by_id.remove(&id) else {
            return Vec::new();
        };
        self.index(id, &set, false);
        self.by_name.set((set.project, set.name), id, false);
        for spare in &set.ready {
            self.by_spare.remove(spare);
        }
        set.ready.into()
    }

    pub fn get(&self, id: SetId) -> Option<&SpareSet> {
        self.by_id.get(&id)
    }

    pub fn edit<T>(&mut self, id: SetId, change: impl FnOnce(&mut SpareSet) -> T) -> Option<T> {
        let mut set = self.by_id.remove(&id)?;
        self.index(id, &set, false);
        let output = change(&mut set);
        if set.wanted == 0 {
            set.volumes = None;
        }
        self.index(id, &set, true);
        self.by_id.insert(id, set);
        Some(output)
    }

    pub fn put_spare(&mut self, id: SetId, spare: SandboxId) {
        self.by_spare.insert(spare.clone(), id);
        self.edit(id, |set| set.ready.push_back(spare));
    }

    /// A spare leaves its set once and never returns. Gives the set, if it was in one.
    pub fn take_spare(&mut self, spare: &SandboxId) -> Option<SetId> {
        let id = self.by_spare.remove(spare)?;
        self.edit(id, |set| {
            let position = set.ready.iter().position(|ready| ready == spare);
            position.and_then(|position| set.ready.remove(position));
            if set.is_warm() {
                set.wanted = set.wanted.saturating_sub(1);
            }
        });
        Some(id)
    }

    pub fn named(&self, project: &Project, name: &str) -> Vec<(SetId, &SpareSet)> {
        self.by_name
            .get(&(project.clone(), name.to_owned()))
            .map(|id| (*id, &self.by_id[id]))
            .collect()
    }

    pub fn pool(&self, project: &Project, name: &str) -> Option<(SetId, &SpareSet)> {
        self.named(project, name)
            .into_iter()
            .find(|(_, set)| set.purpose == Purpose::Pool)
    }

    pub fn all(&self) -> impl Iterator<Item = &SpareSet> {
        self.by_id.values()
    }

    /// Those that have a spare of the target ready, the ones that would expire first.
    pub fn suiting(
        &self,
        project: &Project,
        target: &Target,
    ) -> impl Iterator<Item = (SetId, &SpareSet)> {
        self.with_spares
            .get(&suits(project, target))
            .map(|(_, id)| (*id, &self.by_id[id]))
    }

    pub fn owners_with_spares(&self) -> Vec<Project> {
        self.fullest.0.keys().cloned().collect()
    }

    /// An owner's that have a spare ready, in the order in which they give way.
    pub fn fullest(&self, owner: &Project) -> impl Iterator<Item = &SpareSet> {
        self.fullest
            .get(owner)
            .rev()
            .map(|(.., id)| &self.by_id[id])
    }

    /// The emptiest that may be refilled now, of the owners that `is_open` passes. Unbuilt ones come first.
    pub fn emptiest(&self, is_open: impl Fn(&Project) -> bool) -> Option<SetId> {
        let firsts = self
            .lacking
            .0
            .iter()
            .filter(|(owner, _)| is_open(owner))
            .filter_map(|(_, sets)| sets.first());
        firsts.min().map(|(.., id)| *id)
    }

    pub fn next_timer(&self) -> Option<(Instant, SetId)> {
        self.timers.first().copied()
    }

    fn index(&mut self, id: SetId, set: &SpareSet, is_member: bool) {
        if let Some(suits) = set.suits_key().filter(|_| !set.ready.is_empty()) {
            self.with_spares.set(suits, (!set.is_warm(), id), is_member);
            self.fullest.set(
                set.project.owner(),
                (set.project.is_dev(), set.ready.len(), id),
                is_member,
            );
        }
        if set.lacks() && set.no_refill_before.is_none() {
            self.lacking.set(
                set.project.owner(),
                (set.held.is_some(), set.ready.len() + set.starting, id),
                is_member,
            );
        }
        for time in set.timers() {
            if is_member {
                self.timers.insert((time, id));
            } else {
                self.timers.remove(&(time, id));
            }
        }
    }
}
