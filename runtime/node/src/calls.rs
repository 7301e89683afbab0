//! The [`Node`] trait, over the operations in the other modules.

use std::sync::Arc;

use aenv_node_api::*;
use async_trait::async_trait;
use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::sync::{broadcast, mpsc, oneshot};
use tracing::Instrument;

use crate::error::for_caller;
use crate::{LocalNode, Shared};

impl LocalNode {
    /// Runs an operation to its end whether or not the caller waits, and then removes what it left unheld.
    pub(crate) async fn run<T, F>(&self, operation: impl FnOnce(Arc<Shared>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        let (shared, operation) = (self.0.clone(), operation(self.0.clone()));
        let task = async move {
            let outcome = operation.await;
            shared.storage.collect().await;
            outcome
        };
        let outcome = self.0.operations.spawn(task.in_current_span()).await;
        outcome.unwrap_or_else(|error| Err(error.into())).map_err(for_caller)
    }
}

#[async_trait]
impl Node for LocalNode {
    async fn info(&self) -> Result<NodeInfo> {
        Ok(self.0.info.clone())
    }

    async fn resolve_image(&self, source: ImageSource) -> Result<String> {
        self.0.images.resolve(&source).await
    }

    async fn import_image(&self, request: ImportImage, progress: Progress) -> Result<ImportedImage> {
        self.run(|node| async move { node.import(request, progress).await }).await
    }

    async fn start(&self, request: Start) -> Result<()> {
        self.run(|node| async move { node.start(request).await }).await
    }

    async fn configure(&self, request: Configure) -> Result<()> {
        self.run(|node| async move { node.configure(request).await }).await
    }

    async fn capture(&self, request: Capture) -> Result<SnapshotInfo> {
        self.run(|node| async move { node.capture(request).await }).await
    }

    async fn pause(&self, sandbox: SandboxId, memory: bool) -> Result<()> {
        self.run(|node| async move { node.pause(&sandbox, memory).await }).await
    }

    async fn resume(&self, request: Resume) -> Result<()> {
        // The pause's memory goes only after the answer, since deleting it takes as long as the resume.
        let (node, (answer, answered)) = (self.clone(), oneshot::channel());
        let resume = |node: Arc<Shared>| async move {
            let _ = answer.send(node.resume(request).await);
            Ok(())
        };
        self.0.operations.spawn(async move { node.run(resume).await }.in_current_span());
        answered.await.unwrap_or_else(|error| Err(error.into())).map_err(for_caller)
    }

    async fn rollback(&self, request: Start) -> Result<()> {
        self.run(|node| async move { node.rollback(request).await }).await
    }

    async fn kill(&self, sandbox: SandboxId) -> Result<()> {
        self.run(|node| async move { node.kill(&sandbox).await }).await
    }

    async fn sandbox(&self, sandbox: SandboxId) -> Result<SandboxStatus> {
        Ok(self.0.find(&sandbox).map_err(for_caller)?.status.lock().clone())
    }

    async fn sandboxes(&self) -> Result<Vec<SandboxStatus>> {
        Ok(self.0.all().iter().map(|sandbox| sandbox.status.lock().clone()).collect())
    }

    async fn usage(&self, sandbox: SandboxId) -> Result<Vec<Usage>> {
        self.0.usage(&sandbox).await.map_err(for_caller)
    }

    fn deaths(&self) -> broadcast::Receiver<SandboxStatus> {
        self.0.deaths.subscribe()
    }

    async fn snapshot(&self, snapshot: SnapshotId) -> Result<SnapshotInfo> {
        Ok(self.0.find_snapshot(&snapshot).map_err(for_caller)?.info(snapshot))
    }

    async fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        Ok(self.0.snapshots.read().iter().map(|(id, snapshot)| snapshot.info(id.clone())).collect())
    }

    async fn delete_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        self.run(|node| async move { node.delete_snapshot(&snapshot).await }).await
    }

    async fn publish(&self, request: Publish) -> Result<u64> {
        self.run(|node| async move { node.publish(request).await }).await
    }

    async fn unpublish(&self, publication: Publication) -> Result<()> {
        self.run(|node| async move { node.unpublish(publication).await }).await
    }

    async fn fetch_published(&self, publication: Publication, snapshot: SnapshotId) -> Result<Option<String>> {
        self.run(|node| async move { node.fetch_published(publication, snapshot).await }).await
    }

    async fn shortfall(&self) -> Result<u64> {
        self.0.shortfall().map_err(for_caller)
    }

    async fn make_room(&self) -> Result<()> {
        self.run(|node| async move { node.make_room().await }).await
    }

    fn memory_events(&self) -> Option<mpsc::UnboundedReceiver<MemoryEvent>> {
        Some(self.0.evictions.listen())
    }

    fn is_damaged(&self, snapshot: &SnapshotId) -> bool {
        self.0.is_damaged(snapshot)
    }

    async fn verify(&self) -> Result<Verified> {
        self.0.verify().await.map_err(for_caller)
    }

    async fn create_volume(&self, volume: VolumeId) -> Result<()> {
        self.0.volumes.create(&volume).await
    }

    async fn delete_volume(&self, volume: VolumeId) -> Result<()> {
        self.0.volumes.delete(&volume).await
    }

    async fn volume_content(&self, volume: VolumeId, request: Request<Body>) -> Result<Response<Body>> {
        self.0.volumes.content(&volume, request).await
    }

    async fn envd(&self, sandbox: SandboxId, request: Request<Body>) -> Result<Response<Body>> {
        let in_use = self.0.begin_use(&sandbox).map_err(for_caller)?;
        let response = in_use.0.link.request(request).await?;
        // The use lasts as long as the body, which owns this closure.
        let hold = move |error: axum::Error| {
            let _in_use = &in_use;
            error
        };
        Ok(response.map(|body| Body::new(body.map_err(hold))))
    }

    async fn dial(&self, sandbox: SandboxId, port: u16) -> Result<Connection> {
        let in_use = self.0.begin_use(&sandbox).map_err(for_caller)?;
        in_use.0.link.dial_port(port).await
    }
}
