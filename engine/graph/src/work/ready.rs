//! `ready`: the wait until what was started is up.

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

use super::guest::{Guest, command};
use super::start::Startup;
use crate::recipe::brief;
use crate::{Error, Result};

const READY_TIMEOUT_SECS: u64 = 120;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

impl Guest<'_> {
    pub fn announce(&self, text: &str) {
        if !self.quiet {
            self.work.step(text.to_owned(), false);
        }
    }

    pub async fn all_ready(&self, startup: &Startup, defaults: &Defaults) -> Result<()> {
        for ready in &startup.ready {
            let title = match &ready.probe {
                Probe::Port(port) => format!("ready port={port}"),
                Probe::Http(url) => format!("ready http={}", brief(url)),
                Probe::Run(script) => format!("ready run={}", brief(script)),
                Probe::Health(_) => "health check".to_owned(),
            };
            self.announce(&title);
            let waiting = self.until_passed(ready, startup, defaults);
            let waited = self.work.or_cancel(waiting).await?;
            waited.map_err(|error| error.during(title).at(ready.place))?;
        }
        Ok(())
    }

    async fn until_passed(
        &self,
        ready: &Ready,
        startup: &Startup,
        defaults: &Defaults,
    ) -> Result<()> {
        let seconds = ready.timeout_secs.unwrap_or(READY_TIMEOUT_SECS);
        match &ready.probe {
            Probe::Port(port) => {
                let connect = |_| self.within(CONNECTION_TIMEOUT, self.dial(*port));
                until_ready(seconds, connect).await
            }
            Probe::Http(url) => {
                let url: &http::Uri = &url
                    .parse()
                    .map_err(|_| Error::invalid(format!("{url:?} is not a URL")))?;
                let port = url.port_u16().unwrap_or(80);
                let exchange = move || async move { get(self.dial(port).await?, url).await };
                until_ready(seconds, |_| self.within(CONNECTION_TIMEOUT, exchange())).await
            }
            Probe::Run(script) => {
                let quiet = self.quietly();
                let run = |left| quiet.run(command(script, None, defaults), Some(left));
                until_ready(seconds, run).await
            }
            Probe::Health(given) => {
                let image = startup.image.clone().unwrap_or_default();
                self.until_healthy(given, &image.health, defaults).await
            }
        }
    }

    async fn dial(&self, port: u16) -> Result<Connection> {
        let traffic = &self.work.graph.control().traffic;
        let sandbox = self.sandbox.id().clone();
        traffic.dial(sandbox, self.service, port).await
    }
}

/// `probe` is told how many seconds are left.
async fn until_ready<T, F: Future<Output = Result<T>>>(
    seconds: u64,
    probe: impl Fn(u64) -> F,
) -> Result<()> {
    let began = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        let left = seconds.saturating_sub(began.elapsed().as_secs()).max(1);
        let Err(error) = probe(left).await else {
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
