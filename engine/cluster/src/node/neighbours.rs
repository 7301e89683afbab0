//! Nodes that load one snapshot at about the same time form a tree, and only its root reads from the object store.
//!
//! Each keeps what it has fetched for a few minutes, for those below it. Whoever uses the bytes checks them, and turns to
//! the object store if they are wrong or do not come.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_image::{Bucket, Wanted};
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::{interval, timeout};

use crate::peer::Peers;
use crate::protocol::{BlobRead, NodeAt};
use crate::remote::Remote;
use crate::trust::Trust;

const PIECE: u64 = 1 << 20;
const LONGEST_READ: u64 = 16 * PIECE;
const LARGEST_REQUEST: u64 = 4096;
const KEPT_FOR: Duration = Duration::from_secs(120);
const PATIENCE: Duration = Duration::from_secs(8);
/// Nothing more is kept once less than one part in this many of the disk is free, unless that is still ample.
const FREE_PARTS: u64 = 8;
const AMPLE_BYTES: u64 = 8 << 30;

pub struct Neighbours {
    bucket: Bucket,
    scratch: PathBuf,
    peers: Peers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the key of an index.
    sources: HashMap<String, (Instant, Sources)>,
    /// By the key of a blob, with when it was last read.
    blobs: HashMap<String, (Instant, Arc<Blob>)>,
    /// By epoch, those that have failed lately.
    silent: HashMap<i64, Instant>,
}

#[derive(Clone)]
pub struct Sources {
    /// Nearest first.
    pub nodes: Vec<NodeAt>,
    pub trust: Arc<Trust>,
}

/// A sparse file with no name, and which of its pieces are there or on their way.
struct Blob {
    file: File,
    pieces: Mutex<HashMap<u64, Arc<OnceCell<()>>>>,
}

impl Neighbours {
    /// Serves the home's own processes from now on. `scratch` is a folder for temporary files.
    pub fn start(bucket: Bucket, scratch: PathBuf) -> io::Result<Arc<Self>> {
        let listener = bucket.listen_for_reads()?;
        listener.set_nonblocking(true)?;
        let neighbours = Arc::new(Self {
            bucket,
            scratch,
            peers: Peers::default(),
            state: Mutex::default(),
        });
        tokio::spawn(
            neighbours
                .clone()
                .serve_home(UnixListener::from_std(listener)?),
        );
        tokio::spawn(neighbours.clone().forget_the_old());
        Ok(neighbours)
    }

    pub fn read_from<'a>(&self, sources: &Sources, indexes: impl Iterator<Item = &'a String>) {
        let noted = indexes.map(|index| (index.clone(), (Instant::now(), sources.clone())));
        self.state.lock().sources.extend(noted);
    }

    pub async fn read(&self, wanted: &Wanted, sources: &Sources) -> io::Result<Vec<u8>> {
        let Range { start, end } = wanted.range;
        if start >= end || end > wanted.blob_bytes || end - start > LONGEST_READ {
            return Err(io::Error::other("that is no range of the blob"));
        }
        let disk = nix::sys::statvfs::statvfs(&self.scratch)?;
        let free = disk.blocks_available() * disk.fragment_size();
        if free < AMPLE_BYTES.min(disk.blocks() * disk.fragment_size() / FREE_PARTS) {
            self.state.lock().blobs.clear();
            return self.fetch(wanted.clone(), sources).await;
        }
        let blob = self.blob(&wanted.blob)?;
        let pieces = start / PIECE..end.div_ceil(PIECE);
        try_join_all(pieces.map(|piece| self.fill(&blob, piece, wanted, sources))).await?;
        let mut bytes = vec![0; (end - start) as usize];
        spawn_blocking(move || blob.file.read_exact_at(&mut bytes, start).map(|()| bytes)).await?
    }

    fn blob(&self, key: &str) -> io::Result<Arc<Blob>> {
        let blobs = &mut self.state.lock().blobs;
        let blob = match blobs.get(key) {
            Some((_, blob)) => blob.clone(),
            None => Arc::new(Blob {
                file: tempfile::tempfile_in(&self.scratch)?,
                pieces: Mutex::default(),
            }),
        };
        blobs.insert(key.to_owned(), (Instant::now(), blob.clone()));
        Ok(blob)
    }

    async fn fill(
        &self,
        blob: &Arc<Blob>,
        piece: u64,
        wanted: &Wanted,
        sources: &Sources,
    ) -> io::Result<()> {
        let filled = blob.pieces.lock().entry(piece).or_default().clone();
        let fill = || async {
            let start = piece * PIECE;
            let range = start..wanted.blob_bytes.min(start + PIECE);
            let bytes = self
                .fetch(
                    Wanted {
                        range,
                        ..wanted.clone()
                    },
                    sources,
                )
                .await?;
            let blob = blob.clone();
            spawn_blocking(move || blob.file.write_all_at(&bytes, start)).await?
        };
        filled.get_or_try_init(fill).await.map(drop)
    }

    async fn fetch(
        &self,
        wanted: Wanted,
        Sources { nodes, trust }: &Sources,
    ) -> io::Result<Vec<u8>> {
        for (position, node) in nodes.iter().enumerate() {
            if self.state.lock().silent.contains_key(&node.epoch) {
                continue;
            }
            let read = BlobRead {
                wanted: wanted.clone(),
                neighbours: nodes[position + 1..].to_vec(),
            };
            let remote = Remote::of_node(node, self.peers.get(&node.address, trust));
            match timeout(PATIENCE, remote.read_blob(&read)).await {
                Ok(Ok(bytes)) => return Ok(bytes.into()),
                _ => self.state.lock().silent.insert(node.epoch, Instant::now()),
            };
        }
        let bucket = self.bucket.clone();
        spawn_blocking(move || bucket.read_blob(&wanted.blob, wanted.range)).await?
    }

    async fn serve_home(self: Arc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().answer_home(stream))),
                // Out of descriptors. The connection waits in the backlog.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn answer_home(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut json = Vec::new();
        (&mut stream)
            .take(LARGEST_REQUEST)
            .read_to_end(&mut json)
            .await?;
        let wanted: Wanted = serde_json::from_slice(&json)?;
        let sources = self.state.lock().sources.get(&wanted.index).cloned();
        match sources {
            Some((_, sources)) => stream.write_all(&self.read(&wanted, &sources).await?).await,
            None => Ok(()),
        }
    }

    async fn forget_the_old(self: Arc<Self>) {
        let mut ticks = interval(KEPT_FOR / 8);
        loop {
            ticks.tick().await;
            let mut state = self.state.lock();
            state
                .sources
                .retain(|_, (noted, _)| noted.elapsed() < KEPT_FOR);
            state.blobs.retain(|_, (read, _)| read.elapsed() < KEPT_FOR);
            state.silent.retain(|_, failed| failed.elapsed() < KEPT_FOR);
        }
    }
}
