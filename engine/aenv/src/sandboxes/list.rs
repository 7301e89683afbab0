//! `ls`

use std::process::ExitCode;

use aenv_api::native::SandboxRow;
use anyhow::Result;
use clap::Args;
use reqwest::Method;

use crate::client::Api;
use crate::settings::Settings;
use crate::{arguments, output};

#[derive(Args)]
pub struct Ls {
    /// Only those with this label
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = arguments::pair)]
    labels: Vec<(String, String)>,
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print them as JSON
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let query: Vec<_> = self
            .labels
            .iter()
            .map(|(key, value)| ("label", format!("{key}={value}")))
            .collect();
        let rows: Vec<SandboxRow> = api
            .json(
                api.request(Method::GET, "/aenv/v1/sandboxes", &[])
                    .query(&query),
            )
            .await?;
        if self.json {
            output::json(&rows)?;
        } else if self.quiet {
            output::write(
                rows.iter()
                    .map(|row| format!("{}\n", row.id))
                    .collect::<String>()
                    .as_bytes(),
            );
        } else {
            output::table(
                ["ID", "STATE", "SOURCE", "AGE", "LEFT", "LABELS"],
                rows.into_iter().map(cells),
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn cells(row: SandboxRow) -> [String; 6] {
    let left = row
        .ends_at
        .filter(|_| row.state == "running")
        .map(|end| (end - chrono::Utc::now()).num_milliseconds());
    let left = left.map_or("-".to_owned(), |millis| {
        output::duration(millis.max(0) as u64)
    });
    let ran_out =
        (!row.limits_hit.is_empty()).then(|| format!("ran out of {}", row.limits_hit.join(", ")));
    let state = row.cause.or(ran_out).map_or(row.state.clone(), |cause| {
        format!("{} ({cause})", row.state)
    });
    let labels: Vec<_> = row
        .labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    [
        row.id,
        state,
        row.source,
        output::age(row.started_at),
        left,
        labels.join(" "),
    ]
}
