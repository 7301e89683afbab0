//! Renewing a lease. Only a lease that somebody has ended is lost: a database that does not answer ends none.

use std::time::Duration;

use sqlx::any::AnyRow;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::Config;
use crate::database::Session;

pub enum Renewal {
    Granted { asked: Instant, row: AnyRow },
    Unanswered,
}

/// Renews a lease until it has been ended, and reports each attempt. The statement takes the seconds and the epoch, and
/// gives a row if the lease is still this holder's.
pub fn hold(
    config: &Config,
    renew: &'static str,
    epoch: i64,
    mut report: impl FnMut(Renewal) + Send + 'static,
) -> AbortOnDropHandle<()> {
    let mut session = Session::new(config);
    let lease = config.lease;
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut was_answered = true;
        loop {
            let asked = Instant::now();
            let answer = session
                .fetch(sqlx::query(renew).bind(lease.as_secs_f64()).bind(epoch))
                .await;
            match (&answer, was_answered) {
                (Err(error), true) => tracing::warn!("cannot reach the database: {error}"),
                (Ok(_), false) => tracing::info!("the database is back"),
                _ => {}
            }
            was_answered = answer.is_ok();
            match answer {
                Ok(Some(row)) => report(Renewal::Granted { asked, row }),
                Ok(None) => return,
                Err(_) => report(Renewal::Unanswered),
            }
            sleep((lease / 8).min(Duration::from_secs(2))).await;
        }
    }))
}
