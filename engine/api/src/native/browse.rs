//! Looking at sandboxes: lists, use and logs. None of it wakes a sandbox, or keeps one from being idle.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_control::{Labels, Sandbox};
use aenv_node_api::SandboxId;
use aenv_wire::process::{CommandLog, Killer};
use axum::extract::State;
use axum::response::IntoResponse;
use chrono::DateTime;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::{events_of, row};
use super::{Command, SandboxLogs, SandboxRow, Usage};
use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Caller, Id, Json, Query};

const MOST_MEASURED: usize = 200;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list))
        .routes(routes!(logs))
        .routes(routes!(usage))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Choice {
    /// Each word must be in its id, its source, its cause or one of its labels, in any case.
    search: Option<String>,
    /// `running` (with the states between), `paused`, `stopped`, or `deleted` for those that lately were.
    #[param(value_type = Option<String>)]
    state: Option<Standing>,
    /// The name, the job or the sandbox that it was started from.
    source: Option<String>,
    /// `oldest`, the default, `newest`, `ending`, `source`, `cpu` or `memory`.
    #[param(value_type = Option<String>)]
    #[serde(default)]
    sort: Order,
    /// Give each running one's `usage`, as sorting by it does.
    #[serde(default)]
    usage: bool,
    #[serde(default)]
    offset: usize,
    /// All, when absent.
    limit: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Standing {
    Running,
    Paused,
    Stopped,
    Deleted,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    Oldest,
    Newest,
    Ending,
    Source,
    Cpu,
    Memory,
}

type Usages = HashMap<SandboxId, aenv_node_api::Usage>;

/// `label` may come several times, which a struct cannot take.
fn parse(pairs: Vec<(String, String)>) -> ApiResult<(Labels, Choice)> {
    let (labels, others): (Vec<_>, Vec<_>) = pairs.into_iter().partition(|it| it.0 == "label");
    let label = |(_, text): &(String, String)| match text.split_once('=') {
        Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
        None => Err(ApiError::bad_request(format!(
            "label={text} is not a filter: use label=key=value"
        ))),
    };
    let others = serde_urlencoded::to_string(others).unwrap_or_default();
    let choice = serde_urlencoded::from_str(&others).map_err(|error| {
        ApiError::bad_request(format!("{error}; for a label, use label=key=value"))
    })?;
    Ok((labels.iter().map(label).collect::<ApiResult<_>>()?, choice))
}

/// `text` is only scratch, so that a search allocates once.
fn has_words(sandbox: &Sandbox, words: &[&str], text: &mut String) -> bool {
    text.clear();
    for part in [
        sandbox.id.as_str(),
        &sandbox.source,
        sandbox.cause().unwrap_or_default(),
    ] {
        text.extend([part, " "]);
    }
    for (key, value) in &sandbox.labels {
        text.extend([key, "=", value, " "]);
    }
    match text.is_ascii() {
        true => text.make_ascii_lowercase(),
        false => *text = text.to_lowercase(),
    }
    words.iter().all(|word| text.contains(word))
}

fn standing(sandbox: &Sandbox) -> Standing {
    match sandbox.state() {
        aenv_node_api::State::Paused => Standing::Paused,
        aenv_node_api::State::Stopped => Standing::Stopped,
        _ => Standing::Running,
    }
}

fn compare(order: Order, usages: &Usages, a: &Sandbox, b: &Sandbox) -> Ordering {
    let oldest = || (a.created_at, a.index, &a.id).cmp(&(b.created_at, b.index, &b.id));
    let most = |of: fn(&aenv_node_api::Usage) -> f64| {
        let amount = |sandbox: &Sandbox| usages.get(&sandbox.id).map_or(-1.0, of);
        amount(b).total_cmp(&amount(a))
    };
    let end = |it: &Sandbox| {
        let end = it.ends_at.filter(|_| it.is_live() || it.wakes_on_use);
        (end.is_none(), end)
    };
    let first = match order {
        Order::Oldest => Ordering::Equal,
        Order::Newest => oldest().reverse(),
        Order::Ending => end(a).cmp(&end(b)),
        Order::Source => a.source.cmp(&b.source),
        Order::Cpu => most(|usage| usage.cpu_percent),
        Order::Memory => most(|usage| usage.memory_used as f64),
    };
    first.then_with(oldest)
}

/// List sandboxes in every state, and the running children of jobs
#[utoipa::path(
    get, path = "/aenv/v1/sandboxes", tag = "aenv",
    params(("label" = Option<Vec<String>>, Query, description = "`key=value`. A sandbox must have them all"), Choice),
    responses((status = 200, body = [SandboxRow], headers(("x-total-count" = usize, description = "On all pages"))))
)]
async fn list(
    Caller { project, .. }: Caller,
    State(app): State<App>,
    Query(query): Query<Vec<(String, String)>>,
) -> ApiResult<impl IntoResponse> {
    let (labels, choice) = parse(query)?;
    let sandboxes = &app.control.sandboxes;
    let search = choice.search.unwrap_or_default().to_lowercase();
    let words: Vec<_> = search.split_whitespace().collect();
    let end = choice
        .offset
        .saturating_add(choice.limit.unwrap_or(usize::MAX));
    let is_departed = choice.state == Some(Standing::Deleted);
    let is_plain = labels.is_empty()
        && words.is_empty()
        && choice.state.is_none()
        && choice.source.is_none()
        && matches!(choice.sort, Order::Oldest | Order::Newest);

    let newest_first = choice.sort == Order::Newest;
    let mut chosen: Vec<Arc<Sandbox>> = match is_departed {
        true => sandboxes.departed(&project),
        false => sandboxes.shown(
            &project,
            newest_first,
            if is_plain { end } else { usize::MAX },
        ),
    };
    let mut scratch = String::new();
    chosen.retain(|sandbox| {
        sandbox.has_labels(&labels)
            && (is_departed || choice.state.is_none_or(|state| standing(sandbox) == state))
            && choice
                .source
                .as_ref()
                .is_none_or(|it| *it == sandbox.source)
            && (words.is_empty() || has_words(sandbox, &words, &mut scratch))
    });
    let total = match is_plain {
        true => sandboxes.tally(&project).total(),
        false => chosen.len(),
    };

    let ids = |some: &[Arc<Sandbox>]| Vec::from_iter(some.iter().map(|it| it.id.clone()));
    let mut usages = match choice.sort {
        Order::Cpu | Order::Memory => sandboxes.usage(&project, ids(&chosen)).await,
        _ => Usages::new(),
    };
    chosen.sort_by(|a, b| compare(choice.sort, &usages, a, b));
    chosen.truncate(end);
    let page = chosen.get(choice.offset..).unwrap_or_default();
    if choice.usage && usages.is_empty() {
        usages = sandboxes.usage(&project, ids(page)).await;
    }
    let rows = page.iter().map(|sandbox| SandboxRow {
        usage: usages.get(&sandbox.id).map(Usage::from),
        ..row_of(sandbox, is_departed)
    });
    Ok((
        [("x-total-count", total.to_string())],
        Json(Vec::from_iter(rows)),
    ))
}

