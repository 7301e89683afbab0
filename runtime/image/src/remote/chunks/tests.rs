use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::LayerStore;
use crate::oci::Digest;
use crate::remote::Origin;

struct World {
    store: LayerStore,
    layer: LayerId,
    object: Arc<Vec<u8>>,
    requests: Arc<AtomicUsize>,
    _home: tempfile::TempDir,
}

impl World {
    fn new(chunks: usize) -> Self {
        let home = tempfile::tempdir().unwrap();
        let store = LayerStore::new(home.path()).unwrap();
        let layer = LayerId::random();
        fs::write(store.path(&layer), "").unwrap();
        // No two chunks are alike, since the period is prime.
        let mut object = (0..251)
            .collect::<Vec<u8>>()
            .repeat(chunks * CHUNK as usize / 251 + 1);
        object.truncate(chunks * CHUNK as usize - 7);
        Self {
            store,
            layer,
            object: object.into(),
            requests: Arc::default(),
            _home: home,
        }
    }

    /// As another process would. `tamper` gets the number of each request, and its answer.
    fn open(
        &self,
        limit: u64,
        tamper: impl Fn(usize, &mut Vec<u8>) + Send + Sync + 'static,
    ) -> Chunks {
        let chunks = self.object.chunks(CHUNK as usize).map(Digest::of).collect();
        let origin = Origin::Bucket {
            key: String::new(),
            content: Digest::of([]),
            chunks,
        };
        let object = self.object.clone();
        let requests = self.requests.clone();
        let fetch = Box::new(move |range: Range<u64>| {
            let mut bytes = object[range.start as usize..range.end as usize].to_vec();
            tamper(requests.fetch_add(1, Ordering::SeqCst), &mut bytes);
            Ok(bytes)
        });
        let stub = Stub::new(origin, 0..self.object.len());
        Chunks::new(
            self.layer.clone(),
            stub,
            fetch,
            Cache::new(self.store.directory(), limit),
        )
    }

    fn read(&self, chunks: &Chunks, range: Range<u64>) -> io::Result<()> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        chunks.read_exact_at(&mut bytes, range.start)?;
        assert!(
            bytes == self.object[range.start as usize..range.end as usize],
            "{range:?}"
        );
        Ok(())
    }

    fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }

    fn cached_bytes(&self) -> u64 {
        let root = self.store.directory().join("cache");
        let _no_writer = fs::File::open(&root)
            .inspect(|directory| directory.lock().unwrap())
            .unwrap();
        let entries = walkdir::WalkDir::new(root).min_depth(1).into_iter();
        entries
            .map(|entry| entry.unwrap().metadata().unwrap().blocks() * 512)
            .sum()
    }
}

#[test]
fn concurrent_misses_share_one_fetch() {
    let world = World::new(4);
    let chunks = world.open(1 << 30, |_, _| thread::sleep(Duration::from_millis(50)));
    thread::scope(|scope| {
        for reader in 0..16 {
            let world = &world;
            let chunks = &chunks;
            scope.spawn(move || world.read(chunks, CHUNK + reader..CHUNK + 4096).unwrap());
        }
    });
    assert_eq!(world.requests(), 1);
}

#[test]
fn a_sequential_reader_makes_few_requests() {
    let world = World::new(64);
    world
        .read(&world.open(1 << 30, |_, _| {}), 0..world.object.len())
        .unwrap();
    assert_eq!(world.requests(), [1, 1, 2, 4, 8, 16, 16, 16].len());
}

#[test]
fn two_processes_read_rightly_within_one_limit_despite_wrong_answers() {
    const LIMIT: u64 = 8 * CHUNK;
    let world = World::new(80);
    thread::scope(|scope| {
        for seed in 0..2 {
            let world = &world;
            let answers = AtomicUsize::new(0);
            let chunks = world.open(LIMIT, move |_, bytes| {
                match answers.fetch_add(1, Ordering::SeqCst) % 7 {
                    0 => bytes[9] ^= 1,
                    1 => bytes.truncate(100),
                    _ => {}
                }
            });
            scope.spawn(move || {
                let mut rng = StdRng::seed_from_u64(seed);
                for _ in 0..150 {
                    let start = rng.random_range(0..chunks.len());
                    world
                        .read(
                            &chunks,
                            start..chunks.len().min(start + rng.random_range(0..2 * CHUNK)),
                        )
                        .unwrap();
                    assert!(world.cached_bytes() <= LIMIT + 4096, "seed {seed}");
                }
            });
        }
    });
    assert!(world.cached_bytes() > LIMIT / 2);
    world.store.remove(&world.layer).unwrap();
    assert_eq!(world.cached_bytes(), 0);
}

#[test]
fn damage_at_the_source_fails_and_damage_in_the_cache_is_fetched_again() {
    let world = World::new(1);
    let chunks = world.open(1 << 30, |request, bytes| {
        bytes[0] ^= u8::from(request < ATTEMPTS)
    });
    assert!(
        world
            .read(&chunks, 5..9)
            .unwrap_err()
            .to_string()
            .contains("did not match their digest")
    );
    world.read(&chunks, 0..9).unwrap();

    let file = world
        .store
        .directory()
        .join(format!("cache/{}/0", world.layer));
    fs::write(&file, vec![0; world.object.len() as usize]).unwrap();
    world.read(&world.open(1 << 30, |_, _| {}), 0..9).unwrap();
    world.read(&world.open(1 << 30, |_, _| {}), 0..9).unwrap();
    assert_eq!(world.requests(), ATTEMPTS + 2);
}
