//! Drives the scheduler's placement with 1,000 nodes and 100,000 sandboxes: `cargo run --example simulate`.
//!
//! Requests arrive at a steady rate, each for one template or for a fork of a running sandbox. The cluster first
//! fills, and then as many starts again each replace a random sandbox. Nothing is random from run to run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use aenv_cluster::placement::{Locality, NodeIndex, Placement, Want};
use aenv_node_api::SnapshotId;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const NODES: usize = 1000;
const SANDBOXES: usize = 100_000;
const NODE_MIB: u64 = 128 << 10;
const PARALLELISM: usize = 32;
const IMAGES: usize = 100;
const TEMPLATES: usize = 1000;
const SIZES_MIB: [u64; 3] = [512, 1024, 1024];
/// One request in this many is a fork.
const FORK_ONE_IN: u32 = 50;
const FORK_COUNTS: [usize; 3] = [8, 16, 128];
/// Time is counted in starts: at 2,000 a second, these are 0.1, 1 and 5 s, by [`Locality`].
const START_TAKES: [usize; 3] = [200, 2000, 10_000];

#[derive(Clone, Copy)]
struct Sandbox {
    node: NodeIndex,
    template: usize,
}

struct World {
    placement: Placement,
    random: StdRng,
    templates: Vec<SnapshotId>,
    running: Vec<Sandbox>,
    /// When each start ends, its node and its memory.
    starting: BinaryHeap<Reverse<(usize, NodeIndex, u64)>>,
    /// When each node has all of each snapshot. Placement counts one from when its fetch begins.
    arrivals: HashMap<(SnapshotId, NodeIndex), usize>,
    now: usize,
    /// By [`Locality`], for templates and then for forks.
    found: [[usize; 3]; 2],
    deciding: Duration,
}

fn image(template: usize) -> String {
    format!("image {}", template % IMAGES)
}

fn size(template: usize) -> u64 {
    SIZES_MIB[template % SIZES_MIB.len()]
}

impl World {
    fn new() -> Self {
        let mut placement = Placement::default();
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..NODES {
            let node = placement.add_node();
            placement.describe(node, NODE_MIB, PARALLELISM);
            placement.set_open(node, true);
        }
        let templates: Vec<_> = (0..TEMPLATES).map(|_| SnapshotId::random()).collect();
        for (template, snapshot) in templates.iter().enumerate() {
            placement.add_copy(snapshot, &image(template), random.random_range(0..NODES));
        }
        Self {
            placement,
            random,
            templates,
            running: Vec::new(),
            starting: BinaryHeap::new(),
            arrivals: HashMap::new(),
            now: 0,
            found: Default::default(),
            deciding: Duration::ZERO,
        }
    }

    fn request(&mut self) {
        if self.running.is_empty() || self.random.random_range(0..FORK_ONE_IN) > 0 {
            // The nth template is asked for about 1/n as often as the first.
            let template = (TEMPLATES as f64 + 1.0).powf(self.random.random()) as usize - 1;
            return self.start(&self.templates[template].clone(), template);
        }
        let parent = self.running[self.random.random_range(0..self.running.len())];
        let snapshot = SnapshotId::random();
        self.placement
            .add_copy(&snapshot, &image(parent.template), parent.node);
        for _ in 0..FORK_COUNTS[self.random.random_range(0..FORK_COUNTS.len())] {
            self.start(&snapshot, parent.template);
        }
        self.placement.remove_snapshot(&snapshot);
    }

    fn start(&mut self, snapshot: &SnapshotId, template: usize) {
        self.now += 1;
        while let Some(Reverse((_, node, memory_mib))) = self
            .starting
            .peek()
            .copied()
            .filter(|it| it.0.0 <= self.now)
        {
            self.starting.pop();
            self.placement.end_start(node, memory_mib);
            self.placement.occupy(node, memory_mib);
        }
        if self.running.len() == SANDBOXES {
            let ended = self
                .running
                .swap_remove(self.random.random_range(0..SANDBOXES));
            self.placement.vacate(ended.node, size(ended.template));
        }

        let image = image(template);
        let memory_mib = size(template);
        let began = Instant::now();
        let want = Want {
            memory_mib,
            snapshot: Some(snapshot),
            image: &image,
            ..Want::default()
        };
        let (node, locality) = self.placement.choose(want).expect("every node is open");
        self.placement.begin_start(node, memory_mib);
        self.placement.add_copy(snapshot, &image, node);
        self.deciding += began.elapsed();

        // A start that joins a fetch under way did not find its layers there.
        let key = (snapshot.clone(), node);
        let ends = self.now + START_TAKES[locality as usize];
        if locality != Locality::All {
            self.arrivals.insert(key.clone(), ends);
        }
        let arrives = self
            .arrivals
            .get(&key)
            .copied()
            .filter(|arrives| *arrives > self.now);
        let is_fork = *snapshot != self.templates[template];
        self.found[usize::from(is_fork)][if arrives.is_none() {
            0
        } else {
            (locality as usize).max(1)
        }] += 1;
        self.starting
            .push(Reverse((ends.max(arrives.unwrap_or(0)), node, memory_mib)));
        self.running.push(Sandbox { node, template });
    }

    fn run(&mut self, phase: &str, until: usize) {
        while self.now < until {
            self.request();
        }
        let found = std::mem::take(&mut self.found);
        let deciding = std::mem::take(&mut self.deciding);
        let starts: usize = found.iter().flatten().sum();
        let loads: Vec<_> = (0..NODES)
            .map(|node| 100 * self.placement.used_mib(node) / NODE_MIB)
            .collect();
        println!(
            "{phase}: {starts} starts, {:.0} decisions a second",
            starts as f64 / deciding.as_secs_f64()
        );
        let both = [0, 1, 2].map(|locality| found[0][locality] + found[1][locality]);
        for (kind, found) in [("all", both), ("templates", found[0]), ("forks", found[1])] {
            let starts: usize = found.iter().sum();
            let [all, some, none] = found.map(|count| 100.0 * count as f64 / starts as f64);
            println!(
                "  {kind}, {starts}: every layer {all:.1}%, some or a fetch under way {some:.1}%, none {none:.1}%"
            );
        }
        let least = loads.iter().min().unwrap_or(&0);
        let most = loads.iter().max().unwrap_or(&0);
        println!(
            "  {} sandboxes; memory declared on a node: {least}% to {most}%",
            self.running.len()
        );
    }
}

fn main() {
    println!(
        "{NODES} nodes, {} build",
        if cfg!(debug_assertions) {
            "debug"
        } else {
            "release"
        }
    );
    let mut world = World::new();
    world.run("filling", SANDBOXES);
    world.run("steady", 2 * SANDBOXES);
}
