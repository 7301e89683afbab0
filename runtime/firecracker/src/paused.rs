//! Getting the memory of a paused guest ready for its resume.
//!
//! A pause makes a new memory file, of which the host has nothing cached, so the resumed guest would wait for the block
//! server at almost every page that it touched. Instead its working set is read while it is paused. That is ordinary
//! page cache, which the kernel takes back when it needs to.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use aenv_backend::Memory;
use aenv_image::LayerId;
use anyhow::Result;
use tokio::sync::{Mutex, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::backend::Shared;
use crate::working_set::WorkingSet;
use crate::{Programs, blocking, start};

/// Each keeps its layers open in the block server, and has a copy of Firecracker.
const MOST_READY: usize = 64;

pub struct Paused {
    /// Oldest first. No guest has been started from any of them.
    ready: Mutex<VecDeque<Ready>>,
    reading_turn: Arc<Semaphore>,
}

struct Ready {
    top: LayerId,
    _reading: DropGuard,
}

impl Default for Paused {
    fn default() -> Self {
        Self {
            ready: Mutex::default(),
            reading_turn: Arc::new(Semaphore::new(1)),
        }
    }
}

impl Paused {
    /// Stops reading the memories that have one of these on top, and leaves their files to the caller.
    pub async fn release(&self, layers: &[LayerId]) {
        self.ready
            .lock()
            .await
            .retain(|ready| !layers.contains(&ready.top));
    }

    pub async fn stop_reading(&self) {
        self.ready.lock().await.clear();
    }
}

impl Shared {
    /// It does not wait for the reading.
    pub async fn prepare_resume(
        self: &Arc<Self>,
        memory: &Memory,
        programs: &Programs,
        set: WorkingSet,
    ) -> Result<()> {
        let reading = CancellationToken::new();
        self.add_ready(Ready {
            top: start::top_of(memory)?.clone(),
            _reading: reading.clone().drop_guard(),
        })
        .await?;
        let path = start::shared_files(self, memory, programs).await?.memory;
        let turn = self.paused.reading_turn.clone();
        tokio::spawn(async move {
            let Some(_turn) = reading.run_until_cancelled(turn.acquire()).await else {
                return;
            };
            let read =
                blocking(
                    move || Ok(set.read_from(&File::open(path)?, || !reading.is_cancelled())?),
                );
            if let Err(error) = read.await {
                tracing::debug!("a paused sandbox's memory was not read ahead: {error:#}");
            }
        });
        Ok(())
    }

    async fn add_ready(&self, newest: Ready) -> Result<()> {
        // Held to the end, or a resume of the oldest could be given a file that is about to go.
        let mut ready = self.paused.ready.lock().await;
        if ready.len() >= MOST_READY
            && let Some(Ready { top, .. }) = ready.pop_front()
        {
            self.copies.remove(&top);
            self.block.detach(&start::memory_name(&top)).await?;
        }
        ready.push_back(newest);
        Ok(())
    }
}
