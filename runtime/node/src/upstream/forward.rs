//! One request to an upstream, and its answer. Both stream.

use std::collections::HashMap;

use aenv_node_api::{Route, RouteHeader};
use axum::body::Body;
use futures::StreamExt;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use reqwest::{Client, Url};

use super::Access;
use super::mask::Mask;

const MOST_CLIENTS: usize = 256;
/// They are about one connection, and not about the message.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

type Refusal = (StatusCode, String);

#[derive(Default)]
pub struct Forwarder {
    /// By the server and the tenant, so that connections are used again.
    clients: Mutex<HashMap<String, Client>>,
}

impl Forwarder {
    pub async fn answer(&self, access: &Access, request: Request<Incoming>) -> Response<Body> {
        self.forward(access, request)
            .await
            .unwrap_or_else(|(status, message)| {
                // In the shape that models' clients know.
                let error =
                    serde_json::json!({"error": {"type": "aenv_upstream", "message": message}});
                let mut response = Response::new(Body::from(error.to_string()));
                *response.status_mut() = status;
                let json = HeaderValue::from_static("application/json");
                response.headers_mut().insert(header::CONTENT_TYPE, json);
                response
            })
    }

    async fn forward(
        &self,
        access: &Access,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Refusal> {
        let (mut head, body) = request.into_parts();
        let path = head.uri.path().trim_start_matches('/');
        let (name, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let unknown = || {
            (
                StatusCode::NOT_FOUND,
                format!("this sandbox has no upstream {name:.100?}"),
            )
        };
        let route = access.find(name).ok_or_else(unknown)?;
        // TRACE would send the secret back.
        if matches!(head.method, Method::TRACE | Method::CONNECT)
            || head.headers.contains_key(header::UPGRADE)
        {
            return Err((
                StatusCode::METHOD_NOT_ALLOWED,
                "an upstream takes only plain HTTP requests".into(),
            ));
        }
        let url = target(&route, rest, head.uri.query())?;
        let mask = Mask::new(route.headers.iter().filter_map(|it| it.secret.as_deref()));
        prepare_headers(&mut head.headers, &route, &mask)?;

        let failed = |cause: String| {
            (
                StatusCode::BAD_GATEWAY,
                format!("cannot reach the upstream {name}: {cause}"),
            )
        };
        let client = self
            .client(&url, &route)
            .await
            .map_err(|error| failed(error.message))?;
        let mut request = client.request(head.method, url).headers(head.headers);
        if !body.is_end_stream() {
            request = request.body(reqwest::Body::wrap(body));
        }
        let mut answer = request.send().await.map_err(|error| {
            failed(
                anyhow::Error::from(error.without_url())
                    .root_cause()
                    .to_string(),
            )
        })?;

        let encoding = answer.headers().get(header::CONTENT_ENCODING);
        if !mask.is_empty() && encoding.is_some_and(|it| it != "identity") {
            let why =
                "compressed its answer though it was asked not to, so that could hide the secret";
            return Err((
                StatusCode::BAD_GATEWAY,
                format!("the upstream {name} {why}"),
            ));
        }
        let status = answer.status();
        let mut headers = std::mem::take(answer.headers_mut());
        drop_hop_by_hop(&mut headers);
        for value in headers.values_mut() {
            *value = HeaderValue::from_bytes(&mask.whole(value.as_bytes()))
                .unwrap_or(HeaderValue::from_static(""));
        }
        let mut response = Response::new(Body::from_stream(
            mask.stream(answer.bytes_stream().boxed()),
        ));
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }

    async fn client(&self, url: &Url, route: &Route) -> aenv_model::Result<Client> {
        let key = format!("{} {:?}", url.origin().ascii_serialization(), route.tenant);
        if let Some(client) = self.clients.lock().get(&key) {
            return Ok(client.clone());
        }
        let url = url.clone();
        let tenant = route.tenant.clone();
        // It reads the host's certificates.
        let client =
            tokio::task::spawn_blocking(move || aenv_image::client_for(&url, tenant.as_ref()))
                .await??;
        let mut clients = self.clients.lock();
        if clients.len() >= MOST_CLIENTS {
            clients.clear();
        }
        Ok(clients.entry(key).or_insert(client).clone())
    }
}

/// `rest` is empty, or begins with a slash.
fn target(route: &Route, rest: &str, query: Option<&str>) -> Result<Url, Refusal> {
    let decoded = percent_decode_str(rest).decode_utf8_lossy();
    if decoded.split(['/', '\\', ';']).any(|part| part == "..") {
        return Err((
            StatusCode::BAD_REQUEST,
            "a path must stay below the upstream's URL".into(),
        ));
    }
    let mut url = Url::parse(&format!("{}{rest}", route.url)).map_err(|error| {
        (
            StatusCode::BAD_GATEWAY,
            format!("{} is not a URL: {error}", route.url),
        )
    })?;
    url.set_query(query);
    Ok(url)
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

fn prepare_headers(headers: &mut HeaderMap, route: &Route, mask: &Mask) -> Result<(), Refusal> {
    drop_hop_by_hop(headers);
    if !mask.is_empty() {
        // A secret that is sent back compressed, or in pieces, could not be masked.
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        headers.remove(header::RANGE);
    }
    for RouteHeader { header, secret } in &route.headers {
        if let (Some(name), None) = (&header.secret, secret) {
            let message = format!(
                "the server does not have the secret {name}: apply the file that declares it"
            );
            return Err((StatusCode::SERVICE_UNAVAILABLE, message));
        }
        let text = format!("{} {}", header.text, secret.as_deref().unwrap_or_default());
        let name = HeaderName::try_from(&header.name).ok();
        let (name, mut value) = name
            .zip(HeaderValue::try_from(text.trim()).ok())
            .ok_or_else(|| {
                (
                    StatusCode::BAD_GATEWAY,
                    format!("{:?} cannot be sent as a header", header.name),
                )
            })?;
        value.set_sensitive(secret.is_some());
        headers.insert(name, value);
    }
    Ok(())
}
