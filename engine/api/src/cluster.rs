//! The routes about a cluster's nodes, and their bodies.

use std::sync::Arc;
use std::time::Duration;

use aenv_control::Control;
use aenv_model::Result;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ApiError, ApiResult};
use crate::extract::{Admin, Json, Path};
use crate::{App, Server};

/// How long a gateway trusts the keys that it has read. A change of a key is answered only after that.
pub const KEYS_LAST: Duration = Duration::from_millis(500);

#[async_trait::async_trait]
pub trait Cluster: Send + Sync + 'static {
    fn nodes(&self) -> Vec<NodeRow>;
    /// Waits while the database is away.
    async fn until_writable(&self);
    async fn drain(&self, control: &Control, node: &str) -> Result<Drained>;
    async fn undrain(&self, node: &str) -> Result<()>;
}

/// `GET /aenv/v1/nodes` gives these, by name.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeRow {
    pub name: String,
    pub address: String,
    /// `ready`, or why it is given no new sandboxes: `lost`, `stopped`, `unreachable`, `leaving`, `drained`,
    /// `cordoned`, `unready` or `incompatible`.
    pub state: String,
    /// What is wrong with it, and what to do.
    #[serde(default)]
    pub problem: Option<String>,
    /// Rises each time that it joins after a loss.
    pub epoch: i64,
    pub memory_mib: u64,
    /// What its running sandboxes have declared.
    pub used_mib: u64,
    pub volumes: usize,
    /// Those that run on it, warm spares and builds included.
    pub sandboxes: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    pub moved: usize,
    /// A line for each sandbox or volume that is still on the node, or that could not be resumed elsewhere.
    pub left: Vec<String>,
}

/// Holds back a request for new sandboxes while the database is away. Otherwise their timeouts would run while it
/// waited, and they would be made even for a caller who has given up.
pub(crate) async fn hold_back_new_work(app: &App, method: &http::Method, path: &str) {
    if let Some(cluster) = &app.config.cluster
        && method == http::Method::POST
        && (path.ends_with("/sandboxes") || path.ends_with("/fork"))
    {
        cluster.until_writable().await;
    }
}

pub(crate) fn changes_gateways_keys(app: &App, request: &axum::extract::Request) -> bool {
    let is_about_keys = request.uri().path().starts_with("/aenv/v1/keys");
    app.config.cluster.is_some() && is_about_keys && !request.method().is_safe()
}

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(nodes))
        .routes(routes!(drain, undrain))
}

impl Server {
    fn cluster(&self) -> ApiResult<&Arc<dyn Cluster>> {
        let alone = || {
            ApiError::bad_request(
                "this server is one host, not a cluster: set AENV_URL to a gateway",
            )
        };
        self.config.cluster.as_ref().ok_or_else(alone)
    }

    pub(crate) fn refuse_in_cluster(&self, instead: &str) -> ApiResult<()> {
        match self.config.cluster {
            Some(_) => Err(ApiError::bad_request(format!(
                "this is a cluster: {instead}"
            ))),
            None => Ok(()),
        }
    }
}

/// List a cluster's nodes
#[utoipa::path(get, path = "/aenv/v1/nodes", tag = "admin", responses((status = 200, body = [NodeRow])))]
async fn nodes(_: Admin, State(app): State<App>) -> ApiResult<Json<Vec<NodeRow>>> {
    Ok(Json(app.cluster()?.nodes()))
}

/// Give a node no new sandboxes, and move those that it has
#[utoipa::path(
    post, path = "/aenv/v1/nodes/{name}/drain", tag = "admin", params(("name" = String, Path)),
    responses((status = 200, body = Drained))
)]
async fn drain(
    _: Admin,
    State(app): State<App>,
    Path(name): Path<String>,
) -> ApiResult<Json<Drained>> {
    Ok(Json(app.cluster()?.drain(&app.control, &name).await?))
}

/// Give a drained node sandboxes again
#[utoipa::path(
    delete, path = "/aenv/v1/nodes/{name}/drain", tag = "admin", params(("name" = String, Path)),
    responses((status = 204))
)]
async fn undrain(
    _: Admin,
    State(app): State<App>,
    Path(name): Path<String>,
) -> ApiResult<StatusCode> {
    app.cluster()?.undrain(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
