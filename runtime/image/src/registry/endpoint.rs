//! One server that may hold a repository, the registry itself or a mirror, and single requests to it.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::Error;
use aenv_node_api::Credentials;
use docker_credential::DockerCredential;
use parking_lot::Mutex;
use reqwest::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;

use super::auth::{Challenge, stored_credential};
use super::is_loopback;
use crate::RegistryConfig;
use crate::error::{internal, invalid, not_found};
use crate::oci::LARGEST_DOCUMENT;

/// How many servers may ask for a login on the way to one answer.
const MOST_LOGINS: usize = 4;

/// A failed request, and whether the same request could succeed later.
pub struct Failure {
    pub error: Error,
    pub retry_after: Option<Duration>,
}

pub type Attempt<T> = Result<T, Failure>;

impl Failure {
    pub fn passing(message: impl Into<String>) -> Self {
        Self {
            error: internal(message),
            retry_after: Some(Duration::ZERO),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            retry_after: None,
        }
    }
}

impl From<reqwest::Error> for Failure {
    /// The URL is left out: after a redirect it holds a signature.
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            return Self::passing("the registry stopped answering");
        }
        let cause = std::iter::successors(error.source(), |cause| (*cause).source())
            .last()
            .map(ToString::to_string);
        let is_connect = error.is_connect();
        let cause = cause.unwrap_or_else(|| error.without_url().to_string());
        if cause.contains("certificate") {
            return invalid(format!(
                "{cause}: if the registry has an authority of its own, name its file in the setting registry-ca"
            ))
            .into();
        }
        Self::passing(format!(
            "{}: {cause}",
            if is_connect {
                "cannot connect"
            } else {
                "the transfer failed"
            }
        ))
    }
}

#[derive(Clone)]
enum Authorization {
    Basic(String, String),
    Bearer(String),
}

pub struct Endpoint {
    client: Client,
    config: Arc<RegistryConfig>,
    /// `host[:port]`, as credentials are filed.
    pub name: String,
    /// Tried in order until one connects: on loopback, HTTPS and then HTTP.
    bases: Mutex<Vec<String>>,
    repository: String,
    credentials: Option<Credentials>,
    /// By origin, since a registry may redirect to another, and neither must see the other's.
    authorizations: Mutex<HashMap<String, Authorization>>,
}

impl Endpoint {
    pub fn new(
        client: Client,
        config: Arc<RegistryConfig>,
        name: &str,
        bases: Vec<String>,
        repository: &str,
        credentials: Option<Credentials>,
    ) -> Self {
        let name = name.into();
        let repository = repository.into();
        Self {
            client,
            config,
            name,
            bases: Mutex::new(bases),
            repository,
            credentials,
            authorizations: Mutex::default(),
        }
    }

