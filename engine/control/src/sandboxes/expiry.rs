//! Timeouts, idleness and retention.

use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_node_api::State;
use chrono::{DateTime, TimeDelta, Utc};

use super::{OnTimeout, Slot, Turn};
use crate::{Control, Result};

const TICK: Duration = Duration::from_millis(200);
/// How long a sandbox that died stays listed with its cause.
const STOPPED_FOR: TimeDelta = TimeDelta::minutes(10);
const RETRY_PAUSE_AFTER: TimeDelta = TimeDelta::minutes(1);

impl Slot {
    fn is_due(&self, now: DateTime<Utc>) -> bool {
        let sandbox = self.get();
        let passed = |time: Option<DateTime<Utc>>| time.is_some_and(|time| time <= now);
        let idle = |limit| {
            self.visits.load(Ordering::Acquire) == 0 && self.last_active.lock().elapsed() >= Duration::from_secs(limit)
        };
        match sandbox.state {
            State::Running => passed(sandbox.ends_at) || sandbox.profile.timeouts.idle.is_some_and(idle),
            State::Paused if sandbox.parked => passed(sandbox.ends_at),
            State::Paused => passed(sandbox.expires_at()),
            State::Stopped => passed(sandbox.halted_at.map(|stopped| stopped + STOPPED_FOR)),
            _ => false,
        }
    }
}

impl Control {
    pub(crate) async fn watch_clock(self) {
        loop {
            tokio::time::sleep(TICK).await;
            let now = Utc::now();
            let due = self.slots().into_iter().filter(|slot| slot.is_due(now));
            // A busy sandbox is looked at again on the next tick.
            for turn in due.filter_map(Slot::try_turn).filter(|turn| turn.slot.is_due(now)) {
                let this = self.clone();
                self.inner.operations.spawn(async move {
                    if let Err(error) = this.expire(&turn).await {
                        tracing::warn!(sandbox = %turn.get().id, %error, "cannot end a sandbox whose time is up");
                    }
                });
            }
        }
    }

    async fn expire(&self, turn: &Turn) -> Result<()> {
        let sandbox = turn.get();
        let on_timeout = sandbox.lifecycle.on_timeout;
        match sandbox.state {
            State::Running if on_timeout != OnTimeout::Kill => {
                let outcome = self.suspend(turn, on_timeout == OnTimeout::Pause, false).await;
                // Its user asked for it to be kept, so it runs on and is tried again.
                if let Err(error) = &outcome {
                    turn.slot.touch();
                    turn.update(|sandbox| {
                        sandbox.ends_at = Some(Utc::now() + RETRY_PAUSE_AFTER);
                        sandbox.cause = Some(format!("it could not be paused: {error}"));
                    });
                }
                outcome
            }
            State::Paused if sandbox.parked && on_timeout != OnTimeout::Kill => self.unpark(turn).await,
            State::Stopped => self.destroy(turn).await,
            _ => {
                turn.update(|sandbox| {
                    (sandbox.state, sandbox.cause) = (State::Stopped, Some("its time was up".into()))
                });
                self.destroy(turn).await
            }
        }
    }
}
