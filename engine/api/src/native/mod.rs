//! What E2B's API has no words for, under `/aenv/v1`.

mod admin;
mod names;
mod project;
mod published;
mod sandboxes;
mod types;

use utoipa_axum::router::OpenApiRouter;

pub use self::types::*;
use crate::App;

pub(crate) fn routes() -> OpenApiRouter<App> {
    admin::routes()
        .merge(names::routes())
        .merge(project::routes())
        .merge(published::routes())
        .merge(sandboxes::routes())
}
