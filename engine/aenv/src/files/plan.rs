//! `plan`

use std::process::ExitCode;

use aenv_dsl::Kind;
use aenv_graph::wire::{Action, Change, Options};
use anyhow::Result;
use clap::Args;

use super::{FileArgs, connect, locate, prepare};
use crate::output::{self, Colour, out};
use crate::settings::Settings;

/// What `plan` and `apply` share, so that a plan can be made of any apply.
#[derive(Args)]
pub struct Choices {
    /// Only this name, or what this pattern matches, and what it depends on
    #[arg(long = "target", value_name = "NAME")]
    targets: Vec<String>,
    /// Run this name again, or what this pattern matches, although nothing changed
    #[arg(long, value_name = "NAME")]
    rerun: Vec<String>,
    /// Rebuild on the newest images and Debian packages
    #[arg(long)]
    refresh: bool,
    /// Take over names that belong to another file
    #[arg(long)]
    adopt: bool,
    /// Remove what the file no longer declares
    #[arg(long)]
    prune: bool,
    /// With --prune, remove volumes too, and their files
    #[arg(long, requires = "prune")]
    delete_volumes: bool,
}

impl Choices {
    pub fn into_options(self) -> Options {
        let Self {
            targets,
            rerun,
            refresh,
            adopt,
            prune,
            delete_volumes,
        } = self;
        Options {
            targets,
            rerun,
            refresh,
            adopt,
            prune,
            delete_volumes,
            ..Options::default()
        }
    }
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    choices: Choices,
    /// Print the changes as JSON
    #[arg(long)]
    json: bool,
}

impl Plan {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let (spec, loaded) = self.file.load()?;
        let api = connect(settings, &spec).await?;
        let options = self.choices.into_options();
        let plan = async {
            api.post(
                "/aenv/v1/plan",
                &[],
                &prepare(spec, options.clone()).await?.request,
            )
            .await
        };
        let changes: Vec<Change> = plan.await.map_err(|error| locate(error, &loaded))?;
        if self.json {
            output::json(&changes)?;
            return Ok(ExitCode::SUCCESS);
        }
        print_changes(&changes);
        let count = |action| {
            changes
                .iter()
                .filter(|change| change.action == action)
                .count()
        };
        let [create, update, keep, remove] =
            [Action::Create, Action::Update, Action::Keep, Action::Remove].map(count);
        if create + update + remove == 0 {
            out!("No changes: {keep} up to date.");
        } else {
            out!(
                "Plan: {create} to create, {update} to update, {remove} to remove, {keep} to keep."
            );
        }
        if remove > 0 && !options.prune {
            out!("Only `apply --prune` removes anything.");
        }
        if !options.delete_volumes
            && changes
                .iter()
                .any(|it| it.action == Action::Remove && it.kind == Kind::Volume)
        {
            out!("A volume also needs `--delete-volumes`.");
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn print_changes(changes: &[Change]) {
    let has_colour = output::has_colour(&std::io::stdout());
    let width = changes
        .iter()
        .map(|change| change.name.len())
        .max()
        .unwrap_or(0)
        .min(40);
    let mut text = String::new();
    for Change {
        kind,
        name,
        action,
        reason,
    } in changes
    {
        let (sign, colour) = match action {
            Action::Create => ('+', Colour::Green),
            Action::Update => ('~', Colour::Yellow),
            Action::Remove => ('-', Colour::Red),
            Action::Keep => ('=', Colour::Dim),
        };
        let action = colour.paint(&format!("{sign} {action:6}"), has_colour);
        text += &format!(
            "{action}  {kind:8}  {:width$}  {}\n",
            output::plain(name),
            output::plain(reason)
        );
    }
    output::write(text.as_bytes());
}
