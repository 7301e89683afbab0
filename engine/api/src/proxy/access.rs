//! Who may reach what in a sandbox.

use std::sync::Arc;

use aenv_control::{Control, Principal, Sandbox, main_project, same_secret};
use aenv_wire::ENVD_PORT;
use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::{Method, Request, StatusCode};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::error::{ApiError, ApiResult};
use crate::extract::{API_KEY, text};

const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// It runs whatever it is sent, so it is never public. The SDKs send one token or the other on every call to it.
const CODE_INTERPRETER_PORT: u16 = 49999;

#[derive(PartialEq)]
pub(super) enum Access {
    Full,
    /// A health check with no token: it is answered from the records, and wakes nothing.
    HealthOnly,
}

/// Checks a request's credentials, and removes them so that the guest never sees one. `principal` owns its API key.
pub(super) fn check(
    principal: Option<Principal>,
    sandbox: &Sandbox,
    port: u16,
    request: &mut Request<Body>,
) -> ApiResult<Access> {
    let headers = request.headers_mut();
    let has_token = text(headers, ACCESS_TOKEN).is_some_and(|token| same_secret(token, &sandbox.access_token));
    let has_traffic_token =
        text(headers, TRAFFIC_TOKEN).is_some_and(|token| same_secret(token, &sandbox.traffic_token));
    // With other values, these two may be the application's own.
    if principal.is_some() {
        headers.remove(API_KEY);
    }
    if has_token {
        headers.remove(ACCESS_TOKEN);
    }
    headers.remove(TRAFFIC_TOKEN);
    let is_owner = has_token
        || principal.is_some_and(|principal| match principal {
            Principal::Admin => true,
            Principal::Project(project) => main_project(&project) == main_project(&sandbox.project),
        });

    if port != ENVD_PORT {
        if is_owner || has_traffic_token || !(sandbox.ingress.private || port == CODE_INTERPRETER_PORT) {
            return Ok(Access::Full);
        }
        let message = format!("port {port} of this sandbox needs its token in the header E2B-Traffic-Access-Token");
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let path = request.uri().path();
    if !is_owner {
        if path == "/health" {
            return Ok(Access::HealthOnly);
        }
        let signature = Signature::of(request).filter(|_| path == "/files");
        let signature =
            signature.ok_or_else(|| ApiError::unauthorized("send this sandbox's token in X-Access-Token"))?;
        signature.verify(sandbox)?;
    }
    if !is_for_clients(path) {
        return Err(ApiError::not_found(format!("envd has no route {path} for clients")));
    }
    Ok(Access::Full)
}

/// A list of what is open, so that the routes with which the host controls the guest stay closed however spelt.
fn is_for_clients(path: &str) -> bool {
    let method = path.strip_prefix("/process.Process/").or_else(|| path.strip_prefix("/filesystem.Filesystem/"));
    method.is_some_and(|method| method.bytes().all(|byte| byte.is_ascii_alphabetic()))
        || matches!(path, "/health" | "/files" | "/metrics" | "/envs" | "/logs" | "/aenv/archive")
}

/// The sandbox whose token reproduces a URL's signature.
pub(super) fn find_signer(control: &Control, request: &Request<Body>) -> ApiResult<Arc<Sandbox>> {
    let signature = Signature::of(request).ok_or_else(|| ApiError::unauthorized("this URL has no valid signature"))?;
    control.find_sandbox(|sandbox| signature.is_by(sandbox)).ok_or_else(invalid_signature)
}

#[derive(Deserialize)]
struct Signature {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
    #[serde(skip)]
    operation: &'static str,
}

impl Signature {
    /// A repeated parameter fails here, so envd cannot read another path than the one that was checked.
    fn of(request: &Request<Body>) -> Option<Self> {
        let operation = match *request.method() {
            Method::GET | Method::HEAD => "read",
            Method::POST => "write",
            _ => return None,
        };
        Some(Self { operation, ..serde_urlencoded::from_str(request.uri().query()?).ok()? })
    }

    fn is_by(&self, sandbox: &Sandbox) -> bool {
        let Self { path, operation, username, .. } = self;
        let expiration = self.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{username}:{}{expiration}", sandbox.access_token));
        // A `+` that was sent unescaped has been read as a space.
        same_secret(&self.signature.replace(' ', "+"), &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    }

    fn verify(&self, sandbox: &Sandbox) -> ApiResult<()> {
        if !self.is_by(sandbox) {
            return Err(invalid_signature());
        }
        if self.signature_expiration.is_some_and(|time| time < chrono::Utc::now().timestamp()) {
            return Err(ApiError::unauthorized("signature is already expired"));
        }
        Ok(())
    }
}

fn invalid_signature() -> ApiError {
    ApiError::unauthorized("invalid signature")
}
