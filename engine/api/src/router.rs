//! The routes of the API, and the OpenAPI document that is generated from them.

use axum::Router;
use axum::extract::{Extension, State};
use axum::http::Uri;
use axum::response::IntoResponse;
use http::{Method, StatusCode, header};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{ContentBuilder, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ApiError, ErrorBody};
use crate::extract::Caller;
use crate::{App, e2b, graph, native};

#[derive(OpenApi)]
#[openapi(
    info(title = "aenv", description = "E2B's control plane, and aenv's own routes under /aenv/v1."),
    components(schemas(ErrorBody)),
    security(("apiKey" = []))
)]
struct Document;

#[derive(Clone)]
struct DocumentText(axum::body::Bytes);

pub(crate) fn router(app: &App, graph: aenv_graph::Graph) -> Router {
    let (router, document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(health))
        .routes(routes!(openapi))
        .merge(e2b::routes())
        .merge(native::routes())
        .merge(crate::cluster::routes())
        .with_state(app.clone())
        .merge(graph::routes(graph))
        .split_for_parts();
    let document = serde_json::to_vec(&complete(document)).unwrap_or_default();
    let router = router
        .merge(crate::dashboard::routes())
        .fallback(no_route)
        .method_not_allowed_fallback(no_method);
    router
        .layer(Extension(DocumentText(document.into())))
        .layer(axum::middleware::from_fn(crate::trace::trace))
}

/// Adds what every operation shares.
fn complete(mut document: utoipa::openapi::OpenApi) -> utoipa::openapi::OpenApi {
    let components = document.components.get_or_insert_default();
    components.add_security_scheme(
        "apiKey",
        SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-KEY"))),
    );
    components.add_security_scheme(
        "volumeToken",
        SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
    );
    components.add_security_scheme(
        "uploadToken",
        SecurityScheme::ApiKey(ApiKey::Query(ApiKeyValue::new("token"))),
    );
    let body = ContentBuilder::new()
        .schema(Some(Ref::from_schema_name("ErrorBody")))
        .build();
    let error = ResponseBuilder::new()
        .description("An error")
        .content("application/json", body)
        .build();
    for (path, item) in &mut document.paths.paths {
        let operations = [
            ("get", &mut item.get),
            ("put", &mut item.put),
            ("post", &mut item.post),
            ("patch", &mut item.patch),
            ("delete", &mut item.delete),
        ];
        for (method, operation) in operations {
            let Some(operation) = operation else { continue };
            // The names of handlers repeat from module to module.
            operation.operation_id = Some(format!(
                "{method}{}",
                path.replace(['/', '-', '.'], "_").replace(['{', '}'], "")
            ));
            operation
                .responses
                .responses
                .insert("default".into(), error.clone().into());
        }
    }
    document
}

/// Whether the server is up
#[utoipa::path(get, path = "/health", security(()), responses((status = 204)))]
async fn health(State(app): State<App>) -> Result<StatusCode, ApiError> {
    if app.control.stopping().is_cancelled() {
        return Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the server is stopping",
        ));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// This document
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, body = Object)))]
async fn openapi(_: Caller, Extension(document): Extension<DocumentText>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], document.0)
}

/// A 404 would tell an SDK that a sandbox or a secret is missing, so a route that is left out gets 501.
async fn no_route(_: Caller, method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let left_out = match path
        .trim_start_matches("/v2")
        .split('/')
        .collect::<Vec<_>>()[..]
    {
        ["", "secrets", ..] => "secrets: pass values as environment variables",
        ["", "sandboxes", _, "logs"] => {
            "E2B's sandbox logs: use `aenv logs`, or connect to a command to replay its output"
        }
        _ => {
            return ApiError::not_found(format!(
                "there is no route {method} {path}: /openapi.json lists them"
            ));
        }
    };
    ApiError::new(
        StatusCode::NOT_IMPLEMENTED,
        format!("aenv does not support {left_out}"),
    )
}

async fn no_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        format!("{} does not take {method}", uri.path()),
    )
}
