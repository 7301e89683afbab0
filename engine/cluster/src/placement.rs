//! Which node a sandbox starts on. It does no I/O and reads no clock.
//!
//! A warm sandbox comes before any of this: control hands one out from whichever node has it. Otherwise each node has
//! a cost, and the cheapest is chosen.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aenv_model::Platform;
use aenv_node_api::SnapshotId;

/// For each step of [`Locality`].
const FETCH: u64 = 1000;
/// For each full round of starts that the new one would wait for. This is what spreads a large fork.
const ROUND: u64 = 1000;
/// For a node all of whose memory has been declared, and in proportion for less or more.
const LOAD: u64 = 2000;
/// For going past that. It is allowed, as guests use less than they declare, but it outweighs any fetch.
const OVERCOMMIT: u64 = 3000;

pub type NodeIndex = usize;

/// What a node has of the thing to be started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locality {
    All = 0,
    /// Another snapshot of the same image.
    Image = 1,
    Nothing = 2,
}

#[derive(Clone, Copy, Default)]
pub struct Want<'a> {
    pub memory_mib: u64,
    pub snapshot: Option<&'a SnapshotId>,
    /// The node that has a paused sandbox's files.
    pub paused_on: Option<NodeIndex>,
    /// The digest of the image at the bottom of it.
    pub image: &'a str,
    /// Where the memory to be restored was captured.
    pub platform: Option<&'a Platform>,
    pub only: Option<NodeIndex>,
    /// Those that have refused.
    pub avoid: &'a [NodeIndex],
}

#[derive(Clone, Copy, Default)]
struct Node {
    open: bool,
    /// Its place in `platforms`. A node that does not say is taken to suit anything.
    platform: Option<usize>,
    memory_mib: u64,
    parallelism: u64,
    used_mib: u64,
    starting: u64,
}

struct Copies {
    image: String,
    nodes: BTreeSet<NodeIndex>,
}

#[derive(Default)]
pub struct Placement {
    nodes: Vec<Node>,
    /// Each one once, as a fleet has few.
    platforms: Vec<Platform>,
    snapshots: HashMap<SnapshotId, Copies>,
    /// How many snapshots of each image each node has.
    images: HashMap<String, BTreeMap<NodeIndex, u32>>,
}

impl Placement {
    /// It takes nothing until it is described and opened.
    pub fn add_node(&mut self) -> NodeIndex {
        self.nodes.push(Node::default());
        self.nodes.len() - 1
    }

    pub fn describe(&mut self, node: NodeIndex, memory_mib: u64, parallelism: usize) {
        self.nodes[node].memory_mib = memory_mib;
        self.nodes[node].parallelism = parallelism as u64;
    }

    pub fn set_platform(&mut self, node: NodeIndex, platform: Option<Platform>) {
        self.nodes[node].platform = platform.map(|platform| {
            self.platforms
                .iter()
                .position(|known| *known == platform)
                .unwrap_or_else(|| {
                    self.platforms.push(platform);
                    self.platforms.len() - 1
                })
        });
    }

    pub fn platform(&self, node: NodeIndex) -> Option<&Platform> {
        self.nodes[node]
            .platform
            .map(|index| &self.platforms[index])
    }

    pub fn set_open(&mut self, node: NodeIndex, open: bool) {
        self.nodes[node].open = open;
    }

    pub fn used_mib(&self, node: NodeIndex) -> u64 {
        self.nodes[node].used_mib
    }

    pub fn is_starting(&self, node: NodeIndex) -> bool {
        self.nodes[node].starting > 0
    }

    /// Of equals, the first is chosen.
    pub fn choose(&self, want: Want<'_>) -> Option<(NodeIndex, Locality)> {
        let has_all = want
            .snapshot
            .and_then(|snapshot| self.snapshots.get(snapshot))
            .map(|copies| &copies.nodes);
        let mut localities = vec![Locality::Nothing; self.nodes.len()];
        for node in self
            .images
            .get(want.image)
            .into_iter()
            .flat_map(BTreeMap::keys)
        {
            localities[*node] = Locality::Image;
        }
        for node in has_all.into_iter().flatten().chain(&want.paused_on) {
            localities[*node] = Locality::All;
        }
        let suits = |host: &Platform| {
            want.platform
                .is_none_or(|captured| host.mismatch(captured).is_none())
        };
        let suitable: Vec<_> = self.platforms.iter().map(suits).collect();
        let mut best = None;
        let mut least = u64::MAX;
        for index in want.only.map_or(0..self.nodes.len(), |only| only..only + 1) {
            let node = &self.nodes[index];
            if !node.open || node.platform.is_some_and(|platform| !suitable[platform]) {
                continue;
            }
            let cost = FETCH * localities[index] as u64 + node.cost(want.memory_mib);
            if cost < least && !want.avoid.contains(&index) {
                best = Some((index, localities[index]));
                least = cost;
            }
        }
        best
    }

    /// A start is under way, and counts as running too, until [`Self::end_start`].
    pub fn begin_start(&mut self, node: NodeIndex, memory_mib: u64) {
        self.nodes[node].starting += 1;
        self.occupy(node, memory_mib);
    }

