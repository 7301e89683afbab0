//! Renewing a lease. Only a lease that somebody has ended is lost: a database that does not answer ends none.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

pub trait Lease: Send + 'static {
    type Grant: Send;

    /// Absent if the lease is no longer this holder's.
    fn renew(&mut self) -> impl Future<Output = Result<Option<Self::Grant>>> + Send;
}

pub enum Renewal<G> {
    Granted { asked: Instant, grant: G },
    Unanswered,
}

/// Renews a lease until it has been ended, and reports each attempt.
pub fn hold<L: Lease>(
    mut lease: L,
    length: Duration,
    mut report: impl FnMut(Renewal<L::Grant>) + Send + 'static,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut was_answered = true;
        loop {
            let asked = Instant::now();
            let answer = lease.renew().await;
            match (&answer, was_answered) {
                (Err(error), true) => tracing::warn!("cannot reach the database: {error:#}"),
                (Ok(_), false) => tracing::info!("the database is back"),
                _ => {}
            }
            was_answered = answer.is_ok();
            match answer {
                Ok(Some(grant)) => report(Renewal::Granted { asked, grant }),
                Ok(None) => return,
                Err(_) => report(Renewal::Unanswered),
            }
            sleep(length / 8).await;
        }
    }))
}
