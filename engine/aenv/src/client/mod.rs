//! The API client that every verb uses.

pub mod local;
pub mod pinned;
mod sandbox;

use std::fmt;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A call may wait for a lazy template to be built. Keep-alive probes find a dead server much sooner.
const CALL_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const KEEP_ALIVE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Api {
    http: reqwest::Client,
    base: Url,
    key: String,
    project: Option<String>,
}

/// An answer that is not a success.
#[derive(Debug, Deserialize)]
pub struct Refusal {
    #[serde(skip)]
    pub status: StatusCode,
    pub message: String,
    /// Where the file that was sent is at fault.
    pub place: Option<aenv_model::Place>,
}

impl Refusal {
    /// Whether the fault is the server's. A conflict that names no place is with another request.
    pub fn may_pass(&self) -> bool {
        self.status.is_server_error() || self.status == StatusCode::CONFLICT && self.place.is_none()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// Whether the server refused with this status.
pub fn is_status(error: &anyhow::Error, status: StatusCode) -> bool {
    error
        .downcast_ref::<Refusal>()
        .is_some_and(|refusal| refusal.status == status)
}

impl Api {
    /// Reaches the server of `settings`. Without a URL that is the home's own, which is started if none runs.
    pub async fn connect(settings: &Settings) -> Result<Self> {
        Self::connect_hiding(settings, &[]).await
    }

    /// A server that this starts does not inherit the variables named in `secrets`.
    pub async fn connect_hiding(settings: &Settings, secrets: &[&str]) -> Result<Self> {
        match &settings.url {
            Some(url) => Self::at(url, settings),
            None => Self::at(
                &local::find_or_start(settings, secrets).await?.url,
                settings,
            ),
        }
    }

    /// Sends nothing yet.
    pub fn at(url: &str, settings: &Settings) -> Result<Self> {
        let base: Url = url
            .parse()
            .with_context(|| format!("{url:?} is not a URL"))?;
        let is_local = settings.url.is_none() || is_loopback(&base);
        let key = match &settings.api_key {
            Some(key) => key.clone(),
            // The home's key is never sent to another host.
            None if is_local => local::administrator_key(&settings.home)?,
            None => return Err(anyhow!("{url} needs a key: set AENV_API_KEY")),
        };
        let mut secret =
            HeaderValue::from_str(&key).context("the API key holds characters that no key has")?;
        secret.set_sensitive(true);
        // Only the first call can install it, and that is enough.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the other provider needs cmake"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .default_headers(HeaderMap::from_iter([("x-api-key".parse()?, secret)]))
            .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_keepalive(KEEP_ALIVE);
        if is_local {
            builder = builder.no_proxy();
        }
        if base.scheme() == "http" {
            // Loading the system's certificates would take longer than most verbs do.
            builder = builder.tls_certs_only([]);
        } else if let Some(own) = local::find(&settings.home).filter(|own| own.url == url)
            && let Some(fingerprint) = own.certificate
        {
            builder = builder.tls_backend_preconfigured(pinned::trusting_only(fingerprint)?);
        }
        Ok(Self {
            http: builder.build()?,
            base,
            key,
            project: settings.project.clone(),
        })
    }

    /// Without a last `/`.
    pub fn url(&self) -> &str {
        self.base.as_str().trim_end_matches('/')
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn in_project(&self, project: Option<&str>) -> Self {
        Self {
            project: project.map(str::to_owned),
            ..self.clone()
        }
    }

    /// Each `{}` of `route` takes the next of `values`, which stays one segment whatever it holds.
    pub fn request(&self, method: Method, route: &str, values: &[&str]) -> RequestBuilder {
        self.stream(method, route, values).timeout(CALL_TIMEOUT)
    }

    /// As [`Self::request`], for a caller that keeps a deadline of its own.
    pub fn stream(&self, method: Method, route: &str, values: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            let mut values = values.iter();
            let segments = route.split('/').skip(1).map(|segment| match segment {
                // A URL has no way to hold these two, and nothing is called by them.
                "{}" => values
                    .next()
                    .filter(|value| !["", ".", ".."].contains(value))
                    .map_or("-", |value| value),
                _ => segment,
            });
            path.pop_if_empty().extend(segments);
        }
        self.request_url(method, url)
    }

    fn request_url(&self, method: Method, url: impl reqwest::IntoUrl) -> RequestBuilder {
        let request = self.http.request(method, url);
        match &self.project {
            Some(project) => request.header(aenv_api::native::PROJECT_HEADER, project),
            None => request,
        }
    }

    /// Anything but a success is a [`Refusal`].
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request
            .send()
            .await
            .map_err(|error| self.unreachable(error))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.text().await.unwrap_or_default();
        let mut refusal = serde_json::from_str(&body).unwrap_or_else(|_| {
            let start: String = body.trim().chars().take(200).collect();
            Refusal {
                status,
                message: format!("{} answered {status}: {start}", self.url()),
                place: None,
            }
        });
        refusal.status = status;
        if status == StatusCode::UNAUTHORIZED {
            refusal.message += " (the key comes from --api-key, AENV_API_KEY or the home)";
        }
        Err(refusal.into())
    }

    pub async fn bytes(&self, request: RequestBuilder) -> Result<Bytes> {
        self.send(request)
            .await?
            .bytes()
            .await
            .map_err(|error| self.unreachable(error))
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.bytes(request).await?;
        serde_json::from_slice(&body)
            .with_context(|| format!("{} did not answer as an aenv server does", self.url()))
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str, values: &[&str]) -> Result<T> {
        self.json(self.request(Method::GET, route, values)).await
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        route: &str,
        values: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        self.json(self.request(Method::POST, route, values).json(body))
            .await
    }

    /// A POST whose answer does not matter.
    pub async fn call(&self, route: &str, values: &[&str], body: &impl Serialize) -> Result<()> {
        self.send(self.request(Method::POST, route, values).json(body))
            .await
            .map(drop)
    }

    pub async fn delete(&self, route: &str, values: &[&str]) -> Result<()> {
        self.send(self.request(Method::DELETE, route, values))
            .await
            .map(drop)
    }

    /// Names the root cause only: the layers above it say nothing more.
    pub fn unreachable(&self, error: reqwest::Error) -> anyhow::Error {
        let what = if error.is_connect() {
            "cannot reach"
        } else {
            "lost the connection to"
        };
        let is_connect = error.is_connect();
        let error = anyhow::Error::new(error);
        let cause = error.root_cause();
        let is_garbled = cause.downcast_ref().is_some_and(hyper::Error::is_parse);
        let is_handshake =
            |it: &io::Error| matches!(it.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other);
        let advice = match self.base.scheme() {
            "http" if is_garbled => "; if it has TLS, begin AENV_URL with https://",
            "https" if is_connect && cause.downcast_ref().is_some_and(is_handshake) => {
                "; name its authority's certificate in SSL_CERT_FILE, or if it has no TLS, begin AENV_URL with http://"
            }
            _ => "",
        };
        anyhow!("{what} the server at {}: {cause}{advice}", self.url())
    }
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse::<std::net::IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}
