//! Holding a lease. It expires by the database's clock, and its holder gives it up earlier by its own.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::Config;
use crate::database::Session;

/// How long a holder trusts a lease after asking for it. The last third is for stopping what it runs.
pub fn trusted_for(lease: Duration) -> Duration {
    lease * 2 / 3
}

/// Renews a lease that was asked for at `asked`, and says why once it is lost. The statement takes the seconds and the
/// epoch, and gives a row if the lease is still this holder's.
pub fn hold(config: &Config, renew: &'static str, epoch: i64, mut asked: Instant) -> AbortOnDropHandle<String> {
    let (mut session, lease) = (Session::new(config), config.lease);
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut trouble = "this process was held up".to_owned();
        loop {
            let attempt = async {
                sleep((lease / 8).min(Duration::from_secs(2))).await;
                (Instant::now(), session.fetch(sqlx::query(renew).bind(lease.as_secs_f64()).bind(epoch)).await)
            };
            match timeout_at(asked + trusted_for(lease), attempt).await {
                Ok((at, Ok(Some(_)))) => asked = at,
                Ok((_, Ok(None))) => return "it has been ended".into(),
                Ok((_, Err(error))) => trouble = error.to_string(),
                Err(_) => return format!("it could not be renewed in time: {trouble}"),
            }
        }
    }))
}
