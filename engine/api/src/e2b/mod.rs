//! E2B's control plane, but for templates.

mod command_line;
mod create;
mod list;
mod sandboxes;
mod snapshots;
mod types;
mod volumes;

use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub(crate) fn routes() -> OpenApiRouter<App> {
    let routers = [
        command_line::routes(),
        create::routes(),
        list::routes(),
        sandboxes::routes(),
        snapshots::routes(),
        volumes::routes(),
    ];
    routers
        .into_iter()
        .fold(OpenApiRouter::new(), OpenApiRouter::merge)
}
