//! Time that stands still from a quiesce until the next init, so that a pause uses up nobody's deadline.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

pub struct Clock {
    /// The time when the clock last stopped.
    banked: Cell<Duration>,
    running_since: Cell<Option<Instant>>,
    changed: Notify,
}

impl Clock {
    pub fn new() -> Self {
        Self {
            banked: Cell::default(),
            running_since: Cell::new(Some(Instant::now())),
            changed: Notify::new(),
        }
    }

    pub fn now(&self) -> Duration {
        self.banked.get()
            + self
                .running_since
                .get()
                .map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn stop(&self) {
        self.banked.set(self.now());
        self.running_since.set(None);
        self.changed.notify_waiters();
    }

    pub fn start(&self) {
        self.banked.set(self.now());
        self.running_since.set(Some(Instant::now()));
        self.changed.notify_waiters();
    }

    /// With no deadline, sleeps for ever.
    pub async fn sleep_until(&self, deadline: Option<Duration>) {
        let Some(deadline) = deadline else {
            return std::future::pending().await;
        };
        while let Some(left) = deadline
            .checked_sub(self.now())
            .filter(|left| !left.is_zero())
        {
            tokio::select! {
                () = self.changed.notified() => {}
                () = tokio::time::sleep(left), if self.running_since.get().is_some() => {}
            }
        }
    }
}
