//! A client for pulling from OCI registries. Whatever it returns whole has been checked against its digest.

mod auth;
mod download;
mod endpoint;

use std::fs::File;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_model::{Error, Result};
use aenv_node_api::{Credentials, Progress};
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, CONTENT_RANGE, RANGE};
use reqwest::{Certificate, Client, Method, Response, Url};

pub use self::auth::stored_credential;
use self::download::{Download, megabytes};
use self::endpoint::{Attempt, Endpoint, Failure, read_document};
use crate::RegistryConfig;
use crate::error::{Context, internal, invalid};
use crate::oci::{Descriptor, Digest};

const ATTEMPTS: u32 = 5;
/// It doubles each time, and a short timeout shortens it.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(6 * 3600);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Registries {
    config: Arc<RegistryConfig>,
    /// Made on first use, since loading the system's authorities takes time. Loopback is never reached by proxy.
    remote_client: OnceLock<Client>,
    loopback_client: OnceLock<Client>,
}

impl Registries {
    pub fn new(config: RegistryConfig) -> Self {
        Self {
            config: Arc::new(config),
            remote_client: OnceLock::new(),
            loopback_client: OnceLock::new(),
        }
    }

    /// `credentials` go to the registry itself, never to a mirror.
    pub fn repository(
        &self,
        reference: &str,
        credentials: Option<&Credentials>,
    ) -> Result<Repository> {
        let malformed = |why: String| {
            invalid(format!(
                "it is not an image reference, such as python:3.12-slim ({why})"
            ))
        };
        let reference: Reference = reference
            .parse()
            .map_err(|error| malformed(format!("{error}")))?;
        let name = reference.registry();
        let path = reference.repository();
        let mut endpoints = Vec::new();
        for mirror in self.config.mirrors.get(name).into_iter().flatten() {
            let url = Url::parse(mirror)
                .ok()
                .filter(|url| ["http", "https"].contains(&url.scheme()));
            let url = url.ok_or_else(|| {
                invalid(format!(
                    "a mirror of {name} is not an http:// or https:// URL"
                ))
            })?;
            let name = url.authority().rsplit('@').next().unwrap_or_default();
            let bases = vec![mirror.trim_end_matches('/').to_owned()];
            endpoints.push(Endpoint::new(
                self.client(&url)?,
                self.config.clone(),
                name,
                bases,
                path,
                None,
            ));
        }

        let host = if name == "docker.io" {
            "registry-1.docker.io"
        } else {
            name
        };
        let secure = format!("https://{host}");
        let plain = format!("http://{host}");
        let url = Url::parse(&secure).map_err(|error| malformed(error.to_string()))?;
        let bases = match self.config.plain_http.iter().any(|listed| listed == name) {
            true => vec![plain],
            false if is_loopback(&url) => vec![secure, plain],
            false => vec![secure],
        };
        bases
            .iter()
            .filter_map(|base| base.parse().ok())
            .try_for_each(|base| self.config.check_reach(&base))?;
        endpoints.push(Endpoint::new(
            self.client(&url)?,
            self.config.clone(),
            name,
            bases,
            path,
            credentials.cloned(),
        ));
        Ok(Repository {
            endpoints,
            registry: name.into(),
            path: path.into(),
            credentials: credentials.cloned(),
            config: self.config.clone(),
            tag: reference.tag().unwrap_or("latest").into(),
            digest: reference.digest().map(str::parse).transpose()?,
        })
    }

    pub fn client(&self, url: &Url) -> Result<Client> {
        let slot = if is_loopback(url) {
            &self.loopback_client
        } else {
            &self.remote_client
        };
        if let Some(client) = slot.get() {
            return Ok(client.clone());
        }
        install_tls_provider();
        let mut builder = self
            .config
            .confine(Client::builder())
            .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(self.config.timeout)
            .read_timeout(self.config.timeout);
        if is_loopback(url) {
            builder = builder.no_proxy();
        }
        for file in &self.config.ca_files {
            let pem = std::fs::read(file)
                .context(format_args!("cannot read the CA file {}", file.display()))?;
            let authorities = Certificate::from_pem_bundle(&pem)
                .ok()
                .filter(|found| !found.is_empty());
            let authorities = authorities
                .ok_or_else(|| invalid(format!("{} has no PEM certificate", file.display())))?;
            builder = builder.tls_certs_merge(authorities);
        }
        let client = builder
            .build()
            .map_err(|error| internal(format!("cannot set up TLS: {error:?}")))?;
        Ok(slot.get_or_init(|| client).clone())
    }
}

