//! The state in which each node left the volumes that it could read, so that it runs again once one has changed.
//!
//! Nodes write to volumes too. So an apply opens the records that its own writes must not outdate, and closes them with
//! the state that it ends in. If anything else could write meanwhile, its writes cannot be told from the apply's, and
//! the records get the state that the apply began with.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use aenv_control::{Entry, Profile};
use aenv_dsl::Kind;
use aenv_model::Project;
use chrono::{DateTime, Utc};
use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;

use crate::declaration::Head;
use crate::graph::Intent;
use crate::plan::Plan;
use crate::recipe::Recipe;
use crate::records::Space;
use crate::wire::Action;
use crate::{Digest, Graph, Result};

/// By volume, when it had last changed, in nanoseconds since 1970. Absent while the record is open.
type Reads = BTreeMap<String, Option<i64>>;

type VolumesByNode = BTreeMap<NodeIndex, BTreeSet<String>>;

/// The records that an apply has open.
pub(crate) struct OpenReads {
    volumes: VolumesByNode,
    since: DateTime<Utc>,
    /// When each volume had last changed, as they were opened.
    before: HashMap<String, i64>,
}

#[derive(Clone, Copy)]
pub(crate) struct VolumeReads<'a> {
    pub graph: &'a Graph,
    pub project: &'a Project,
}

/// One version of one node.
pub(crate) fn version_name(name: &str, build: Digest) -> String {
    format!("{name}/{build}")
}

fn node_name(version: &str) -> &str {
    version.split('/').next().unwrap_or_default()
}

/// Asks about each volume once, since that walks all its files.
struct Changes<'a> {
    graph: &'a Graph,
    project: &'a Project,
    known: HashMap<String, i64>,
}

impl<'a> Changes<'a> {
    fn new(graph: &'a Graph, project: &'a Project) -> Self {
        Self {
            graph,
            project,
            known: HashMap::new(),
        }
    }

    async fn latest(&mut self, name: &str) -> Result<i64> {
        if let Some(latest) = self.known.get(name) {
            return Ok(*latest);
        }
        let latest = self
            .ask(name)
            .await
            .map_err(|error| error.during(format_args!("volume {name:?}")))?;
        self.known.insert(name.to_owned(), latest);
        Ok(latest)
    }

    async fn ask(&self, name: &str) -> Result<i64> {
        let volumes = &self.graph.control().volumes;
        let Some(volume) = volumes.get(self.project, name) else {
            return Ok(0);
        };
        volumes.last_change(&volume).await
    }
}

