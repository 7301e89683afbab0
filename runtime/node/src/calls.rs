//! The [`Node`] trait, over the operations in the other modules.

use std::sync::Arc;

use aenv_model::Result;
use aenv_node_api::*;
use aenv_wire::route::header;
use async_trait::async_trait;
use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use crate::assemble::assemble;
use crate::error::for_caller;
use crate::{LocalNode, Shared, bucket, published, sampling, verify};

impl LocalNode {
    /// Runs an operation to its end whether or not the caller waits, and then removes what it left unheld.
    pub(crate) async fn run<T, F>(&self, operation: impl FnOnce(Arc<Shared>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        let snapshots = self.0.snapshots.clone();
        let operation = operation(self.0.clone());
        let task = async move {
            let outcome = operation.await;
            snapshots.storage.collect().await;
            outcome
        };
        let outcome = self.0.guests.operations.spawn(task.in_current_span()).await;
        outcome?.map_err(for_caller)
    }

    async fn dispatch(&self, call: Call) -> Result<Answer> {
        match call {
            // These change nothing that has to be finished, and end with their caller.
            Call::GetSandbox(_)
            | Call::ListSandboxes(_)
            | Call::Measure(_)
            | Call::ResolveImage(_)
            | Call::GetSnapshot(_)
            | Call::ListSnapshots(_)
            | Call::Shortfall(_)
            | Call::GetDiskSpace(_)
            | Call::MeasureDisk(_)
            | Call::Verify(_) => Box::pin(self.0.answer(call)).await.map_err(for_caller),
            Call::Resume(_) => self.answer_first(call).await,
            _ => {
                self.run(|node| Box::pin(async move { node.answer(call).await }))
                    .await
            }
        }
    }

    /// As [`Self::run`], but it answers before the removal. Deleting a pause's memory takes as long as its resume.
    async fn answer_first(&self, call: Call) -> Result<Answer> {
        let node = self.0.clone();
        let (answer, answered) = oneshot::channel();
        let task = async move {
            let _ = answer.send(node.answer(call).await);
            node.snapshots.storage.collect().await;
        };
        self.0.guests.operations.spawn(task.in_current_span());
        answered
            .await
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(for_caller)
    }
}

impl Shared {
    async fn answer(&self, call: Call) -> anyhow::Result<Answer> {
        let Self {
            guests, snapshots, ..
        } = self;
        Ok(match call {
            Call::Start(request) => Answer::Start(guests.start(request).await?),
            Call::Configure(request) => Answer::Configure(guests.configure(request).await?),
            Call::Capture(request) => Answer::Capture(guests.capture(request).await?),
            Call::Pause(request) => Answer::Pause(guests.pause(request).await?),
            Call::Resume(request) => Answer::Resume(guests.resume(request).await?),
            Call::Rollback(Rollback(request)) => Answer::Rollback(guests.rollback(request).await?),
            Call::Kill(Kill(id)) => Answer::Kill(guests.kill(&id).await?),
            Call::GetSandbox(GetSandbox(id)) => {
                Answer::GetSandbox(guests.table.find(&id)?.current_status())
            }
            Call::ListSandboxes(_) => Answer::ListSandboxes(
                guests
                    .table
                    .all()
                    .iter()
                    .map(|sandbox| sandbox.status())
                    .collect(),
            ),
            Call::Measure(Measure(id)) => Answer::Measure(sampling::measure(guests, &id).await?),
            Call::ResolveImage(ResolveImage(source)) => {
                Answer::ResolveImage(snapshots.images.resolve(&source).await?)
            }
            Call::Assemble(request) => {
                let files = request.services().map(|it| snapshots.find(&it.files));
                let files = files.collect::<anyhow::Result<_>>()?;
                Answer::Assemble(assemble(snapshots, request, files).await?)
            }
            Call::GetSnapshot(GetSnapshot(id)) => {
                Answer::GetSnapshot(snapshots.find(&id)?.info(id))
            }
            Call::ListSnapshots(_) => Answer::ListSnapshots(
                snapshots
                    .all()
                    .into_iter()
                    .map(|(id, snapshot)| snapshot.info(id))
                    .collect(),
            ),
            Call::DeleteSnapshot(DeleteSnapshot(id)) => {
                Answer::DeleteSnapshot(snapshots.delete(&id).await?)
            }
            Call::Publish(request) => {
                Answer::Publish(published::publish(snapshots, request).await?)
            }
            Call::Unpublish(Unpublish(name)) => {
                Answer::Unpublish(published::unpublish(snapshots, name).await?)
            }
            Call::FetchPublished(request) => {
                Answer::FetchPublished(published::fetch(snapshots, request).await?)
            }
            Call::CreateVolume(CreateVolume(id)) => {
                Answer::CreateVolume(guests.volumes.own.create(&id).await?)
            }
            Call::DeleteVolume(DeleteVolume(id)) => {
                Answer::DeleteVolume(guests.volumes.delete(&id).await?)
            }
            Call::ListEmptyVolumes(_) => {
                Answer::ListEmptyVolumes(guests.volumes.list_empty().await?)
            }
            Call::GetDiskSpace(_) => Answer::GetDiskSpace(vec![self.disk_space().await?]),
            Call::MeasureDisk(request) => Answer::MeasureDisk(self.measure_disk(request).await?),
            Call::StopImports(request) => {
                snapshots.imports.stop(request);
                Answer::StopImports(())
            }
            Call::Shortfall(_) => Answer::Shortfall(self.shortfall()?),
            Call::MakeRoom(_) => Answer::MakeRoom(self.make_room().await?),
            Call::CollectBucket(_) => {
                Answer::CollectBucket(bucket::release_and_collect(snapshots).await?)
            }
            Call::Verify(_) => Answer::Verify(verify::verify(guests).await?),
        })
    }
}

#[async_trait]
impl Node for LocalNode {
    fn info(&self) -> &NodeInfo {
        &self.0.info
    }

