//! What has happened to each sandbox: every change of its state.

use std::collections::VecDeque;
use std::sync::Arc;

use aenv_node_api::{SandboxId, State};
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Sandbox, no_sandbox};
use crate::{Control, Result, metrics};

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
        let phase = Self { state: first.state, began: first.at, seconds: (next.at - first.at).as_seconds_f64() };
        (!is_settled(first.state) && is_settled(next.state)).then_some(phase)
    }
}

/// The last sandboxes to go, so that one can still ask why.
#[derive(Default)]
pub(crate) struct Departed(Mutex<VecDeque<(SandboxId, String, Vec<Event>)>>);

impl Departed {
    pub(super) fn add(&self, sandbox: Arc<Sandbox>) {
        let mut departed = self.0.lock();
        if departed.len() == DEPARTED_KEPT {
            departed.pop_front();
        }
        departed.push_back((sandbox.id.clone(), sandbox.project.clone(), sandbox.events.clone()));
    }
}

impl Sandbox {
    /// Adds an event if the state or its cause is new. The first event always stays.
    pub(super) fn note_change(&mut self) {
        let (event, last) =
            (Event { at: Utc::now(), state: self.state, cause: self.cause.clone() }, self.events.last());
        if last.is_some_and(|last| last.state == event.state && last.cause == event.cause) {
            return;
        }
        if let Some(phase) = last.and_then(|last| Phase::between(last, &event)) {
            metrics::phase_ended(&phase);
        }
        tracing::debug!(sandbox = %self.id, state = %self.state, cause = self.cause);
        if self.events.len() == EVENTS_KEPT {
            self.events.remove(1);
        }
        self.events.push(event);
    }
}

impl Control {
    /// The latest of a project's sandboxes, oldest first.
    pub fn phases(&self, project: &str) -> Vec<Phase> {
        let mut phases = Vec::new();
        let mut add = |events: &[Event]| {
            // A full history has a gap after its first event.
            let whole = &events[usize::from(events.len() == EVENTS_KEPT)..];
            phases.extend(whole.windows(2).filter_map(|pair| Phase::between(&pair[0], &pair[1])));
        };
        self.all_sandboxes().iter().filter(|sandbox| sandbox.project == project).for_each(|it| add(&it.events));
        self.inner.departed.0.lock().iter().filter(|(_, owner, _)| owner == project).for_each(|it| add(&it.2));
        phases.sort_by_key(|phase| phase.began);
        phases.split_off(phases.len().saturating_sub(PHASES_GIVEN))
    }

    /// Oldest first. The sandbox may have been deleted a short while ago.
    pub fn events(&self, project: &str, id: &SandboxId) -> Result<Vec<Event>> {
        self.sandbox(project, id).map(|sandbox| sandbox.events.clone()).or_else(|_| {
            let departed = self.inner.departed.0.lock();
            let found = departed.iter().find(|(other, owner, _)| other == id && owner == project);
            found.map(|(.., events)| events.clone()).ok_or_else(|| no_sandbox(id))
        })
    }
}
