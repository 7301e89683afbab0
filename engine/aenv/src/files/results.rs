//! `results`

use std::path::PathBuf;
use std::process::ExitCode;

use aenv_graph::wire::ChildResult;
use anyhow::{Context, Result};
use clap::Args;
use futures::TryStreamExt;
use reqwest::Method;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::client::Api;
use crate::output::{self, note};
use crate::settings::Settings;

#[derive(Args)]
pub struct Results {
    /// The fork
    name: String,
    /// Put each child's collected files in DIR/<index>/
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Print the results as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl Results {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let children: Vec<ChildResult> = api.get("/aenv/v1/results/{}", &[&self.name]).await?;
        if let Some(folder) = self.out {
            let response = api
                .send(api.request(Method::GET, "/aenv/v1/results/{}/files", &[&self.name]))
                .await?;
            let tar = SyncIoBridge::new(StreamReader::new(
                response.bytes_stream().map_err(std::io::Error::other),
            ));
            let target = folder.clone();
            let unpacked =
                tokio::task::spawn_blocking(move || tar::Archive::new(tar).unpack(target)).await?;
            unpacked.with_context(|| format!("cannot put the files in {}", folder.display()))?;
            note!("The collected files are in {}.", folder.display());
        }
        if self.json {
            output::json(&children)?;
        } else if self.csv {
            output::write(&to_csv(&children)?);
        } else {
            let row = |child: &ChildResult| {
                let index = child.index.to_string();
                let status = child.status.to_string();
                let time = output::duration(child.millis);
                [
                    index,
                    status,
                    or_empty(child.score),
                    or_empty(child.parent),
                    time,
                    or_empty(child.error.as_ref()),
                ]
            };
            output::table(
                ["INDEX", "STATUS", "SCORE", "PARENT", "TIME", "ERROR"],
                children.iter().map(row),
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn to_csv(children: &[ChildResult]) -> Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record([
        "index",
        "status",
        "score",
        "parent",
        "seed",
        "attempts",
        "millis",
        "exit_code",
        "error",
        "output",
    ])?;
    for child in children {
        csv.write_record([
            child.index.to_string(),
            child.status.to_string(),
            or_empty(child.score),
            or_empty(child.parent),
            child.seed.to_string(),
            child.attempts.to_string(),
            child.millis.to_string(),
            or_empty(child.exit_code),
            inert(child.error.as_deref().unwrap_or_default()),
            inert(&child.output),
        ])?;
    }
    Ok(csv.into_inner()?)
}

/// Text that no spreadsheet takes for a formula, even one that splits cells at semicolons and ignores our quotes.
fn inert(text: &str) -> String {
    let mut out = String::new();
    let mut may_start_cell = true;
    for c in output::plain(text.trim_end()).chars() {
        if may_start_cell && "=+-@＝＋－＠".contains(c) {
            out.push('\'');
        }
        may_start_cell = c == ';' || (may_start_cell && (c.is_whitespace() || c == '"'));
        out.push(c);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::inert;

    #[test]
    fn exported_text_cannot_become_a_formula() {
        assert_eq!(inert("=1+1"), "'=1+1");
        assert_eq!(inert("\t\r @SUM(A1)"), "   '@SUM(A1)");
        assert_eq!(inert("a;-2+3;\"+4"), "a;'-2+3;\"'+4");
        assert_eq!(inert("ok\n=1\n"), "ok =1");
        assert_eq!(inert("x = a - b"), "x = a - b");
    }
}
