//! Timeouts, idleness, retention, and kills that are tried again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_node_api::State;
use chrono::{TimeDelta, Utc};

use super::{LockedSandbox, Sandboxes};
use crate::Result;
use crate::sandbox::{OnTimeout, Role};

/// Times are the calendar's, which may be set while this sleeps.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const RETRY_PAUSE_AFTER: TimeDelta = TimeDelta::minutes(1);

pub(super) async fn watch_clock(sandboxes: Arc<Sandboxes>) {
    let launcher = &sandboxes.launcher;
    let due_sooner = launcher.table.lock().due_sooner();
    loop {
        let now = Utc::now();
        let due = launcher.table.lock().take_due(now);
        for row in due {
            let locked = LockedSandbox::wait_for(sandboxes.clone(), row);
            launcher.tasks.spawn(async move {
                let locked = locked.await;
                if let Err(error) = expire_if_due(&locked).await {
                    tracing::warn!(sandbox = %locked.get().id, %error, "cannot end a sandbox whose time is up");
                }
            });
        }
        let next = launcher.table.lock().next_due_time();
        let wait = next.map_or(LONGEST_SLEEP, |next| {
            (next - now).to_std().unwrap_or_default()
        });
        let _ = tokio::time::timeout(wait.min(LONGEST_SLEEP), due_sooner.notified()).await;
    }
}

async fn expire_if_due(locked: &LockedSandbox) -> Result<()> {
    let launcher = &locked.sandboxes.launcher;
    let now = Utc::now();
    let is_visited = locked.row.visits.load(Ordering::Acquire) > 0;
    let last_active = if is_visited {
        now
    } else {
        *locked.row.last_active.lock()
    };
    // Traffic does not touch the table, so this is where the table learns of it.
    let is_due = {
        let mut rows = launcher.table.lock();
        rows.update(&locked.row, |sandbox| sandbox.active_at = last_active);
        rows.has(&locked.row) && rows.claim_due(&locked.row, now)
    };
    if !is_due || launcher.tasks.stopping.is_cancelled() {
        return Ok(());
    }
    let sandbox = locked.get();
    if sandbox.role != Role::Listed {
        return launcher.discard(&locked.row).await;
    }
    let on_timeout = sandbox.lifecycle.on_timeout;
    if sandbox.state() == State::Stopped {
        return locked.destroy(None).await;
    }
    if sandbox.is_held_paused() || on_timeout == OnTimeout::Kill {
        let was_idle = sandbox.is_live() && sandbox.ends_at.is_none_or(|end| end > now);
        let cause = if was_idle {
            "it was idle for too long"
        } else {
            "its time was up"
        };
        return locked.destroy(Some(cause.into())).await;
    }
    let outcome = locked.pause_as_asked(on_timeout == OnTimeout::Pause).await;
    // Its user asked for it to be kept, so it runs on and is tried again.
    if let Err(error) = &outcome {
        locked.row.touch();
        locked.update(|sandbox| {
            sandbox.active_at = Utc::now();
            sandbox.ends_at = Some(Utc::now() + RETRY_PAUSE_AFTER);
            sandbox.problem = Some(format!("it could not be paused: {error}"));
        });
    }
    outcome
}
