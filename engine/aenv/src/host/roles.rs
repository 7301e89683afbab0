//! `serve --role`: one process of a cluster.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::node::Entrance;
use aenv_cluster::{gateway, node, scheduler};
use aenv_image::{Images, LayerStore};
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::serve::{listen, lock, open_node, start_logging_as, tls};
use super::{act_as_root, control_config, images_config};
use crate::interrupt::Interrupts;
use crate::settings::Settings;

const SHORTEST_LEASE: u64 = 3;
const LONGEST_LEASE: u64 = 24 * 3600;
const SHORTEST_TOKEN: usize = 32;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    /// Takes clients' requests, and keeps nothing
    Gateway,
    /// Keeps the catalog and places sandboxes. One leads, and any others stand by
    Scheduler,
    /// Runs sandboxes
    Node,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// Be one part of a cluster, instead of a whole server
    #[arg(long)]
    pub role: Option<Role>,
    /// The cluster's PostgreSQL, as postgres://USER:PASSWORD@HOST/NAME
    #[arg(
        long,
        value_name = "URL",
        env = "AENV_DATABASE",
        hide_env_values = true
    )]
    pub database: Option<String>,
    /// For a node, in place of --database: the gateways by which it joins
    #[arg(
        long,
        value_name = "URL,…",
        env = "AENV_GATEWAY",
        value_delimiter = ','
    )]
    gateway: Vec<String>,
    /// A secret of the schedulers and of the nodes that join by a gateway
    #[arg(
        long,
        value_name = "TOKEN",
        env = "AENV_JOIN_TOKEN",
        hide_env_values = true
    )]
    join_token: Option<String>,
    /// For a node: a folder that all nodes share, where new volumes go
    #[arg(long, value_name = "DIR", env = "AENV_VOLUMES_DIR")]
    volumes_dir: Option<PathBuf>,
    /// Where the other roles reach this one [default: where it listens]
    #[arg(long, value_name = "HOST:PORT", env = "AENV_ADVERTISE")]
    advertise: Option<String>,
    /// How long a node or a scheduler may be silent before it is given up
    #[arg(
        long,
        value_name = "DURATION",
        env = "AENV_LEASE",
        default_value = "30s"
    )]
    lease: String,
    /// A node's name [default: the host's]
    #[arg(long, value_name = "NAME", env = "AENV_NODE_NAME")]
    node_name: Option<String>,
    /// For a scheduler on Kubernetes: follow the nodes' pods, which have these labels
    #[arg(long, value_name = "SELECTOR", env = "AENV_NODE_PODS")]
    node_pods: Option<String>,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Scheduler => "scheduler",
            Self::Node => "node",
        }
    }
}

impl Cluster {
    /// All roles may share one set of variables, so only a flag is a mistake.
    pub fn check_node_flags(&self) -> Result<()> {
        let flags = [
            ("--gateway", "AENV_GATEWAY", !self.gateway.is_empty()),
            (
                "--volumes-dir",
                "AENV_VOLUMES_DIR",
                self.volumes_dir.is_some(),
            ),
        ];
        for (flag, variable, is_set) in flags {
            ensure!(
                !is_set || self.role == Some(Role::Node) || std::env::var_os(variable).is_some(),
                "{flag} is only for --role node"
            );
        }
        Ok(())
    }

    pub async fn run(self, role: Role, settings: &Settings) -> Result<()> {
        self.check_address()?;
        let _traces = start_logging_as(settings, role.name())?;
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        let listener = listen(settings.listen).with_context(|| {
            format!(
                "cannot listen on {}; set AENV_LISTEN to another address",
                settings.listen
            )
        })?;
        let mut interrupts = Interrupts::new()?;
        let terminate = async { _ = interrupts.next().await };
        let api = aenv_api::Config {
            domain: settings.domain.clone(),
            image_metadata_key: settings.image_metadata_key.clone(),
            ..Default::default()
        };
        match role {
            Role::Gateway => {
                gateway::serve(
                    listener,
                    self.config()?,
                    aenv_api::Config {
                        tls: tls(settings)?,
                        ..api
                    },
                    terminate,
                )
                .await
            }
            Role::Scheduler => {
                let config = self.config()?;
                ensure!(
                    settings.api_key.is_some(),
                    "every scheduler needs the same administrator's key: set AENV_API_KEY"
                );
                let object_store = object_store(settings)?;
                let (home, _lock) = own_home(settings).await?;
                let images = Images::new(
                    LayerStore::new(home.join("layers"))?,
                    images_config(settings),
                )?;
                let bucket = images
                    .bucket()
                    .context("the object store cannot be used")?
                    .clone();
                let control = control_config(settings, home);
                let options = scheduler::Options {
                    join_token: self.join_token()?,
                    advertise: self.advertise,
                    control,
                    api,
                    bucket,
                    object_store,
                    node_pods: self.node_pods,
                    image_retention: settings.image_retention,
                };
                scheduler::serve(listener, config, options, terminate).await
            }
            Role::Node => {
                act_as_root("serve --role node")?;
                let entrance = self.entrance()?;
                let lease = self.lease()?;
                let name = self.name()?;
                let object_store = object_store(settings)?;
                let (home, _lock) = own_home(settings).await?;
                let volumes = self.volumes_dir.as_deref().map(|dir| (dir, name.as_str()));
                let local = open_node(settings, &home, volumes).await?;
                let config = node::Config {
                    entrance,
                    lease,
                    advertise: self.advertise,
                    name,
                    home,
                    object_store,
                };
                let served =
                    node::serve(listener, Arc::new(local.clone()), config, terminate).await;
                served.and(local.close().await.context("cannot release the host"))
            }
        }
    }

