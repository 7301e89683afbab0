//! `logs`

use std::process::ExitCode;

use aenv_api::native::Event;
use aenv_guest::CommandLog;
use aenv_model::ErrorKind;
use anyhow::Result;
use chrono::SecondsFormat;
use clap::Args;

use crate::client::Api;
use crate::output::{self, note, out, plain};
use crate::settings::Settings;

#[derive(Args)]
pub struct Logs {
    /// The sandbox
    id: String,
    /// The service of a group [default: its main one]
    #[arg(short, long, value_name = "NAME")]
    service: Option<String>,
    /// Print them as JSON
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let events: Vec<Event> = api.get("/aenv/v1/sandboxes/{}/events", &[&self.id]).await?;
        let mut commands = Vec::new();
        // Asking a paused sandbox could wake it.
        if events.last().is_some_and(|last| last.state == "running") {
            let sandbox = api.service(&self.id, None, self.service.as_deref());
            match sandbox.logs().await {
                Ok(logs) => commands = logs,
                Err(error) if error.kind == ErrorKind::Invalid => return Err(error.into()),
                Err(error) => note!(
                    "warning: cannot get its commands' output: {}",
                    plain(&error.message)
                ),
            }
        }
        if self.json {
            output::json(&serde_json::json!({"events": events, "commands": commands}))?;
            return Ok(ExitCode::SUCCESS);
        }
        for Event { at, state, cause } in events {
            let cause = cause
                .map(|cause| format!(": {}", plain(&cause)))
                .unwrap_or_default();
            out!(
                "{}  {state}{cause}",
                at.to_rfc3339_opts(SecondsFormat::Millis, true)
            );
        }
        for CommandLog {
            pid,
            status,
            output,
        } in commands
        {
            out!("\nProcess {pid}, {}:", plain(&status));
            output.lines().for_each(|line| out!("  | {}", plain(line)));
        }
        Ok(ExitCode::SUCCESS)
    }
}
