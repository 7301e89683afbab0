//! What sandboxes read of a layer when it was first used. It is fetched ahead whenever the layer is opened again, on any
//! host that shares the bucket. All of it is a hint, so failures are ignored.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::chunks::{Chunks, LONGEST_RUN};
use super::s3::S3;
use super::{CHUNK, Cache, FORMAT, read_versioned};
use crate::LayerId;

const SECONDS_RECORDED: usize = 30;
const REQUESTS_AT_ONCE: usize = 4;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    chunks: Vec<u32>,
}

pub struct Trace {
    pub layer: LayerId,
    pub cache: Cache,
    pub s3: Option<S3>,
}

impl Trace {
    /// Replays the layer's trace in the background, or records one if there is none.
    pub fn follow(self, chunks: &Arc<Chunks>) {
        let reads = chunks.first_reads.clone();
        let chunks = Arc::downgrade(chunks);
        let _ = thread::Builder::new().spawn(move || match self.load() {
            Some(stored) => self.replay(&stored.chunks, &chunks),
            None => self.record(&reads),
        });
    }

    fn load(&self) -> Option<Stored> {
        let local = self
            .cache
            .trace(&self.layer)
            .and_then(|json| read_versioned(&json).ok());
        local.or_else(|| read_versioned(&self.s3.as_ref()?.get(&self.key()).ok()??).ok())
    }

    /// It is saved as it grows, since the process may be told to end at any time.
    fn record(&self, reads: &Arc<Mutex<BTreeSet<usize>>>) {
        let mut saved = 0;
        for _ in 0..SECONDS_RECORDED {
            thread::sleep(Duration::from_secs(1));
            let is_closed = Arc::strong_count(reads) == 1;
            let chunks: Vec<_> = reads.lock().iter().map(|chunk| *chunk as u32).collect();
            let has_grown = chunks.len() > saved;
            saved = chunks.len();
            if has_grown
                && let Ok(json) = serde_json::to_vec(&Stored {
                    version: FORMAT,
                    chunks,
                })
            {
                let _ = self.s3.as_ref().map(|s3| s3.put(&self.key(), json.clone()));
                let _ = self.cache.set_trace(&self.layer, &json);
            }
            if is_closed {
                return;
            }
        }
    }

    fn replay(&self, recorded: &[u32], chunks: &Weak<Chunks>) {
        let recorded = &recorded[..recorded.len().min((self.cache.limit / CHUNK / 4) as usize)];
        let runs = recorded.chunk_by(|left, right| left.checked_add(1) == Some(*right));
        let runs = runs
            .flat_map(|run| run.chunks(LONGEST_RUN))
            .map(|run| run[0] as usize..run[0] as usize + run.len());
        let runs = Mutex::new(runs);
        let next =
            || -> Option<(Range<usize>, Arc<Chunks>)> { runs.lock().next().zip(chunks.upgrade()) };
        let work = || while next().is_some_and(|(run, chunks)| chunks.prefetch(run).is_ok()) {};
        thread::scope(|scope| {
            (0..REQUESTS_AT_ONCE).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work))
        });
    }

    fn key(&self) -> String {
        key(&self.layer)
    }
}

pub fn key(layer: &LayerId) -> String {
    format!("traces/{layer}")
}
