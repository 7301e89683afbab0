//! The routes that build things: those for files, and E2B's for templates.

mod builds;
mod catalog;
mod files;
mod tags;
mod verify;

use aenv_graph::Graph;
use utoipa_axum::router::OpenApiRouter;

use crate::error::ApiError;

pub(crate) fn routes(graph: Graph) -> OpenApiRouter {
    files::routes()
        .merge(builds::routes())
        .merge(catalog::routes())
        .merge(tags::routes())
        .merge(verify::routes())
        .with_state(graph)
}

impl From<aenv_model::Error> for ApiError {
    fn from(error: aenv_model::Error) -> Self {
        aenv_model::Error::from(error).into()
    }
}
