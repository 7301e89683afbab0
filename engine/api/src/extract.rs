//! Extractors whose rejections are [`ApiError`]s.

use std::net::IpAddr;

use aenv_model::{Principal, Project};
use aenv_node_api::SandboxId;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, StatusCode, header};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::App;
use crate::error::{ApiError, ApiResult};
use crate::native::PROJECT_HEADER;

pub(crate) const API_KEY: &str = "x-api-key";

/// The holder of a valid API key. Every handler takes this first, unless it has a credential of its own.
pub(crate) struct Caller {
    /// The one that the request acts in.
    pub project: Project,
    principal: Principal,
}

impl Caller {
    pub(crate) fn authority(&self) -> aenv_model::Authority {
        self.principal.authority()
    }

    /// The project that a request names, if this key may act in it.
    pub(crate) fn select(&self, named: Option<&str>) -> ApiResult<Project> {
        let project = Project::parse(named.unwrap_or(self.project.as_str()))?;
        if let Principal::Project(own) = &self.principal
            && !self.principal.may_act_in(&project)
        {
            let message = format!("this API key belongs to project {own:?}, not to {project:?}");
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        Ok(project)
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let key = api_key(&parts.headers).ok_or_else(|| {
            ApiError::unauthorized("send an API key in X-API-KEY: `aenv env` prints one")
        })?;
        let invalid =
            || ApiError::unauthorized("this API key is not valid: `aenv env` prints one that is");
        let principal = app(parts)?
            .control
            .keys
            .authenticate(key)
            .ok_or_else(invalid)?;
        let project = match &principal {
            Principal::Admin => Project::default(),
            Principal::Project(project) => project.clone(),
        };
        let caller = Self { project, principal };
        let named = parts
            .headers
            .get(PROJECT_HEADER)
            .map(|value| String::from_utf8_lossy(value.as_bytes()));
        Ok(Self {
            project: caller.select(named.as_deref())?,
            ..caller
        })
    }
}

/// The holder of the administrator's key.
pub(crate) struct Admin;

impl<S: Sync> FromRequestParts<S> for Admin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let admin = Caller::from_request_parts(parts, state)
            .await?
            .authority()
            .is_admin();
        admin.then_some(Self).ok_or_else(|| {
            ApiError::new(StatusCode::FORBIDDEN, "this needs the administrator's key")
        })
    }
}

/// `http://host:port`, as the client sees this server.
pub(crate) struct Origin(pub String);

impl<S: Sync> FromRequestParts<S> for Origin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let forwarded =
            text(&parts.headers, "x-forwarded-proto").filter(|scheme| *scheme == "https");
        Ok(Self(format!(
            "{}://{}",
            forwarded.unwrap_or(app(parts)?.scheme()),
            host(parts)?
        )))
    }
}

/// What follows `<port>-<id>.` in the host of a sandbox's port. Without one, the SDKs would use E2B's.
pub(crate) struct Domain(pub String);

impl<S: Sync> FromRequestParts<S> for Domain {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        if let Some(domain) = &app(parts)?.config.domain {
            return Ok(Self(domain.clone()));
        }
        let host = host(parts)?;
        // An address has no subdomains, but every name under `localhost` is the loopback.
        let address = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
        Ok(Self(
            match (
                address.is_ok_and(|address| address.is_loopback()),
                host.port_u16(),
            ) {
                (true, Some(port)) => format!("localhost:{port}"),
                (true, None) => "localhost".into(),
                (false, _) => host.to_string(),
            },
        ))
    }
}

/// A JSON body, whatever its content type. No body at all reads as `{}`.
pub(crate) struct Json<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let body = Bytes::from_request(request, state).await;
        let body =
            body.map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))?;
        let parsed = axum::Json::from_bytes(if body.is_empty() { b"{}" } else { &body });
        parsed
            .map(|json| Self(json.0))
            .map_err(|rejection| ApiError::bad_request(rejection.body_text()))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

pub(crate) struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let parsed = axum::extract::Query::try_from_uri(&parts.uri);
        parsed
            .map(|query| Self(query.0))
            .map_err(|rejection| ApiError::bad_request(rejection.body_text()))
    }
}

pub(crate) struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let parsed = axum::extract::Path::from_request_parts(parts, state).await;
        parsed
            .map(|path| Self(path.0))
            .map_err(|rejection| ApiError::bad_request(rejection.body_text()))
    }
}

/// The sandbox in a route's path. Text that cannot be an id names no sandbox, which is 404.
pub(crate) struct Id(pub SandboxId);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let Path(text) = Path::<String>::from_request_parts(parts, state).await?;
        text.parse()
            .map(Self)
            .map_err(|_| ApiError::not_found(format!("sandbox {text:?} was not found")))
    }
}

pub(crate) fn api_key(headers: &HeaderMap) -> Option<&str> {
    // Prometheus sends a bearer token more readily than a header of ours.
    let bearer = || text(headers, "authorization")?.strip_prefix("Bearer ");
    text(headers, API_KEY).or_else(bearer)
}

pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn host(parts: &Parts) -> ApiResult<Authority> {
    let host = text(&parts.headers, header::HOST.as_str()).and_then(|host| host.parse().ok());
    host.ok_or_else(|| ApiError::bad_request("the request needs a valid Host header"))
}

fn app(parts: &Parts) -> ApiResult<&App> {
    let missing = || {
        ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request did not come through the server",
        )
    };
    parts.extensions.get().ok_or_else(missing)
}
