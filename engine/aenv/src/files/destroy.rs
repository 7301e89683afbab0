//! `destroy`

use std::process::ExitCode;

use aenv_graph::wire::{self, Action, Change};
use anyhow::Result;
use clap::Args;

use super::{FileArgs, checkout, dev, plan};
use crate::client::Api;
use crate::output::{self, note};
use crate::settings::Settings;

#[derive(Args)]
pub struct Destroy {
    #[command(flatten)]
    file: FileArgs,
    /// Remove the file's volumes too, and their files
    #[arg(long)]
    delete_volumes: bool,
    /// Remove what `aenv dev` built for the file instead
    #[arg(long)]
    dev: bool,
    /// Print the changes as JSON
    #[arg(long)]
    json: bool,
}

impl Destroy {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        // The server knows what the file owns, so a file that is broken or gone can still be destroyed.
        let path = self.file.path()?;
        let loaded = aenv_dsl::load(&path, &self.file.vars.to_map());
        if loaded.may_hide_project() && settings.project.is_none() {
            output::diagnostics(&loaded.diagnostics);
            anyhow::bail!(
                "cannot tell the file's project: fix the file, or name the project with --project"
            );
        }
        let declared = loaded.project;
        let api = Api::connect(settings).await?;
        let project = if self.dev {
            Some(dev::project(&api, declared.as_deref()).await?)
        } else {
            declared
        };
        let api = project
            .as_deref()
            .map_or_else(|| api.clone(), |project| api.in_project(Some(project)));
        let file = loaded.file.to_string_lossy().into_owned();
        let request = wire::Destroy {
            file,
            checkout: checkout::of(&loaded.file),
            project,
            delete_volumes: self.delete_volumes,
        };
        let changes: Vec<Change> = api.post("/aenv/v1/destroy", &[], &request).await?;
        if changes.is_empty() && !path.exists() {
            anyhow::bail!(
                "{} does not exist, and owns nothing on the server",
                path.display()
            );
        }
        if self.json {
            output::json(&changes)?;
        } else {
            plan::print_changes(&changes);
        }
        match changes
            .iter()
            .filter(|change| change.action == Action::Remove)
            .count()
        {
            0 => note!("Nothing to destroy."),
            removed => note!("Destroyed {}.", output::count(removed, "node")),
        }
        Ok(ExitCode::SUCCESS)
    }
}
