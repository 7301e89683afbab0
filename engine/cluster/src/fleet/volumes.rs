//! A volume is a folder on a node. All are on the same one, so that a sandbox can mount any of them together.

use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{VolumeId};

use super::launch::Tries;
use super::{Fleet, Member, catalog};
use crate::placement::{NodeIndex, Want};
use crate::protocol::Call;
use crate::remote::Failure;

impl Fleet {
    pub(super) async fn load_volumes(&self) -> Result<()> {
        let query = sqlx::query_as("SELECT id, node FROM cluster_volumes");
        let rows: Vec<(String, String)> = query.fetch_all(self.database()).await.map_err(catalog)?;
        self.books().volumes = rows.into_iter().map(|(id, node)| Ok((id.parse()?, node))).collect::<Result<_>>()?;
        Ok(())
    }

    /// The only node that will do, if volumes are needed and there are any.
    pub(super) fn volumes_node(&self, is_needed: bool) -> Result<Option<NodeIndex>> {
        let books = self.books();
        let name = books.volumes.values().next().filter(|_| is_needed);
        name.map(|name| books.member(name).map(|member| member.index)).transpose()
    }

    pub(super) fn node_of(&self, volume: &VolumeId) -> Result<Arc<Member>> {
        let books = self.books();
        let unknown = || Error::new(ErrorKind::NotFound, format!("there is no volume {volume}"));
        books.member(books.volumes.get(volume).ok_or_else(unknown)?)
    }

    pub(super) async fn add_volume(&self, volume: VolumeId) -> Result<()> {
        let want = Want { only: self.volumes_node(true)?, ..Want::default() };
        let member = self.claim(want, &Tries::default())?.member.clone();
        member.call::<()>(&Call::CreateVolume(volume.clone())).await?;
        const SAVE: &str = "INSERT INTO cluster_volumes VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.write(|| sqlx::query(SAVE).bind(volume.as_str()).bind(&member.name)).await?;
        self.books().volumes.insert(volume, member.name.clone());
        Ok(())
    }

    /// The files of a lost node's volume stay on its disk.
    pub(super) async fn remove_volume(&self, volume: VolumeId) -> Result<()> {
        if let Ok(member) = self.node_of(&volume) {
            match member.call::<()>(&Call::DeleteVolume(volume.clone())).await {
                Ok(()) | Err(Failure::Lost(_) | Failure::Refused(Error { kind: ErrorKind::NotFound, .. })) => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        self.write(|| sqlx::query("DELETE FROM cluster_volumes WHERE id = $1").bind(volume.as_str())).await?;
        self.books().volumes.remove(&volume);
        Ok(())
    }
}
