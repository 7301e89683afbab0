//! The nodes that have begun to load one snapshot lately, as a tree in which each reads from its parent.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::protocol::NodeAt;

const CHILDREN: usize = 4;
/// Well within the time for which a node keeps what it has fetched.
const WAVE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Readers(Mutex<Vec<(Instant, NodeAt)>>);

impl Readers {
    pub fn add(&self, node: NodeAt) {
        let mut readers = self.0.lock();
        if readers
            .first()
            .is_some_and(|(began, _)| began.elapsed() > WAVE)
        {
            readers.clear();
        }
        readers.push((Instant::now(), node));
    }

    /// Its parent first. Absent if the node is not among them.
    pub fn ancestors_of(&self, epoch: i64) -> Option<Vec<NodeAt>> {
        let readers = self.0.lock();
        let position = readers.iter().position(|(_, node)| node.epoch == epoch)?;
        let line = std::iter::successors(Some(position), |it| Some(it.checked_sub(1)? / CHILDREN));
        Some(line.skip(1).map(|it| readers[it].1.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_reads_the_object_store_and_none_serves_more_than_four() {
        let readers = Readers::default();
        for epoch in 0..1000 {
            let address = String::new();
            readers.add(NodeAt { epoch, address });
        }
        let mut children = [0; 1000];
        for epoch in 1..1000 {
            let ancestors = readers.ancestors_of(epoch).unwrap();
            assert!(ancestors.len() <= 5 && ancestors.last().unwrap().epoch == 0);
            children[ancestors[0].epoch as usize] += 1;
        }
        assert_eq!(children.iter().max(), Some(&4));
        assert!(readers.ancestors_of(0).unwrap().is_empty());
        assert!(readers.ancestors_of(1000).is_none());
    }
}
