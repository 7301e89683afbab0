//! A remote ZFile's own bytes: from the cache, or else fetched, checked and cached.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use aenv_overlaybd::RangeRead;
use parking_lot::Mutex;

use super::{ATTEMPTS, CHUNK, Cache, Stub};
use crate::LayerId;

/// The most chunks in one request.
pub const LONGEST_RUN: usize = 16;
const MOST_RECORDED: usize = 512;

/// Gets a range of the object. It retries what may pass, but does not check the bytes.
pub type Fetch = Box<dyn Fn(Range<u64>) -> io::Result<Vec<u8>> + Send + Sync>;

pub struct Chunks {
    layer: LayerId,
    stub: Stub,
    fetch: Fetch,
    cache: Cache,
    state: Mutex<State>,
    /// The first chunks that were read. It outlives this, for whoever saves it.
    pub first_reads: Arc<Mutex<BTreeSet<usize>>>,
}

struct State {
    /// Whether this process has checked the chunk, so that part of its file can be read without the rest.
    checked: Vec<bool>,
    requests: HashMap<usize, Arc<SharedFetch>>,
}

/// One request, which everybody who misses any of its chunks shares.
struct SharedFetch {
    chunks: Range<usize>,
    outcome: OnceLock<Result<Vec<u8>, String>>,
}

impl Chunks {
    pub fn new(layer: LayerId, stub: Stub, fetch: Fetch, cache: Cache) -> Self {
        let state = Mutex::new(State {
            checked: vec![false; stub.chunks()],
            requests: HashMap::new(),
        });
        Self {
            layer,
            stub,
            fetch,
            cache,
            state,
            first_reads: Arc::default(),
        }
    }

    /// Brings into the cache those of the chunks that it lacks.
    pub fn prefetch(&self, chunks: Range<usize>) -> io::Result<()> {
        for chunk in chunks.start..chunks.end.min(self.stub.chunks()) {
            let mut state = self.state.lock();
            if !self.is_coming(&state, chunk) {
                let request = self.plan(&mut state, chunk, chunks.end - chunk);
                drop(state);
                self.join(&request)?;
            }
        }
        Ok(())
    }

    pub fn forget(&self) {
        let _ = self.cache.forget(&self.layer);
    }

    fn read(&self, chunk: usize, buf: &mut [u8], offset: usize) -> io::Result<()> {
        let mut first_reads = self.first_reads.lock();
        if first_reads.len() < MOST_RECORDED {
            first_reads.insert(chunk);
        }
        drop(first_reads);
        if self.read_cached(chunk, buf, offset) {
            return Ok(());
        }
        let mut state = self.state.lock();
        let request = match state.requests.get(&chunk) {
            Some(request) => request.clone(),
            // A request may have finished since the miss.
            None if state.checked[chunk]
                && self
                    .cache
                    .read(&self.layer, chunk, buf, offset as u64)
                    .is_ok() =>
            {
                return Ok(());
            }
            // Reading as far ahead as has been read behind doubles the size of each request of a sequential reader.
            None => {
                let behind = (0..chunk)
                    .rev()
                    .take(LONGEST_RUN)
                    .take_while(|before| self.is_coming(&state, *before));
                let run = behind.count();
                self.plan(&mut state, chunk, run)
            }
        };
        drop(state);
        let start = (chunk - request.chunks.start) * CHUNK as usize + offset;
        buf.copy_from_slice(&self.join(&request)?[start..start + buf.len()]);
        Ok(())
    }

    fn read_cached(&self, chunk: usize, buf: &mut [u8], offset: usize) -> bool {
        if self.state.lock().checked[chunk] {
            return self
                .cache
                .read(&self.layer, chunk, buf, offset as u64)
                .is_ok();
        }
        let span = self.stub.span(chunk..chunk + 1);
        let mut whole = vec![0; (span.end - span.start) as usize];
        if self.cache.read(&self.layer, chunk, &mut whole, 0).is_err()
            || !self.stub.matches(chunk..chunk + 1, &whole)
        {
            return false;
        }
        self.state.lock().checked[chunk] = true;
        buf.copy_from_slice(&whole[offset..offset + buf.len()]);
        true
    }

    fn is_coming(&self, state: &State, chunk: usize) -> bool {
        state.requests.contains_key(&chunk) || self.cache.contains(&self.layer, chunk)
    }

    /// A request for `first` and the missing chunks after it, up to `run` in all. A small cache keeps it short.
    fn plan(&self, state: &mut State, first: usize, run: usize) -> Arc<SharedFetch> {
        let run = run
            .min(LONGEST_RUN)
            .min((self.cache.limit / CHUNK / 16) as usize)
            .max(1);
        let most = self.stub.chunks().min(first + run);
        let end = (first + 1..most)
            .find(|chunk| self.is_coming(state, *chunk))
            .unwrap_or(most);
        let request = Arc::new(SharedFetch {
            chunks: first..end,
            outcome: OnceLock::new(),
        });
        state
            .requests
            .extend((first..end).map(|chunk| (chunk, request.clone())));
        request
    }

    fn join<'a>(&self, request: &'a SharedFetch) -> io::Result<&'a [u8]> {
        let outcome = request.outcome.get_or_init(|| {
            let fetched = fetch_checked(&self.stub, request.chunks.clone(), &self.fetch);
            let pieces = fetched
                .iter()
                .flat_map(|bytes| bytes.chunks(CHUNK as usize))
                .zip(request.chunks.clone());
            // On a full disk the reads go on without the cache.
            let kept: Vec<_> = pieces
                .map(|(bytes, chunk)| self.cache.write(&self.layer, chunk, bytes).is_ok())
                .collect();
            let mut state = self.state.lock();
            state.checked[request.chunks.start..][..kept.len()].copy_from_slice(&kept);
            state
                .requests
                .retain(|chunk, _| !request.chunks.contains(chunk));
            fetched.map_err(|error| error.to_string())
        });
        outcome
            .as_deref()
            .map_err(|message| io::Error::other(message.clone()))
    }
}

pub fn fetch_checked(
    stub: &Stub,
    chunks: Range<usize>,
    fetch: impl Fn(Range<u64>) -> io::Result<Vec<u8>>,
) -> io::Result<Vec<u8>> {
    let span = stub.span(chunks.clone());
    for _ in 0..ATTEMPTS {
        let bytes = fetch(span.clone())?;
        if stub.matches(chunks.clone(), &bytes) {
            return Ok(bytes);
        }
    }
    Err(io::Error::other(format!(
        "bytes {span:?} of it did not match their digest in {ATTEMPTS} attempts: it is damaged"
    )))
}

impl RangeRead for Chunks {
    fn len(&self) -> u64 {
        self.stub.place.end - self.stub.place.start
    }

    fn read_exact_at(&self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        if offset.saturating_add(buf.len() as u64) > self.len() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        while !buf.is_empty() {
            let within = (offset % CHUNK) as usize;
            let (part, rest) = buf.split_at_mut(buf.len().min(CHUNK as usize - within));
            self.read((offset / CHUNK) as usize, part, within)?;
            offset += part.len() as u64;
            buf = rest;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
