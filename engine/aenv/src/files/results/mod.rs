//! `results`

mod export;
mod summary;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_graph::wire::{ChildResult, JobResults};
use anyhow::{Context, Result};
use clap::Args;
use futures::TryStreamExt;
use reqwest::Method;
use serde::Serialize;
use tokio_util::io::{StreamReader, SyncIoBridge};

use self::export::Column;
use self::summary::Method as SummaryMethod;
use crate::client::Api;
use crate::output::{self, note};
use crate::settings::Settings;

#[derive(Args)]
pub struct Results {
    /// The fork, or a pattern such as 'try-*'
    name: String,
    /// Put each child's collected files in DIR/<index>/, or with a pattern in DIR/<job>/<index>/
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Show the mean and pass@k in place of the children
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    method: SummaryMethod,
    /// Print the results as JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print the results as CSV
    #[arg(long, group = "form")]
    csv: bool,
    /// Write the results to a Parquet file
    #[arg(long, value_name = "FILE", group = "form")]
    parquet: Option<PathBuf>,
}

#[derive(Serialize)]
struct Row<'a> {
    job: &'a str,
    labels: &'a std::collections::BTreeMap<String, String>,
    #[serde(flatten)]
    child: &'a ChildResult,
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl Results {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let mut jobs: Vec<JobResults> = api.get("/aenv/v1/jobs/{}", &[&self.name]).await?;
        let is_pattern = aenv_graph::is_pattern(&self.name);
        let outdated = jobs.iter().filter(|it| it.is_outdated).count();
        if is_pattern || self.summary {
            jobs.retain(|it| !it.is_outdated);
            anyhow::ensure!(
                !jobs.is_empty(),
                "the file has changed or dropped every such job since it ran: apply it again, or name one job to see its last results"
            );
        }
        if let Some(folder) = &self.out {
            for JobResults { job, .. } in &jobs {
                aenv_dsl::check_name(job).map_err(anyhow::Error::msg)?;
                let own = if is_pattern {
                    folder.join(job)
                } else {
                    folder.clone()
                };
                fetch_files(&api, job, &own).await?;
            }
            note!("The collected files are in {}.", folder.display());
        }
        if self.summary {
            let groups = self.method.summarise(&jobs)?;
            self.show(
                &groups,
                || summary::columns(&groups),
                || summary::print(&groups),
            )?;
        } else {
            let rows = rows_of(&jobs);
            self.show(
                &rows,
                || export::columns(&rows),
                || print(&rows, is_pattern),
            )?;
        }
        match outdated {
            0 => {}
            _ if is_pattern => note!(
                "Jobs left out, as their file has changed or dropped them since they ran: {outdated}."
            ),
            _ => note!("These results are from before its file changed or dropped the job."),
        }
        let unfinished: u64 = jobs.iter().map(|it| u64::from(it.unfinished)).sum();
        if unfinished > 0 {
            note!(
                "Children with no result yet: {unfinished}. The next apply carries on with them."
            );
        }
        Ok(ExitCode::SUCCESS)
    }

    fn show(
        &self,
        rows: &impl Serialize,
        columns: impl Fn() -> Vec<Column>,
        print: impl Fn(),
    ) -> Result<()> {
        if let Some(file) = &self.parquet {
            let written = export::write_parquet(&columns(), file);
            written.with_context(|| format!("cannot write {}", file.display()))?;
        } else if self.json {
            output::json(rows)?;
        } else if self.csv {
            output::write(&export::to_csv(&columns())?);
        } else {
            print();
        }
        Ok(())
    }
}

fn rows_of(jobs: &[JobResults]) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for JobResults {
        job,
        labels,
        children,
        ..
    } in jobs
    {
        rows.extend(children.iter().map(|child| Row { job, labels, child }));
    }
    rows
}

fn print(rows: &[Row], with_jobs: bool) {
    let cells = |Row { job, child, .. }: &Row| {
        let late = if child.timed_out { ", timed out" } else { "" };
        [
            (*job).to_owned(),
            child.index.to_string(),
            format!("{}{late}", child.status),
            or_empty(child.score),
            or_empty(child.parent),
            output::duration(child.millis),
            or_empty(child.error.as_ref()),
        ]
    };
    let header = ["JOB", "INDEX", "STATUS", "SCORE", "PARENT", "TIME", "ERROR"];
    if with_jobs {
        return output::table(header, rows.iter().map(cells));
    }
    let [_, header @ ..] = header;
    output::table(header, rows.iter().map(cells).map(|[_, rest @ ..]| rest));
}

async fn fetch_files(api: &Api, job: &str, folder: &Path) -> Result<()> {
    let response = api
        .send(api.request(Method::GET, "/aenv/v1/results/{}/files", &[job]))
        .await?;
    let tar = SyncIoBridge::new(StreamReader::new(
        response.bytes_stream().map_err(std::io::Error::other),
    ));
    let target = folder.to_owned();
    let unpacked =
        tokio::task::spawn_blocking(move || tar::Archive::new(tar).unpack(target)).await?;
    unpacked.with_context(|| format!("cannot put the files in {}", folder.display()))
}
