//! The dashboard's page. It holds no data: its script asks the API for all that it shows, with the viewer's key.

use axum::Router;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};

const FILES: [(&str, &str, &str); 6] = [
    (
        "/dashboard/",
        "text/html; charset=utf-8",
        include_str!("index.html"),
    ),
    (
        "/dashboard/style.css",
        "text/css",
        include_str!("style.css"),
    ),
    (
        "/dashboard/dashboard.js",
        "text/javascript",
        include_str!("dashboard.js"),
    ),
    (
        "/dashboard/elements.js",
        "text/javascript",
        include_str!("elements.js"),
    ),
    (
        "/dashboard/drawings.js",
        "text/javascript",
        include_str!("drawings.js"),
    ),
    (
        "/dashboard/panels.js",
        "text/javascript",
        include_str!("panels.js"),
    ),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(crate) fn routes() -> Router {
    let redirect = Router::new().route(
        "/dashboard",
        get(async || axum::response::Redirect::permanent("dashboard/")),
    );
    FILES
        .into_iter()
        .fold(redirect, |router, (path, kind, text)| {
            let headers = [
                (CONTENT_TYPE, kind),
                (CONTENT_SECURITY_POLICY, POLICY),
                (X_CONTENT_TYPE_OPTIONS, "nosniff"),
                (CACHE_CONTROL, "no-cache"),
                // No page that opens it may keep a handle on a window that holds a key.
                (
                    http::HeaderName::from_static("cross-origin-opener-policy"),
                    "noopener-allow-popups",
                ),
            ];
            router.route(path, get(async move || (headers, text)))
        })
}
