//! Which sandbox and port a request is for, if any.

use aenv_wire::ENVD_PORT;
use axum::body::Body;
use http::{Request, Uri, header};

use crate::error::{ApiError, ApiResult};
use crate::extract::text;

const SANDBOX_ID: &str = "e2b-sandbox-id";
const SANDBOX_PORT: &str = "e2b-sandbox-port";
/// The length of the ids that control makes.
const ID_LENGTH: usize = 20;

#[derive(Debug, PartialEq)]
pub(crate) enum Route {
    Port {
        id: String,
        port: u16,
    },
    /// A signed file URL, which names no sandbox.
    Signed,
}

/// Absent for a request to the API. Otherwise the request's URI becomes the one that the sandbox is to see.
pub(crate) fn route(domain: Option<&str>, request: &mut Request<Body>) -> Option<ApiResult<Route>> {
    let headers = request.headers();
    let path = request.uri().path();
    let proxied = path
        .strip_prefix("/proxy")
        .filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let host = text(headers, header::HOST.as_str()).and_then(|host| by_host(host, domain));
    let (route, rest) = if let Some(route) = host {
        (Ok(route), path)
    } else if let Some(id) = text(headers, SANDBOX_ID) {
        let port = text(headers, SANDBOX_PORT).map_or(Ok(ENVD_PORT), port);
        (
            port.map(|port| Route::Port {
                id: id.to_owned(),
                port,
            }),
            proxied.unwrap_or(path),
        )
    } else if let Some(proxied) = proxied {
        let mut parts = proxied.splitn(4, '/').skip(1);
        let (Some(id), Some(number)) = (parts.next(), parts.next()) else {
            return Some(Err(ApiError::bad_request(
                "use /proxy/<sandbox>/<port>/<path>, or send E2b-Sandbox-Id",
            )));
        };
        let rest = &proxied[id.len() + number.len() + 2..];
        (
            port(number).map(|port| Route::Port {
                id: id.to_owned(),
                port,
            }),
            rest,
        )
    } else if path == "/files" {
        (Ok(Route::Signed), path)
    } else {
        return None;
    };

    if rest.len() != path.len() || request.uri().authority().is_some() {
        let query = request
            .uri()
            .query()
            .map(|query| format!("?{query}"))
            .unwrap_or_default();
        let uri = Uri::builder()
            .path_and_query(format!(
                "{}{query}",
                if rest.is_empty() { "/" } else { rest }
            ))
            .build();
        match uri {
            Ok(uri) => *request.uri_mut() = uri,
            Err(error) => {
                return Some(Err(ApiError::bad_request(format!(
                    "the path is not valid: {error}"
                ))));
            }
        }
    }
    request.headers_mut().remove(SANDBOX_ID);
    request.headers_mut().remove(SANDBOX_PORT);
    Some(route)
}

pub(super) fn is_by_host(domain: Option<&str>, request: &Request<Body>) -> bool {
    text(request.headers(), header::HOST.as_str())
        .is_some_and(|host| by_host(host, domain).is_some())
}

/// `<port>-<id>.<domain>`. The API's own host may have that shape, so under another domain the id must look like ours.
fn by_host(host: &str, domain: Option<&str>) -> Option<Route> {
    let (label, rest) = host.split_once('.')?;
    let (number, id) = label.split_once('-')?;
    let port = number.parse().ok().filter(|port| *port > 0)?;
    let ours =
        domain.is_some_and(|domain| domain.eq_ignore_ascii_case(rest)) || id.len() == ID_LENGTH;
    (ours && id.bytes().all(|byte| byte.is_ascii_alphanumeric())).then(|| Route::Port {
        id: id.to_ascii_lowercase(),
        port,
    })
}

fn port(text: &str) -> ApiResult<u16> {
    let port = text.parse().ok().filter(|port| *port > 0);
    port.ok_or_else(|| {
        ApiError::bad_request(format!(
            "{text:?} is not a port: give a number from 1 to 65535"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_host_is_routed() {
        let id = "abcdefghij0123456789";
        assert_eq!(
            by_host(&format!("80-{id}.localhost:8000"), None),
            Some(Route::Port {
                id: id.into(),
                port: 80
            })
        );
        assert_eq!(
            by_host("80-a.box.test", Some("box.test")),
            Some(Route::Port {
                id: "a".into(),
                port: 80
            })
        );
        for host in [
            "127.0.0.1:8000",
            "localhost",
            "10-0-0-1.example.test",
            "8000-team.example.test",
            "api-x.test",
        ] {
            assert_eq!(by_host(host, Some("box.test")), None, "{host}");
        }
    }
}
