//! A project's own registry logins. A password goes to its registry, and is never shown again.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::Credentials;

use super::{Projects, check_is_owner};
use crate::{Error, Result};

const DOCKER_HUB: &str = "docker.io";
const MOST_LOGINS: usize = 100;
/// Room for a service account's key file.
const LONGEST_LOGIN: usize = 16 << 10;

type ByRegistry = BTreeMap<String, Credentials>;

impl Projects {
    pub(super) fn login_for(&self, owner: &Project, reference: &str) -> Option<Credentials> {
        let first = reference.split_once('/').map(|(first, _)| first);
        let registry = first.filter(|first| first.contains(['.', ':']) || *first == "localhost");
        self.logins_of(owner)
            .remove(&registry_name(registry.unwrap_or(DOCKER_HUB)).ok()?)
    }

    fn logins_of(&self, owner: &Project) -> ByRegistry {
        self.logins.read().get(owner).cloned().unwrap_or_default()
    }

    /// The user's name at each registry.
    pub fn logins(&self, project: &Project) -> BTreeMap<String, String> {
        let logins = self.logins_of(&project.owner());
        logins
            .into_iter()
            .map(|(registry, login)| (registry, login.username))
            .collect()
    }

    /// Replaces any login that the project has for the registry.
    pub async fn log_in(
        self: &Arc<Self>,
        project: &Project,
        registry: &str,
        login: Credentials,
    ) -> Result<()> {
        let registry = registry_name(registry)?;
        let Credentials { username, password } = &login;
        if username.is_empty()
            || password.is_empty()
            || username.len() + password.len() > LONGEST_LOGIN
        {
            return Err(Error::invalid(
                "a login needs a user's name and a password, of at most 16 KiB together",
            ));
        }
        self.change_logins(project, move |logins| {
            logins.insert(registry, login);
            if logins.len() > MOST_LOGINS {
                return Err(Error::invalid(format!(
                    "a project may have {MOST_LOGINS} logins: log out of one first"
                )));
            }
            Ok(())
        })
        .await
    }

    pub async fn log_out(self: &Arc<Self>, project: &Project, registry: &str) -> Result<()> {
        let registry = registry_name(registry)?;
        self.change_logins(project, move |logins| match logins.remove(&registry) {
            Some(_) => Ok(()),
            None => Err(Error::not_found(format!(
                "the project has no login for {registry}"
            ))),
        })
        .await
    }

    async fn change_logins(
        self: &Arc<Self>,
        project: &Project,
        change: impl FnOnce(&mut ByRegistry) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        const SAVE: &str = "INSERT INTO registry_logins VALUES ($1, $2) ON CONFLICT (project) DO UPDATE SET record = $2";
        check_is_owner(project, "logins")?;
        let this = self.clone();
        let owner = project.clone();
        let save = async move {
            let _writing = this.writing.lock().await;
            let mut logins = this.logins_of(&owner);
            change(&mut logins)?;
            this.catalog.save(SAVE, owner.as_str(), &logins).await?;
            this.logins.write().insert(owner, logins);
            this.catalog.sync().await
        };
        self.tasks.finish(save).await
    }
}

/// `host[:port]`, in the one spelling that logins are kept under.
fn registry_name(text: &str) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte);
    if !(1..=260).contains(&text.len()) || !text.bytes().all(is_allowed) {
        return Err(Error::invalid(format!(
            "{text:.100} is not a registry: give its host, such as ghcr.io"
        )));
    }
    Ok(match text.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        name => name.to_owned(),
    })
}
