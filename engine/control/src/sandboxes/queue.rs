//! What happens when the host is full: warm spares give way, and then callers wait in line.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use crate::{Control, Error, ErrorKind, Result};

const MOST_WAITING: usize = 1024;
/// Well within the minute for which the SDKs wait. They repeat a call that is refused.
const PATIENCE: Duration = Duration::from_secs(10);
/// Memory and disk come free without anybody being told.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Queue {
    /// A fair lock: its holder is first in line.
    front: tokio::sync::Mutex<()>,
    waiting: AtomicUsize,
}

impl Queue {
    pub(crate) fn len(&self) -> usize {
        self.waiting.load(Ordering::Acquire)
    }
}

struct Place<'a>(&'a Control);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.inner.queue.waiting.fetch_sub(1, Ordering::AcqRel);
        self.0.inner.pools.notify();
    }
}

impl Control {
    /// Makes a call that gives a sandbox a guest, as soon as the host has room for it.
    pub(super) async fn when_there_is_room<F>(&self, call: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = aenv_node_api::Result<()>>,
    {
        let queue = &self.inner.queue;
        let mut refusal = Error::new(ErrorKind::Exhausted, "the host is full, and earlier callers are waiting");
        {
            let _slot = self.start_slot().await?;
            if queue.len() == 0 {
                match call().await {
                    Err(error) if error.kind == ErrorKind::Exhausted => refusal = error.into(),
                    outcome => return Ok(outcome?),
                }
            }
        }
        let (ahead, _place) = (queue.waiting.fetch_add(1, Ordering::AcqRel), Place(self));
        let deadline = Instant::now() + PATIENCE;
        if ahead >= MOST_WAITING {
            return Err(refusal);
        }
        let Ok(_front) = timeout_at(deadline, queue.front.lock()).await else { return Err(refusal) };
        loop {
            let slot = self.start_slot().await?;
            match call().await {
                Err(error) if error.kind == ErrorKind::Exhausted => refusal = error.into(),
                outcome => return Ok(outcome?),
            }
            drop(slot);
            match self.give_up_spare() {
                Some(spare) => self.discard(&spare).await,
                None if Instant::now() < deadline => sleep(LOOK_AGAIN).await,
                None => return Err(refusal),
            }
        }
    }
}
