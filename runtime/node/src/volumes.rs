//! The volumes that a node can mount: its home's, and its cluster's shared ones.

use aenv_backend::VolumeMount;
use aenv_model::{Error, Mount, Result};
use aenv_node_api::VolumeId;
use aenv_volume::{SharedVolumes, Volumes};
use axum::body::Body;
use http::{Request, Response};

pub struct AllVolumes {
    pub own: Volumes,
    pub shared: Option<SharedVolumes>,
}

impl AllVolumes {
    pub fn mount(&self, Mount { volume, path }: &Mount<VolumeId>) -> Result<VolumeMount> {
        let shared = self.shared.as_ref();
        let found = shared.and_then(|it| Some((it.path(volume)?, it.is_shifted())));
        let (directory, is_shifted) = match found {
            Some(found) => found,
            None => (self.own.path(volume)?, false),
        };
        Ok(VolumeMount {
            volume: volume.clone(),
            directory,
            path: path.clone(),
            is_share: false,
            is_shifted,
        })
    }

    pub async fn create_shared(&self, volume: &VolumeId) -> Result<()> {
        let lacking = || Error::internal("the node was started without --volumes-dir");
        self.shared
            .as_ref()
            .ok_or_else(lacking)?
            .create(volume)
            .await
    }

    pub async fn delete(&self, volume: &VolumeId) -> Result<()> {
        match self.sharing(volume) {
            Some(shared) => shared.delete(volume).await,
            None => self.own.delete(volume).await,
        }
    }

    pub async fn list_empty(&self) -> Result<Vec<VolumeId>> {
        let mut empty = self.own.list_empty().await?;
        if let Some(shared) = &self.shared {
            empty.extend(shared.list_empty().await?);
        }
        Ok(empty)
    }

    pub async fn content(
        &self,
        volume: &VolumeId,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        match self.sharing(volume) {
            Some(shared) => shared.content(volume, request).await,
            None => self.own.content(volume, request).await,
        }
    }

    fn sharing(&self, volume: &VolumeId) -> Option<&SharedVolumes> {
        self.shared.as_ref().filter(|it| it.path(volume).is_some())
    }
}