/// A client for one server, which follows no redirect. A tenant's reaches no further than its pulls may.
pub fn client_for(url: &Url, tenant: Option<&aenv_node_api::Tenant>) -> Result<Client> {
    let open = RegistryConfig::default();
    let config = tenant.map_or(open.clone(), |tenant| open.for_tenant(tenant));
    config.check_reach(url)?;
    install_tls_provider();
    let mut builder = config
        .confine(Client::builder())
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(config.timeout);
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    builder
        .build()
        .map_err(|error| internal(format!("cannot set up TLS: {error:?}")))
}

pub fn install_tls_provider() {
    // This fails only if the process has a provider already, which serves as well.
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

/// One image's repository: its mirrors, and last the registry itself.
pub struct Repository {
    endpoints: Vec<Endpoint>,
    registry: String,
    path: String,
    credentials: Option<Credentials>,
    config: Arc<RegistryConfig>,
    tag: String,
    digest: Option<Digest>,
}

impl Repository {
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// What [`Registries::repository`] needs to reach its blobs again.
    pub fn address(&self) -> (String, Option<Credentials>) {
        (
            format!("{}/{}", self.registry, self.path),
            self.credentials.clone(),
        )
    }

    /// The digest of the manifest or index that the reference names now.
    pub async fn resolve(&self) -> Result<Digest> {
        match &self.digest {
            Some(digest) => Ok(digest.clone()),
            None => {
                let path = format!("manifests/{}", self.tag);
                self.retrying(|endpoint| resolve_once(endpoint, &path))
                    .await
            }
        }
    }

    pub async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read(&format!("manifests/{digest}"), Some(digest))
            .await
    }

    /// A blob that is small enough to hold in memory.
    pub async fn document(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read(&format!("blobs/{digest}"), Some(digest)).await
    }

    /// Fills `file` with a blob, and returns it positioned at the start.
    pub async fn download(
        &self,
        blob: &Descriptor,
        file: File,
        progress: &Progress,
    ) -> Result<File> {
        let name = blob.digest.short();
        let _ = progress.send(format!("{name}: downloading {}", megabytes(blob.size)));
        let mut download = Download::new(blob, file, progress);
        let mut retries = Retries::new(self);
        let mut furthest = 0;
        let deadline = tokio::time::Instant::now() + DOWNLOAD_DEADLINE;
        loop {
            let attempt =
                tokio::time::timeout_at(deadline, download.attempt(retries.endpoint())).await;
            let Err(failure) = attempt.map_err(|_| internal("the download took over six hours"))?
            else {
                return download.finish().await;
            };
            // A poor link may cut a large layer many times. Attempts that get further are not held against it.
            if download.received > furthest {
                furthest = download.received;
                retries.failures = 0;
            }
            let cause = retries.after(failure).await?;
            let _ = progress.send(format!("{name}: {cause}; trying again"));
        }
    }

    /// Part of a blob. No digest covers it, so the caller must check it.
    pub async fn range(&self, digest: &Digest, range: Range<u64>) -> Result<Vec<u8>> {
        let path = format!("blobs/{digest}");
        self.retrying(|endpoint| range_once(endpoint, &path, range.clone()))
            .await
    }

    async fn read(&self, path: &str, digest: Option<&Digest>) -> Result<Vec<u8>> {
        self.retrying(|endpoint| read_once(endpoint, path, digest))
            .await
    }

    async fn retrying<'a, T, F>(&'a self, request: impl Fn(&'a Endpoint) -> F) -> Result<T>
    where
        F: Future<Output = Attempt<T>>,
    {
        let mut retries = Retries::new(self);
        loop {
            let attempt =
                tokio::time::timeout(4 * self.config.timeout, request(retries.endpoint()));
            match attempt
                .await
                .unwrap_or_else(|_| Err(Failure::passing("the registry is too slow")))
            {
                Ok(answer) => return Ok(answer),
                Err(failure) => retries.after(failure).await?,
            };
        }
    }
}

/// Docker Hub counts a `GET` of a manifest against its allowance, and not a `HEAD`.
async fn resolve_once(endpoint: &Endpoint, path: &str) -> Attempt<Digest> {
    let answer = endpoint
        .request(Method::HEAD, path, |request| {
            request.header(ACCEPT, MANIFEST_TYPES)
        })
        .await;
    match answer.map(|response| claimed_digest(&response)) {
        Ok(Some(digest)) => Ok(digest),
        Err(failure) if failure.retry_after.is_some() => Err(failure),
        // Not every registry answers a `HEAD`, and only a refusal of a `GET` gives a reason.
        _ => read_once(endpoint, path, None).await.map(Digest::of),
    }
}

fn claimed_digest(response: &Response) -> Option<Digest> {
    response
        .headers()
        .get("docker-content-digest")?
        .to_str()
        .ok()?
        .parse()
        .ok()
}

async fn read_once(endpoint: &Endpoint, path: &str, digest: Option<&Digest>) -> Attempt<Vec<u8>> {
    let types = if path.starts_with("manifests/") {
        MANIFEST_TYPES
    } else {
        "*/*"
    };
    let response = endpoint
        .get(path, |request| request.header(ACCEPT, types))
        .await?;
    let claimed = claimed_digest(&response);
    let bytes = read_document(response).await?;
    if digest
        .or(claimed.as_ref())
        .is_some_and(|expected| *expected != Digest::of(&bytes))
    {
        return Err(Failure::passing(
            "the registry sent bytes that do not match their digest",
        ));
    }
    Ok(bytes)
}

async fn range_once(endpoint: &Endpoint, path: &str, range: Range<u64>) -> Attempt<Vec<u8>> {
    let span = format!("{}-{}", range.start, range.end - 1);
    let response = endpoint
        .get(path, |request| {
            request.header(RANGE, format!("bytes={span}"))
        })
        .await?;
    let sent = response
        .headers()
        .get(CONTENT_RANGE)
        .and_then(|value| value.to_str().ok());
    let is_whole =
        sent.is_none() && range.start == 0 && response.content_length() == Some(range.end);
    if !is_whole && !sent.is_some_and(|sent| sent.starts_with(&format!("bytes {span}/"))) {
        return Err(Failure::passing(
            "the registry ignores the range that it is asked for",
        ));
    }
    let bytes = read_document(response).await?;
    if bytes.len() as u64 != range.end - range.start {
        return Err(Failure::passing(
            "the registry sent another length than the one asked for",
        ));
    }
    Ok(bytes)
}

/// Where one transfer stands: each mirror gets one attempt, and the registry itself several.
struct Retries<'a> {
    endpoints: &'a [Endpoint],
    backoff: Duration,
    failures: u32,
    mirror_errors: String,
}

