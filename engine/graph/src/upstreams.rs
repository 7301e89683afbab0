//! The secrets of a file's upstreams, which the server keeps for as long as the file is applied.

use std::collections::BTreeMap;

use aenv_control::SecretUse;
use aenv_model::Project;

use crate::graph::Intent;
use crate::{Error, Graph, Result};

impl Graph {
    /// One that the caller has not set stays as it was.
    pub(crate) async fn store_secrets(&self, project: &Project, intent: &Intent) -> Result<()> {
        let control = self.control();
        let mut secrets = BTreeMap::new();
        for recipe in intent.plan.dag.node_weights().map(|it| &it.recipe) {
            for purpose in recipe.settings.upstreams.iter().flat_map(SecretUse::all_of) {
                let value = intent
                    .secrets
                    .0
                    .get(&purpose.name)
                    .map(|it| it.trim().to_owned());
                let value = value.filter(|it| !it.is_empty());
                if value.is_none() && !control.projects.has_secret(project, &purpose) {
                    let message = format!(
                        "the secret {} is not set: export it, and apply again",
                        purpose.name
                    );
                    return Err(Error::invalid(message).at(recipe.place));
                }
                secrets.insert(purpose, value);
            }
        }
        if secrets.is_empty() {
            return Ok(());
        }
        let file = intent.file.clone().unwrap_or_default();
        let has_changed = control
            .projects
            .keep_secrets(project, file, intent.former.clone(), secrets)
            .await?;
        if has_changed {
            control.sandboxes.refresh_upstreams(project).await;
        }
        Ok(())
    }

    pub(crate) async fn forget_secrets(&self, project: &Project, file: &str) -> Result<()> {
        let control = self.control();
        if control
            .projects
            .forget_secrets(project, file.to_owned())
            .await?
        {
            control.sandboxes.refresh_upstreams(project).await;
        }
        Ok(())
    }
}
