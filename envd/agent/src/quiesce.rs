//! Getting ready for a capture. The next init undoes it.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;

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
    send_volume_writes(agent).await?;
    // SAFETY: malloc_trim has no preconditions. Freed memory would otherwise be copied into every fork.
    unsafe { libc::malloc_trim(0) };

    let idle = agent.processes.are_done_with()
        && agent.watchers.is_empty()
        && init::would_boot_alike(agent);
    let mut response = http::json(&Quiesced { idle });
    http::set_header(&mut response, "connection", "close");
    Ok(response)
}

/// What a microVM's kernel has yet to send to a volume is part of its memory, so every copy would send it again.
async fn send_volume_writes(agent: &Agent) -> Result<()> {
    let Some(kernel) = &agent.kernel else {
        return Ok(());
    };
    let paths = kernel.lock().await.volume_paths();
    if paths.is_empty() {
        return Ok(());
    }
    blocking::run(move || {
        for path in paths {
            // The guest may have unmounted it. A write that is refused is dropped, and its program hears of that.
            if let Ok(volume) = OpenOptions::new()
                .read(true)
                .custom_flags(libc::O_DIRECTORY)
                .open(path)
            {
                let _ = nix::unistd::syncfs(&volume);
            }
        }
        Ok(())
    })
    .await
}
