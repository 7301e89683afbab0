//! In a cluster an SDK's build is on record while it runs, so that the next scheduler starts it again. Its finished
//! steps are cached, and the client that asks for its status notices only the wait.

use aenv_model::{Authority, Project};
use serde::{Deserialize, Serialize};

use super::{BuildRequest, SdkBuilds};
use crate::Result;
use crate::records::{self, Space};

/// So that a build which brings a scheduler down cannot bring down every standby.
const MOST_STARTS: u32 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Building {
    pub name: String,
    pub authority: Authority,
    pub request: BuildRequest,
    pub starts: u32,
}

impl SdkBuilds {
    pub(super) fn can_be_taken_over(&self) -> bool {
        self.0.0.mirror.is_some()
    }

    pub(crate) async fn take_over(&self) -> Result<()> {
        let names = &self.0.control().names;
        for project in records::projects(self.0.0.catalog.pool()).await? {
            for (id, building) in self
                .0
                .records(&project, Space::Building)
                .list::<Building>("")
                .await?
            {
                self.forget_building(&project, &id).await?;
                if building.starts >= MOST_STARTS {
                    continue;
                }
                // It may have ended, or been deleted, just before its scheduler did.
                if let Ok(build) = names.reopen_build(&project, &building.name, &id).await {
                    let _ = self.begin(project.clone(), build, building).await;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn forget_building(&self, project: &Project, id: &str) -> Result<()> {
        match self.can_be_taken_over() {
            true => {
                self.0
                    .records(project, Space::Building)
                    .delete(&[id.to_owned()])
                    .await
            }
            false => Ok(()),
        }
    }
}
