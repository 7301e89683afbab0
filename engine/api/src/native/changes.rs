//! A stream that says what has changed in a project, so that nobody need ask again and again.

use std::convert::Infallible;
use std::time::Duration;

use aenv_control::{Revisions, Topic};
use aenv_model::Project;
use aenv_node_api::SandboxId;
use aenv_wire::process::CommandLog;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use http::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::extract::{Caller, Query, api_key};

/// The least time between two messages. What changes meanwhile is told in one.
const PACE: Duration = Duration::from_millis(400);
/// How often a guest is asked about its commands, of which it tells nobody.
const GLANCE: Duration = Duration::from_millis(600);
/// A client that hears nothing for much longer knows that the server is away.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(changes))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Interest {
    /// Also tell of this sandbox's commands and their output, as `commands`.
    #[param(value_type = Option<String>)]
    sandbox: Option<SandboxId>,
    /// One of that sandbox's services.
    service: Option<String>,
    /// End the stream after this long.
    seconds: Option<u32>,
}

struct Watcher {
    app: App,
    key: String,
    project: Project,
    is_admin: bool,
    interest: Interest,
    revisions: watch::Receiver<Revisions>,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    project: Revisions,
    nodes: u64,
    commands: Option<Vec<CommandLog>>,
}

impl Watcher {
    /// What has changed since the last look.
    async fn look(&mut self) -> Vec<Value> {
        let control = &self.app.control;
        let commands = match &self.interest.sandbox {
            Some(id) => {
                let service = self.interest.service.as_deref();
                control.sandboxes.glance(&self.project, id, service).await
            }
            None => None,
        };
        let of_server = control.changes().revisions(&Project::built_in());
        let now = Seen {
            project: *self.revisions.borrow_and_update(),
            nodes: if self.is_admin {
                of_server.of(Topic::Series)
            } else {
                0
            },
            commands,
        };
        let topics = now.project.changed_since(self.seen.project);
        let mut changed: Vec<_> = topics.map(|topic| json!(topic)).collect();
        changed.extend((now.nodes != self.seen.nodes).then(|| json!("nodes")));
        changed.extend((now.commands != self.seen.commands).then(|| json!("commands")));
        self.seen = now;
        changed
    }

    /// Absent once the key has been revoked.
    async fn next(&mut self) -> Option<String> {
        let beat_at = Instant::now() + HEARTBEAT;
        let patience = if self.interest.sandbox.is_some() {
            GLANCE
        } else {
            HEARTBEAT - PACE
        };
        loop {
            sleep(PACE).await;
            let _ = timeout(patience, self.revisions.changed()).await;
            self.app.control.keys.authenticate(&self.key)?;
            let changed = self.look().await;
            if !changed.is_empty() {
                return Some(message(changed));
            }
            if Instant::now() >= beat_at {
                return Some(":\n\n".to_owned());
            }
        }
    }
}

fn message(changed: Vec<Value>) -> String {
    format!("data: {}\n\n", json!({ "changed": changed }))
}

/// Follow what changes in the project
///
/// Each event is `{"changed": [...]}`, with some of `sandboxes`, `names`, `builds`, `series`, `nodes` and `commands`.
/// The first has none: whatever is asked for after it is either up to date, or followed by an event.
#[utoipa::path(
    get, path = "/aenv/v1/changes", tag = "aenv", params(Interest),
    responses((status = 200, description = "Server-sent events, and a comment after two silent seconds", content_type = "text/event-stream"))
)]
async fn changes(
    caller: Caller,
    State(app): State<App>,
    headers: HeaderMap,
    Query(interest): Query<Interest>,
) -> impl IntoResponse {
    let stopping = app.control.stopping().clone();
    let lifetime = Duration::from_secs(interest.seconds.unwrap_or(u32::MAX).into());
    let mut watcher = Watcher {
        key: api_key(&headers).unwrap_or_default().to_owned(),
        is_admin: caller.authority().is_admin(),
        revisions: app.control.changes().watch(&caller.project),
        project: caller.project,
        seen: Seen::default(),
        interest,
        app,
    };
    watcher.look().await;
    let later = stream::unfold(watcher, |mut watcher| async {
        Some((watcher.next().await?, watcher))
    });
    let later = later.take_until(timeout(lifetime, stopping.cancelled_owned()));
    let messages = stream::iter([message(Vec::new())]).chain(later);
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-store"),
        // nginx would hold the events back.
        ("x-accel-buffering", "no"),
    ];
    (
        headers,
        Body::from_stream(messages.map(Ok::<_, Infallible>)),
    )
}
