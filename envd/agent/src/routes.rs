//! Which function answers which request.

use std::rc::Rc;

use aenv_wire::route::*;
use hyper::body::Incoming;

use crate::agent::Agent;
use crate::error::{Code, Failure, Result};
use crate::http::{self, Head, Response, framed_message, json, message};
use crate::server::ConnectionId;
use crate::{files, init, metrics, process, quiesce, tunnel};

pub async fn answer(
    agent: Rc<Agent>,
    connection: ConnectionId,
    request: hyper::Request<Incoming>,
) -> Response {
    let (head, body) = request.into_parts();
    let on_failure = match head.uri.path() {
        START | CONNECT | WATCH_DIR => http::stream_failure,
        path if path.starts_with("/process.") || path.starts_with("/filesystem.") => {
            http::unary_failure
        }
        _ => http::plain_failure,
    };
    dispatch(&agent, connection, head, body)
        .await
        .unwrap_or_else(on_failure)
}

async fn dispatch(
    agent: &Rc<Agent>,
    connection: ConnectionId,
    mut head: Head,
    body: Incoming,
) -> Result<Response> {
    let user = || agent.user(http::username(&head)?.as_deref());
    match (head.method.as_str(), head.uri.path()) {
        ("GET", HEALTH) => Ok(http::respond(204, "text/plain", http::whole(""))),
        ("GET", METRICS) => Ok(json(&metrics::sample(&agent.meter)?)),
        ("GET", ENVS) => Ok(json(&agent.defaults.borrow().env)),
        ("GET", LOGS) => {
            let bytes = http::query(&head, "bytes").map_or(Ok(usize::MAX), |text| text.parse());
            let bytes = bytes.map_err(|_| Failure::invalid("`bytes` must be a number"))?;
            Ok(json(&agent.processes.logs(bytes)))
        }
        ("GET", FILES) => files::download(&head, user()?).await,
        ("POST", FILES) => files::upload(&head, user(), body).await,

        ("POST", INIT) => init::apply(agent, message(body).await?).await,
        ("POST", QUIESCE) => quiesce::quiesce(agent, connection, message(body).await?).await,
        ("GET", ARCHIVE) => files::pack(agent, &head).await,
        ("PUT", ARCHIVE) => files::extract(agent, &head, body).await,
        ("GET", TUNNEL) => tunnel::open(agent, &mut head).await,

        ("POST", START) => process::start(agent, &head, framed_message(body).await?),
        ("POST", CONNECT) => process::connect(agent, &head, framed_message(body).await?),
        ("POST", LIST) => message(body)
            .await
            .map(|aenv_wire::Empty {}| json(&agent.processes.list())),
        ("POST", UPDATE) => process::update(agent, message(body).await?),
        ("POST", SEND_INPUT) => process::send_input(agent, message(body).await?).await,
        ("POST", SEND_SIGNAL) => process::send_signal(agent, message(body).await?).await,
        ("POST", CLOSE_STDIN) => process::close_stdin(agent, message(body).await?),

        ("POST", STAT) => files::stat(message(body).await?, user()?).await,
        ("POST", MAKE_DIR) => files::make_dir(message(body).await?, user()?).await,
        ("POST", MOVE) => files::rename(message(body).await?, user()?).await,
        ("POST", LIST_DIR) => files::list_dir(message(body).await?, user()?).await,
        ("POST", REMOVE) => files::remove(message(body).await?, user()?).await,
        ("POST", WATCH_DIR) => agent
            .watchers
            .stream(&head, framed_message(body).await?, &user()?),
        ("POST", CREATE_WATCHER) => Ok(json(
            &agent.watchers.create(message(body).await?, &user()?)?,
        )),
        ("POST", GET_WATCHER_EVENTS) => {
            Ok(json(&agent.watchers.take_events(message(body).await?)?))
        }
        ("POST", REMOVE_WATCHER) => Ok(json(&agent.watchers.remove(message(body).await?)?)),

        (method, path) => Err(Failure::new(
            Code::Unimplemented,
            format!("envd has no route {method} {path}"),
        )),
    }
}
