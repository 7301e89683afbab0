//! The way by which a scheduler's pools reach PostgreSQL, so that a statement waits out an outage instead of failing.
//!
//! A pool gives up at once on most failures to connect, and backs off without bound from the rest. So it connects to a
//! socket here, which holds the connection until the database answers. TLS passes through untouched.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_node_api::Connection;
use anyhow::{Context, Result};
use reqwest::Url;
use sqlx::postgres::PgConnectOptions;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

use crate::{Config, database, peer};

const RETRY: Duration = Duration::from_millis(250);

/// Relays for the rest of the process's life, and gives the URL to connect to.
pub fn start(config: &Config, home: &Path) -> Result<String> {
    let options: PgConnectOptions = config.database.parse()?;
    let path = home.join("database");
    let unusable = || format!("cannot use {}", path.display());
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .with_context(unusable)?;
    // A socket's path must be short, and a home's need not be.
    let folder = File::open(&path).with_context(unusable)?;
    let short_path = format!("/proc/self/fd/{}", folder.as_raw_fd());
    let socket = socket_in(Path::new(&short_path), &options);
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(socket).with_context(unusable)?;

    let mut url = Url::parse(&config.database)?;
    url.query_pairs_mut().append_pair("host", &short_path);
    let config = config.clone();
    tokio::spawn(async move {
        let _kept_open = folder;
        loop {
            match listener.accept().await {
                Ok((pool, _)) => drop(tokio::spawn(relay(pool, config.clone(), options.clone()))),
                Err(_) => sleep(RETRY).await,
            }
        }
    });
    Ok(url.into())
}

async fn relay(mut pool: UnixStream, config: Config, options: PgConnectOptions) {
    let mut server = loop {
        // An open port proves nothing: it may be a load balancer's, or that of a database in recovery.
        if database::answers(&config).await
            && let Ok(server) = dial(&config, &options).await
        {
            break server;
        }
        sleep(RETRY).await;
        if has_hung_up(&pool).await {
            return;
        }
    };
    let _ = tokio::io::copy_bidirectional(&mut pool, &mut server).await;
}

async fn has_hung_up(pool: &UnixStream) -> bool {
    !pool
        .ready(tokio::io::Interest::WRITABLE)
        .await
        .is_ok_and(|ready| !ready.is_write_closed())
}

async fn dial(config: &Config, options: &PgConnectOptions) -> io::Result<Connection> {
    let host = options.get_host();
    if let Some(folder) = options
        .get_socket()
        .map(PathBuf::as_path)
        .or(host.starts_with('/').then(|| Path::new(host)))
    {
        return Ok(Box::pin(
            UnixStream::connect(socket_in(folder, options)).await?,
        ));
    }
    // sqlx honours this, and does not give it back.
    let url = Url::parse(&config.database).map_err(io::Error::other)?;
    let address = url
        .query_pairs()
        .find(|(name, _)| name == "hostaddr")
        .map(|(_, value)| value.into_owned());
    let address = address.or_else(|| std::env::var("PGHOSTADDR").ok());
    let host = address.unwrap_or_else(|| host.trim_matches(['[', ']']).to_owned());
    Ok(Box::pin(peer::dial((host, options.get_port())).await?))
}

fn socket_in(folder: &Path, options: &PgConnectOptions) -> PathBuf {
    folder.join(format!(".s.PGSQL.{}", options.get_port()))
}
