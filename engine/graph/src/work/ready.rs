//! `start` and `ready`: a process that is left running, and the wait until it is up.

use std::time::Duration;

use aenv_dsl::{Probe, Ready};
use aenv_model::{ErrorKind, Fault};
use aenv_node_api::Connection;
use aenv_wire::init::Defaults;
use axum::body::Body;
use futures::StreamExt;
use http::{Request, header};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::guest::{Guest, Running, command};
use crate::recipe::brief;
use crate::{Error, Result};

const READY_TIMEOUT_SECS: u64 = 120;
/// With no `ready`, how long a `start` command has in which to fail.
const SETTLE: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

impl Guest<'_> {
    pub async fn bring_up(
        &self,
        start: Option<&aenv_dsl::Command>,
        ready: &[Ready],
        defaults: &Defaults,
    ) -> Result<()> {
        let Some(start) = start else {
            return self.all_ready(ready, defaults).await;
        };
        let title = format!("start {}", brief(&start.command));
        let blame = |error: Error| error.during(&title).at(start.place);
        self.announce(&title);
        let launch = command(&start.command, start.user.as_deref(), defaults)
            .background()
            .tag("start");
        let mut running = self.start(launch).await.map_err(blame)?;

        let mut waiting = std::pin::pin!(async {
            if ready.is_empty() {
                tokio::time::sleep(SETTLE).await;
            }
            self.all_ready(ready, defaults).await
        });
        // A command that ends well has perhaps left a daemon behind, so only `ready` can tell.
        let outcome = tokio::select! {
            outcome = &mut waiting => outcome,
            exit = self.wait(&mut running) => {
                self.check(&mut running, exit.map_err(blame)?).await.map_err(blame)?;
                if ready.is_empty() { Ok(()) } else { waiting.await }
            }
        };
        outcome.map_err(|error| with_output_of(&running, error))
    }

    pub fn announce(&self, text: &str) {
        if !self.quiet {
            self.work.step(text.to_owned(), false);
        }
    }

    async fn all_ready(&self, ready: &[Ready], defaults: &Defaults) -> Result<()> {
        for ready in ready {
            let title = match &ready.probe {
                Probe::Health(_) => "the health check".to_owned(),
                Probe::Port(port) => format!("ready port={port}"),
                Probe::Http(url) => format!("ready http={}", brief(url)),
                Probe::Run(script) => format!("ready run={}", brief(script)),
            };
            self.announce(&title);
            let waited = self
                .work
                .or_cancel(self.until_ready(ready, defaults))
                .await?;
            waited.map_err(|error| error.during(title).at(ready.place))?;
        }
        Ok(())
    }

    async fn until_ready(&self, ready: &Ready, defaults: &Defaults) -> Result<()> {
        let seconds = ready.timeout_secs.unwrap_or(READY_TIMEOUT_SECS);
        let began = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            let left = seconds.saturating_sub(began.elapsed().as_secs()).max(1);
            let Err(error) = self.probe(&ready.probe, defaults, left).await else {
                return Ok(());
            };
            if error.kind == ErrorKind::NotRunning {
                return Err(error);
            }
            if began.elapsed().as_secs() >= seconds {
                let error = Error {
                    kind: ErrorKind::Invalid,
                    fault: Fault::Guest,
                    ..error
                };
                return Err(error.during(format_args!(
                    "not ready after {seconds} s (`timeout=` waits longer)"
                )));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    async fn probe(&self, probe: &Probe, defaults: &Defaults, seconds_left: u64) -> Result<()> {
        let dial = |port| {
            self.work
                .graph
                .control()
                .traffic
                .dial(self.sandbox.id().clone(), port)
        };
        match probe {
            Probe::Run(script) => {
                let quiet = Guest {
                    quiet: true,
                    ..Guest::new(self.work, self.sandbox)
                };
                quiet
                    .run(command(script, None, defaults), Some(seconds_left))
                    .await
                    .map(drop)
            }
            Probe::Health(_) => Err(Error::invalid("health checks are not supported")),
            Probe::Port(port) => self.within(CONNECTION_TIMEOUT, dial(*port)).await.map(drop),
            Probe::Http(url) => {
                let url: http::Uri = url
                    .parse()
                    .map_err(|_| Error::invalid(format!("{url:?} is not a URL")))?;
                let exchange = async { get(dial(url.port_u16().unwrap_or(80)).await?, &url).await };
                self.within(CONNECTION_TIMEOUT, exchange).await
            }
        }
    }
}

/// Fails unless the answer is a success or a redirection.
async fn get(connection: Connection, url: &http::Uri) -> Result<()> {
    let query = url
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    let request = Request::get(format!("{}{query}", url.path()))
        .header(
            header::HOST,
            url.authority()
                .map_or("localhost", |authority| authority.as_str()),
        )
        .header(header::CONNECTION, "close")
        .body(Body::empty())
        .map_err(|error| Error::invalid(error.to_string()))?;
    let unanswered = |error| Error::invalid(format!("there was no answer: {error}"));
    let mut client = hyper::client::conn::http1::Builder::new();
    client
        .title_case_headers(true)
        .ignore_invalid_headers_in_responses(true);
    let (mut sender, connection) = client
        .handshake(TokioIo::new(connection))
        .await
        .map_err(unanswered)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let response = sender.send_request(request).await.map_err(unanswered)?;
    let status = response.status();
    // Read to the end, so that the server is not captured halfway through an answer.
    let _ = timeout(
        LONGEST_PAUSE,
        Body::new(response.into_body()).into_data_stream().count(),
    )
    .await;
    if status.is_success() || status.is_redirection() {
        return Ok(());
    }
    Err(Error::invalid(format!("the answer was {status}")))
}

/// Why a server is not up is usually in what it printed.
fn with_output_of(start: &Running, error: Error) -> Error {
    let output = [start.tail.text(), error.output.clone()].join("\n");
    Error {
        output: output.trim_matches('\n').to_owned(),
        ..error
    }
}
