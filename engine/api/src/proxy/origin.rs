//! Keeping a sandbox's pages apart from the server's own, and from each other's.

use axum::body::Body;
use axum::response::Response;
use http::{HeaderValue, Request, header};

use super::route::is_by_host;

/// Everything that a page may usually do, but for having the origin of its URL.
const OWN_ORIGIN: &str = "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads \
                          allow-pointer-lock allow-orientation-lock allow-presentation";
/// A browser applies these to every page of the host that sent them.
const FOR_THE_WHOLE_HOST: [&str; 7] = [
    "service-worker-allowed",
    "clear-site-data",
    "strict-transport-security",
    "alt-svc",
    "nel",
    "report-to",
    "accept-ch",
];

/// Where a browser believes that a sandbox's answer comes from.
pub(crate) enum Site {
    /// `<port>-<id>.<domain>`
    OwnHost,
    /// The server's host, under this path.
    Path(String),
    /// It was asked for with headers that no page can send.
    NoBrowser,
}

impl Site {
    /// Asked before routing, which rewrites the request.
    pub(crate) fn of(domain: Option<&str>, request: &Request<Body>) -> Self {
        let path = request.uri().path();
        if is_by_host(domain, request) {
            Self::OwnHost
        } else if path == "/proxy" || path.starts_with("/proxy/") {
            Self::Path(path.split('/').take(4).collect::<Vec<_>>().join("/"))
        } else {
            Self::NoBrowser
        }
    }

    pub(crate) fn confine(&self, mut response: Response) -> Response {
        let headers = response.headers_mut();
        let path = match self {
            Self::NoBrowser => return response,
            Self::OwnHost => None,
            Self::Path(path) => {
                for name in FOR_THE_WHOLE_HOST {
                    headers.remove(name);
                }
                // Policies add up, so none of the page's own can lift this one.
                headers.append(
                    header::CONTENT_SECURITY_POLICY,
                    HeaderValue::from_static(OWN_ORIGIN),
                );
                Some(path.as_str())
            }
        };
        let cookies: Vec<_> = headers
            .get_all(header::SET_COOKIE)
            .iter()
            .filter_map(|it| scoped(it, path))
            .collect();
        headers.remove(header::SET_COOKIE);
        for cookie in cookies {
            headers.append(header::SET_COOKIE, cookie);
        }
        response
    }
}

/// A cookie that goes back only to the host that set it, and with a `path` only there.
fn scoped(cookie: &HeaderValue, path: Option<&str>) -> Option<HeaderValue> {
    let is_kept = |attribute: &&[u8]| {
        let name = attribute
            .split(|byte| *byte == b'=')
            .next()
            .unwrap_or_default()
            .trim_ascii();
        !(name.eq_ignore_ascii_case(b"domain")
            || path.is_some() && name.eq_ignore_ascii_case(b"path"))
    };
    let mut parts = cookie.as_bytes().split(|byte| *byte == b';');
    let pair = parts.next()?;
    let mut scoped = std::iter::once(pair)
        .chain(parts.filter(is_kept))
        .collect::<Vec<_>>()
        .join(&b';');
    match path {
        Some(path) if path.contains(';') => return None,
        Some(path) => scoped.extend_from_slice(format!("; Path={path}").as_bytes()),
        None => {}
    }
    HeaderValue::from_bytes(&scoped).ok()
}
