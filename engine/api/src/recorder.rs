//! Notes how many sandboxes there are, how full pools and nodes are and how long starts take, for plots over time.
//!
//! It keeps only what changes, so an idle server's record does not grow, and only until the server stops.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use aenv_control::{Control, Phase, Topic};
use aenv_model::Project;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use crate::Server;
use crate::cluster::NodeRow;

const INTERVAL: Duration = Duration::from_secs(2);
/// A cluster's nodes come with the ids of all their sandboxes, so they are asked for less often.
const TURNS_TO_NODES: u64 = 3;
const MOST_POINTS: usize = 600;
/// How many pools, and how many nodes, have series of their own.
const MOST_FOLLOWED: usize = 16;

#[derive(Default)]
pub(crate) struct Recorder(Mutex<Record>);

#[derive(Default)]
struct Record {
    /// The nodes' are under the project that no key belongs to.
    projects: HashMap<Project, OfProject>,
    nodes: Option<Nodes>,
}

#[derive(Default)]
struct OfProject {
    series: BTreeMap<(&'static str, String), Vec<Point>>,
    /// When the newest phase that has been counted began, and how long it took.
    last_phase: Option<(DateTime<Utc>, f64)>,
}

type Point = (i64, f64);

#[derive(Serialize, ToSchema)]
pub(crate) struct Series {
    /// `sandboxes`, `pool_ready`, `pool_claimed`, `node_memory_percent`, whose values hold until the next point, or
    /// `median_millis` and `p95_millis`, which are of the two seconds before each point.
    metric: &'static str,
    /// A state, a pool, a node or a phase.
    of: String,
    /// Milliseconds since 1970, and a value. Older ones are thinned out.
    #[schema(value_type = Vec<Vec<f64>>)]
    points: Vec<Point>,
}

#[derive(Clone, PartialEq, Serialize, ToSchema)]
pub(crate) struct Nodes {
    count: usize,
    ready: usize,
    /// At most 16: those that are not ready, and then the first by name.
    rows: Vec<Node>,
}

#[derive(Clone, PartialEq, Serialize, ToSchema)]
struct Node {
    name: String,
    state: String,
    memory_mib: u64,
    used_mib: u64,
    sandboxes: usize,
}

impl OfProject {
    fn push(&mut self, metric: &'static str, of: &str, point: Point) {
        let points = self.series.entry((metric, of.to_owned())).or_default();
        if points.len() == MOST_POINTS {
            let mut position = 0;
            points.retain(|_| {
                position += 1;
                position > MOST_POINTS / 2 || position % 2 == 1
            });
        }
        points.push(point);
    }

    /// Says whether the level is new.
    fn level(&mut self, metric: &'static str, of: &str, point: Point) -> bool {
        let last = self
            .series
            .get(&(metric, of.to_owned()))
            .and_then(|it| it.last());
        let is_new = last.is_none_or(|last| last.1 != point.1);
        if is_new {
            self.push(metric, of, point);
        }
        is_new
    }

    /// `phases` are the project's latest. Says whether any is new.
    fn count_phases(&mut self, phases: &[Phase], now: i64) -> bool {
        let mark = |phase: &Phase| Some((phase.began, phase.seconds));
        let new = phases
            .iter()
            .rev()
            .take_while(|it| mark(it) != self.last_phase);
        let mut by_state = BTreeMap::<_, Vec<f64>>::new();
        for phase in new {
            let millis = (phase.seconds * 10_000.0).round() / 10.0;
            by_state
                .entry(phase.state.to_string())
                .or_default()
                .push(millis);
        }
        self.last_phase = phases.last().and_then(mark);
        for (state, millis) in &mut by_state {
            millis.sort_by(f64::total_cmp);
            let at = |percent: usize| millis[(millis.len() * percent).div_ceil(100) - 1];
            self.push("median_millis", state, (now, at(50)));
            self.push("p95_millis", state, (now, at(95)));
        }
        !by_state.is_empty()
    }
}

impl Recorder {
    pub fn nodes(&self) -> Option<Nodes> {
        self.0.lock().nodes.clone()
    }