impl VolumeReads<'_> {
    fn was_open_to_others(self, volume: &str, since: DateTime<Utc>) -> bool {
        let volumes = &self.graph.control().volumes;
        volumes
            .get(self.project, volume)
            .is_some_and(|volume| volumes.was_open_to_others(&volume, since))
    }

    /// By version, the volumes that have changed since it read them.
    pub(crate) async fn outdated(
        self,
        recipes: &[Arc<Recipe>],
        outputs: &BTreeSet<String>,
    ) -> Result<HashMap<String, Vec<String>>> {
        let mut records = self
            .graph
            .records(self.project, Space::Read)
            .list::<Reads>("")
            .await?;
        if !records.is_empty() {
            let names: HashSet<_> = recipes.iter().map(|recipe| recipe.name.as_str()).collect();
            records.retain(|(version, _)| names.contains(node_name(version)));
        }
        // A server that was killed left its records open, and its sandboxes wrote on until this one started.
        let started = self
            .graph
            .0
            .opened_at
            .timestamp_nanos_opt()
            .unwrap_or_default();
        let mut changes = Changes::new(self.graph, self.project);
        let mut outdated = HashMap::<_, Vec<_>>::new();
        for (version, mut reads) in records {
            reads.retain(|volume, _| !outputs.contains(volume));
            for (volume, seen) in reads {
                let latest = changes.latest(&volume).await?;
                if seen.map_or(latest > started, |seen| seen != latest) {
                    outdated.entry(version.clone()).or_default().push(volume);
                }
            }
        }
        Ok(outdated)
    }

    /// Before an apply. What was built without a record is taken to have read its volumes as they are now.
    pub(crate) async fn open(self, intent: &Intent) -> Result<OpenReads> {
        let dag = &intent.plan.dag;
        let outputs = &intent.spec.outputs;
        let since = Utc::now();
        let open = to_open(&intent.plan, outputs);
        let records = self.graph.records(self.project, Space::Read);
        let stored: HashMap<String, Reads> = records.list("").await?.into_iter().collect();
        let mut changes = Changes::new(self.graph, self.project);
        for node in dag.node_indices() {
            let planned = &dag[node];
            let volumes: Vec<_> = planned
                .volumes()
                .filter(|volume| !outputs.contains(*volume))
                .collect();
            if volumes.is_empty() || !planned.reads_volumes() || planned.is_deferred() {
                continue;
            }
            let version = version_name(&planned.recipe.name, planned.keys.build);
            let old = stored.get(&version);
            let mut reads = Reads::new();
            for volume in volumes {
                let seen = match old.and_then(|old| old.get(volume)) {
                    _ if open.get(&node).is_some_and(|open| open.contains(volume)) => None,
                    Some(Some(seen)) => Some(*seen),
                    _ => Some(changes.latest(volume).await?),
                };
                reads.insert(volume.to_owned(), seen);
            }
            if old != Some(&reads) {
                records.put(&version, &reads).await?;
            }
        }
        for volume in open.values().flatten() {
            changes.latest(volume).await?;
        }
        Ok(OpenReads {
            volumes: open,
            since,
            before: changes.known,
        })
    }

    /// After an apply, however it ended.
    pub(crate) async fn close(
        self,
        plan: &Plan,
        open: OpenReads,
        is_applied: impl Fn(NodeIndex) -> bool,
    ) -> Result<()> {
        let records = self.graph.records(self.project, Space::Read);
        let mut changes = Changes::new(self.graph, self.project);
        for (node, volumes) in open.volumes {
            let version = version_name(&plan.dag[node].recipe.name, plan.dag[node].keys.build);
            let mut reads: Reads = records.get(&version).await?.unwrap_or_default();
            for volume in volumes {
                let latest = changes.latest(&volume).await?;
                let before = open
                    .before
                    .get(&volume)
                    .filter(|_| self.was_open_to_others(&volume, open.since));
                let seen = before.copied().unwrap_or(latest);
                reads.insert(volume, Some(seen));
            }
            records.put(&version, &reads).await?;
        }

        let mut replaced = records.keys("").await?;
        if !replaced.is_empty() {
            let applied = plan
                .dag
                .node_indices()
                .filter(|node| is_applied(*node))
                .map(|node| &plan.dag[node]);
            let named = applied.filter(|planned| planned.recipe.kind != Kind::Volume);
            let current: HashMap<_, _> = named
                .map(|planned| (planned.recipe.name.as_str(), planned.keys.build))
                .collect();
            replaced.retain(|version| {
                let name = node_name(version);
                current
                    .get(name)
                    .is_some_and(|build| version_name(name, *build) != *version)
            });
        }
        records.delete(&replaced).await
    }

    /// After a build on first use.
    pub(crate) async fn note(
        self,
        entry: &Entry,
        profile: &Profile,
        began: DateTime<Utc>,
    ) -> Result<()> {
        let Some(head) = Head::read(entry)?.filter(|_| !profile.mounts.is_empty()) else {
            return Ok(());
        };
        let mut changes = Changes::new(self.graph, self.project);
        let mut reads = Reads::new();
        for mount in &profile.mounts {
            let mut seen = changes.latest(&mount.volume).await?;
            if self.was_open_to_others(&mount.volume, began) {
                seen = seen.min(began.timestamp_nanos_opt().unwrap_or_default());
            }
            reads.insert(mount.volume.clone(), Some(seen));
        }
        self.graph
            .records(self.project, Space::Read)
            .put(&version_name(entry.name(), head.keys.build), &reads)
            .await
    }

    pub(crate) async fn forget(self, names: HashSet<&str>) -> Result<()> {
        let records = self.graph.records(self.project, Space::Read);
        let mut versions = records.keys("").await?;
        versions.retain(|version| names.contains(node_name(version)));
        records.delete(&versions).await
    }
}

/// What a node writes outdates neither itself nor what it descends from.
///
/// Nor do the writes of an apply that catches up with a volume outdate anything, or two jobs that both write to it
/// would have each other run again for ever.
fn to_open(plan: &Plan, outputs: &BTreeSet<String>) -> VolumesByNode {
    let dag = &plan.dag;
    let mut open = BTreeMap::<_, BTreeSet<_>>::new();
    let mut add = |node: NodeIndex, volume: &str| {
        if dag[node].reads_volumes()
            && !outputs.contains(volume)
            && dag[node].volumes().any(|own| own == volume)
        {
            open.entry(node).or_default().insert(volume.to_owned());
        }
    };
    let caught_up: BTreeSet<_> = dag
        .node_weights()
        .flat_map(|planned| &planned.context.changed_volumes)
        .collect();
    let parents = |node: NodeIndex| {
        dag.neighbors_directed(node, Incoming)
            .filter(|need| dag[*need].recipe.kind != Kind::Volume)
    };
    for node in dag.node_indices().filter(|node| !dag[*node].is_deferred()) {
        caught_up.iter().for_each(|volume| add(node, volume));
        for volume in dag[node]
            .volumes()
            .filter(|_| dag[node].action != Action::Keep)
        {
            let mut ancestors = vec![node];
            while let Some(ancestor) = ancestors.pop() {
                add(ancestor, volume);
                ancestors.extend(parents(ancestor));
            }
        }
    }
    open
}