    pub async fn get(
        &self,
        path: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Attempt<Response> {
        self.request(Method::GET, path, adjust).await
    }

    /// Asks for `path` under the repository, logging in when asked to. Only a successful response is returned.
    pub async fn request(
        &self,
        method: Method,
        path: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Attempt<Response> {
        let prepare = |url: Url| {
            let authorization = self.authorizations.lock().get(&origin(&url)).cloned();
            let request = adjust(self.client.request(method.clone(), url));
            match authorization {
                Some(Authorization::Basic(user, password)) => {
                    request.basic_auth(user, Some(password))
                }
                Some(Authorization::Bearer(token)) => request.bearer_auth(token),
                None => request,
            }
        };
        let (mut response, mut asked) = self.send(path, &prepare).await?;
        let home = asked.clone();
        let mut logged_in = Vec::new();
        let mut unusable_credentials = None;
        for _ in 0..2 * MOST_LOGINS {
            let url = response.url().clone();
            if response.status() != StatusCode::UNAUTHORIZED || !is_safe(&url, &home) {
                break;
            }
            // A redirect to another origin drops the authorization, so the one kept for it has not been tried yet.
            let is_untried = url.origin() != asked.origin()
                && self.authorizations.lock().contains_key(&origin(&url));
            if !is_untried {
                let challenge = {
                    let mut headers = response.headers().get_all(WWW_AUTHENTICATE).iter();
                    headers.find_map(|header| Challenge::parse(header.to_str().ok()?))
                };
                let Some(challenge) = challenge.filter(|_| !logged_in.contains(&url.origin()))
                else {
                    break;
                };
                // The registry's login is for the registry alone. Where it redirects to has its own, or none.
                let name = if url.origin() == home.origin() {
                    &self.name
                } else {
                    name_of(&url)
                };
                let is_for_another = self.credentials.is_some() && name != self.name;
                let credential = if is_for_another {
                    Ok(None)
                } else {
                    self.credential(name).await
                };
                // A broken helper must not stand in the way of a public image.
                let credential = credential.unwrap_or_else(|error| {
                    unusable_credentials = Some(error);
                    None
                });
                let Some(authorization) = self.answer(challenge, credential, &url).await? else {
                    break;
                };
                self.authorizations
                    .lock()
                    .insert(origin(&url), authorization);
                logged_in.push(url.origin());
            }
            response = prepare(url.clone()).send().await?;
            asked = url;
        }
        match unusable_credentials {
            Some(error) if response.status() == StatusCode::UNAUTHORIZED => Err(error.into()),
            _ => self.successful(response).await,
        }
    }

    /// Gives the URL that was asked for too.
    async fn send(
        &self,
        path: &str,
        prepare: impl Fn(Url) -> RequestBuilder,
    ) -> Attempt<(Response, Url)> {
        let mut bases = self.bases.lock().clone();
        loop {
            let base = bases.remove(0);
            let url = Url::parse(&format!("{base}/v2/{}/{path}", self.repository));
            let url =
                url.map_err(|error| invalid(format!("{} has no usable URL: {error}", self.name)))?;
            match prepare(url.clone()).send().await.map_err(Failure::from) {
                Ok(response) => {
                    *self.bases.lock() = vec![base];
                    return Ok((response, url));
                }
                Err(failure) if failure.retry_after.is_some() && !bases.is_empty() => {}
                Err(failure) => return Err(failure),
            }
        }
    }

    async fn credential(&self, name: &str) -> Result<Option<DockerCredential>, Error> {
        match (self.credentials.clone(), self.config.docker_config.clone()) {
            (Some(Credentials { username, password }), _) => {
                Ok(Some(DockerCredential::UsernamePassword(username, password)))
            }
            (None, Some(file)) => stored_credential(file, name, self.config.timeout).await,
            (None, None) => Ok(None),
        }
    }

    /// `url` is where the challenge came from.
    async fn answer(
        &self,
        challenge: Challenge,
        credential: Option<DockerCredential>,
        url: &Url,
    ) -> Attempt<Option<Authorization>> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let Challenge::Bearer {
            realm,
            service,
            scope,
        } = challenge
        else {
            let Some(DockerCredential::UsernamePassword(user, password)) = credential else {
                return Ok(None);
            };
            return Ok(Some(Authorization::Basic(user, password)));
        };
        let Some(realm) = Url::parse(&realm).ok().filter(|realm| is_safe(realm, url)) else {
            return Err(invalid(format!(
                "{} sends us to log in at {realm:?}, which is not safe",
                self.name
            ))
            .into());
        };
        self.config.check_reach(&realm)?;
        let scope = scope.unwrap_or_else(|| {
            format!(
                "repository:{}:pull",
                repository_in(url).unwrap_or(&self.repository)
            )
        });
        // A query has a field for each scope, and a form has one for all.
        let mut fields: Vec<_> = match credential {
            Some(DockerCredential::IdentityToken(_)) => vec![("scope", scope)],
            _ => scope
                .split_whitespace()
                .map(|scope| ("scope", scope.to_owned()))
                .collect(),
        };
        fields.extend(service.map(|service| ("service", service)));
        let request = match credential {
            None => self.client.get(realm).query(&fields),
            Some(DockerCredential::UsernamePassword(user, password)) => self
                .client
                .get(realm)
                .query(&fields)
                .basic_auth(user, Some(password)),
            Some(DockerCredential::IdentityToken(token)) => {
                let mut form = realm.clone();
                let grant = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "aenv"),
                    ("refresh_token", &token),
                ];
                form.query_pairs_mut()
                    .clear()
                    .extend_pairs(fields)
                    .extend_pairs(grant);
                let request = self
                    .client
                    .post(realm)
                    .header("content-type", "application/x-www-form-urlencoded");
                request.body(form.query().unwrap_or_default().to_owned())
            }
        };
        let body = read_document(self.successful(request.send().await?).await?).await?;
        let grant = serde_json::from_slice::<Grant>(&body).ok();
        let token = grant.and_then(|grant| {
            grant
                .token
                .filter(|token| !token.is_empty())
                .or(grant.access_token)
        });
        Ok(Some(Authorization::Bearer(token.ok_or_else(|| {
            Failure::passing("the login service gave no token")
        })?)))
    }

    async fn successful(&self, response: Response) -> Attempt<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let asked_wait = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let body = read_document(response)
            .await
            .ok()
            .and_then(|body| serde_json::from_slice(&body).ok());
        let detail = body
            .as_ref()
            .and_then(|body: &serde_json::Value| body["errors"][0]["message"].as_str());
        let detail: String = detail
            .unwrap_or_default()
            .chars()
            .filter(|it| !it.is_control())
            .take(300)
            .collect();
        let name = &self.name;
        let answer = format!(
            "{name} answered {status}{}{detail}",
            if detail.is_empty() { "" } else { ": " }
        );
        Err(match status.as_u16() {
            404 => not_found(format!("{answer}; check the image's name and tag")).into(),
            401 | 403 => {
                let login = self.config.login_command();
                invalid(format!(
                    "{answer}; check the image's name, or run `{login} {name}`"
                ))
                .into()
            }
            408 | 429 | 500 | 502.. => Failure {
                error: internal(answer),
                retry_after: Some(Duration::from_secs(asked_wait.unwrap_or(0))),
            },
            _ => invalid(answer).into(),
        })
    }
}

fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// `host[:port]`, as credentials are filed.
fn name_of(url: &Url) -> &str {
    url.authority().rsplit('@').next().unwrap_or_default()
}

/// Whether a login may go to `url` on the word of `base`: never in the clear, nor to this host, unless that is too.
fn is_safe(url: &Url, base: &Url) -> bool {
    let is_private = url.scheme() == "https" || (url.scheme() == "http" && base.scheme() == "http");
    is_private && (!is_loopback(url) || is_loopback(base))
}

/// The repository that a URL is in, which after a redirect need not be the one that was asked for.
fn repository_in(url: &Url) -> Option<&str> {
    let path = url.path().split_once("/v2/")?.1;
    ["/manifests/", "/blobs/"]
        .iter()
        .find_map(|kind| Some(path.rsplit_once(kind)?.0))
}

/// The body of a response that ought to be small.
pub async fn read_document(mut response: Response) -> Attempt<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > LARGEST_DOCUMENT {
            return Err(invalid(format!(
                "the registry sent a document of over {LARGEST_DOCUMENT} bytes"
            ))
            .into());
        }
    }
    Ok(body)
}
