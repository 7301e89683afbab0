//! `serve --role`: one process of a cluster.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use aenv_cluster::{gateway, node, scheduler};
use aenv_image::{Images, LayerStore};
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::serve::{listen, lock, open_node, start_logging, tls};
use super::{control_config, images_config, require_root};
use crate::interrupt::Interrupts;
use crate::settings::Settings;

const SHORTEST_LEASE: u64 = 3;
const LONGEST_LEASE: u64 = 24 * 3600;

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

impl Cluster {
    pub async fn run(self, role: Role, settings: &Settings) -> Result<()> {
        let config = self.config()?;
        start_logging();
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
                    config,
                    aenv_api::Config {
                        tls: tls(settings)?,
                        ..api
                    },
                    terminate,
                )
                .await
            }
            Role::Scheduler => {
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
                require_root("serve --role node")?;
                let name = self.name()?;
                let object_store = object_store(settings)?;
                let (home, _lock) = own_home(settings).await?;
                let local = open_node(settings, &home).await?;
                let identity = node::Identity {
                    name,
                    home,
                    object_store,
                };
                let served =
                    node::serve(listener, local.clone(), config, identity, terminate).await;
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
        let lease = aenv_dsl::parse_duration(&self.lease)
            .map_err(|why| anyhow::anyhow!("--lease: {why}"))?;
        ensure!(
            (SHORTEST_LEASE..=LONGEST_LEASE).contains(&lease),
            "--lease: expected 3s to 1d, not {}",
            self.lease
        );
        if let Some(address) = &self.advertise {
            let has_port = address
                .parse::<http::uri::Authority>()
                .is_ok_and(|address| address.port().is_some());
            ensure!(
                has_port,
                "--advertise: expected a host and a port, such as 10.0.0.5:8000, not {address:?}"
            );
        }
        Ok(aenv_cluster::Config {
            database,
            lease: Duration::from_secs(lease),
            advertise: self.advertise.clone(),
        })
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
