//! A volume is a folder on the filesystem that all nodes share, if there is one.
//!
//! Otherwise it is in a node's home. All such are on the same node, so that a sandbox can mount any of them together.

use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{CreateVolume, DeleteVolume, ListEmptyVolumes, VolumeId};
use rand::seq::IteratorRandom;

use super::Shared;
use super::choice::Tries;
use super::member::Member;
use super::state::FleetState;
use crate::placement::Want;
use crate::protocol::Transfer;
use crate::remote::Failure;

/// In a row, this and the name of the filesystem stand in place of a node's name, which has no colon.
const SHARED: &str = "shared:";

#[derive(Clone)]
pub struct Volumes {
    pub shared: Arc<Shared>,
}

impl FleetState {
    fn add_volume(&mut self, volume: VolumeId, place: String) {
        match place.strip_prefix(SHARED) {
            Some(filesystem) => {
                self.shared_filesystem = filesystem.to_owned();
                self.shared_volumes.insert(volume);
            }
            None => drop(self.volumes.insert(volume, place)),
        }
    }

    /// Before the first shared volume the ready nodes must agree, since no other gets sandboxes afterwards.
    fn filesystem_for_new_volume(&self) -> Result<Option<String>> {
        if !self.shared_volumes.is_empty() {
            return Ok(Some(self.shared_filesystem.clone()));
        }
        let mut ready = self.nodes.iter().filter(|it| self.state_of(it) == "ready");
        let Some(first) = ready.next() else {
            return Ok(None);
        };
        match ready.find(|it| it.shared_volumes != first.shared_volumes) {
            None => Ok(first.shared_volumes.clone()),
            Some(other) => Err(Error::conflict(format!(
                "nodes {} and {} do not have the same --volumes-dir: give every node the same folder, or drain those \
                 that lack it",
                first.member.name, other.member.name
            ))),
        }
    }
}

impl Volumes {
    pub async fn load(&self) -> Result<()> {
        let query = sqlx::query_as("SELECT id, node FROM cluster_volumes");
        let rows: Vec<(String, String)> = query.fetch_all(self.shared.database()).await?;
        for (id, place) in rows {
            self.shared.state().add_volume(id.parse()?, place);
        }
        Ok(())
    }

    /// One that has its files.
    pub fn node_of(&self, volume: &VolumeId) -> Result<Arc<Member>> {
        let state = self.shared.state();
        if !state.shared_volumes.contains(volume) {
            let unknown =
                || Error::new(ErrorKind::NotFound, format!("there is no volume {volume}"));
            return state.member(state.volumes.get(volume).ok_or_else(unknown)?);
        }
        let able = state.nodes.iter().filter(|it| {
            it.answers == Some(true)
                && !it.member.lost.is_cancelled()
                && state.sees_shared_volumes(it)
        });
        let absent = || {
            Error::new(
                ErrorKind::Unavailable,
                "no node that has the shared volumes answers: see `aenv node ls`",
            )
        };
        Ok(able
            .choose(&mut rand::rng())
            .ok_or_else(absent)?
            .member
            .clone())
    }

    pub async fn create(&self, volume: VolumeId) -> Result<()> {
        let filesystem = self.shared.state().filesystem_for_new_volume()?;
        let want = Want {
            only: self.shared.state().volumes_node(filesystem.is_none())?,
            ..Want::default()
        };
        let member = self.shared.reserve(want, &Tries::default())?.member.clone();
        let place = match filesystem {
            Some(filesystem) => {
                member
                    .order::<()>(&Transfer::CreateSharedVolume(volume.clone()).into())
                    .await?;
                format!("{SHARED}{filesystem}")
            }
            None => {
                member.ask(CreateVolume(volume.clone())).await?;
                member.name.clone()
            }
        };
        const SAVE: &str = "INSERT INTO cluster_volumes VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.shared
            .write(|| sqlx::query(SAVE).bind(volume.as_str()).bind(&place))
            .await?;
        self.shared.state().add_volume(volume, place);
        Ok(())
    }

    /// The files of a lost node's volume stay on its disk.
    pub async fn delete(&self, volume: VolumeId) -> Result<()> {
        let is_shared = self.shared.state().shared_volumes.contains(&volume);
        match self.node_of(&volume) {
            Ok(member) => match member.ask(DeleteVolume(volume.clone())).await {
                Err(Failure::Lost(_)) if !is_shared => {}
                Err(Failure::Refused(error)) if error.kind == ErrorKind::NotFound => {}
                deleted => deleted?,
            },
            Err(error) if is_shared => return Err(error),
            Err(_) => {}
        }
        self.shared
            .write(|| {
                sqlx::query("DELETE FROM cluster_volumes WHERE id = $1").bind(volume.as_str())
            })
            .await?;
        let mut state = self.shared.state();
        state.volumes.remove(&volume);
        state.shared_volumes.remove(&volume);
        Ok(())
    }

    pub async fn list_empty(&self) -> Vec<VolumeId> {
        let listed = self.shared.ask_all(ListEmptyVolumes()).await;
        let once: std::collections::HashSet<_> = listed.into_iter().flatten().collect();
        once.into_iter()
            .filter(|id| self.node_of(id).is_ok())
            .collect()
    }
}
