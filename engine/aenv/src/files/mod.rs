//! The verbs that take a `.aenv.kdl` file.

mod apply;
mod check;
mod checkout;
mod destroy;
mod dev;
mod graph;
mod overall;
mod plan;
mod progress;
mod results;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;

use aenv_dsl::{Diagnostics, Loaded, Spec};
use aenv_graph::client::Prepared;
use aenv_graph::wire::Options;
use anyhow::{Context, Result, bail};
use clap::Args;

pub use self::apply::{Apply, Reporting, apply_until_interrupted};
pub use self::check::{Check, Fmt};
pub use self::destroy::Destroy;
pub use self::dev::Dev;
pub use self::graph::Graph;
pub use self::plan::Plan;
pub use self::results::Results;
use crate::client::{Api, Refusal};
use crate::settings::Settings;
use crate::{arguments, output};

#[derive(Args)]
pub struct Vars {
    /// Set one of the file's variables
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = arguments::pair)]
    vars: Vec<(String, String)>,
}

impl Vars {
    fn to_map(&self) -> BTreeMap<String, String> {
        self.vars.iter().cloned().collect()
    }
}

#[derive(Args)]
pub struct FileArgs {
    /// The file [default: the only *.aenv.kdl here]
    file: Option<PathBuf>,
    #[command(flatten)]
    vars: Vars,
}

impl FileArgs {
    fn path(&self) -> Result<PathBuf> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        match &files_here()?[..] {
            [only] => Ok(only.clone()),
            several => bail!("there are {} .aenv.kdl files here: name one", several.len()),
        }
    }

    /// Prints any warnings.
    fn load(&self) -> Result<(Spec, Loaded)> {
        let loaded = aenv_dsl::load(&self.path()?, &self.vars.to_map());
        let Some(spec) = loaded.spec.clone() else {
            return Err(loaded.diagnostics.into());
        };
        output::diagnostics(&loaded.diagnostics);
        Ok((spec, loaded))
    }
}

/// At least one.
fn files_here() -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(".").context("cannot list the working directory")?;
    let names = entries
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let mut files: Vec<PathBuf> = names
        .filter(|name| name.ends_with(".aenv.kdl"))
        .map(PathBuf::from)
        .collect();
    if files.is_empty() {
        bail!("there is no .aenv.kdl file here: name one");
    }
    files.sort();
    Ok(files)
}

/// The file's own project wins over `--project`.
async fn connect(settings: &Settings, spec: &Spec) -> Result<Api> {
    let api = Api::connect_hiding(settings, &Vec::from_iter(spec.secrets())).await?;
    Ok(spec.project.as_ref().map_or_else(
        || api.clone(),
        |project| api.in_project(Some(&project.name)),
    ))
}

pub async fn prepare(spec: Spec, options: Options) -> Result<Prepared> {
    let prepare = move || {
        let checkout = if options.unowned {
            None
        } else {
            checkout::of(&spec.file)
        };
        let mut prepared = aenv_graph::client::prepare(spec, options)?;
        prepared.request.checkout = checkout;
        Ok(prepared)
    };
    tokio::task::spawn_blocking(prepare).await?
}

/// Turns an error that has a place into one that shows the text there.
fn locate(error: anyhow::Error, loaded: &Loaded) -> anyhow::Error {
    let refused = error
        .downcast_ref::<Refusal>()
        .and_then(|refusal| refusal.place);
    match refused.or_else(|| error.downcast_ref::<aenv_model::Error>()?.place) {
        Some(place) => {
            Diagnostics::from(loaded.error_at(place, output::plain(&error.to_string()), "")).into()
        }
        None => error,
    }
}
