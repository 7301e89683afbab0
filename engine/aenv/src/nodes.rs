//! `node`: the nodes of a cluster.

use std::process::ExitCode;

use aenv_api::cluster::{Drained, NodeRow};
use anyhow::Result;
use clap::Subcommand;
use serde_json::json;

use crate::client::Api;
use crate::output::{self, note, out};
use crate::settings::Settings;

const DRAIN: &str = "/aenv/v1/nodes/{}/drain";

#[derive(Subcommand)]
pub enum Node {
    /// List them
    Ls {
        /// Print them as JSON, with their sandboxes' ids
        #[arg(long)]
        json: bool,
    },
    /// Give a node no new sandboxes, and move those that it has
    Drain { name: String },
    /// Give a drained node sandboxes again
    Undrain { name: String },
}

impl Node {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        // Starting a server here would do no good, and this may be a node's home.
        anyhow::ensure!(
            settings.url.is_some(),
            "only a cluster has nodes: set AENV_URL to one of its gateways"
        );
        let api = Api::connect(settings).await?;
        match self {
            Self::Ls { json: true } => {
                output::json(&api.get::<Vec<NodeRow>>("/aenv/v1/nodes", &[]).await?)?
            }
            Self::Ls { json: false } => {
                let cells = |node: NodeRow| {
                    let memory = format!("{}/{} MiB", node.used_mib, node.memory_mib);
                    [
                        node.name,
                        node.state,
                        node.sandboxes.len().to_string(),
                        memory,
                        node.volumes.to_string(),
                        node.address,
                    ]
                };
                let nodes: Vec<NodeRow> = api.get("/aenv/v1/nodes", &[]).await?;
                let problems = nodes.iter().filter_map(|node| {
                    let problem = output::plain(node.problem.as_deref()?);
                    Some(format!("{}: {problem}", node.name))
                });
                let problems: Vec<_> = problems.collect();
                output::table(
                    ["NODE", "STATE", "SANDBOXES", "MEMORY", "VOLUMES", "ADDRESS"],
                    nodes.into_iter().map(cells),
                );
                problems.iter().for_each(|line| note!("{line}"));
            }
            Self::Drain { name } => {
                let Drained { moved, left } = api.post(DRAIN, &[&name], &json!({})).await?;
                out!("Took {} off {name}.", output::count(moved, "sandbox"));
                left.iter()
                    .for_each(|line| note!("not moved: {}", output::plain(line)));
                return Ok(output::exit_code(left.is_empty()));
            }
            Self::Undrain { name } => api.delete(DRAIN, &[&name]).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