    pub fn end_start(&mut self, node: NodeIndex, memory_mib: u64) {
        self.nodes[node].starting -= 1;
        self.vacate(node, memory_mib);
    }

    pub fn occupy(&mut self, node: NodeIndex, memory_mib: u64) {
        self.nodes[node].used_mib += memory_mib;
    }

    pub fn vacate(&mut self, node: NodeIndex, memory_mib: u64) {
        self.nodes[node].used_mib -= memory_mib;
    }

    /// The node has the snapshot, or is fetching it.
    pub fn add_copy(&mut self, snapshot: &SnapshotId, image: &str, node: NodeIndex) {
        let new = || Copies {
            image: image.to_owned(),
            nodes: BTreeSet::new(),
        };
        let is_new = self
            .snapshots
            .entry(snapshot.clone())
            .or_insert_with(new)
            .nodes
            .insert(node);
        if is_new {
            *self
                .images
                .entry(image.to_owned())
                .or_default()
                .entry(node)
                .or_default() += 1;
        }
    }

    /// Gives the nodes that had it.
    pub fn remove_snapshot(&mut self, snapshot: &SnapshotId) -> BTreeSet<NodeIndex> {
        let Some(Copies { image, nodes }) = self.snapshots.remove(snapshot) else {
            return BTreeSet::new();
        };
        if let Some(counts) = self.images.get_mut(&image) {
            counts.retain(|node, count| {
                *count -= u32::from(nodes.contains(node));
                *count > 0
            });
            if counts.is_empty() {
                self.images.remove(&image);
            }
        }
        nodes
    }

    pub fn remove_copies_on(&mut self, node: NodeIndex) {
        self.snapshots
            .values_mut()
            .for_each(|copies| _ = copies.nodes.remove(&node));
        self.images
            .values_mut()
            .for_each(|counts| _ = counts.remove(&node));
    }
}

impl Node {
    fn cost(&self, memory_mib: u64) -> u64 {
        let used = self.used_mib + memory_mib;
        let overcommit = if used > self.memory_mib {
            OVERCOMMIT
        } else {
            0
        };
        ROUND * (self.starting / self.parallelism.max(1))
            + LOAD * used / self.memory_mib.max(1)
            + overcommit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Node 2 has the snapshot, node 1 another of its image, and node 0 nothing.
    fn three_nodes(snapshot: &SnapshotId) -> Placement {
        let mut placement = Placement::default();
        for _ in 0..3 {
            let node = placement.add_node();
            placement.describe(node, 64_000, 4);
            placement.set_open(node, true);
        }
        placement.add_copy(snapshot, "image", 2);
        placement.add_copy(&SnapshotId::random(), "image", 1);
        placement
    }

    fn want(snapshot: &SnapshotId) -> Want<'_> {
        Want {
            memory_mib: 500,
            snapshot: Some(snapshot),
            image: "image",
            ..Want::default()
        }
    }

    #[test]
    fn the_snapshot_comes_before_the_image_and_that_before_load() {
        let snapshot = SnapshotId::random();
        let mut placement = three_nodes(&snapshot);
        placement.occupy(2, 20_000);
        placement.occupy(1, 10_000);
        assert_eq!(placement.choose(want(&snapshot)), Some((2, Locality::All)));
        assert_eq!(
            placement.choose(Want {
                avoid: &[2],
                ..want(&snapshot)
            }),
            Some((1, Locality::Image))
        );
        assert_eq!(
            placement.choose(Want {
                image: "other",
                ..Want::default()
            }),
            Some((0, Locality::Nothing))
        );
        placement.remove_copies_on(1);
        assert_eq!(placement.remove_snapshot(&snapshot), [2].into());
        assert_eq!(
            placement.choose(want(&snapshot)),
            Some((0, Locality::Nothing))
        );
    }

    #[test]
    fn a_full_node_loses_to_any_other_and_a_closed_one_gets_nothing() {
        let snapshot = SnapshotId::random();
        let mut placement = three_nodes(&snapshot);
        [63_000, 64_000, 64_000]
            .into_iter()
            .enumerate()
            .for_each(|(node, used)| placement.occupy(node, used));
        assert_eq!(
            placement.choose(want(&snapshot)),
            Some((0, Locality::Nothing))
        );
        placement.set_open(0, false);
        assert_eq!(placement.choose(want(&snapshot)), Some((2, Locality::All)));
        assert_eq!(
            placement.choose(Want {
                only: Some(1),
                ..want(&snapshot)
            }),
            Some((1, Locality::Image))
        );
        assert_eq!(
            placement.choose(Want {
                only: Some(0),
                ..want(&snapshot)
            }),
            None
        );
    }

    #[test]
    fn a_small_fork_stays_with_its_parent_and_a_large_one_spreads() {
        let snapshot = SnapshotId::random();
        let mut placement = three_nodes(&snapshot);
        let mut children = [0; 3];
        for child in 1..=64 {
            let (node, _) = placement.choose(want(&snapshot)).unwrap();
            placement.begin_start(node, 500);
            placement.add_copy(&snapshot, "image", node);
            children[node] += 1;
            assert!(child != 4 || children == [0, 0, 4], "{children:?}");
        }
        assert!(
            children.iter().all(|count| (20..=24).contains(count)),
            "{children:?}"
        );
    }
}
