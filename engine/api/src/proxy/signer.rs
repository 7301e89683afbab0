//! Signed file URLs. E2B's name no sandbox, so the only way to find the signer is to try each one's token.
//!
//! Anybody may send one. So what cannot be valid is refused before any sandbox is looked at, searches take turns, and
//! those that find nothing get a fixed share of one processor, however many sandboxes and requests there are.

use std::sync::Arc;

use aenv_control::{Control, Sandbox, metrics, same_secret};
use axum::body::Body;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::{Method, Request};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use crate::error::{ApiError, ApiResult};

const VERSION: &str = "v1_";
/// After a search that finds nothing, the next waits this many times as long as it took.
const REST_PER_WORK: u32 = 20;

#[derive(Default)]
pub(crate) struct Signers {
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Signers {
    /// The sandbox whose token reproduces a URL's signature.
    pub(super) async fn find(
        &self,
        control: &Control,
        signature: Signature,
    ) -> ApiResult<Arc<Sandbox>> {
        let turn = self.turn.clone().lock_owned().await;
        let control = control.clone();
        let search = move || {
            let began = Instant::now();
            let signer = control
                .sandboxes
                .all()
                .into_iter()
                .find(|sandbox| signature.is_by(sandbox));
            metrics::looked_up("signer", signer.is_some());
            if signer.is_none() {
                let rest = began.elapsed() * REST_PER_WORK;
                tokio::spawn(async move {
                    sleep(rest).await;
                    drop(turn);
                });
            }
            signer
        };
        tokio::task::spawn_blocking(search)
            .await
            .ok()
            .flatten()
            .ok_or_else(invalid_signature)
    }
}

#[derive(Deserialize)]
struct Query {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
}

/// One that is well formed and has not expired.
pub(super) struct Signature {
    /// Has been fed what comes before the token, so that a long path is hashed once.
    before: Sha256,
    after: String,
    encoded: String,
}

impl Signature {
    /// Absent if the request has none. A repeated parameter counts as none, so envd cannot read another path than the
    /// one that was checked.
    pub(super) fn of(request: &Request<Body>) -> Option<ApiResult<Self>> {
        let operation = match *request.method() {
            Method::GET | Method::HEAD => "read",
            Method::POST => "write",
            _ => return None,
        };
        Some(Self::new(
            serde_urlencoded::from_str(request.uri().query()?).ok()?,
            operation,
        ))
    }

    fn new(
        Query {
            path,
            username,
            signature,
            signature_expiration,
        }: Query,
        operation: &str,
    ) -> ApiResult<Self> {
        // A `+` that was sent unescaped has been read as a space.
        let encoded = signature
            .strip_prefix(VERSION)
            .ok_or_else(invalid_signature)?
            .replace(' ', "+");
        if !BASE64_STANDARD_NO_PAD
            .decode(&encoded)
            .is_ok_and(|digest| digest.len() == Sha256::output_size())
        {
            return Err(invalid_signature());
        }
        if signature_expiration.is_some_and(|time| time < chrono::Utc::now().timestamp()) {
            return Err(ApiError::unauthorized("signature is already expired"));
        }
        Ok(Self {
            before: Sha256::new_with_prefix(format!("{path}:{operation}:{username}:")),
            after: signature_expiration
                .map(|time| format!(":{time}"))
                .unwrap_or_default(),
            encoded,
        })
    }

    fn is_by(&self, sandbox: &Sandbox) -> bool {
        let digest = self
            .before
            .clone()
            .chain_update(&sandbox.access_token)
            .chain_update(&self.after)
            .finalize();
        same_secret(&self.encoded, &BASE64_STANDARD_NO_PAD.encode(digest))
    }

    pub(super) fn verify(&self, sandbox: &Sandbox) -> ApiResult<()> {
        if self.is_by(sandbox) {
            Ok(())
        } else {
            Err(invalid_signature())
        }
    }
}

fn invalid_signature() -> ApiError {
    ApiError::unauthorized("invalid signature")
}
