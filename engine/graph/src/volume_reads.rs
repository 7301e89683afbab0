//! The state in which each node left the volumes that it could read, so that it runs again once one has changed.
//!
//! Nodes write to volumes too. So an apply opens the records that its own writes must not outdate, and closes them with
//! the state that it ends in.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use aenv_control::{Entry, Profile};
use aenv_dsl::Kind;
use axum::body::Body;
use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;

use crate::declaration::Head;
use crate::graph::Intent;
use crate::plan::Plan;
use crate::recipe::Recipe;
use crate::records::Space;
use crate::wire::Action;
use crate::{Digest, Error, Graph, Result};

const LONGEST_ANSWER: usize = 1 << 16;

/// By volume, when it had last changed, in nanoseconds since 1970. Absent while the record is open.
type Reads = BTreeMap<String, Option<i64>>;

/// The volumes of each node whose records are open.
pub(crate) struct OpenReads(BTreeMap<NodeIndex, BTreeSet<String>>);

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
    project: &'a str,
    known: HashMap<String, i64>,
}

impl<'a> Changes<'a> {
    fn new(graph: &'a Graph, project: &'a str) -> Self {
        Self { graph, project, known: HashMap::new() }
    }

    async fn latest(&mut self, name: &str) -> Result<i64> {
        if let Some(latest) = self.known.get(name) {
            return Ok(*latest);
        }
        let latest = self.ask(name).await.map_err(|error| error.during(format_args!("volume {name:?}")))?;
        self.known.insert(name.to_owned(), latest);
        Ok(latest)
    }

    async fn ask(&self, name: &str) -> Result<i64> {
        let control = self.graph.control();
        let Some(volume) = control.volume(self.project, name) else { return Ok(0) };
        let mut request = http::Request::new(Body::empty());
        *request.uri_mut() = http::Uri::from_static("/changed?path=/");
        let response = control.node().volume_content(volume.id.clone(), request).await?;
        let answer = axum::body::to_bytes(response.into_body(), LONGEST_ANSWER).await;
        let answer = answer.map_or_else(|error| error.to_string(), |bytes| String::from_utf8_lossy(&bytes).into());
        answer.parse().map_err(|_| Error::internal(format!("cannot tell when it last changed: {answer}")))
    }
}

