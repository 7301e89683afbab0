//! A limit on the bytes that each drive reads and writes in a second.
//!
//! The limit is in a file of the server's folder, since a server outlives the program that knows the setting.

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

const FILE: &str = "bandwidth";
/// An idle drive saves up this much of its rate.
const BURST: Duration = Duration::from_secs(1);
const UNLIMITED: u64 = 0;

static BYTES_A_SECOND: AtomicU64 = AtomicU64::new(UNLIMITED);

/// The server takes it up with the next request that it gets.
pub fn limit_drives(dir: &Path, bytes_a_second: Option<u64>) -> io::Result<()> {
    let path = dir.join(FILE);
    match bytes_a_second {
        rate if rate == read_limit(dir) => Ok(()),
        Some(rate) => fs::create_dir_all(dir).and_then(|()| fs::write(path, rate.to_string())),
        None => fs::remove_file(path),
    }
}

pub fn take_up_limit(dir: &Path) {
    BYTES_A_SECOND.store(read_limit(dir).unwrap_or(UNLIMITED), Ordering::Relaxed);
}

fn read_limit(dir: &Path) -> Option<u64> {
    fs::read_to_string(dir.join(FILE)).ok()?.parse().ok()
}

/// When all that a drive has moved so far is paid for.
pub struct Throttle(Mutex<Instant>);

impl Throttle {
    pub fn new() -> Self {
        Self(Instant::now().into())
    }

    /// Counts a transfer, and says how long its answer must wait.
    pub fn charge(&self, bytes: usize) -> Duration {
        let rate = BYTES_A_SECOND.load(Ordering::Relaxed);
        if rate == UNLIMITED {
            return Duration::ZERO;
        }
        let now = Instant::now();
        let mut paid_at = self.0.lock();
        *paid_at = now.max(*paid_at) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        paid_at.saturating_duration_since(now + BURST)
    }
}

/// For a caller whose thread other disks need.
pub fn after(delay: Duration, answer: impl FnOnce() + Send + 'static) {
    static TIMER: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(1)
            .enable_time()
            .build()
    });
    match &*TIMER {
        Ok(timer) => drop(timer.spawn(async move {
            tokio::time::sleep(delay).await;
            answer();
        })),
        Err(_) => answer(),
    }
}
