//! Docker's Engine API on a Unix socket, with a sandbox for each container.
//!
//! The front runs beside its clients and is itself a client of a [`Server`], so it can do only what its key can. What
//! Docker has and aenv has not (containers' names, commands and logs, and images' tags) it keeps in its folder.

mod archive;
mod attach;
mod build;
mod container;
mod create;
mod error;
mod exec;
mod filters;
mod hijack;
mod image_routes;
mod images;
mod inspect;
mod lifecycle;
mod log;
mod ports;
mod request;
mod routes;
mod run;
mod server;
mod store;
mod supported;

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::TaskTracker;

use crate::container::Container;
pub use crate::server::{Build, Server};

/// How long starts and removals that are under way get when the front stops.
const LAST_OPERATIONS: Duration = Duration::from_secs(10);

pub struct Config {
    /// Holds the records. One front at a time may use it.
    pub folder: PathBuf,
    /// For a container that sets no limit, unless its image is a name with a size of its own.
    pub memory_mib: u64,
}

struct Front {
    config: Config,
    server: Box<dyn Server>,
    /// By id.
    containers: Mutex<HashMap<String, Arc<Container>>>,
    execs: Mutex<HashMap<String, Arc<exec::Exec>>>,
    tags: Mutex<images::Tags>,
    /// Held for reading while a removed container's sandbox is being deleted.
    deletions: Arc<tokio::sync::RwLock<()>>,
    operations: TaskTracker,
}

/// Takes up the containers in the folder, and serves until `stop` completes. They run on after that.
pub async fn serve(
    listener: UnixListener,
    server: impl Server,
    config: Config,
    stop: impl Future<Output = ()>,
) -> std::io::Result<()> {
    let front = Arc::new(Front {
        server: Box::new(server),
        containers: Mutex::new(container::load_all(&config.folder)?),
        execs: Mutex::default(),
        tags: Mutex::new(images::Tags::load(&config.folder)?),
        deletions: Arc::default(),
        operations: TaskTracker::new(),
        config,
    });
    front.recover().await;
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(converse(front.clone(), stream))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept => {}
    }
    front.operations.close();
    let _ = tokio::time::timeout(LAST_OPERATIONS, front.operations.wait()).await;
    Ok(())
}

async fn converse(front: Arc<Front>, stream: UnixStream) {
    let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let answer = routes::answer(front.clone(), request.map(Body::new));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let connection = hyper::server::conn::http1::Builder::new()
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service);
    // A client may hang up at any time.
    let _ = connection.with_upgrades().await;
}

impl Front {
    /// Runs an operation to its end, even if its client hangs up.
    async fn finish<T: Send + 'static>(
        &self,
        operation: impl Future<Output = error::Result<T>> + Send + 'static,
    ) -> error::Result<T> {
        self.operations.spawn(operation).await?
    }
}

/// In the shape of Docker's.
fn new_id() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}
