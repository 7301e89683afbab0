//! The routes that build things: those for files, and E2B's for templates.

mod builds;
mod catalog;
mod files;
mod storage;
mod tags;

use aenv_graph::Graph;
use utoipa_axum::router::OpenApiRouter;

pub(crate) fn routes(graph: Graph) -> OpenApiRouter {
    files::routes()
        .merge(builds::routes())
        .merge(catalog::routes())
        .merge(tags::routes())
        .merge(storage::routes())
        .with_state(graph)
}
