//! Grants: what the administrator lets a project's keys do. A project has none until it is given them.
//!
//! They are checked when a key declares something, and again whenever that is used, so a revocation holds for what
//! was declared before it. What the administrator's own key declares rests on no grant.

mod logins;
mod set;

use std::collections::HashMap;

use aenv_node_api::{ImageSource, Tenant};
use ipnet::Ipv4Net;
use parking_lot::RwLock;
use sqlx::AnyPool;

pub(crate) use self::logins::Logins;
pub use self::set::Grants;
use crate::{Control, Error, ErrorKind, Profile, Project, Result, catalog};

pub(crate) struct Granted {
    by_owner: RwLock<HashMap<String, Grants>>,
    /// What the server opens to every sandbox needs no grant.
    open_ranges: Vec<Ipv4Net>,
    writing: tokio::sync::Mutex<()>,
}

impl Granted {
    pub(crate) async fn load(database: &AnyPool, open_ranges: Vec<Ipv4Net>) -> Result<Self> {
        let by_owner = catalog::load(database, "SELECT project, record FROM grants").await?.into_iter().collect();
        Ok(Self { by_owner: RwLock::new(by_owner), open_ranges, writing: Default::default() })
    }
}

impl Control {
    pub fn grants(&self, project: &str) -> Grants {
        self.inner.granted.by_owner.read().get(Project::of(project).owner()).cloned().unwrap_or_default()
    }

    pub async fn grant(&self, project: &str, more: Grants) -> Result<()> {
        more.check()?;
        self.change_grants(project, move |grants| Ok(grants.with(&more))).await
    }

    /// Returns once no running sandbox of the project has what was revoked.
    pub async fn revoke(&self, project: &str, less: Grants) -> Result<()> {
        self.change_grants(project, move |grants| grants.without(&less)).await
    }

    /// Refuses unless the project has all of `needs`.
    pub fn check_grants(&self, project: &str, needs: &Grants) -> Result<()> {
        let missing = self.missing_grants(project, needs);
        if missing.is_empty() {
            return Ok(());
        }
        let owner = Project::of(project).owner();
        let message = format!(
            "this needs a grant that project {owner:?} lacks: the administrator can give it with `aenv project grant \
             --project {owner} {missing}`"
        );
        Err(Error::new(ErrorKind::Forbidden, message))
    }

    /// A source as the node is to fetch it: with the project's login, and within its grants if its key named it.
    pub fn image_source(&self, project: &str, by_project: bool, mut source: ImageSource) -> Result<ImageSource> {
        let owner = Project::of(project).owner();
        if let ImageSource::Registry { reference, credentials: credentials @ None } = &mut source {
            *credentials = self.inner.logins.for_image(owner, reference);
        }
        if !by_project {
            return Ok(source);
        }
        let dockerfiles = matches!(source, ImageSource::Dockerfile { .. });
        self.check_grants(project, &Grants { dockerfiles, ..Grants::default() })?;
        let Grants { host_ports, private_ranges, server_logins, .. } = self.effective_grants(project);
        let private_ranges = private_ranges.into_iter().collect();
        let tenant = Tenant { name: owner.to_owned(), host_logins: server_logins, host_ports, private_ranges };
        Ok(ImageSource::ForTenant { tenant, source: Box::new(source) })
    }

    pub(crate) fn missing_grants(&self, project: &str, needs: &Grants) -> Grants {
        if needs.is_empty() { Grants::default() } else { needs.beyond(&self.effective_grants(project)) }
    }

    /// Whether a sandbox of the profile may run here, for this project.
    pub(crate) fn check_profile(&self, project: &str, profile: &Profile) -> Result<()> {
        self.check_isolation(profile)?;
        self.check_grants(project, &profile.needs)
    }

    fn effective_grants(&self, project: &str) -> Grants {
        let private_ranges = self.inner.granted.open_ranges.iter().copied().collect();
        self.grants(project).with(&Grants { private_ranges, ..Grants::default() })
    }

    async fn change_grants(
        &self,
        project: &str,
        change: impl FnOnce(Grants) -> Result<Grants> + Send + 'static,
    ) -> Result<()> {
        const SAVE: &str = "INSERT INTO grants VALUES ($1, $2) ON CONFLICT (project) DO UPDATE SET record = $2";
        let (this, owner) = (self.clone(), owner_only(project, "grants")?);
        self.detach(async move {
            let granted = &this.inner.granted;
            let _writing = granted.writing.lock().await;
            let grants = change(this.grants(&owner))?;
            catalog::save(this.database(), SAVE, &owner, &grants).await?;
            granted.by_owner.write().insert(owner.clone(), grants);
            this.sync_catalog().await?;
            this.close_ungranted(&owner).await
        })
        .await
    }
}

/// `P.dev` uses what `P` has, and changes none of it.
fn owner_only(project: &str, what: &str) -> Result<String> {
    let parsed = Project::parse(project)?;
    let owner = parsed.owner();
    if parsed.is_dev() {
        return Err(Error::invalid(format!("{project:?} has the {what} of {owner:?}: change them in that project")));
    }
    Ok(owner.to_owned())
}
