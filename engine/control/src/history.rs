//! What has happened to each sandbox: every change of its state.

use std::time::Duration;

use aenv_node_api::State;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::metrics;
use crate::sandbox::{Role, Sandbox, Stage};

const EVENTS_KEPT: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: DateTime<Utc>,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// A state that a sandbox passed through on its way to running or paused.
#[derive(Clone, Copy)]
pub struct Phase {
    pub state: State,
    pub began: DateTime<Utc>,
    pub seconds: f64,
}

impl Phase {
    fn between(first: &Event, next: &Event) -> Option<Self> {
        let is_settled = |state| matches!(state, State::Running | State::Paused);
        let phase = Self {
            state: first.state,
            began: first.at,
            seconds: (next.at - first.at).as_seconds_f64(),
        };
        (!is_settled(first.state) && is_settled(next.state)).then_some(phase)
    }
}

impl Sandbox {
    /// Adds an event if the state or its cause is new.
    pub(crate) fn note_change(&mut self) {
        self.note(Event {
            at: Utc::now(),
            state: self.state(),
            cause: self.cause().map(str::to_owned),
        });
    }

    /// For a state that has just ended, which a call's answer may tell of before the node's stream does.
    pub(crate) fn note_passed(&mut self, state: State, lasted: Duration) {
        let Some(last) = self.events.last().filter(|last| last.state != state) else {
            return;
        };
        if self.stage == Stage::HandedOut && state != State::Creating {
            self.note(Event {
                at: last.at.max(Utc::now() - lasted),
                state,
                cause: None,
            });
        }
    }

    /// The first event always stays.
    fn note(&mut self, event: Event) {
        let last = self.events.last();
        if (self.role != Role::Listed && self.child.is_none())
            || last.is_some_and(|last| last.state == event.state && last.cause == event.cause)
        {
            return;
        }
        if let Some(phase) = last.and_then(|last| Phase::between(last, &event)) {
            metrics::phase_ended(&phase);
            self.ended_phases.push(phase);
        }
        tracing::debug!(sandbox = %self.id, state = %event.state, cause = event.cause);
        if self.events.len() == EVENTS_KEPT {
            self.events.remove(1);
        }
        self.events.push(event);
    }
}
