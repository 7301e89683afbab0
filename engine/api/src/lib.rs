//! One HTTP listener for three things: E2B's control plane, aenv's own routes and the proxy into sandboxes.

#![forbid(unsafe_code)]

mod authority;
pub mod cluster;
mod dashboard;
mod e2b;
mod error;
mod extract;
mod graph;
pub mod native;
mod paging;
mod proxy;
mod recorder;
mod router;
mod server;
mod tls;
mod trace;

use std::sync::Arc;

use aenv_control::{Control, ShutDown};
use aenv_graph::{Graph, ImageTemplates};
use tokio::net::TcpListener;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use crate::authority::AUTHORITY_FILE;
pub use crate::error::ErrorBody;
pub use crate::proxy::gateway;
pub use crate::server::run;
pub use crate::tls::{Tls, provider as crypto_provider};

#[derive(Clone, Default)]
pub struct Config {
    /// Sandboxes' ports are at `<port>-<id>.<domain>`. When absent, the host that each client asked for.
    pub domain: Option<String>,
    pub tls: Option<Tls>,
    /// The key of a new sandbox's metadata that gives its image, if the request names no template.
    pub image_metadata_key: Option<String>,
    /// Present on a cluster's scheduler.
    pub cluster: Option<Arc<dyn cluster::Cluster>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A client asked for it, and the sandboxes are paused.
    Shutdown,
    /// `terminate` completed, and the sandboxes are still running.
    Terminated,
}

/// Makes an [`Api`] and serves it.
pub async fn serve(
    listener: TcpListener,
    control: Control,
    graph: Graph,
    config: Config,
    terminate: impl Future<Output = ()>,
) -> anyhow::Result<Exit> {
    Ok(Api::new(control, graph, config)
        .serve(listener, terminate)
        .await)
}

/// A server that is past everything that can keep it from starting, and so may be announced to clients.
pub struct Api {
    app: App,
    router: axum::Router,
}

impl Api {
    pub fn new(control: Control, graph: Graph, config: Config) -> Self {
        let app = Arc::new(Server {
            control,
            images: graph.image_templates(),
            graph: graph.clone(),
            recorder: recorder::Recorder::default(),
            config,
            upstreams: proxy::Upstreams::default(),
            signers: proxy::Signers::default(),
            shut_down: OnceCell::new(),
            shutting_down: CancellationToken::new(),
        });
        Self {
            router: router::router(&app, graph),
            app,
        }
    }

    /// Serves until a client asks for a shutdown or `terminate` completes. Either way control has stopped on return.
    pub async fn serve(self, listener: TcpListener, terminate: impl Future<Output = ()>) -> Exit {
        let Self { app, router } = self;
        let stop = async {
            tokio::select! {
                () = terminate => {}
                () = app.shutting_down.cancelled() => {}
            }
            app.control.sandboxes.stop().await;
            if !app.shutting_down.is_cancelled() {
                return Exit::Terminated;
            }
            app.shut_down().await;
            Exit::Shutdown
        };
        let shared = app.clone();
        let handle = move |request| dispatch(shared.clone(), router.clone(), request);
        tokio::select! {
            exit = run(listener, app.config.tls.as_ref(), handle, stop) => exit,
            never = app.upstreams.close_idle() => match never {},
            never = app.record_forever() => match never {},
        }
    }
}

/// The proxy looks first, because a sandbox has paths such as `/health` too.
async fn dispatch(
    app: App,
    router: axum::Router,
    mut request: axum::extract::Request,
) -> axum::response::Response {
    let site = proxy::Site::of(app.config.domain.as_deref(), &request);
    if let Some(route) = proxy::route(app.config.domain.as_deref(), &mut request) {
        let span = aenv_trace::serve("proxy", &request);
        return site.confine(proxy::forward(&app, route, request).instrument(span).await);
    }
    cluster::hold_back_new_work(&app, request.method(), request.uri().path()).await;
    let changes_keys = cluster::changes_gateways_keys(&app, &request);
    request.extensions_mut().insert(app);
    let Ok(response) = tower::ServiceExt::oneshot(router, request).await;
    if changes_keys && response.status().is_success() {
        tokio::time::sleep(cluster::KEYS_LAST).await;
    }
    response
}

type App = Arc<Server>;

struct Server {
    control: Control,
    graph: Graph,
    images: ImageTemplates,
    recorder: recorder::Recorder,
    config: Config,
    upstreams: proxy::Upstreams,
    signers: proxy::Signers,
    shut_down: OnceCell<ShutDown>,
    shutting_down: CancellationToken,
}

impl Server {
    /// Pauses every sandbox, once however many ask.
    async fn shut_down(&self) -> &ShutDown {
        self.shutting_down.cancel();
        self.shut_down
            .get_or_init(|| self.control.sandboxes.shut_down())
            .await
    }

    fn scheme(&self) -> &'static str {
        self.config.scheme()
    }
}

impl Config {
    fn scheme(&self) -> &'static str {
        match &self.tls {
            Some(tls) if !tls.is_optional => "https",
            _ => "http",
        }
    }
}
