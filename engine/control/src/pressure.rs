//! Collection that nobody asked for, while the node is short of disk.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Control, Result};

const CHECK_EVERY: Duration = Duration::from_secs(2);
/// A disk may stay short for good, and collecting must not take more than a small share of the time.
const REST_PER_WORK: u32 = 20;

impl Control {
    pub(crate) async fn watch_disk(self) {
        let mut was_short = false;
        loop {
            sleep(CHECK_EVERY).await;
            let is_short = self.node().shortfall().await.is_ok_and(|bytes| bytes > 0);
            if is_short {
                if !was_short {
                    tracing::warn!("the home has less free disk than min-free-disk: removing what nothing uses");
                }
                let began = Instant::now();
                if let (Err(error), false) = (self.relieve().await, was_short) {
                    tracing::warn!(%error, "cannot make room");
                }
                sleep(began.elapsed() * REST_PER_WORK).await;
            }
            was_short = is_short;
        }
    }

    /// Unlike `gc`, it keeps builds that have no tag, which can still be started by their id.
    async fn relieve(&self) -> Result<()> {
        // On a disk that is quite full the catalog cannot be written, and the cache is all that can go.
        let collected = self.collect(self.node().snapshots().await?).await;
        self.node().make_room().await?;
        collected.map(drop)
    }
}
