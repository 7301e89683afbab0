//! Which requests a gateway may send again, when it cannot know whether the first was acted on.

use axum::body::Body;
use http::{Method, Request};
use http_body::Body as _;

/// A body is kept in memory for the second time, so a longer one is sent only once.
pub(super) const LONGEST_BODY: usize = 2 << 20;

/// `is_traffic` marks a request for a sandbox, whose server may not keep HTTP's promises about `PUT` and `DELETE`.
pub(super) fn is_repeatable(request: &Request<Body>, is_traffic: bool) -> bool {
    let method = request.method();
    let is_harmless = match is_traffic {
        true => method.is_safe(),
        false => method.is_idempotent() || method == Method::POST && is_idempotent_post(request),
    };
    is_harmless
        && request
            .body()
            .size_hint()
            .upper()
            .is_some_and(|bytes| bytes <= LONGEST_BODY as u64)
}

fn is_idempotent_post(request: &Request<Body>) -> bool {
    let path = request.uri().path();
    let route = ["/aenv/v1", "/v2"]
        .iter()
        .find_map(|prefix| path.strip_prefix(prefix))
        .unwrap_or(path);
    match route.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["sandboxes"] => request.headers().contains_key("idempotency-key"),
        ["sandboxes", _, "connect" | "resume" | "pause" | "timeout"]
        | ["sandboxes", "delete"]
        | ["plan" | "destroy" | "warm" | "gc"]
        | ["blobs", "missing"]
        | ["project", "grant" | "revoke"]
        | ["templates", "tags"]
        | ["published", _]
        | ["nodes", _, "drain"] => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(line: &str, bytes: usize) -> Request<Body> {
        let (method, path) = line.split_once(' ').unwrap();
        Request::builder()
            .method(method)
            .uri(path)
            .body(Body::from(vec![0; bytes]))
            .unwrap()
    }

    #[test]
    fn a_call_that_makes_something_new_is_not_repeated() {
        for line in [
            "GET /aenv/v1/nodes",
            "DELETE /sandboxes/a",
            "POST /v2/sandboxes/a/connect",
            "POST /aenv/v1/gc",
        ] {
            assert!(is_repeatable(&request(line, 2), false), "{line}");
        }
        for path in [
            "/sandboxes",
            "/aenv/v1/fork",
            "/sandboxes/a/snapshots",
            "/aenv/v1/keys",
            "/aenv/v1/apply",
        ] {
            assert!(
                !is_repeatable(&request(&format!("POST {path}"), 2), false),
                "{path}"
            );
        }
        let mut keyed = request("POST /v2/sandboxes", 2);
        keyed.headers_mut().insert("idempotency-key", 7.into());
        assert!(is_repeatable(&keyed, false));
    }

    #[test]
    fn nor_is_a_long_upload_or_a_write_to_a_sandbox() {
        assert!(is_repeatable(
            &request("PUT /aenv/v1/blobs/a", LONGEST_BODY),
            false
        ));
        assert!(!is_repeatable(
            &request("PUT /aenv/v1/blobs/a", LONGEST_BODY + 1),
            false
        ));
        assert!(is_repeatable(&request("GET /files", 0), true));
        assert!(!is_repeatable(&request("DELETE /item", 0), true));
        assert!(!is_repeatable(&request("POST /aenv/v1/gc", 0), true));
    }
}
