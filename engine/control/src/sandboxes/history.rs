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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: DateTime<Utc>,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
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
        let (at, last) = (Utc::now(), self.events.last());
        if last.is_some_and(|last| last.state == self.state && last.cause == self.cause) {
            return;
        }
        if let Some(last) = last.filter(|last| last.state != self.state && self.state != State::Stopped) {
            metrics::phase_ended(last.state, (at - last.at).as_seconds_f64());
        }
        tracing::debug!(sandbox = %self.id, state = %self.state, cause = self.cause);
        if self.events.len() == EVENTS_KEPT {
            self.events.remove(1);
        }
        self.events.push(Event { at, state: self.state, cause: self.cause.clone() });
    }
}

impl Control {
    /// Oldest first. The sandbox may have been deleted a short while ago.
    pub fn events(&self, project: &str, id: &SandboxId) -> Result<Vec<Event>> {
        self.sandbox(project, id).map(|sandbox| sandbox.events.clone()).or_else(|_| {
            let departed = self.inner.departed.0.lock();
            let found = departed.iter().find(|(other, owner, _)| other == id && owner == project);
            found.map(|(.., events)| events.clone()).ok_or_else(|| no_sandbox(id))
        })
    }
}
