//! `project`: a project's limits, grants and registry logins.

use std::io::IsTerminal;
use std::process::ExitCode;

use aenv_api::native::{Grants, NewLogin, ProjectInfo};
use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use reqwest::Method;

use crate::client::Api;
use crate::output::{self, out};
use crate::settings::Settings;

const LOGIN: &str = "/aenv/v1/project/logins/{}";

#[derive(Subcommand)]
pub enum Project {
    /// Show the project's limits, grants and registry logins
    Show {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Let the keys of --project do more. It takes the administrator's key
    Grant(GrantFlags),
    /// Take grants away from --project, and from its running sandboxes
    Revoke(GrantFlags),
    /// Give the project a login for a registry. The password is read from standard input
    Login {
        /// Its host, such as ghcr.io or docker.io
        registry: String,
        /// The user's name there
        #[arg(long)]
        username: String,
    },
    /// Forget the project's login for a registry
    Logout {
        /// As `project show` names it
        registry: String,
    },
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct GrantFlags {
    /// A TCP port of the server's host. May be repeated
    #[arg(long, value_name = "PORT")]
    host_port: Vec<u16>,
    /// A private address or CIDR block. May be repeated
    #[arg(long, value_name = "RANGE")]
    private_range: Vec<String>,
    /// Pulling images with the server's registry logins
    #[arg(long)]
    server_logins: bool,
    /// Building Dockerfiles, where the server has a builder on its host
    #[arg(long)]
    dockerfiles: bool,
    /// Running Docker inside a sandbox, where sandboxes are containers
    #[arg(long)]
    nesting: bool,
}

impl Project {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        match self {
            Self::Show { json } => {
                let project: ProjectInfo = api.get("/aenv/v1/project", &[]).await?;
                if json {
                    output::json(&project)?
                } else {
                    print(&project)
                }
            }
            Self::Grant(flags) => flags.send(&api, settings, "/aenv/v1/project/grant").await?,
            Self::Revoke(flags) => {
                flags
                    .send(&api, settings, "/aenv/v1/project/revoke")
                    .await?
            }
            Self::Login { registry, username } => {
                let login = NewLogin {
                    username,
                    password: read_password()?,
                };
                api.send(api.request(Method::PUT, LOGIN, &[&registry]).json(&login))
                    .await?;
            }
            Self::Logout { registry } => api.delete(LOGIN, &[&registry]).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl GrantFlags {
    async fn send(self, api: &Api, settings: &Settings, route: &str) -> Result<()> {
        ensure!(
            settings.project.is_some(),
            "say whose grants they are: --project NAME"
        );
        let Self {
            host_port,
            private_range,
            server_logins,
            dockerfiles,
            nesting,
        } = self;
        let grants = Grants {
            host_ports: host_port,
            private_ranges: private_range,
            server_logins,
            dockerfiles,
            nesting,
        };
        print(&api.post(route, &[], &grants).await?);
        Ok(())
    }
}

/// Never from an argument, which other users of the host could see.
fn read_password() -> Result<String> {
    let input = std::io::stdin();
    ensure!(
        !input.is_terminal(),
        "pipe the password in, as in: printenv TOKEN | aenv project login …"
    );
    let text = std::io::read_to_string(input).context("cannot read the password")?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

fn print(
    ProjectInfo {
        name,
        limits,
        grants,
        logins,
    }: &ProjectInfo,
) {
    let limit = |limit: Option<u32>| {
        limit.map_or("no limit".to_owned(), |limit| format!("at most {limit}"))
    };
    let list = |items: Vec<String>| {
        if items.is_empty() {
            "none".to_owned()
        } else {
            items.join(", ")
        }
    };
    let granted = |is_granted| if is_granted { "granted" } else { "not granted" }.to_owned();
    let logins = logins
        .iter()
        .map(|login| format!("{} at {}", login.username, login.registry));
    for (label, value) in [
        ("project", name.clone()),
        ("sandboxes", limit(limits.sandboxes)),
        ("builds", limit(limits.builds)),
        (
            "host ports",
            list(grants.host_ports.iter().map(u16::to_string).collect()),
        ),
        ("private ranges", list(grants.private_ranges.clone())),
        ("server's logins", granted(grants.server_logins)),
        ("Dockerfiles", granted(grants.dockerfiles)),
        ("nesting", granted(grants.nesting)),
        ("own logins", list(logins.collect())),
    ] {
        out!("{label:<17}{}", output::plain(&value));
    }
}
