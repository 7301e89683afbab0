//! What E2B's API has no words for, under `/aenv/v1`.

mod admin;
mod board;
mod browse;
mod changes;
mod images;
mod names;
mod overview;
mod ports;
mod project;
mod published;
mod sandboxes;
mod types;

use utoipa_axum::router::OpenApiRouter;

pub use self::types::*;
use crate::App;

pub(crate) fn routes() -> OpenApiRouter<App> {
    admin::routes()
        .merge(board::routes())
        .merge(browse::routes())
        .merge(changes::routes())
        .merge(images::routes())
        .merge(names::routes())
        .merge(overview::routes())
        .merge(ports::routes())
        .merge(project::routes())
        .merge(published::routes())
        .merge(sandboxes::routes())
}
