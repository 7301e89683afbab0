//! Listing sandboxes.

use std::sync::Arc;

use aenv_control::{Labels, PageQuery, Sandbox, split_reference};
use aenv_model::Project;
use axum::extract::State;
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::types::{SandboxInfo, SandboxState};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Domain, Json, Query};
use crate::paging::{self, Page};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list))
        .routes(routes!(list_v1))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Filter {
    /// `key=value&…`, each part percent-encoded twice.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma.
    state: Option<String>,
    /// A template's name or id.
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    /// `desc`, the default, or `asc`.
    order: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

impl Filter {
    fn select(
        &self,
        app: &App,
        project: &Project,
        limit: usize,
    ) -> ApiResult<Vec<(Arc<Sandbox>, SandboxState)>> {
        let newest_first = match self.order.as_deref() {
            None | Some("desc") => true,
            Some("asc") => false,
            Some(other) => {
                return Err(ApiError::bad_request(format!(
                    "{other:?} is not an order: use asc or desc"
                )));
            }
        };
        let labels = metadata(self.metadata.as_deref().unwrap_or_default())?;
        let states = self
            .state
            .iter()
            .flat_map(|states| states.split(','))
            .filter(|state| !state.is_empty());
        let states = states.map(|state| match state {
            "running" => Ok(SandboxState::Running),
            "paused" => Ok(SandboxState::Paused),
            other => Err(ApiError::bad_request(format!(
                "{other:?} is not a state: use running or paused"
            ))),
        });
        let states = states.collect::<ApiResult<Vec<_>>>()?;
        let template = self
            .template
            .as_ref()
            .map(|text| app.images.existing(project, text));
        let template = template
            .as_deref()
            .map(|template| split_reference(project, template).0);
        let template_id = template
            .and_then(|name| app.control.names.get(project, name))
            .map(|entry| entry.id.clone());
        let is_wanted = |state| states.is_empty() || states.contains(&state);
        let matches = |sandbox: &Sandbox| {
            let is_from = |name| {
                sandbox.template == name
                    || sandbox.template_id == template_id.as_deref().unwrap_or(name)
            };
            SandboxState::of(sandbox).is_some_and(is_wanted)
                && sandbox.has_labels(&labels)
                && template.is_none_or(is_from)
                && self
                    .started_after
                    .is_none_or(|time| sandbox.started_at >= time)
        };
        let query = PageQuery {
            // One that is pausing still counts as running in control, and as paused for E2B.
            running: true,
            paused: is_wanted(SandboxState::Paused),
            newest_first,
            after: paging::cursor(self.next_token.as_deref())?,
            limit,
            matches: &matches,
        };
        let page = app.control.sandboxes.page(project, &query).into_iter();
        Ok(page
            .filter_map(|sandbox| SandboxState::of(&sandbox).map(|state| (sandbox, state)))
            .collect())
    }
}

/// The SDKs encode each key and value twice, before the whole is encoded as a query's value.
fn metadata(filter: &str) -> ApiResult<Labels> {
    let once = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let twice = |text: &str| once(&once(&text.replace('+', " ")));
    let pairs = filter
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| match pair.split_once('=') {
            Some((key, value)) => Ok((twice(key), twice(value))),
            None => Err(ApiError::bad_request(format!(
                "the metadata filter {pair:?} is not key=value"
            ))),
        });
    pairs.collect()
}

/// List sandboxes, newest first
#[utoipa::path(get, path = "/v2/sandboxes", tag = "sandboxes", params(Filter), responses((status = 200, body = [SandboxInfo])))]
async fn list(
    caller: Caller,
    State(app): State<App>,
    Domain(domain): Domain,
    Query(filter): Query<Filter>,
) -> ApiResult<Page<SandboxInfo>> {
    let limit = paging::length(filter.limit)?;
    let page = paging::cut(
        filter.select(&app, &caller.project, limit + 1)?,
        |(sandbox, _)| sandbox.cursor(),
        limit,
    );
    Ok(page.map(|(sandbox, state)| SandboxInfo::new(&sandbox, state, &domain)))
}

/// List every running sandbox, for older SDKs
#[utoipa::path(
    get, path = "/sandboxes", tag = "sandboxes", params(("metadata" = Option<String>, Query)),
    responses((status = 200, body = [SandboxInfo]))
)]
async fn list_v1(
    caller: Caller,
    State(app): State<App>,
    Domain(domain): Domain,
    Query(filter): Query<Filter>,
) -> ApiResult<Json<Vec<SandboxInfo>>> {
    let running = Filter {
        state: Some("running".into()),
        ..filter
    }
    .select(&app, &caller.project, usize::MAX)?;
    Ok(Json(
        running
            .iter()
            .map(|(sandbox, state)| SandboxInfo::new(sandbox, *state, &domain))
            .collect(),
    ))
}
