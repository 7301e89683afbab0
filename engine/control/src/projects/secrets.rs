//! The secrets of upstreams. Each goes only to the URL and the header that it was given for, and is never shown again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aenv_model::{Header, Project, Upstream};
use aenv_node_api::{Route, RouteHeader};
use serde::{Deserialize, Serialize};

use super::Projects;
use crate::{DeclaredUpstream, Error, Result};

const MOST_SECRETS: usize = 1000;
const LONGEST_SECRET: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SecretUse {
    pub name: String,
    url: String,
    header: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Secret {
    purpose: SecretUse,
    value: String,
    /// Those that have declared it.
    files: BTreeSet<String>,
}

impl SecretUse {
    fn of(upstream: &Upstream, header: &Header) -> Option<Self> {
        Some(Self {
            name: header.secret.clone()?,
            url: upstream.url.clone(),
            header: header.name.to_ascii_lowercase(),
        })
    }

    pub fn all_of(upstream: &Upstream) -> impl Iterator<Item = Self> {
        upstream
            .headers
            .iter()
            .filter_map(|header| Self::of(upstream, header))
    }
}

impl Projects {
    fn secret(&self, project: &Project, purpose: &SecretUse) -> Option<String> {
        let secrets = self.secrets.read();
        let found = secrets
            .get(project)?
            .iter()
            .find(|it| it.purpose == *purpose);
        found.map(|it| it.value.clone())
    }

    pub fn has_secret(&self, project: &Project, purpose: &SecretUse) -> bool {
        self.secret(project, purpose).is_some()
    }

    /// As a node needs them.
    pub(crate) fn routes(&self, project: &Project, upstreams: &[DeclaredUpstream]) -> Vec<Route> {
        let route = |DeclaredUpstream {
                         upstream,
                         by_project,
                     }: &DeclaredUpstream| {
            let header = |header: &Header| RouteHeader {
                header: header.clone(),
                secret: SecretUse::of(upstream, header).and_then(|it| self.secret(project, &it)),
            };
            Route {
                name: upstream.name.clone(),
                url: upstream.url.clone(),
                headers: upstream.headers.iter().map(header).collect(),
                tenant: by_project.then(|| self.tenant(project)),
            }
        };
        upstreams.iter().map(route).collect()
    }

    /// One with no value keeps what it has. `former` is the path that the file had. Gives whether anything changed.
    pub async fn keep_secrets(
        self: &Arc<Self>,
        project: &Project,
        file: String,
        former: Option<String>,
        given: BTreeMap<SecretUse, Option<String>>,
    ) -> Result<bool> {
        if given.len() > MOST_SECRETS {
            return Err(too_many());
        }
        self.change_secrets(project, move |secrets| {
            for secret in secrets.iter_mut() {
                let has_moved = former.as_ref().is_some_and(|it| secret.files.remove(it));
                secret.files.extend(has_moved.then(|| file.clone()));
            }
            for (purpose, value) in given {
                value
                    .iter()
                    .try_for_each(|value| check_value(&purpose.name, value))?;
                match (secrets.iter_mut().find(|it| it.purpose == purpose), value) {
                    (Some(secret), value) => {
                        secret.value = value.unwrap_or_else(|| secret.value.clone());
                        secret.files.insert(file.clone());
                    }
                    (None, Some(value)) => secrets.push(Secret {
                        purpose,
                        value,
                        files: [file.clone()].into(),
                    }),
                    (None, None) => {}
                }
            }
            (secrets.len() <= MOST_SECRETS)
                .then_some(())
                .ok_or_else(too_many)
        })
        .await
    }

    /// Gives whether anything changed.
    pub async fn forget_secrets(self: &Arc<Self>, project: &Project, file: String) -> Result<bool> {
        self.change_secrets(project, move |secrets| {
            secrets.retain_mut(|secret| {
                secret.files.remove(&file);
                !secret.files.is_empty()
            });
            Ok(())
        })
        .await
    }

    async fn change_secrets(
        self: &Arc<Self>,
        project: &Project,
        change: impl FnOnce(&mut Vec<Secret>) -> Result<()> + Send + 'static,
    ) -> Result<bool> {
        const SAVE: &str = "INSERT INTO upstream_secrets VALUES ($1, $2) ON CONFLICT (project) DO UPDATE SET record = $2";
        let this = self.clone();
        let project = project.clone();
        let save = async move {
            let _writing = this.writing.lock().await;
            let before = this
                .secrets
                .read()
                .get(&project)
                .cloned()
                .unwrap_or_default();
            let mut secrets = before.clone();
            change(&mut secrets)?;
            if secrets == before {
                return Ok(false);
            }
            this.catalog.save(SAVE, project.as_str(), &secrets).await?;
            this.secrets.write().insert(project, secrets);
            this.catalog.sync().await.map(|()| true)
        };
        self.tasks.finish(save).await
    }
}

fn too_many() -> Error {
    Error::invalid(format!(
        "a project's upstreams may have {MOST_SECRETS} secrets: destroy a file that has some"
    ))
}

fn check_value(name: &str, value: &str) -> Result<()> {
    if value.len() > LONGEST_SECRET || !value.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        let message = format!(
            "the secret {name} goes in a header, so it must be one line of ASCII, of at most 8 KiB"
        );
        return Err(Error::invalid(message));
    }
    Ok(())
}
