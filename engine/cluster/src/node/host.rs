//! What the node role needs of the host that it serves. The benchmark of a large cluster has hosts with no guests.

use aenv_image::Bucket;
use aenv_model::{Platform, Result};
use aenv_node::{Exported, LocalNode};
use aenv_node_api::{Kill, Node, SnapshotId};
use async_trait::async_trait;
use serde_json::{Value, to_value};

use crate::protocol::Transfer;

#[async_trait]
pub trait Host: Node {
    fn platform(&self) -> Option<Platform>;
    fn memory_mib(&self) -> u64;
    fn shared_volumes(&self) -> Option<String>;
    fn bucket(&self) -> Option<Bucket>;
    async fn load(&self, snapshot: SnapshotId, published: Exported) -> Result<()>;
    async fn transfer(&self, transfer: Transfer) -> Result<Value>;
}

#[async_trait]
impl Host for LocalNode {
    fn platform(&self) -> Option<Platform> {
        Some(LocalNode::platform(self).clone())
    }

    fn memory_mib(&self) -> u64 {
        nix::sys::sysinfo::sysinfo().map_or(0, |host| host.ram_total() >> 20)
    }

    fn shared_volumes(&self) -> Option<String> {
        LocalNode::shared_volumes(self)
    }

    fn bucket(&self) -> Option<Bucket> {
        LocalNode::bucket(self).cloned()
    }

    async fn load(&self, snapshot: SnapshotId, published: Exported) -> Result<()> {
        self.import_snapshot(snapshot, published).await
    }

    async fn transfer(&self, transfer: Transfer) -> Result<Value> {
        Ok(match transfer {
            Transfer::CapturePaused { request, paused } => {
                to_value(self.capture_paused(request, paused).await?)
            }
            Transfer::Assemble { request, files } => {
                to_value(self.assemble_exported(request, files).await?)
            }
            Transfer::ExportSnapshot(snapshot) => to_value(self.export_snapshot(snapshot).await?),
            Transfer::ExportPaused(sandbox) => to_value(self.export_paused(sandbox).await?),
            Transfer::ReleaseHolds => to_value(self.release_holds().await?),
            Transfer::CreateSharedVolume(volume) => {
                to_value(self.create_shared_volume(volume).await?)
            }
            Transfer::ImportPaused { sandbox, paused } => {
                let _ = self.call(Kill(sandbox.clone()).into()).await;
                to_value(self.import_paused(sandbox, paused).await?)
            }
        }?)
    }
}
