//! The gateway's HTTP server, which passes a sandbox's requests on to its upstreams.

mod forward;
mod mask;

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_model::Upstream;
use aenv_net::GatewayListener;
use aenv_node_api::Route;
use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::forward::Forwarder;
use crate::guests::Guests;
use crate::sandbox::Sandbox;

/// Of one sandbox. Each costs the server two descriptors.
const MOST_CONNECTIONS: usize = 128;
const IDLE_DEADLINE: Duration = Duration::from_secs(120);
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// One sandbox's upstreams, which are read without waiting for its lock.
pub struct Access {
    routes: Mutex<Vec<Route>>,
    connections: Semaphore,
}

impl Access {
    pub fn to(routes: &[Route]) -> Self {
        Self {
            routes: Mutex::new(routes.to_vec()),
            connections: Semaphore::new(MOST_CONNECTIONS),
        }
    }

    pub fn set(&self, routes: &[Route]) {
        *self.routes.lock() = routes.to_vec();
    }

    fn find(&self, name: &str) -> Option<Route> {
        self.routes
            .lock()
            .iter()
            .find(|it| it.name == name)
            .cloned()
    }
}

pub async fn listen(guests: &Arc<Guests>, stopping: &CancellationToken) -> Result<()> {
    let listener = guests.host.networks.listen(Upstream::PORT).await?;
    let accepting = accept(listener, Arc::downgrade(guests), stopping.clone());
    tokio::spawn(stopping.clone().run_until_cancelled_owned(accepting));
    Ok(())
}

async fn accept(listener: GatewayListener, guests: Weak<Guests>, stopping: CancellationToken) {
    let forwarder = Arc::new(Forwarder::default());
    loop {
        let Ok((stream, caller)) = listener.accept().await else {
            // Out of descriptors. The connection waits in the backlog.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // Of a group's services, only the main one has the sandbox's id.
        let sandbox = guests.upgrade().and_then(|it| it.table.find(&caller).ok());
        if let Some(sandbox) = sandbox.filter(|it| !it.upstreams.routes.lock().is_empty()) {
            let serving = serve(stream, sandbox, guests.clone(), forwarder.clone());
            tokio::spawn(stopping.clone().run_until_cancelled_owned(serving));
        }
    }
}

async fn serve(
    stream: TcpStream,
    sandbox: Arc<Sandbox>,
    guests: Weak<Guests>,
    forwarder: Arc<Forwarder>,
) {
    let Ok(_place) = sandbox.upstreams.connections.try_acquire() else {
        return;
    };
    let _ = stream.set_nodelay(true);
    // A capture drops a container's connections without a word.
    let _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
    let _ = rustix::net::sockopt::set_tcp_keepidle(&stream, Duration::from_secs(30));
    let _ = rustix::net::sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(5));
    let service = service_fn(|request| {
        let forwarding = forwarder.answer(&sandbox.upstreams, request);
        async { Ok::<_, Infallible>(forwarding.await) }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_DEADLINE)
        .serve_connection(TokioIo::new(stream), service);
    // Nor does a sandbox that ends close them, and a model would go on writing for it.
    let ended = async {
        while guests
            .upgrade()
            .is_some_and(|it| it.table.find(&sandbox.id).is_ok())
        {
            tokio::time::sleep(CHECK_EVERY).await;
        }
    };
    tokio::select! {
        _ = connection => {}
        () = ended => {}
    }
}
