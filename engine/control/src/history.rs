//! What has happened to each sandbox: every change of its state.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::Project;
use aenv_node_api::{SandboxId, State};
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::metrics;
use crate::sandbox::{Role, Sandbox, Stage};

const EVENTS_KEPT: usize = 32;
const DEPARTED_KEPT: usize = 500;
const PHASES_GIVEN: usize = 500;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: DateTime<Utc>,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// A state that a sandbox passed through on its way to running or paused.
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

/// The last sandboxes to go, so that one can still ask why.
#[derive(Default)]
pub(crate) struct Departed(Mutex<VecDeque<(SandboxId, Project, Vec<Event>)>>);

impl Departed {
    pub fn add(&self, sandbox: &Sandbox) {
        let mut departed = self.0.lock();
        if departed.len() == DEPARTED_KEPT {
            departed.pop_front();
        }
        departed.push_back((
            sandbox.id.clone(),
            sandbox.project.clone(),
            sandbox.events.clone(),
        ));
    }

    pub fn events(&self, project: &Project, id: &SandboxId) -> Option<Vec<Event>> {
        let departed = self.0.lock();
        departed
            .iter()
            .find(|(other, owner, _)| other == id && owner == project)
            .map(|(.., events)| events.clone())
    }

    /// The latest of these and of `present`, oldest first.
    pub fn phases(&self, project: &Project, present: &[Arc<Sandbox>]) -> Vec<Phase> {
        let departed = self.0.lock();
        let gone = departed
            .iter()
            .filter(|(_, owner, _)| owner == project)
            .map(|(.., events)| events);
        let mut phases = Vec::new();
        for events in present.iter().map(|sandbox| &sandbox.events).chain(gone) {
            // A full history has a gap after its first event.
            let whole = &events[usize::from(events.len() == EVENTS_KEPT)..];
            phases.extend(
                whole
                    .windows(2)
                    .filter_map(|pair| Phase::between(&pair[0], &pair[1])),
            );
        }
        phases.sort_by_key(|phase| phase.began);
        phases.split_off(phases.len().saturating_sub(PHASES_GIVEN))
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
        if self.role != Role::Listed
            || last.is_some_and(|last| last.state == event.state && last.cause == event.cause)
        {
            return;
        }
        if let Some(phase) = last.and_then(|last| Phase::between(last, &event)) {
            metrics::phase_ended(&phase);
        }
        tracing::debug!(sandbox = %self.id, state = %event.state, cause = event.cause);
        if self.events.len() == EVENTS_KEPT {
            self.events.remove(1);
        }
        self.events.push(event);
    }
}
