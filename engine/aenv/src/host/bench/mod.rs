//! `bench`: times a private server beside its baselines, in turns, so that both see the same machine.
//!
//! Every stopwatch runs from the request until a command has succeeded in the last child.

mod bare;
mod peers;
mod report;
mod subject;
mod suites;
mod templates;
mod timing;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;

use self::subject::Subject;
use self::suites::{Options, Suite};
use super::require_root;
use crate::interrupt::{self, Interrupts};
use crate::server::Shutdown;
use crate::settings::Settings;

#[derive(Args)]
pub struct Bench {
    /// What to measure
    #[arg(long = "suite", value_name = "NAME", value_enum, value_delimiter = ',', default_value = "floor")]
    suites: Vec<Suite>,
    #[command(flatten)]
    options: Options,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        require_root("bench")?;
        // In the home, so that it measures the disk that sandboxes would use.
        std::fs::create_dir_all(&settings.home).context("cannot make the home")?;
        let home = tempfile::Builder::new().prefix("bench-").tempdir_in(&settings.home)?.keep();
        let settings = settings.for_private_server(home.clone());
        let mut interrupts = Interrupts::new()?;
        let outcome = tokio::select! {
            rows = suites::measure(&self.suites, &self.options, &settings) => Ok(rows),
            signal = interrupts.next() => Err(signal),
        };
        Subject::delete_leftovers(&settings).await;
        Shutdown::default().run(&settings).await?;
        std::fs::remove_dir_all(&home).with_context(|| format!("cannot remove {}", home.display()))?;
        match outcome {
            Ok(rows) => report::print(&rows?, self.json).map(|()| ExitCode::SUCCESS),
            Err(signal) => Ok(interrupt::exit_code(signal)),
        }
    }
}
