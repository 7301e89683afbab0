//! Grants: what the administrator lets a project's keys do. A project has none until it is given them.
//!
//! They are checked when a key declares something, and again whenever that is used, so a revocation holds for what
//! was declared before it. What the administrator's own key declares rests on no grant.

use std::sync::Arc;

use aenv_model::{Authority, Grants, Project};
use aenv_node_api::{ImageSource, Tenant};

use super::{Projects, check_is_owner};
use crate::{Error, ErrorKind, Result};

impl Projects {
    pub fn grants(&self, project: &Project) -> Grants {
        self.grants
            .read()
            .get(&project.owner())
            .cloned()
            .unwrap_or_default()
    }

    pub async fn grant(self: &Arc<Self>, project: &Project, more: Grants) -> Result<()> {
        more.check()?;
        let this = self.clone();
        let project = project.clone();
        self.tasks
            .finish(async move {
                this.change_grants(&project, |grants| Ok(grants.with(&more)))
                    .await
            })
            .await
    }

    /// Refuses unless the project has all of `needs`.
    pub fn check_grants(&self, project: &Project, needs: &Grants) -> Result<()> {
        let missing = self.missing_grants(project, needs);
        if missing.is_empty() {
            return Ok(());
        }
        let owner = project.owner();
        let message = format!(
            "this needs a grant that project {owner:?} lacks: the administrator can give it with `aenv project grant \
             --project {owner} {missing}`"
        );
        Err(Error::new(ErrorKind::Forbidden, message))
    }

    /// A source as the node is to fetch it: with the project's login, and within its grants if its key named it.
    pub fn image_source(
        &self,
        project: &Project,
        authority: Authority,
        mut source: ImageSource,
    ) -> Result<ImageSource> {
        let owner = project.owner();
        if let ImageSource::Registry {
            reference,
            credentials: credentials @ None,
        } = &mut source
        {
            *credentials = self.login_for(&owner, reference);
        }
        if authority.is_admin() {
            return Ok(source);
        }
        self.check_disk_share(project)?;
        let dockerfiles = matches!(source, ImageSource::Dockerfile { .. });
        self.check_grants(
            project,
            &Grants {
                dockerfiles,
                ..Grants::default()
            },
        )?;
        Ok(ImageSource::ForTenant {
            tenant: self.tenant(project),
            source: Box::new(source),
        })
    }

    pub(super) fn tenant(&self, project: &Project) -> Tenant {
        let grants = self.effective_grants(project);
        Tenant {
            name: project.owner().to_string(),
            host_logins: grants.server_logins,
            host_ports: grants.host_ports,
            private_ranges: grants.private_ranges.into_iter().collect(),
        }
    }

    pub(crate) fn missing_grants(&self, project: &Project, needs: &Grants) -> Grants {
        if needs.is_empty() {
            Grants::default()
        } else {
            needs.beyond(&self.effective_grants(project))
        }
    }

    fn effective_grants(&self, project: &Project) -> Grants {
        self.grants(project).with(&self.common_grants)
    }

    pub(crate) async fn change_grants(
        &self,
        owner: &Project,
        change: impl FnOnce(Grants) -> Result<Grants>,
    ) -> Result<()> {
        const SAVE: &str =
            "INSERT INTO grants VALUES ($1, $2) ON CONFLICT (project) DO UPDATE SET record = $2";
        check_is_owner(owner, "grants")?;
        let _writing = self.writing.lock().await;
        let grants = change(self.grants(owner))?;
        self.catalog.save(SAVE, owner.as_str(), &grants).await?;
        self.grants.write().insert(owner.clone(), grants);
        self.catalog.sync().await
    }
}