fn row_of(sandbox: &Sandbox, is_departed: bool) -> SandboxRow {
    let mut row = row(sandbox);
    if is_departed {
        row.state = "deleted".to_owned();
    }
    row
}

impl From<&aenv_node_api::Usage> for Usage {
    fn from(usage: &aenv_node_api::Usage) -> Self {
        let cpu_percent = Some(usage.cpu_percent).filter(|it| it.is_finite());
        Self {
            cpu_percent: (cpu_percent.unwrap_or(0.0) * 10.0).round() / 10.0,
            memory_mib: usage.memory_used.div_ceil(1 << 20),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Ids {
    /// At most 200, joined by commas.
    ids: String,
}

/// The use of CPU and memory of some sandboxes, by id
///
/// Those that do not run are left out. A sample may be ten seconds old.
#[utoipa::path(
    get, path = "/aenv/v1/usage", tag = "aenv", params(Ids),
    responses((status = 200, body = BTreeMap<String, Usage>))
)]
async fn usage(
    caller: Caller,
    State(app): State<App>,
    Query(Ids { ids }): Query<Ids>,
) -> ApiResult<Json<BTreeMap<SandboxId, Usage>>> {
    let ids: Vec<_> = ids.split(',').filter_map(|id| id.parse().ok()).collect();
    if ids.len() > MOST_MEASURED {
        let message = format!("ask for at most {MOST_MEASURED} sandboxes at once");
        return Err(ApiError::bad_request(message));
    }
    let usages = app.control.sandboxes.usage(&caller.project, ids).await;
    let usages = usages.into_iter().map(|(id, usage)| (id, (&usage).into()));
    Ok(Json(usages.collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InService {
    /// One of a group's. Its main one, when absent.
    service: Option<String>,
}

/// A sandbox's history and its latest commands, even if it is paused or was lately deleted
#[utoipa::path(
    get, path = "/aenv/v1/sandboxes/{id}/logs", tag = "aenv", params(("id" = String, Path), InService),
    responses((status = 200, body = SandboxLogs))
)]
async fn logs(
    Caller { project, .. }: Caller,
    State(app): State<App>,
    Id(id): Id,
    Query(InService { service }): Query<InService>,
) -> ApiResult<Json<SandboxLogs>> {
    let sandboxes = &app.control.sandboxes;
    let (before, _) = sandboxes.recall(&project, &id)?;
    let commands = sandboxes.commands(&before, service.as_deref()).await?;
    // Asking may have brought news of its limits.
    let (sandbox, is_departed) = sandboxes.recall(&project, &id).unwrap_or((before, true));
    let has_ended = sandbox.state() == aenv_node_api::State::Stopped;
    let command = |log| command(log, has_ended);
    Ok(Json(SandboxLogs {
        sandbox: row_of(&sandbox, is_departed),
        events: events_of(&sandbox),
        commands: commands.list.into_iter().map(command).collect(),
        note: commands.note,
    }))
}

fn command(log: CommandLog, has_sandbox_ended: bool) -> Command {
    let is_cut_off = has_sandbox_ended && log.status == "running";
    let cause = match log.killed_by {
        _ if is_cut_off => Some("its sandbox ended"),
        Some(Killer::Memory) => Some("the sandbox ran out of memory"),
        Some(Killer::Timeout) => Some("it ran out of time"),
        Some(Killer::Client) => Some("a client ended it"),
        Some(Killer::Unknown) | None => None,
    };
    Command {
        pid: log.pid,
        command: log.command,
        started_at: DateTime::from_timestamp_millis(log.started_ms).filter(|_| log.started_ms > 0),
        millis: log.millis,
        status: if is_cut_off {
            "ended".into()
        } else {
            log.status
        },
        exit_code: log.exit_code,
        cause: cause.map(String::from),
        written: log.written,
        output: log.output,
    }
}
