//! Getting ready for a capture. The next init undoes it.

use std::fs::File;

use aenv_wire::Empty;
use aenv_wire::quiesce::QuiesceRequest;

use crate::agent::Agent;
use crate::blocking;
use crate::error::{Context, Result};
use crate::http::{self, Response};
use crate::server::ConnectionId;

pub async fn quiesce(agent: &Agent, connection: ConnectionId, request: QuiesceRequest) -> Result<Response> {
    agent.connections.close_all_but(connection).await;
    if request.options.kill_processes {
        agent.processes.kill_all().await?;
    }
    agent.clock.stop();
    agent.processes.apply(&request.marks);
    agent.watchers.disarm();
    if request.options.sync {
        let root = File::open("/").doing("open the root directory")?;
        blocking::run(move || nix::unistd::syncfs(&root).doing("sync the root filesystem")).await?;
    }
    // SAFETY: malloc_trim has no preconditions. Freed memory would otherwise be copied into every fork.
    unsafe { libc::malloc_trim(0) };

    let mut response = http::json(&Empty {});
    http::set_header(&mut response, "connection", "close");
    Ok(response)
}
