//! Templates and snapshots as images: what a container of each would run.

use aenv_control::{DEFAULT_TAG, Entry, Target, split_reference};
use aenv_model::Project;
use axum::extract::State;
use chrono::DateTime;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{Image, Pull};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Json, Query};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list, pull))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// A name, which is built if it is lazy, or an image, which is not pulled.
    name: Option<String>,
}

/// List the names that are built, as images
#[utoipa::path(get, path = "/aenv/v1/images", tag = "aenv", params(Filter), responses((status = 200, body = [Image])))]
async fn list(
    Caller { project, .. }: Caller,
    State(app): State<App>,
    Query(filter): Query<Filter>,
) -> ApiResult<Json<Vec<Image>>> {
    if let Some(name) = filter.name {
        let known = app.images.existing(&project, &name);
        return Ok(Json(vec![find(&app, &project, &known).await?]));
    }
    let mut images = Vec::new();
    for entry in app.control.names.list(&project) {
        for tag in entry.tags().into_keys() {
            if let Some(target) = entry.target(tag) {
                let name = entry.name();
                images.push(describe(&app, &project, Some(&entry), name, tag, target).await?);
            }
        }
    }
    Ok(Json(images))
}

/// Make the template of an image in a registry, unless it exists
#[utoipa::path(post, path = "/aenv/v1/images", tag = "aenv", request_body = Pull, responses((status = 200, body = Image)))]
async fn pull(
    caller: Caller,
    State(app): State<App>,
    Json(body): Json<Pull>,
) -> ApiResult<Json<Image>> {
    let project = &caller.project;
    let source = app
        .images
        .source_of_image(project, caller.authority(), &body.image)
        .await?;
    Ok(Json(find(&app, project, source.reference()).await?))
}

async fn find(app: &App, project: &Project, reference: &str) -> ApiResult<Image> {
    let names = &app.control.names;
    let (name, tag) = split_reference(project, reference);
    if reference.contains("://") || aenv_model::check_catalog_name("template", name).is_err() {
        let message = format!("{reference:?} has not been pulled into project {project:?}");
        return Err(ApiError::not_found(message));
    }
    let held = names.resolve(project, reference).await?;
    let entry = names.get(project, name);
    let name = entry.as_deref().map_or(name, Entry::name);
    let tag = tag.unwrap_or(DEFAULT_TAG);
    describe(app, project, entry.as_deref(), name, tag, &held.target).await
}

/// A built-in has no entry.
async fn describe(
    app: &App,
    project: &Project,
    entry: Option<&Entry>,
    name: &str,
    tag: &str,
    target: &Target,
) -> ApiResult<Image> {
    let versions = entry.map_or(&[][..], |entry| &entry.versions);
    let version = versions
        .iter()
        .rfind(|version| version.target.as_ref() == Some(target));
    let process = app.images.process(project, &target.snapshot).await?;
    let process = process.unwrap_or_default();
    let defaults = target.profile.defaults.clone();
    // An image's template is collected and made again, so only its reference lasts.
    let lasting = version.filter(|_| !name.contains('/'));
    Ok(Image {
        name: match tag {
            DEFAULT_TAG => name.to_owned(),
            tag => format!("{name}:{tag}"),
        },
        source: lasting.map_or_else(|| name.to_owned(), |it| format!("{name}:{}", it.id)),
        snapshot: target.snapshot.to_string(),
        created_at: version.map_or(DateTime::UNIX_EPOCH, |version| version.created_at),
        cpus: target.profile.machine.cpus,
        memory_mib: target.profile.machine.memory_mib,
        env: defaults.env,
        user: defaults.user,
        workdir: defaults.workdir,
        entrypoint: process.entrypoint,
        cmd: process.cmd,
    })
}
