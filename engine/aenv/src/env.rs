//! `env`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use aenv_api::native::Status;
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use reqwest::{StatusCode, Url};

use crate::auth::create_key;
use crate::client::{Api, is_loopback, is_status, local};
use crate::docker;
use crate::output::{self, out};
use crate::settings::Settings;

/// The Python SDK's own limit is 200, and each running command holds one.
const SDK_CONNECTIONS: &str = "4096";
/// Where Debian and Fedora keep the authorities that the system trusts.
const SYSTEM_AUTHORITIES: [&str; 2] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
];

type Variables = Vec<(&'static str, String)>;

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
    /// Point Docker's clients at it instead, starting a front for them
    #[arg(long)]
    docker: bool,
    /// With --docker, the memory of a container that sets no limit [default: as it was, at first 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = aenv_dsl::parse_size, requires = "docker")]
    memory: Option<u64>,
    /// Also make clients trust the home's own authority, so that https:// reaches sandboxes' ports
    #[arg(long, conflicts_with = "docker")]
    https: bool,
}

impl Env {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        // This also proves that the key is good for the project.
        let status: Status = api.get("/aenv/v1/status", &[]).await?;
        let mut variables = if self.docker {
            let socket = docker::find_or_start(settings, &api, &status, self.memory).await?;
            vec![
                ("DOCKER_HOST", format!("unix://{}", socket.display())),
                // The front takes a build's context as a tar, and has no BuildKit sessions.
                ("DOCKER_BUILDKIT", "0".to_owned()),
            ]
        } else {
            for_sdks(settings, &api, &status).await?
        };
        if self.https {
            variables.extend(for_trust(settings, &api, &status)?);
        }
        if self.json {
            output::json(&BTreeMap::from_iter(variables))?;
        } else {
            variables
                .iter()
                .for_each(|(name, value)| out!("{}", self.shell.export(name, value)));
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn for_sdks(settings: &Settings, api: &Api, status: &Status) -> Result<Variables> {
    let key = match &settings.project {
        None => api.key().to_owned(),
        // The SDKs cannot name a project, so it takes a key of that project.
        Some(project) => match create_key(api, project).await {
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
    let domain = settings.domain.clone();
    // The SDKs send what they have no URL for to E2B's own hosts, so every one is set.
    Ok(vec![
        ("E2B_API_KEY", key),
        ("E2B_API_URL", api.url().to_owned()),
        ("E2B_SANDBOX_URL", api.url().to_owned()),
        ("E2B_VOLUME_API_URL", api.url().to_owned()),
        (
            "E2B_DOMAIN",
            domain.unwrap_or(domain_of(&api.url().parse()?)),
        ),
        ("E2B_MAX_CONNECTIONS", SDK_CONNECTIONS.to_owned()),
    ])
}

/// Most of these variables replace the list of authorities, so the home's is added to a copy of that.
fn for_trust(settings: &Settings, api: &Api, status: &Status) -> Result<Variables> {
    if api.url().starts_with("https:") {
        return Ok(Vec::new());
    }
    let home = &settings.home;
    ensure!(
        local::find(home).is_some_and(|server| server.pid == status.pid),
        "--https is for the home's own server. Give any other a tls-certificate for *.<domain>"
    );
    let read = |path: PathBuf| {
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let own = read(home.join(aenv_api::AUTHORITY_FILE))?;
    let bundle = home.join("authorities.pem");
    let current = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let mut lists = current
        .into_iter()
        .chain(SYSTEM_AUTHORITIES.map(PathBuf::from));
    let others = lists.find(|list| list.exists()).map(read).transpose()?;
    let others = others.unwrap_or_default().replace(&own, "");
    // Clients may be reading the old one.
    let mut partial = tempfile::NamedTempFile::new_in(home)?;
    std::io::Write::write_all(
        &mut partial,
        format!("{}\n{own}", others.trim_end()).as_bytes(),
    )?;
    partial.persist(&bundle)?;
    let names = [
        "SSL_CERT_FILE",
        "REQUESTS_CA_BUNDLE",
        "CURL_CA_BUNDLE",
        "NODE_EXTRA_CA_CERTS",
    ];
    Ok(names
        .map(|name| (name, bundle.display().to_string()))
        .into())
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
