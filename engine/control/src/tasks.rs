//! The tasks that control's operations run in, and waiting for room.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::{Changes, Error, Result};

/// How long a stop waits for the operations in flight.
const DRAIN: Duration = Duration::from_secs(60);

/// A handle: clones share one state.
#[derive(Clone, Default)]
pub(crate) struct Tasks {
    operations: TaskTracker,
    pub stopping: CancellationToken,
    pub changes: Changes,
    room: watch::Sender<()>,
}

impl Tasks {
    /// Runs an operation to its end, whether or not the caller waits for it.
    pub async fn finish<T: Send + 'static>(
        &self,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        // Taken before the check, so that a stop either waits for the operation or refuses it.
        let _counted = self.operations.token();
        if self.stopping.is_cancelled() {
            return Err(Error::stopping());
        }
        self.operations.spawn(operation.in_current_span()).await?
    }

    /// For an operation that nobody waits for but a stop.
    pub fn spawn(&self, operation: impl Future<Output = ()> + Send + 'static) {
        // Something may be dropped after the runtime has ended.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.operations.spawn_on(operation, &runtime);
        }
    }

    /// For work that a stop cuts short.
    pub fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.operations
            .spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    pub async fn unless_stopping<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        self.stopping
            .run_until_cancelled(wait)
            .await
            .ok_or_else(Error::stopping)
    }

    pub async fn drain(&self) {
        self.stopping.cancel();
        self.operations.close();
        if tokio::time::timeout(DRAIN, self.operations.wait())
            .await
            .is_err()
        {
            tracing::warn!(
                "stopping with {} operations unfinished",
                self.operations.len()
            );
        }
    }

    /// Hears whenever a guest, a spare, a limit or a start has come or gone.
    pub fn room_changes(&self) -> watch::Receiver<()> {
        self.room.subscribe()
    }

    pub fn room_changed(&self) {
        self.room.send_replace(());
    }
}
