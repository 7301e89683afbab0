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
    /// Only those with all these words in their id, source, cause or labels
    #[arg(long, value_name = "WORDS")]
    search: Option<String>,
    /// Only those in this state
    #[arg(long, value_parser = ["running", "paused", "stopped", "deleted"])]
    state: Option<String>,
    /// Only those started from this name, job or sandbox
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Their order [default: oldest]
    #[arg(long, value_parser = ["oldest", "newest", "ending", "source", "cpu", "memory"])]
    sort: Option<String>,
    /// Only the first few
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    /// Show their use of CPU and memory
    #[arg(long)]
    usage: bool,
    /// Print only their ids, and leave out the children of jobs
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print them as JSON
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let mut query: Vec<_> = self
            .labels
            .iter()
            .map(|(key, value)| ("label", format!("{key}={value}")))
            .collect();
        let by_usage = matches!(self.sort.as_deref(), Some("cpu" | "memory"));
        let choices = [
            ("search", self.search),
            ("state", self.state),
            ("source", self.source),
            ("sort", self.sort),
            ("limit", self.limit.map(|limit| limit.to_string())),
            ("usage", self.usage.then(|| "true".to_owned())),
        ];
        query.extend(
            choices
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?))),
        );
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
                    .filter(|row| row.job.is_none())
                    .map(|row| format!("{}\n", row.id))
                    .collect::<String>()
                    .as_bytes(),
            );
        } else if self.usage || by_usage {
            output::table(
                [
                    "ID", "STATE", "SOURCE", "AGE", "LEFT", "CPU", "MEMORY", "LABELS",
                ],
                rows.into_iter().map(cells_with_usage),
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

fn cells_with_usage(row: SandboxRow) -> [String; 8] {
    let (cpu, memory) = row.usage.map_or(("-".into(), "-".into()), |usage| {
        (
            format!("{:.0}%", usage.cpu_percent),
            format!("{}/{} MiB", usage.memory_mib, row.memory_mib),
        )
    });
    let [id, state, source, age, left, labels] = cells(row);
    [id, state, source, age, left, cpu, memory, labels]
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
    let source = match row.job {
        Some(job) => format!("{job} (child {})", row.index),
        None => row.source,
    };
    [
        row.id,
        state,
        source,
        output::age(row.started_at),
        left,
        labels.join(" "),
    ]
}