impl Graph {
    /// By version, the volumes that have changed since it read them.
    pub(crate) async fn outdated_reads(
        &self,
        project: &str,
        recipes: &[Arc<Recipe>],
        outputs: &BTreeSet<String>,
    ) -> Result<HashMap<String, Vec<String>>> {
        let mut records = self.records(project, Space::Read).list::<Reads>("").await?;
        if !records.is_empty() {
            let names: HashSet<_> = recipes.iter().map(|recipe| recipe.name.as_str()).collect();
            records.retain(|(version, _)| names.contains(node_name(version)));
        }
        // A server that was killed left its records open, and its sandboxes wrote on until this one started.
        let started = self.0.opened_at.timestamp_nanos_opt().unwrap_or_default();
        let mut changes = Changes::new(self, project);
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
    pub(crate) async fn open_reads(&self, project: &str, intent: &Intent) -> Result<OpenReads> {
        let (dag, outputs) = (&intent.plan.dag, &intent.spec.outputs);
        let open = to_open(&intent.plan, outputs);
        let records = self.records(project, Space::Read);
        let stored: HashMap<String, Reads> = records.list("").await?.into_iter().collect();
        let mut changes = Changes::new(self, project);
        for node in dag.node_indices() {
            let planned = &dag[node];
            let volumes: Vec<_> = planned.volumes().filter(|volume| !outputs.contains(*volume)).collect();
            if volumes.is_empty() || !planned.reads_volumes() || planned.is_deferred() {
                continue;
            }
            let version = version_name(&planned.recipe.name, planned.keys.build);
            let old = stored.get(&version);
            let mut reads = Reads::new();
            for volume in volumes {
                let seen = match old.and_then(|old| old.get(volume)) {
                    _ if open.0.get(&node).is_some_and(|open| open.contains(volume)) => None,
                    Some(Some(seen)) => Some(*seen),
                    _ => Some(changes.latest(volume).await?),
                };
                reads.insert(volume.to_owned(), seen);
            }
            if old != Some(&reads) {
                records.put(&version, &reads).await?;
            }
        }
        Ok(open)
    }

    /// After an apply, however it ended.
    pub(crate) async fn close_reads(
        &self,
        project: &str,
        plan: &Plan,
        open: OpenReads,
        is_applied: impl Fn(NodeIndex) -> bool,
    ) -> Result<()> {
        let records = self.records(project, Space::Read);
        let mut changes = Changes::new(self, project);
        for (node, volumes) in open.0 {
            let version = version_name(&plan.dag[node].recipe.name, plan.dag[node].keys.build);
            let mut reads: Reads = records.get(&version).await?.unwrap_or_default();
            for volume in volumes {
                let latest = changes.latest(&volume).await?;
                reads.insert(volume, Some(latest));
            }
            records.put(&version, &reads).await?;
        }

        let mut replaced = records.keys("").await?;
        if !replaced.is_empty() {
            let applied = plan.dag.node_indices().filter(|node| is_applied(*node)).map(|node| &plan.dag[node]);
            let named = applied.filter(|planned| planned.recipe.kind != Kind::Volume);
            let current: HashMap<_, _> =
                named.map(|planned| (planned.recipe.name.as_str(), planned.keys.build)).collect();
            replaced.retain(|version| {
                let name = node_name(version);
                current.get(name).is_some_and(|build| version_name(name, *build) != *version)
            });
        }
        records.delete(&replaced).await
    }

    /// After a build on first use.
    pub(crate) async fn note_reads(&self, project: &str, entry: &Entry, profile: &Profile) -> Result<()> {
        let Some(head) = Head::read(entry)?.filter(|_| !profile.mounts.is_empty()) else { return Ok(()) };
        let (mut changes, mut reads) = (Changes::new(self, project), Reads::new());
        for mount in &profile.mounts {
            reads.insert(mount.volume.clone(), Some(changes.latest(&mount.volume).await?));
        }
        self.records(project, Space::Read).put(&version_name(entry.name(), head.keys.build), &reads).await
    }

    pub(crate) async fn forget_reads(&self, project: &str, names: HashSet<&str>) -> Result<()> {
        let records = self.records(project, Space::Read);
        let mut versions = records.keys("").await?;
        versions.retain(|version| names.contains(node_name(version)));
        records.delete(&versions).await
    }
}

/// What a node writes outdates neither itself nor what it descends from.
///
/// Nor do the writes of an apply that catches up with a volume outdate anything, or two jobs that both write to it
/// would have each other run again for ever.
fn to_open(plan: &Plan, outputs: &BTreeSet<String>) -> OpenReads {
    let dag = &plan.dag;
    let mut open = BTreeMap::<_, BTreeSet<_>>::new();
    let mut add = |node: NodeIndex, volume: &str| {
        if dag[node].reads_volumes() && !outputs.contains(volume) && dag[node].volumes().any(|own| own == volume) {
            open.entry(node).or_default().insert(volume.to_owned());
        }
    };
    let caught_up: BTreeSet<_> = dag.node_weights().flat_map(|planned| &planned.context.changed_volumes).collect();
    let parent =
        |node: &NodeIndex| dag.neighbors_directed(*node, Incoming).find(|need| dag[*need].recipe.kind != Kind::Volume);
    for node in dag.node_indices().filter(|node| !dag[*node].is_deferred()) {
        caught_up.iter().for_each(|volume| add(node, volume));
        for volume in dag[node].volumes().filter(|_| dag[node].action != Action::Keep) {
            std::iter::successors(Some(node), parent).for_each(|ancestor| add(ancestor, volume));
        }
    }
    OpenReads(open)
}
