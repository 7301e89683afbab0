//! `auth` and `env`

use std::process::ExitCode;

use aenv_api::native::{Key, NewKey, Status};
use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};
use reqwest::{StatusCode, Url};
use serde_json::json;

use crate::client::{Api, is_loopback, is_status};
use crate::output::{self, note, out};
use crate::settings::Settings;

/// The Python SDK's own limit is 200, and each running command holds one.
const SDK_CONNECTIONS: &str = "4096";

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

async fn create_key(api: &Api, project: &str) -> Result<Key> {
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

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    /// Also bash and zsh
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    Fish,
}

impl Shell {
    fn export(self, name: &str, value: &str) -> String {
        match self {
            Self::Sh => format!("export {name}='{}'", value.replace('\'', r"'\''")),
            Self::Fish => format!(
                "set -gx {name} '{}';",
                value.replace('\\', r"\\").replace('\'', r"\'")
            ),
        }
    }
}

#[derive(Args)]
pub struct Env {
    /// Whose syntax to use
    #[arg(long, value_enum, default_value = "sh")]
    shell: Shell,
    /// Print the variables as JSON
    #[arg(long, conflicts_with = "shell")]
    json: bool,
}

impl Env {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        // This also proves that the key is good for the project.
        let status: Status = api.get("/aenv/v1/status", &[]).await?;
        let key = match &settings.project {
            None => api.key().to_owned(),
            // The SDKs cannot name a project, so it takes a key of that project.
            Some(project) => match create_key(&api, project).await {
                Ok(key) => key.key.context("the server sent no key")?,
                Err(error) if is_status(&error, StatusCode::FORBIDDEN) => {
                    let own: Status = api.in_project(None).get("/aenv/v1/status", &[]).await?;
                    if own.project != status.project {
                        return Err(error);
                    }
                    api.key().to_owned()
                }
                Err(error) => return Err(error),
            },
        };
        // The SDKs send what they have no URL for to E2B's own hosts, so every one is set.
        let variables = [
            ("E2B_API_KEY", key.as_str()),
            ("E2B_API_URL", api.url()),
            ("E2B_SANDBOX_URL", api.url()),
            ("E2B_VOLUME_API_URL", api.url()),
            (
                "E2B_DOMAIN",
                &settings
                    .domain
                    .clone()
                    .unwrap_or(domain_of(&api.url().parse()?)),
            ),
            ("E2B_MAX_CONNECTIONS", SDK_CONNECTIONS),
        ];
        if self.json {
            output::json(&std::collections::BTreeMap::from(variables))?;
        } else {
            variables
                .iter()
                .for_each(|(name, value)| out!("{}", self.shell.export(name, value)));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Every name under `localhost` is loopback too, which makes `<port>-<id>.localhost` work.
fn domain_of(url: &Url) -> String {
    let host = if is_loopback(url) {
        "localhost"
    } else {
        url.host_str().unwrap_or_default()
    };
    url.port()
        .map_or(host.to_owned(), |port| format!("{host}:{port}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_exported_value_stays_text() {
        let value = "it's $(echo run) `echo run` \"\\\n;";
        let script = super::Shell::Sh.export("VALUE", value) + "; printf %s \"$VALUE\"";
        let output = std::process::Command::new("sh")
            .args(["-c", &script])
            .output()
            .unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), value);
    }
}
