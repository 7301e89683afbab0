//! `pause`, `resume`, `timeout`, `snapshot`, `rollback` and `delete`

use std::collections::BTreeMap;
use std::process::ExitCode;

use aenv_api::native::{self, DeleteSandboxes, Deleted, SandboxRow};
use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use futures::StreamExt;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::AT_ONCE;
use crate::arguments;
use crate::client::{Api, is_status};
use crate::output::{self, note, out};
use crate::settings::Settings;

/// One failure stops no other. Gives the ids for which it worked.
async fn for_each(ids: &[String], action: impl AsyncFn(&str) -> Result<()>) -> Vec<String> {
    let results: Vec<_> = futures::stream::iter(ids)
        .map(|id| action(id))
        .buffered(AT_ONCE)
        .collect()
        .await;
    let worked = ids
        .iter()
        .zip(results)
        .filter_map(|(id, result)| result.inspect_err(output::report).ok().map(|()| id));
    worked.cloned().collect()
}

fn print_ids(ids: &[String]) {
    output::write(
        ids.iter()
            .map(|id| format!("{id}\n"))
            .collect::<String>()
            .as_bytes(),
    );
}

#[derive(Args)]
pub struct Pause {
    /// The sandboxes
    #[arg(value_name = "ID", required = true, value_parser = arguments::sandbox_id)]
    ids: Vec<String>,
    /// Keep only their files, so that resuming boots them
    #[arg(long)]
    no_memory: bool,
}

impl Pause {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let paused = for_each(&self.ids, async |id| {
            match api
                .call(
                    "/sandboxes/{}/pause",
                    &[id],
                    &json!({ "memory": !self.no_memory }),
                )
                .await
            {
                Err(error) if is_status(&error, StatusCode::CONFLICT) => {
                    let row: SandboxRow = api.get("/aenv/v1/sandboxes/{}", &[id]).await?;
                    if row.state == "paused" {
                        Ok(())
                    } else {
                        Err(error)
                    }
                }
                result => result,
            }
        });
        let paused = paused.await;
        print_ids(&paused);
        Ok(output::exit_code(paused.len() == self.ids.len()))
    }
}

#[derive(Args)]
pub struct Resume {
    /// The sandboxes
    #[arg(value_name = "ID", required = true, value_parser = arguments::sandbox_id)]
    ids: Vec<String>,
    /// Boot them from their files, and drop their processes
    #[arg(long)]
    no_memory: bool,
}

impl Resume {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let request = native::Connect {
            memory: Some(!self.no_memory),
        };
        let resumed = for_each(&self.ids, async |id| {
            api.call("/aenv/v1/sandboxes/{}/connect", &[id], &request)
                .await
        })
        .await;
        print_ids(&resumed);
        Ok(output::exit_code(resumed.len() == self.ids.len()))
    }
}

#[derive(Args)]
pub struct Timeout {
    /// The sandbox
    #[arg(value_parser = arguments::sandbox_id)]
    id: String,
    /// Counted from now: seconds, or the likes of 10m
    #[arg(value_name = "SECS", value_parser = aenv_dsl::parse_duration)]
    seconds: u64,
}

impl Timeout {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        api.call(
            "/sandboxes/{}/timeout",
            &[&self.id],
            &json!({ "timeout": self.seconds }),
        )
        .await?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Snapshot {
    /// The sandbox, which stays running or paused
    #[arg(value_parser = arguments::sandbox_id)]
    id: String,
    /// What to call the snapshot [default: an id]
    #[arg(long, value_parser = arguments::name)]
    name: Option<String>,
    /// Keep only its files, so that what starts from the snapshot boots
    #[arg(long)]
    no_memory: bool,
    /// Print the snapshot as JSON
    #[arg(long)]
    json: bool,
}

impl Snapshot {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        #[derive(Deserialize)]
        struct Taken {
            #[serde(rename = "snapshotID")]
            id: String,
        }
        let api = Api::connect(settings).await?;
        let request = json!({ "name": self.name, "memory": !self.no_memory });
        let taken: Taken = api
            .post("/sandboxes/{}/snapshots", &[&self.id], &request)
            .await?;
        if self.json {
            output::json(&json!({ "id": taken.id, "name": self.name }))?;
        } else {
            out!("{}", self.name.unwrap_or(taken.id));
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Rollback {
    /// The sandbox, which keeps its id
    #[arg(value_parser = arguments::sandbox_id)]
    id: String,
    /// The name or the id of the snapshot
    snapshot: String,
}

impl Rollback {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        api.call(
            "/aenv/v1/sandboxes/{}/rollback",
            &[&self.id],
            &native::Rollback {
                snapshot: self.snapshot,
            },
        )
        .await?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true))]
pub struct Delete {
    /// The sandboxes
    #[arg(value_name = "ID", group = "which", value_parser = arguments::sandbox_id)]
    ids: Vec<String>,
    /// Every sandbox with this label. Given several times, those with all of them
    #[arg(short, long = "label", value_name = "KEY=VALUE", group = "which", value_parser = arguments::pair)]
    labels: Vec<(String, String)>,
    /// Every sandbox of the project
    #[arg(long, group = "which")]
    all: bool,
    /// Print the ids as JSON
    #[arg(long)]
    json: bool,
}

impl Delete {
    pub async fn run(mut self, settings: &Settings) -> Result<ExitCode> {
        let labels: BTreeMap<_, _> = self.labels.iter().cloned().collect();
        if let Some((key, _)) = self
            .labels
            .iter()
            .find(|(key, value)| labels[key] != *value)
        {
            bail!(
                "no sandbox has two values for the label {key:?}: delete them one value at a time"
            );
        }
        let mut seen = std::collections::HashSet::new();
        self.ids.retain(|id| seen.insert(id.clone()));
        let api = Api::connect(settings).await?;
        let deleted = if self.ids.is_empty() {
            let request = DeleteSandboxes {
                labels,
                all: self.all,
            };
            let Deleted { deleted } = api.post("/aenv/v1/sandboxes/delete", &[], &request).await?;
            note!("Deleted {}.", output::count(deleted.len(), "sandbox"));
            deleted
        } else {
            for_each(&self.ids, async |id| {
                api.delete("/sandboxes/{}", &[id]).await
            })
            .await
        };
        if self.json {
            output::json(&deleted)?;
        } else {
            print_ids(&deleted);
        }
        Ok(output::exit_code(deleted.len() >= self.ids.len()))
    }
}
