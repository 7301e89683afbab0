//! The dashboard's page, from `engine/api/dashboard`. It holds no data: it asks the API for all that it shows.

use axum::Router;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use http::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};

macro_rules! files {
    ($($path:literal,)*) => {
        &[$(($path, include_str!(concat!("../dashboard/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "style.css",
    "src/actions.js",
    "src/address.js",
    "src/ansi.js",
    "src/api.js",
    "src/child.js",
    "src/format.js",
    "src/job.js",
    "src/live.js",
    "src/main.js",
    "src/name.js",
    "src/names.js",
    "src/output.js",
    "src/overview.js",
    "src/panel.js",
    "src/parts.js",
    "src/picks.js",
    "src/plot.js",
    "src/sandbox.js",
    "src/sandboxes.js",
    "src/table.js",
    "src/terminal.js",
    "src/ui.js",
    "vendor/LICENSES.txt",
    "vendor/hooks.js",
    "vendor/htm.js",
    "vendor/preact.js",
    "vendor/uplot.css",
    "vendor/uplot.js",
    "vendor/xterm-fit.js",
    "vendor/xterm.css",
    "vendor/xterm.js",
];
/// The terminal writes style sheets of its own. Those can load nothing, as nothing else is allowed.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'";

pub(crate) fn routes() -> Router {
    let redirect = get(async || Redirect::permanent("dashboard/"));
    let mut router = Router::new().route("/dashboard", redirect);
    for (path, text) in FILES {
        let route = format!("/dashboard/{}", path.trim_end_matches("index.html"));
        let handler = async move |request: HeaderMap| answer(path, text, &request);
        router = router.route(&route, get(handler));
    }
    router
}

fn answer(path: &str, text: &'static str, request: &HeaderMap) -> Response {
    let kind = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        _ => "text/plain; charset=utf-8",
    };
    let tag = format!("\"{}\"", hex::encode(&Sha256::digest(text)[..8]));
    let headers = [
        ("content-type", kind),
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("cache-control", "no-cache"),
        ("etag", tag.as_str()),
        // No page that opens it may keep a handle on a window that holds a key.
        ("cross-origin-opener-policy", "noopener-allow-popups"),
    ];
    match crate::extract::text(request, "if-none-match") == Some(tag.as_str()) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, text).into_response(),
    }
}
