//! The routes that change a container's state.

use std::sync::Arc;
use std::time::Duration;

use aenv_model::ErrorKind;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use nix::sys::signal::Signal;

use crate::Front;
use crate::container::{Container, Status};
use crate::error::{Error, Result, if_found};
use crate::request::{Query, given};
use crate::run::{KILLED, mark_removed};

/// Seconds between a stop's two signals.
const GRACE: i64 = 10;

fn answer(has_changed: bool) -> Response {
    match has_changed {
        true => StatusCode::NO_CONTENT.into_response(),
        false => StatusCode::NOT_MODIFIED.into_response(),
    }
}

pub(crate) async fn start(front: &Arc<Front>, container: Arc<Container>) -> Result<Response> {
    let this = front.clone();
    let start = async move {
        let mut listeners = container.operations.lock().await;
        match container.status() {
            Status::Running => Ok(false),
            Status::Paused => Err(container.paused()),
            Status::Removed => Err(container.gone()),
            Status::Created | Status::Exited => {
                this.launch(&container, &mut listeners).await.map(|()| true)
            }
        }
    };
    front.finish(start).await.map(answer)
}

pub(crate) async fn stop(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
) -> Result<Response> {
    let config = container.record().config;
    let first = query.text("signal").or(given(&config.stop_signal));
    let first = first.map_or(Ok(libc::SIGTERM), parse_signal)?;
    let seconds = query.number("t")?.or(config.stop_timeout).unwrap_or(GRACE);
    let grace = seconds
        .try_into()
        .map_or(Duration::MAX, Duration::from_secs);
    let this = front.clone();
    let stop = async move {
        let Some(ends) = signal(&this, &container, first).await? else {
            return Ok(false);
        };
        let ended = || container.until(|state| state.ends > ends);
        if tokio::time::timeout(grace, ended()).await.is_err() {
            signal(&this, &container, libc::SIGKILL).await?;
            ended().await;
        }
        Ok(true)
    };
    front.finish(stop).await.map(answer)
}

pub(crate) async fn restart(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
) -> Result<Response> {
    if container.record().host.auto_remove == Some(true) {
        return Err(Error::unsupported("restarting a container that has --rm"));
    }
    stop(front, container.clone(), query).await?;
    start(front, container).await?;
    Ok(answer(true))
}

pub(crate) async fn kill(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
) -> Result<Response> {
    let number = query
        .text("signal")
        .map_or(Ok(libc::SIGKILL), parse_signal)?;
    let this = front.clone();
    let kill = async move {
        let ends = signal(&this, &container, number).await?;
        let ends = ends.ok_or_else(|| container.not_running())?;
        if number == libc::SIGKILL {
            container.until(|state| state.ends > ends).await;
        }
        Ok(true)
    };
    front.finish(kill).await.map(answer)
}

/// Wakes a paused container for it. Gives how often it had ended before, or `None` if it has no process.
async fn signal(front: &Front, container: &Container, number: i32) -> Result<Option<u64>> {
    let _lock = container.operations.lock().await;
    let (control, ends) = {
        let state = container.state.borrow();
        (state.control.clone(), state.ends)
    };
    let (Some(control), Some(sandbox)) = (control, container.sandbox()) else {
        return Ok(None);
    };
    if container.status() == Status::Paused {
        thaw(front, container, &sandbox).await?;
    }
    match control.signal(number).await {
        // Someone paused its sandbox, or that is gone.
        Err(error) if error.kind == ErrorKind::NotRunning => {
            if if_found(front.server.resume(&sandbox, true).await)?.is_some() {
                if_found(control.signal(number).await)?;
            }
        }
        sent => drop(if_found(sent)?),
    }
    Ok(Some(ends))
}

/// If the sandbox is gone, the follower of its process finds that out.
async fn thaw(front: &Front, container: &Container, sandbox: &str) -> Result<()> {
    if_found(front.server.resume(sandbox, true).await)?;
    container.update(|state| state.record.status = Status::Running);
    Ok(())
}

pub(crate) async fn pause(front: &Arc<Front>, container: Arc<Container>) -> Result<Response> {
    let this = front.clone();
    let pause = async move {
        let _lock = container.operations.lock().await;
        match (container.status(), container.sandbox()) {
            (Status::Running, Some(sandbox)) => this.server.pause(&sandbox, true).await?,
            (Status::Paused, _) => {
                let id = &container.id;
                return Err(Error::conflict(format!("Container {id} is already paused")));
            }
            _ => return Err(container.not_running()),
        }
        container.update(|state| state.record.status = Status::Paused);
        Ok(true)
    };
    front.finish(pause).await.map(answer)
}

pub(crate) async fn unpause(front: &Arc<Front>, container: Arc<Container>) -> Result<Response> {
    let this = front.clone();
    let unpause = async move {
        let _lock = container.operations.lock().await;
        let (Status::Paused, Some(sandbox)) = (container.status(), container.sandbox()) else {
            // Docker's status for this.
            let id = &container.id;
            return Err(Error::internal(format!("Container {id} is not paused")));
        };
        thaw(&this, &container, &sandbox).await.map(|()| true)
    };
    front.finish(unpause).await.map(answer)
}

pub(crate) async fn remove(
    front: &Arc<Front>,
    container: Arc<Container>,
    query: &Query,
) -> Result<Response> {
    let force = query.flag("force");
    let this = front.clone();
    let remove = async move {
        let mut listeners = container.operations.lock().await;
        let record = container.record();
        if record.status == Status::Removed {
            return Err(container.gone());
        }
        let runs = record.status.has_process();
        if runs && !force {
            return Err(Error::conflict(format!(
                "You cannot remove a {} container {}. Stop the container before attempting removal or force remove",
                record.status.as_str(),
                container.id
            )));
        }
        // If the server is away, the container stays, to be removed again.
        if let Some(sandbox) = &record.sandbox {
            if_found(this.server.delete(sandbox).await)?;
        }
        listeners.shutdown().await;
        mark_removed(&container, if runs { KILLED } else { record.exit_code });
        this.forget(&container);
        Ok(true)
    };
    front.finish(remove).await.map(answer)
}

/// `9`, `KILL` or `SIGKILL`.
pub(crate) fn parse_signal(text: &str) -> Result<i32> {
    let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
    let named = name.parse::<Signal>().ok().map(|signal| signal as i32);
    let number = named.or(text.parse().ok().filter(|it| (1..=64).contains(it)));
    number.ok_or_else(|| Error::invalid(format!("Invalid signal: {text}")))
}
