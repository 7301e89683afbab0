//! `auth`

use std::process::ExitCode;

use aenv_api::native::{Key, NewKey};
use anyhow::{Context, Result};
use clap::Subcommand;
use serde_json::json;

use crate::client::Api;
use crate::output::{self, note, out};
use crate::settings::Settings;

#[derive(Subcommand)]
pub enum Auth {
    /// Make a key for the project of --project, and print it
    Create {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// List keys, without their secrets
    #[command(alias = "list")]
    Ls {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Replace a key with a new one, and print that
    Rotate {
        /// As `auth ls` shows it
        #[arg(default_value = "admin")]
        id: String,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Withdraw a key
    #[command(alias = "rm")]
    Revoke {
        /// As `auth ls` shows it
        id: String,
    },
}

impl Auth {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        match self {
            Self::Create { json } => {
                let project = settings
                    .project
                    .as_deref()
                    .context("say whose key it is: --project NAME")?;
                print_new_key(create_key(&api, project).await?, json)?;
            }
            Self::Rotate { id, json } => print_new_key(
                api.post("/aenv/v1/keys/{}/rotate", &[&id], &json!({}))
                    .await?,
                json,
            )?,
            Self::Revoke { id } => api.delete("/aenv/v1/keys/{}", &[&id]).await?,
            Self::Ls { json } => {
                let keys: Vec<Key> = api.get("/aenv/v1/keys", &[]).await?;
                if json {
                    output::json(&keys)?;
                } else {
                    let cells = |key: Key| {
                        [
                            key.id,
                            key.project.unwrap_or("(all)".to_owned()),
                            output::age(key.created_at),
                        ]
                    };
                    output::table(["ID", "PROJECT", "AGE"], keys.into_iter().map(cells));
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub async fn create_key(api: &Api, project: &str) -> Result<Key> {
    api.post(
        "/aenv/v1/keys",
        &[],
        &NewKey {
            project: project.to_owned(),
        },
    )
    .await
}

fn print_new_key(key: Key, json: bool) -> Result<()> {
    if json {
        return output::json(&key);
    }
    out!("{}", key.key.context("the server sent no key")?);
    note!(
        "That is the key {}. Keep it: the server does not show it again.",
        key.id
    );
    Ok(())
}
