//! `serve`: puts the node, control and the API together.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_control::{Catalog, Control};
use aenv_graph::Graph;
use aenv_model::BackendKind;
use aenv_node::{Capacity, Host, Layout, LocalNode, SharedVolumes};
use aenv_trace::Exporter;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

use super::{
    act_as_root, choose_backend, container, control_config, firecracker, helper, images_config,
    service,
};
use crate::client::local::ServerRecord;
use crate::client::pinned;
use crate::interrupt::Interrupts;
use crate::settings::Settings;

/// A client that looks for a server takes the lock for a moment, and one that was just killed takes a moment to end.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// A fork's children all connect at once.
const BACKLOG: u32 = 4096;

#[derive(Args)]
pub struct Serve {
    /// On SIGTERM pause every sandbox, for the next server to wake, as is needed in a container
    #[arg(long, env = "AENV_PAUSE_ON_STOP")]
    pause_on_stop: bool,
    #[command(flatten)]
    cluster: super::roles::Cluster,
}

impl Serve {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        self.cluster.check_node_flags()?;
        if let Some(role) = self.cluster.role {
            // Roles start in any order, and wait for each other.
            service::say_ready();
            return self
                .cluster
                .run(role, settings)
                .await
                .map(|()| ExitCode::SUCCESS);
        }
        ensure!(
            self.cluster.database.is_none(),
            "only a cluster has a database: add --role, or unset AENV_DATABASE"
        );
        act_as_root("serve")?;
        let _traces = start_logging_as(settings, "server")?;
        let tls = tls(settings)?;
        let home = &settings.home;
        let unusable = || format!("cannot use the home {}", home.display());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(home)
            .with_context(unusable)?;
        let home = home.canonicalize().with_context(unusable)?;
        let _lock = lock(&home).await?;
        let _ = fs::remove_file(home.join("server.json"));
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let listener = listen(settings.listen).with_context(|| {
            format!(
                "cannot listen on {}; set AENV_LISTEN to another address",
                settings.listen
            )
        })?;
        let mut interrupts = Interrupts::new()?;
        Layout(home.clone()).check_catalog().await?;
        let node = open_node(settings, &home, None).await?;
        let served = serve(
            settings,
            &home,
            listener,
            tls,
            node.clone(),
            &mut interrupts,
            self.pause_on_stop,
        )
        .await;
        let closed = node.close().await.context("cannot release the host");
        let _ = fs::remove_file(home.join("server.json"));
        served.and(closed).map(|()| ExitCode::SUCCESS)
    }
}

pub fn start_logging() {
    log_and_trace(None);
}

/// For a server, which also sends traces until the answer is dropped.
pub(super) fn start_logging_as(
    settings: &Settings,
    role: &'static str,
) -> Result<Option<Exporter>> {
    let _ = Arc::unwrap_or_clone(aenv_api::crypto_provider()).install_default();
    let exporter = settings
        .otlp_endpoint
        .as_deref()
        .map(|url| Exporter::start(url, role));
    let exporter = exporter.transpose().context("cannot use otlp-endpoint")?;
    log_and_trace(exporter.as_ref());
    Ok(exporter)
}

fn log_and_trace(exporter: Option<&Exporter>) {
    let mut levels = std::env::var("AENV_LOG").unwrap_or_else(|_| "warn,aenv=info".into());
    if exporter.is_some() {
        levels += ",aenv_trace=info,aenv_api::trace[request]=info";
    }
    let log = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        // Otherwise a log on a full disk would be reported to the same full disk, by a call that panics.
        .log_internal_errors(false);
    // With a filter for each layer, sqlx's asking whether it may log would drop the thread's next span or line.
    tracing_subscriber::registry()
        .with(EnvFilter::new(levels))
        .with(log)
        .with(exporter.map(Exporter::layer))
        .init();
}

pub(super) fn tls(settings: &Settings) -> Result<Option<aenv_api::Tls>> {
    match (settings.tls_certificate.clone(), settings.tls_key.clone()) {
        (Some(certificate), Some(key)) => aenv_api::Tls::load(&certificate, &key).map(Some),
        (None, None) => Ok(None),
        _ => bail!("TLS needs both tls-certificate and tls-key"),
    }
}