    fn config(&self) -> Result<aenv_cluster::Config> {
        let database = self
            .database
            .clone()
            .context("a role needs the cluster's PostgreSQL: set AENV_DATABASE")?;
        let is_postgres = ["postgres://", "postgresql://"]
            .iter()
            .any(|scheme| database.starts_with(scheme));
        ensure!(
            is_postgres,
            "--database: expected postgres://USER:PASSWORD@HOST/NAME"
        );
        let lease = self.lease()?;
        Ok(aenv_cluster::Config { database, lease })
    }

    /// Gateways come first, since all roles may share one set of variables.
    fn entrance(&self) -> Result<Entrance> {
        if self.gateway.is_empty() {
            let neither = "a node joins by a gateway or by the database: set AENV_GATEWAY and AENV_JOIN_TOKEN, or AENV_DATABASE";
            ensure!(self.database.is_some(), neither);
            return Ok(Entrance::Database(self.config()?.database));
        }
        let token = self.join_token()?;
        Ok(Entrance::Gateways {
            addresses: self
                .gateway
                .iter()
                .map(|it| gateway_address(it.trim()))
                .collect::<Result<_>>()?,
            token: token.context("--gateway needs the schedulers' AENV_JOIN_TOKEN")?,
        })
    }

    fn join_token(&self) -> Result<Option<String>> {
        let token = self.join_token.as_deref().map(str::trim);
        let is_strong = |token: &str| {
            token.len() >= SHORTEST_TOKEN && token.bytes().all(|it| it.is_ascii_graphic())
        };
        ensure!(
            token.is_none_or(is_strong),
            "--join-token: expected at least {SHORTEST_TOKEN} visible ASCII characters, as from `openssl rand -hex 20`"
        );
        Ok(token.map(str::to_owned))
    }

    fn lease(&self) -> Result<Duration> {
        let lease = aenv_dsl::parse_duration(&self.lease)
            .map_err(|why| anyhow::anyhow!("--lease: {why}"))?;
        ensure!(
            (SHORTEST_LEASE..=LONGEST_LEASE).contains(&lease),
            "--lease: expected 3s to 1d, not {}",
            self.lease
        );
        Ok(Duration::from_secs(lease))
    }

    fn check_address(&self) -> Result<()> {
        if let Some(address) = &self.advertise {
            let has_port = address
                .parse::<http::uri::Authority>()
                .is_ok_and(|address| address.port().is_some());
            ensure!(
                has_port,
                "--advertise: expected a host and a port, such as 10.0.0.5:8000, not {address:?}"
            );
        }
        Ok(())
    }

    fn name(&self) -> Result<String> {
        let host = || nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned());
        let name = self.node_name.clone().map_or_else(host, Ok)?;
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        ensure!(
            is_plain && name.len() <= 253,
            "--node-name: expected a name such as a host has, not {name:?}"
        );
        Ok(name)
    }
}

fn gateway_address(text: &str) -> Result<String> {
    let url = match text.contains("://") {
        true => reqwest::Url::parse(text),
        false => reqwest::Url::parse(&format!("http://{text}")),
    };
    let address = url.ok().and_then(|url| {
        Some(format!(
            "{}:{}",
            url.host_str()?,
            url.port_or_known_default()?
        ))
    });
    address.with_context(|| {
        format!("--gateway: expected a URL such as http://10.0.0.5:8000, not {text:?}")
    })
}

fn object_store(settings: &Settings) -> Result<String> {
    let store = settings.object_store.as_ref();
    let store = store.context(
        "a cluster moves snapshots through S3: set AENV_OBJECT_STORE to s3://BUCKET/PREFIX",
    )?;
    Ok(store.trim_end_matches('/').to_owned())
}

/// A role deletes from its home whatever the cluster does not know, so it must not be a whole server's.
async fn own_home(settings: &Settings) -> Result<(PathBuf, File)> {
    let home = &settings.home;
    let unusable = || format!("cannot use the home {}", home.display());
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(home)
        .with_context(unusable)?;
    ensure!(
        !home.join("catalog.db").exists(),
        "{} is the home of a server of its own, whose sandboxes a cluster would delete: set AENV_HOME to another",
        home.display()
    );
    let home = home.canonicalize().with_context(unusable)?;
    lock(&home).await.map(|lock| (home, lock))
}
