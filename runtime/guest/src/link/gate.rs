//! Whether requests may pass, must wait, or fail.

use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Result};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::session::Session;
use super::{Detach, Dial};
use crate::message::internal;

/// Longer than any capture.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// How long after a connection breaks the node may take to say that the sandbox died.
const DEATH_NOTICE: Duration = Duration::from_secs(1);

/// Counts detaches. A stream belongs to one epoch, and ends with it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Epoch(u64);

#[derive(Default)]
struct State {
    dial: Option<Arc<dyn Dial>>,
    session: Option<Arc<Session>>,
    open: bool,
    detached: bool,
    epoch: Epoch,
    last_detach: Option<Detach>,
}

/// Permission to use the link. A capture waits for it to be dropped.
pub struct Permit {
    pub session: Arc<Session>,
    pub epoch: Epoch,
    _in_flight: TaskTrackerToken,
}

#[derive(Default)]
pub struct Gate(watch::Sender<State>);

impl Gate {
    pub fn epoch(&self) -> Epoch {
        self.0.borrow().epoch
    }

    pub fn last_detach(&self) -> Option<Detach> {
        self.0.borrow().last_detach
    }

    pub fn not_running(&self) -> Error {
        let state = if matches!(self.last_detach(), Some(Detach::Paused | Detach::Moving)) {
            "paused"
        } else {
            "not running"
        };
        Error::new(ErrorKind::NotRunning, format!("the sandbox is {state}"))
    }

    /// Waits out a capture. Given an epoch, it fails if that has ended, even if another has begun.
    pub async fn enter(&self, epoch: Option<Epoch>) -> Result<Permit> {
        let mut changes = self.0.subscribe();
        let epoch = epoch.unwrap_or_else(|| self.epoch());
        let over = |state: &State| state.detached || state.epoch != epoch;
        let permit = {
            let state = timeout(
                MAX_WAIT,
                changes.wait_for(|state| state.open || over(state)),
            )
            .await;
            let state = state
                .map_err(|_| internal("the sandbox did not come back from a snapshot"))?
                .map_err(internal)?;
            // Taken under the lock, so that `close` cannot come between.
            let session = state.session.clone().filter(|_| !over(&state));
            session.map(|session| Permit {
                _in_flight: session.requests.token(),
                session,
                epoch,
            })
        };
        permit.ok_or_else(|| self.not_running())
    }

    /// The error for a connection that broke.
    pub async fn explain(&self, epoch: Epoch, cause: impl std::fmt::Display) -> Error {
        let mut changes = self.0.subscribe();
        let died = timeout(DEATH_NOTICE, changes.wait_for(|state| state.epoch != epoch))
            .await
            .is_ok();
        if died {
            self.not_running()
        } else {
            internal(format!("lost the connection to the sandbox: {cause}"))
        }
    }

    pub fn dial(&self) -> Result<Arc<dyn Dial>> {
        let dial = self.0.borrow().dial.clone();
        dial.ok_or_else(|| self.not_running())
    }

    /// Makes a session the current one, so that a detach ends it. Requests do not use it yet.
    pub fn prepare(&self, dial: Arc<dyn Dial>) -> Arc<Session> {
        let session = Session::new(dial.clone());
        self.0.send_modify(|state| {
            state
                .session
                .replace(session.clone())
                .inspect(|old| old.ended.cancel());
            state.dial = Some(dial);
            state.open = false;
        });
        session
    }

    /// Fails if the session has been ended meanwhile.
    pub fn open(&self, session: &Session) -> Result<()> {
        let opened = self.0.send_if_modified(|state| {
            let alive = !session.ended.is_cancelled();
            if alive {
                state.open = true;
                state.detached = false;
            }
            alive
        });
        if opened {
            Ok(())
        } else {
            Err(self.not_running())
        }
    }

    pub fn close(&self) -> Option<Arc<Session>> {
        self.0.send_modify(|state| state.open = false);
        self.0.borrow().session.clone()
    }

    pub fn detach(&self, why: Detach) {
        self.0.send_modify(|state| {
            state
                .session
                .take()
                .inspect(|session| session.ended.cancel());
            // A pause detaches more than once, and streams may not have read the first reason yet.
            let is_moving = state.detached && state.last_detach == Some(Detach::Moving);
            let why = match why {
                Detach::Paused if is_moving => Detach::Moving,
                why => why,
            };
            *state = State {
                detached: true,
                epoch: Epoch(state.epoch.0 + 1),
                last_detach: Some(why),
                ..State::default()
            };
        });
    }
}
