//! A volume is a folder on a node. All are on the same one, so that a sandbox can mount any of them together.

use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{CreateVolume, DeleteVolume, VolumeId};

use super::Shared;
use super::choice::Tries;
use super::member::Member;
use crate::placement::Want;
use crate::remote::Failure;

#[derive(Clone)]
pub struct Volumes {
    pub shared: Arc<Shared>,
}

impl Volumes {
    pub async fn load(&self) -> Result<()> {
        let query = sqlx::query_as("SELECT id, node FROM cluster_volumes");
        let rows: Vec<(String, String)> = query.fetch_all(self.shared.database()).await?;
        self.shared.state().volumes = rows
            .into_iter()
            .map(|(id, node)| Ok((id.parse()?, node)))
            .collect::<Result<_>>()?;
        Ok(())
    }

    pub fn node_of(&self, volume: &VolumeId) -> Result<Arc<Member>> {
        let state = self.shared.state();
        let unknown = || Error::new(ErrorKind::NotFound, format!("there is no volume {volume}"));
        state.member(state.volumes.get(volume).ok_or_else(unknown)?)
    }

    pub async fn create(&self, volume: VolumeId) -> Result<()> {
        let want = Want {
            only: self.shared.state().volumes_node(true)?,
            ..Want::default()
        };
        let member = self.shared.reserve(want, &Tries::default())?.member.clone();
        member.ask(CreateVolume(volume.clone())).await?;
        const SAVE: &str = "INSERT INTO cluster_volumes VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.shared
            .write(|| sqlx::query(SAVE).bind(volume.as_str()).bind(&member.name))
            .await?;
        self.shared
            .state()
            .volumes
            .insert(volume, member.name.clone());
        Ok(())
    }

    /// The files of a lost node's volume stay on its disk.
    pub async fn delete(&self, volume: VolumeId) -> Result<()> {
        if let Ok(member) = self.node_of(&volume) {
            match member.ask(DeleteVolume(volume.clone())).await {
                Ok(())
                | Err(
                    Failure::Lost(_)
                    | Failure::Refused(Error {
                        kind: ErrorKind::NotFound,
                        ..
                    }),
                ) => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        self.shared
            .write(|| {
                sqlx::query("DELETE FROM cluster_volumes WHERE id = $1").bind(volume.as_str())
            })
            .await?;
        self.shared.state().volumes.remove(&volume);
        Ok(())
    }
}
