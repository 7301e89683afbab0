//! The [`Node`] trait, over the operations in the other modules.

use aenv_model::{Error, Result};
use aenv_node_api::*;
use async_trait::async_trait;
use axum::body::Body;
use http::{Request, Response};
use tokio::sync::mpsc;
use tracing::Instrument;

use super::Fleet;
use crate::placement::Want;

impl Fleet {
    async fn answer(&self, call: Call) -> Result<Answer> {
        let Self {
            shared,
            volumes,
            sandboxes,
            snapshots,
            launcher,
            ..
        } = self;
        Ok(match call {
            Call::Start(request) => Answer::Start(launcher.start(request).await?),
            Call::Configure(request) => Answer::Configure(sandboxes.configure(request).await?),
            Call::Capture(request) => Answer::Capture(snapshots.capture(request).await?),
            Call::Pause(request) => Answer::Pause(sandboxes.pause(request).await?),
            Call::Resume(request) => Answer::Resume(launcher.resume(request).await?),
            Call::Rollback(Rollback(request)) => {
                Answer::Rollback(launcher.rollback(request).await?)
            }
            Call::Kill(Kill(id)) => Answer::Kill(sandboxes.kill(&id).await?),
            Call::GetSandbox(GetSandbox(id)) => Answer::GetSandbox(sandboxes.placed(&id)?.status),
            Call::ListSandboxes(_) => Answer::ListSandboxes(
                shared
                    .state()
                    .sandboxes
                    .values()
                    .map(|it| it.status.clone())
                    .collect(),
            ),
            Call::Measure(Measure(id)) => Answer::Measure(sandboxes.measure(id).await?),
            Call::ResolveImage(request) => {
                Answer::ResolveImage(shared.ask_any(Want::default(), request, None).await?.0)
            }
            Call::Assemble(request) => Answer::Assemble(snapshots.assemble(request).await?),
            Call::GetSnapshot(GetSnapshot(id)) => {
                Answer::GetSnapshot(snapshots.stored(&id)?.info.clone())
            }
            Call::ListSnapshots(_) => Answer::ListSnapshots(
                shared
                    .state()
                    .snapshots
                    .values()
                    .map(|it| it.info.clone())
                    .collect(),
            ),
            Call::DeleteSnapshot(DeleteSnapshot(id)) => {
                Answer::DeleteSnapshot(snapshots.delete(id).await?)
            }
            Call::Publish(request) => Answer::Publish(snapshots.publish(request).await?),
            Call::Unpublish(request) => {
                shared.ask_any(Want::default(), request, None).await?;
                Answer::Unpublish(())
            }
            Call::FetchPublished(request) => {
                Answer::FetchPublished(snapshots.fetch(request).await?)
            }
            Call::CreateVolume(CreateVolume(id)) => Answer::CreateVolume(volumes.create(id).await?),
            Call::DeleteVolume(DeleteVolume(id)) => Answer::DeleteVolume(volumes.delete(id).await?),
            Call::ListEmptyVolumes(_) => Answer::ListEmptyVolumes(volumes.list_empty().await),
            Call::GetDiskSpace(_) => Answer::GetDiskSpace(shared.disk_spaces().await),
            Call::CollectBucket(_) => {
                snapshots.until_copies_are_deleted().await;
                Answer::CollectBucket(super::bucket::collect(shared).await?)
            }
            Call::MeasureDisk(request) => {
                Answer::MeasureDisk(shared.ask_all(request).await.concat())
            }
            Call::StopImports(request) => {
                shared.ask_all(request).await;
                Answer::StopImports(())
            }
            // Each node looks after its own disk.
            Call::Shortfall(_) => Answer::Shortfall(0),
            Call::MakeRoom(_) => Answer::MakeRoom(()),
            Call::Verify(_) => {
                let why = "only a server on one host can be verified: a cluster's nodes check each snapshot before use";
                return Err(Error::invalid(why));
            }
        })
    }
}

#[async_trait]
impl Node for Fleet {
    fn info(&self) -> &NodeInfo {
        &self.shared.info
    }

    async fn call(&self, call: Call) -> Result<Answer> {
        let fleet = self.clone();
        match call {
            // It changes nothing and may take long, so it ends with its caller.
            Call::ResolveImage(_) => fleet.answer(call).await,
            _ => tokio::spawn(async move { fleet.answer(call).await }.in_current_span()).await?,
        }
    }

    fn changes(&self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        self.shared.state().listeners.add()
    }

    async fn import_image(
        &self,
        request: ImportImage,
        progress: Progress,
    ) -> Result<ImportedImage> {
        let snapshots = self.snapshots.clone();
        tokio::spawn(async move { snapshots.import(request, progress).await }).await?
    }

    async fn volume_content(
        &self,
        volume: VolumeId,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let node = self.volumes.node_of(&volume)?;
        Ok(node
            .until_lost(node.remote().relay("volume", volume.as_str(), request))
            .await?)
    }
}

impl Health for Fleet {}

#[async_trait]
impl Traffic for Fleet {
    async fn envd(&self, sandbox: SandboxId, request: Request<Body>) -> Result<Response<Body>> {
        let node = self.sandboxes.node_of(&sandbox)?;
        Ok(node
            .until_lost(node.remote().relay("envd", sandbox.as_str(), request))
            .await?)
    }

    async fn dial(
        &self,
        sandbox: SandboxId,
        service: Option<&str>,
        port: u16,
    ) -> Result<Connection> {
        let node = self.sandboxes.node_of(&sandbox)?;
        Ok(node
            .until_lost(node.remote().dial(&sandbox, service, port))
            .await?)
    }
}