impl<'a> Retries<'a> {
    fn new(repository: &'a Repository) -> Self {
        let backoff = FIRST_BACKOFF.min(repository.config.timeout / 20);
        Self {
            endpoints: &repository.endpoints,
            backoff,
            failures: 0,
            mirror_errors: String::new(),
        }
    }

    fn endpoint(&self) -> &'a Endpoint {
        &self.endpoints[0]
    }

    /// Waits until the next attempt is due and returns the cause, or fails if there should be none.
    async fn after(&mut self, Failure { error, retry_after }: Failure) -> Result<Error> {
        if self.endpoints.len() > 1 {
            self.mirror_errors += &format!(" (mirror {}: {error})", self.endpoint().name);
            self.endpoints = &self.endpoints[1..];
            return Ok(error);
        }
        self.failures += 1;
        let ending = match retry_after {
            None => String::new(),
            Some(wait) if wait > LONGEST_WAIT => {
                format!("; it asks for a wait of {} s", wait.as_secs())
            }
            Some(_) if self.failures == ATTEMPTS => format!("; gave up after {ATTEMPTS} attempts"),
            Some(wait) => {
                let backoff = self
                    .backoff
                    .mul_f64(f64::from(1 << (self.failures - 1)) * rand::random_range(1.0..1.5));
                tokio::time::sleep(wait.max(backoff)).await;
                return Ok(error);
            }
        };
        Err(Error::new(
            error.kind,
            format!("{error}{ending}{}", self.mirror_errors),
        ))
    }
}