    pub fn series(&self, project: &Project, with_nodes: bool, since: i64) -> Vec<Series> {
        let record = self.0.lock();
        let of_nodes = record
            .projects
            .get(&Project::built_in())
            .filter(|_| with_nodes);
        let all = record.projects.get(project).into_iter().chain(of_nodes);
        let series = all
            .flat_map(|it| &it.series)
            .map(|((metric, of), points)| Series {
                metric,
                of: of.clone(),
                points: points[points.partition_point(|point| point.0 <= since)..].to_vec(),
            });
        series.filter(|it| !it.points.is_empty()).collect()
    }

    fn note_project(&self, control: &Control, project: &Project) {
        let tally = control.sandboxes.tally(project);
        let phases = control.sandboxes.phases(project);
        let mut pools = control.pools.statuses(project);
        pools.sort_by_key(|pool| Reverse(pool.warm));
        pools.truncate(MOST_FOLLOWED);

        let mut record = self.0.lock();
        // Taken under the lock, so that no point is older than one that a client has been given.
        let now = Utc::now().timestamp_millis();
        let kept = record.projects.entry(project.clone()).or_default();
        let mut has_changed = kept.count_phases(&phases, now);
        let mut levels = vec![
            ("sandboxes", "running", tally.running),
            ("sandboxes", "children", tally.children),
            ("sandboxes", "paused", tally.paused),
        ];
        for pool in &pools {
            levels.push(("pool_ready", &pool.name, pool.ready));
            levels.push(("pool_claimed", &pool.name, pool.claimed));
        }
        for (metric, of, count) in levels {
            has_changed |= kept.level(metric, of, (now, count as f64));
        }
        kept.series.retain(|(metric, of), _| {
            !metric.starts_with("pool_") || pools.iter().any(|pool| pool.name == *of)
        });
        if has_changed {
            control.changes().announce(project, Topic::Series);
        }
    }

    fn note_nodes(&self, control: &Control, mut all: Vec<NodeRow>) {
        let percent = |used: u64, of: u64| (100.0 * used as f64 / of.max(1) as f64).round();
        let is_ready = |node: &NodeRow| node.state == "ready";
        let used = all.iter().map(|node| node.used_mib).sum();
        let memory = all.iter().map(|node| node.memory_mib).sum();
        let followed = all.iter().take(MOST_FOLLOWED);
        let mut levels: Vec<_> = followed
            .map(|node| (node.name.clone(), percent(node.used_mib, node.memory_mib)))
            .collect();
        levels.push(("all nodes".to_owned(), percent(used, memory)));
        all.sort_by_key(is_ready);
        let row = |node: &NodeRow| Node {
            name: node.name.clone(),
            state: node.state.clone(),
            memory_mib: node.memory_mib,
            used_mib: node.used_mib,
            sandboxes: node.sandboxes.len(),
        };
        let nodes = Some(Nodes {
            count: all.len(),
            ready: all.iter().filter(|node| is_ready(node)).count(),
            rows: all.iter().take(MOST_FOLLOWED).map(row).collect(),
        });

        let mut record = self.0.lock();
        let now = Utc::now().timestamp_millis();
        let mut has_changed = record.nodes != nodes;
        record.nodes = nodes;
        let kept = record.projects.entry(Project::built_in()).or_default();
        kept.series
            .retain(|(_, of), _| levels.iter().any(|(name, _)| name == of));
        for (name, percent) in levels {
            has_changed |= kept.level("node_memory_percent", &name, (now, percent));
        }
        if has_changed {
            control
                .changes()
                .announce(&Project::built_in(), Topic::Series);
        }
    }
}

impl Server {
    pub(crate) async fn record_forever(&self) -> Infallible {
        let control = &self.control;
        let mut noted = HashMap::new();
        let mut turn = 0;
        loop {
            let mut projects = BTreeSet::from_iter(noted.keys().cloned());
            projects.extend(control.names.projects());
            projects.extend(control.sandboxes.projects());
            projects.remove(&Project::built_in());
            for project in projects {
                let revisions = control.changes().revisions(&project);
                let mark = [Topic::Sandboxes, Topic::Names].map(|topic| revisions.of(topic));
                if noted.insert(project.clone(), mark) != Some(mark) {
                    self.recorder.note_project(control, &project);
                }
            }
            if let Some(cluster) = self
                .config
                .cluster
                .as_ref()
                .filter(|_| turn % TURNS_TO_NODES == 0)
            {
                self.recorder.note_nodes(control, cluster.nodes());
            }
            turn += 1;
            tokio::time::sleep(INTERVAL).await;
        }
    }
}
