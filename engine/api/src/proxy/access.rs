//! Who may reach what in a sandbox.

use aenv_control::{Sandbox, same_secret};
use aenv_model::Principal;
use aenv_wire::ENVD_PORT;
use axum::body::Body;
use http::{Request, StatusCode};

use super::signer::Signature;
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
    let has_token =
        text(headers, ACCESS_TOKEN).is_some_and(|token| same_secret(token, &sandbox.access_token));
    let has_traffic_token = text(headers, TRAFFIC_TOKEN)
        .is_some_and(|token| same_secret(token, &sandbox.traffic_token));
    // With other values, these two may be the application's own.
    if principal.is_some() {
        headers.remove(API_KEY);
    }
    if has_token {
        headers.remove(ACCESS_TOKEN);
    }
    headers.remove(TRAFFIC_TOKEN);
    let is_owner =
        has_token || principal.is_some_and(|principal| principal.may_act_in(&sandbox.project));

    if port != ENVD_PORT {
        if is_owner
            || has_traffic_token
            || !(sandbox.ingress.private || port == CODE_INTERPRETER_PORT)
        {
            return Ok(Access::Full);
        }
        let message = format!(
            "port {port} of this sandbox needs its token in the header E2B-Traffic-Access-Token"
        );
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let path = request.uri().path();
    if !is_owner {
        if path == "/health" {
            return Ok(Access::HealthOnly);
        }
        let signature = Signature::of(request).filter(|_| path == "/files");
        let signature = signature.ok_or_else(|| {
            ApiError::unauthorized("send this sandbox's token in X-Access-Token")
        })??;
        signature.verify(sandbox)?;
    }
    if !is_for_clients(path) {
        return Err(ApiError::not_found(format!(
            "envd has no route {path} for clients"
        )));
    }
    Ok(Access::Full)
}

/// A list of what is open, so that the routes with which the host controls the guest stay closed however spelt.
fn is_for_clients(path: &str) -> bool {
    let method = path
        .strip_prefix("/process.Process/")
        .or_else(|| path.strip_prefix("/filesystem.Filesystem/"));
    method.is_some_and(|method| method.bytes().all(|byte| byte.is_ascii_alphabetic()))
        || matches!(
            path,
            "/health" | "/files" | "/metrics" | "/envs" | "/logs" | "/aenv/archive"
        )
}