pub(super) async fn lock(home: &Path) -> Result<File> {
    let file = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(home.join("server.lock"))?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the home"),
            Err(TryLockError::WouldBlock) => {}
        }
        ensure!(
            started.elapsed() < LOCK_PATIENCE,
            "a server already runs in {}: `aenv shutdown` stops it, and AENV_HOME names another home",
            home.display()
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(super) fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// `shared_volumes` is their folder, and this node's name.
pub(super) async fn open_node(
    settings: &Settings,
    home: &Path,
    shared_volumes: Option<(&Path, &str)>,
) -> Result<LocalNode> {
    Layout(home.to_owned()).check_journal().await?;
    let (kind, reason) = choose_backend(settings).await?;
    tracing::info!("using the {kind} backend: {reason}");
    let first_id = match kind {
        BackendKind::Container => aenv_container::ROOT_ON_HOST,
        BackendKind::Firecracker => 0,
    };
    let shared_volumes =
        shared_volumes.map(|(dir, node)| SharedVolumes::open(dir, node, kind, first_id));
    let shared_volumes = shared_volumes.transpose()?;
    aenv_block::limit_drives(&Layout(home.to_owned()).block(), settings.disk_bandwidth)
        .context("cannot apply disk-bandwidth")?;
    let network = aenv_net::Config {
        bytes_a_second: settings.network_bandwidth,
        open_ranges: settings.open_ranges.clone(),
        resolvers: settings.resolvers.clone(),
        ..aenv_net::Config::new(Layout(home.to_owned()).network())
    };
    let host = Host::open(
        home.to_owned(),
        network,
        helper("block"),
        settings.block_transport,
    )
    .await?;
    let opened = async {
        super::backend_choice::check_no_other_guests(&host, kind).await?;
        let backend = match kind {
            BackendKind::Firecracker => firecracker::open(settings, &host).await?,
            BackendKind::Container => container::open(settings, &host).await?,
        };
        let config = aenv_node::Config {
            reason,
            images: images_config(settings),
            hang_timeout: settings.hang_timeout,
            capacity: Capacity {
                max_sandboxes: settings.max_sandboxes,
                reserve_memory_mib: settings.reserve_memory_mib,
                reserve_disk_mib: settings.reserve_disk_mib,
            },
            min_free_bytes: settings.min_free_bytes,
            volume_size: settings.volume_size.unwrap_or_default(),
            shared_volumes,
        };
        LocalNode::open(config, host.clone(), backend).await
    };
    let opened = opened.await;
    // A guest has a cgroup. Where one may still run, everything stays for a server that can adopt it.
    if opened.is_err() && host.cgroups.list().is_empty() {
        let _ = host.release().await;
    }
    opened
}

async fn serve(
    settings: &Settings,
    home: &Path,
    listener: TcpListener,
    tls: Option<aenv_api::Tls>,
    node: LocalNode,
    interrupts: &mut Interrupts,
    pause_on_stop: bool,
) -> Result<()> {
    let catalog = Catalog::in_home(home).await?;
    let config = control_config(settings, home.to_owned());
    let (control, requests) = Control::open(config, Arc::new(node), catalog.clone()).await?;
    let url = format!(
        "{}://{}",
        if tls.is_some() { "https" } else { "http" },
        listener.local_addr()?
    );
    let served = async {
        let certificate = settings
            .tls_certificate
            .as_deref()
            .map(pinned::fingerprint)
            .transpose()?;
        // The server must start on a full disk too, since deleting is how room is made.
        let local_tls = || {
            aenv_api::Tls::local(home, settings.domain.as_deref())
                .inspect_err(|error| tracing::warn!("https:// will not reach ports: {error:#}"))
                .ok()
        };
        let config = aenv_api::Config {
            domain: settings.domain.clone(),
            tls: tls.or_else(local_tls),
            image_metadata_key: settings.image_metadata_key.clone(),
            cluster: None,
        };
        let retention = settings.image_retention;
        let graph = Graph::open(control.clone(), catalog, requests, home, None, retention).await?;
        let record = ServerRecord {
            pid: std::process::id(),
            url: url.clone(),
            certificate,
        };
        announce(home, &record).context("cannot write server.json")?;
        tracing::info!("listening at {url}");
        service::say_ready();
        tokio::spawn(service::wake_all(
            control.sandboxes.clone(),
            home.to_owned(),
        ));
        let terminate = async { _ = interrupts.next().await };
        aenv_api::serve(listener, control.clone(), graph, config, terminate).await
    };
    match served.await {
        Ok(aenv_api::Exit::Shutdown) => tracing::info!("shut down"),
        Ok(aenv_api::Exit::Terminated) if pause_on_stop || service::host_is_going_down().await => {
            service::pause_all(&control.sandboxes, home).await
        }
        Ok(aenv_api::Exit::Terminated) => {
            tracing::info!("stopped; sandboxes run on, for the next server to adopt")
        }
        Err(error) => {
            control.sandboxes.stop().await;
            return Err(error);
        }
    }
    Ok(())
}

fn announce(home: &Path, record: &ServerRecord) -> Result<()> {
    let partial = home.join("server.json.partial");
    fs::write(&partial, serde_json::to_vec(record)?)?;
    Ok(fs::rename(partial, home.join("server.json"))?)
}
