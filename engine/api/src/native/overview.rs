//! A project at a glance, and over time. An answer is no longer for a large project than for a small one.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use aenv_model::Project;
use axum::extract::State;
use chrono::Utc;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::PoolStatus;
use crate::App;
use crate::extract::{Caller, Json, Query};
use crate::recorder::{Nodes, Series};

const MOST_POOLS: usize = 16;
const MOST_PROJECTS: usize = 200;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(overview))
        .routes(routes!(series))
}

#[derive(Serialize, ToSchema)]
struct Overview {
    project: String,
    /// Some of those that this key may act in.
    projects: Vec<String>,
    version: &'static str,
    backend: String,
    running: usize,
    paused: usize,
    stopped: usize,
    /// Those of jobs, which are not among `running`.
    children: usize,
    pool_count: usize,
    /// At most 16: those in trouble, and then the busiest.
    pools: Vec<PoolStatus>,
    /// For the administrator of a cluster.
    nodes: Option<Nodes>,
}

/// Count a project's sandboxes, and describe its pools and the nodes
#[utoipa::path(get, path = "/aenv/v1/overview", tag = "aenv", responses((status = 200, body = Overview)))]
async fn overview(caller: Caller, State(app): State<App>) -> Json<Overview> {
    let control = &app.control;
    let project = &caller.project;
    let mut known = BTreeSet::from([project.owner()]);
    known.extend(control.names.projects());
    known.extend(control.sandboxes.projects());
    known.extend(
        control
            .keys
            .list()
            .into_iter()
            .filter_map(|key| key.project),
    );
    known.insert(Project::default());
    let known = known
        .iter()
        .filter(|it| caller.select(Some(it.as_str())).is_ok());

    let mut pools = control.pools.statuses(project);
    pools.sort_by_key(|pool| Reverse((pool.error.is_some(), pool.claimed, pool.warm)));
    let pool_count = pools.len();
    pools.truncate(MOST_POOLS);
    pools.sort_by(|a, b| a.name.cmp(&b.name));
    let tally = control.sandboxes.tally(project);
    Json(Overview {
        project: project.to_string(),
        projects: known.take(MOST_PROJECTS).map(Project::to_string).collect(),
        version: env!("CARGO_PKG_VERSION"),
        backend: control.info.backend.to_string(),
        running: tally.running,
        paused: tally.paused,
        stopped: tally.stopped,
        children: tally.children,
        pool_count,
        pools: pools.into_iter().map(Into::into).collect(),
        nodes: app
            .recorder
            .nodes()
            .filter(|_| caller.authority().is_admin()),
    })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    /// Only the points after this time, in milliseconds since 1970.
    #[serde(default)]
    since: i64,
}

#[derive(Serialize, ToSchema)]
struct History {
    /// The server's time, in milliseconds since 1970.
    now: i64,
    series: Vec<Series>,
}

/// Sandboxes, pools, latencies and nodes over time
#[utoipa::path(get, path = "/aenv/v1/series", tag = "aenv", params(Since), responses((status = 200, body = History)))]
async fn series(
    caller: Caller,
    State(app): State<App>,
    Query(Since { since }): Query<Since>,
) -> Json<History> {
    Json(History {
        now: Utc::now().timestamp_millis(),
        series: app
            .recorder
            .series(&caller.project, caller.authority().is_admin(), since),
    })
}