    async fn call(&self, call: Call) -> Result<Answer> {
        let span = aenv_trace::step("call", call.name());
        self.dispatch(call).instrument(span).await
    }

    fn changes(&self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        self.0.guests.table.listen()
    }

    async fn import_image(
        &self,
        request: ImportImage,
        progress: Progress,
    ) -> Result<ImportedImage> {
        self.run(|node| async move {
            let builder = request.source.builder();
            let builder = builder
                .map(|it| node.guests.begin_use(&it.sandbox))
                .transpose()?;
            let link = builder.as_ref().map(|it| it.0.link_to(None)).transpose()?;
            let engine = link.map(|link| crate::imports::engine_in(link.clone()));
            node.snapshots
                .import(request, engine, progress, &node.stopping)
                .await
        })
        .await
    }

    async fn volume_content(
        &self,
        volume: VolumeId,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        self.0.guests.volumes.content(&volume, request).await
    }
}

impl Health for LocalNode {
    fn memory_shortages(&self) -> Option<mpsc::UnboundedReceiver<oneshot::Sender<bool>>> {
        Some(self.0.guests.evictions.listen())
    }

    fn is_damaged(&self, snapshot: &SnapshotId) -> bool {
        self.0.snapshots.is_damaged(snapshot)
    }
}

#[async_trait]
impl Traffic for LocalNode {
    async fn envd(&self, sandbox: SandboxId, request: Request<Body>) -> Result<Response<Body>> {
        let in_use = self.0.guests.begin_use(&sandbox).map_err(for_caller)?;
        let service = request.headers().get(header::SERVICE);
        let service = service.map(|name| String::from_utf8_lossy(name.as_bytes()));
        let link = in_use.0.link_to(service.as_deref()).map_err(for_caller)?;
        let span = aenv_trace::step("guest", sandbox.as_str());
        let response = link.request(request).instrument(span.clone()).await?;
        // Both last as long as the body, which owns this closure.
        let hold = move |error: axum::Error| {
            let _kept = (&in_use, &span);
            error
        };
        Ok(response.map(|body| Body::new(body.map_err(hold))))
    }

    async fn dial(
        &self,
        sandbox: SandboxId,
        service: Option<&str>,
        port: u16,
    ) -> Result<Connection> {
        let in_use = self.0.guests.begin_use(&sandbox).map_err(for_caller)?;
        let link = in_use.0.link_to(service).map_err(for_caller)?;
        link.dial_port(port).await
    }
}
