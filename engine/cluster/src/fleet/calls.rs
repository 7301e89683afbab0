//! The [`Node`] trait, over the operations in the other modules.

use aenv_node_api::*;
use async_trait::async_trait;
use axum::body::Body;
use http::{Request, Response};
use tokio::sync::broadcast;

use super::{Fleet, Placed};
use crate::internal;
use crate::placement::Want;
use crate::protocol::Call;

impl Fleet {
    async fn detach<T, F>(&self, operation: impl FnOnce(Self) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        tokio::spawn(operation(self.clone())).await.map_err(internal)?
    }
}

#[async_trait]
impl Node for Fleet {
    async fn info(&self) -> Result<NodeInfo> {
        Ok(self.0.info.clone())
    }

    async fn resolve_image(&self, source: ImageSource) -> Result<String> {
        Ok(self.ask_any(Want::default(), &Call::ResolveImage(source)).await?.0)
    }

    async fn import_image(&self, request: ImportImage, progress: Progress) -> Result<ImportedImage> {
        self.detach(|fleet| async move { fleet.import_now(request, progress).await }).await
    }

    async fn start(&self, request: Start) -> Result<()> {
        self.operate(request.sandbox.clone(), |fleet| async move { fleet.start_now(request).await }).await
    }

    async fn configure(&self, request: Configure) -> Result<()> {
        let (id, home) = (request.sandbox.clone(), self.home(&request.sandbox)?);
        if let Some(has_volumes) = request.mounts.as_ref().map(|mounts| !mounts.is_empty()) {
            if self.volumes_node(has_volumes)?.is_some_and(|node| node != home.index) {
                return Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is not on the volumes' node")));
            }
            let note = |fleet: Self| async move { fleet.record(Placed { has_volumes, ..fleet.placed(&id)? }).await };
            self.operate(request.sandbox.clone(), note).await?;
        }
        // It takes no turn, so that a kill can cut an `on-fork` command short.
        Ok(home.try_call(&Call::Configure(request)).await?)
    }

    async fn capture(&self, request: Capture) -> Result<SnapshotInfo> {
        self.detach(|fleet| async move { fleet.capture_now(request).await }).await
    }

    async fn pause(&self, sandbox: SandboxId, memory: bool) -> Result<()> {
        self.operate(sandbox.clone(), |fleet| async move { fleet.pause_now(&sandbox, memory).await }).await
    }

    async fn resume(&self, request: Resume) -> Result<()> {
        self.operate(request.sandbox.clone(), |fleet| async move { fleet.resume_now(request).await }).await
    }

    async fn rollback(&self, request: Start) -> Result<()> {
        self.operate(request.sandbox.clone(), |fleet| async move { fleet.rollback_now(request).await }).await
    }

    async fn kill(&self, sandbox: SandboxId) -> Result<()> {
        self.operate(sandbox.clone(), |fleet| async move { fleet.kill_now(&sandbox).await }).await
    }

    async fn sandbox(&self, sandbox: SandboxId) -> Result<SandboxStatus> {
        Ok(self.placed(&sandbox)?.status)
    }

    async fn sandboxes(&self) -> Result<Vec<SandboxStatus>> {
        Ok(self.books().sandboxes.values().map(|placed| placed.status.clone()).collect())
    }

    async fn usage(&self, sandbox: SandboxId) -> Result<Vec<Usage>> {
        let Some(home) = self.placed(&sandbox)?.home else { return Ok(Vec::new()) };
        Ok(home.try_call(&Call::Usage(sandbox)).await?)
    }

    fn deaths(&self) -> broadcast::Receiver<SandboxStatus> {
        self.0.deaths.subscribe()
    }

    async fn snapshot(&self, snapshot: SnapshotId) -> Result<SnapshotInfo> {
        Ok(self.stored(&snapshot)?.info.clone())
    }

    async fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        Ok(self.books().snapshots.values().map(|stored| stored.info.clone()).collect())
    }

    async fn delete_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        self.detach(|fleet| async move { fleet.delete_now(snapshot).await }).await
    }

    async fn publish(&self, request: Publish) -> Result<u64> {
        let (stored, snapshot) = (self.stored(&request.snapshot)?, request.snapshot.clone());
        let published = self.share(&stored).await?;
        self.keep_for_good(&published).await?;
        let call = Call::Publish { request, published: Some(published) };
        Ok(self.ask_any(Want { snapshot: Some(&snapshot), image: &stored.image, ..Want::default() }, &call).await?.0)
    }

    async fn unpublish(&self, publication: Publication) -> Result<()> {
        self.ask_any::<()>(Want::default(), &Call::Unpublish(publication)).await.map(drop)
    }

    async fn fetch_published(&self, publication: Publication, snapshot: SnapshotId) -> Result<Option<String>> {
        self.detach(|fleet| async move { fleet.fetch_now(publication, snapshot).await }).await
    }

    /// Each node looks after its own disk.
    async fn shortfall(&self) -> Result<u64> {
        Ok(0)
    }

    async fn make_room(&self) -> Result<()> {
        Ok(())
    }

    async fn create_volume(&self, volume: VolumeId) -> Result<()> {
        self.detach(|fleet| async move { fleet.add_volume(volume).await }).await
    }

    async fn delete_volume(&self, volume: VolumeId) -> Result<()> {
        self.detach(|fleet| async move { fleet.remove_volume(volume).await }).await
    }

    async fn volume_content(&self, volume: VolumeId, request: Request<Body>) -> Result<Response<Body>> {
        let member = self.node_of(&volume)?;
        Ok(member.until_lost(member.remote().relay("volume", volume.as_str(), request)).await?)
    }

    async fn envd(&self, sandbox: SandboxId, request: Request<Body>) -> Result<Response<Body>> {
        let home = self.home(&sandbox)?;
        Ok(home.until_lost(home.remote().relay("envd", sandbox.as_str(), request)).await?)
    }

    async fn dial(&self, sandbox: SandboxId, port: u16) -> Result<Connection> {
        let home = self.home(&sandbox)?;
        Ok(home.until_lost(home.remote().dial(&sandbox, port)).await?)
    }
}
