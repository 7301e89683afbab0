//! Getting ready for a capture. The next init undoes it.

use std::fs::File;

use aenv_wire::quiesce::{QuiesceRequest, Quiesced};

use crate::agent::Agent;
use crate::error::{Context, Result};
use crate::http::{self, Response};
use crate::server::ConnectionId;
use crate::{blocking, init};

pub async fn quiesce(
    agent: &Agent,
    connection: ConnectionId,
    request: QuiesceRequest,
) -> Result<Response> {
    agent.connections.close_all_but(connection).await;
    // After a capture that was never undone, a process that waits for a volume could not end.
    if let Some(kernel) = &agent.kernel {
        kernel.lock().await.release_volumes();
    }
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
    hold_volumes(agent).await?;
    // SAFETY: malloc_trim has no preconditions. Freed memory would otherwise be copied into every fork.
    unsafe { libc::malloc_trim(0) };

    let idle = agent.processes.are_done_with()
        && agent.watchers.is_empty()
        && init::would_boot_alike(agent);
    let mut response = http::json(&Quiesced { idle });
    http::set_header(&mut response, "connection", "close");
    Ok(response)
}

async fn hold_volumes(agent: &Agent) -> Result<()> {
    let Some(kernel) = &agent.kernel else {
        return Ok(());
    };
    let mut kernel = kernel.clone().lock_owned().await;
    if !kernel.has_volumes() {
        return Ok(());
    }
    blocking::run(move || {
        kernel.hold_volumes();
        Ok(())
    })
    .await
}
