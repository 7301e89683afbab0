//! A health check, run as Docker runs it.

use std::time::Duration;

use aenv_dsl::Health;
use aenv_model::{ErrorKind, Fault};
use aenv_node_api::HealthCheck;
use aenv_wire::init::Defaults;
use tokio::time::{Instant, sleep};

use super::guest::{Guest, image_command};
use crate::recipe::brief;
use crate::{Error, Result};

/// Docker's interval, and its timeout.
const DEFAULT_MS: u64 = 30_000;
const DEFAULT_RETRIES: u64 = 3;
/// Nothing is gained by waiting longer between tries. Trying at once would be wrong: PostgreSQL's image answers
/// from a server that it is about to stop, while it sets itself up.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The image's check, with what `given` changes of it and Docker's defaults.
fn merged(given: &Health, image: &HealthCheck) -> HealthCheck {
    let pick = |given: Option<u64>, image, default| {
        let mut choices = given.into_iter().chain([image]);
        choices.find(|value| *value > 0).unwrap_or(default)
    };
    HealthCheck {
        test: given.test.clone().unwrap_or_else(|| image.test.clone()),
        interval_ms: pick(given.interval_ms, image.interval_ms, DEFAULT_MS),
        timeout_ms: pick(given.timeout_ms, image.timeout_ms, DEFAULT_MS),
        start_period_ms: pick(given.start_period_ms, image.start_period_ms, 0),
        retries: pick(given.retries.map(u64::from), image.retries, DEFAULT_RETRIES),
    }
}

impl Guest<'_> {
    pub async fn until_healthy(
        &self,
        given: &Health,
        image: &HealthCheck,
        defaults: &Defaults,
    ) -> Result<()> {
        let check = merged(given, image);
        if check.test.is_empty() {
            return Err(Error::invalid(
                "the image has no HEALTHCHECK: give the service a `healthcheck` with a `test`",
            ));
        }
        let start_period = Duration::from_millis(check.start_period_ms);
        let patience =
            start_period + Duration::from_millis(check.interval_ms.saturating_mul(check.retries));
        let quiet = self.quietly();
        let began = Instant::now();
        let mut failures = 0;
        loop {
            sleep(Duration::from_millis(check.interval_ms).min(LONGEST_PAUSE)).await;
            let is_counted = began.elapsed() >= start_period;
            let command = image_command(&check.test, None, defaults);
            let Err(error) = quiet
                .run(command, Some(check.timeout_ms.div_ceil(1000)))
                .await
            else {
                return Ok(());
            };
            if error.kind == ErrorKind::NotRunning {
                return Err(error);
            }
            failures += u64::from(is_counted);
            if failures >= check.retries && began.elapsed() >= patience {
                let error = Error {
                    kind: ErrorKind::Invalid,
                    fault: Fault::Guest,
                    ..error
                };
                return Err(error.during(format_args!(
                    "{} still fails after {} s (`retries` and `start_period` wait longer)",
                    brief(&check.test.join(" ")),
                    began.elapsed().as_secs()
                )));
            }
        }
    }
}
