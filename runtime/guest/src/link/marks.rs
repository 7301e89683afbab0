//! How much of each command's output has left the host. envd knows only what it sent.

use std::collections::{BTreeMap, VecDeque};

use aenv_wire::process::Mark;
use parking_lot::Mutex;

use super::session::Session;

const MAX_DEPARTED: usize = 256;

#[derive(Default)]
pub struct Marks(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// By reader: what it has been promised.
    following: BTreeMap<u64, Mark>,
    /// What readers had been given when they left early. Sending one of these twice does no harm.
    departed: VecDeque<Mark>,
}

impl Marks {
    pub fn follow(&self, mark: Mark) {
        self.0.lock().following.insert(mark.reader, mark);
    }

    /// Promises a reader the output up to an offset. Once a session has ended it refuses, so that the marks which a
    /// capture takes stay true.
    pub fn advance(&self, session: &Session, reader: u64, offset: u64) -> bool {
        let mut inner = self.0.lock();
        let allowed = !session.ended.is_cancelled();
        if allowed && let Some(mark) = inner.following.get_mut(&reader) {
            mark.offset = offset;
        }
        allowed
    }

    /// `received` is absent if the reader got the whole stream.
    pub fn depart(&self, reader: u64, received: Option<u64>) {
        let mut inner = self.0.lock();
        let mark = inner.following.remove(&reader);
        if let (Some(mark), Some(offset)) = (mark, received) {
            if inner.departed.len() == MAX_DEPARTED {
                inner.departed.pop_front();
            }
            inner.departed.push_back(Mark { offset, ..mark });
        }
    }

    pub fn departed(&self) -> Vec<Mark> {
        self.0.lock().departed.iter().copied().collect()
    }

    pub fn all(&self) -> Vec<Mark> {
        let inner = self.0.lock();
        inner
            .departed
            .iter()
            .chain(inner.following.values())
            .copied()
            .collect()
    }
}
