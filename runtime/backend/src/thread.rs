use anyhow::{Context, Result};

/// Copying recurses into directories that a guest made.
const STACK_BYTES: usize = 32 << 20;

/// Runs blocking work on a thread that is not used again, so that it may change its namespaces.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (reply, result) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(move || {
            let _runtime = runtime.enter();
            let _ = reply.send(work());
        })?;
    result.await.context("a worker thread panicked")?
}
