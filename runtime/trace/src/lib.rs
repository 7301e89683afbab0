//! OpenTelemetry traces. Until an [`Exporter`] has started, nothing here makes a span or touches a header.
//!
//! A trace begins with a client's request, and passes between processes in the header `traceparent`.

#![forbid(unsafe_code)]

mod export;

use std::sync::atomic::{AtomicBool, Ordering};

use http::{HeaderMap, Request};
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub use crate::export::Exporter;

const PARENT: &str = "traceparent";

static IS_ON: AtomicBool = AtomicBool::new(false);

/// For a client's request. It has no query, which may hold a token.
pub fn serve<B>(name: &'static str, request: &Request<B>) -> Span {
    if !IS_ON.load(Ordering::Relaxed) {
        return Span::none();
    }
    let span = tracing::info_span!(
        "serve",
        otel.name = name,
        otel.kind = "server",
        method = %request.method(),
        path = request.uri().path()
    );
    join(&span, request.headers());
    span
}

/// For another role's request, which begins no trace of its own.
pub fn serve_role<B>(name: &'static str, request: &Request<B>) -> Span {
    match request.headers().contains_key(PARENT) {
        true => serve(name, request),
        false => Span::none(),
    }
}

/// Makes a new span part of the trace that the headers name, if they name one.
pub fn join(span: &Span, headers: &HeaderMap) {
    if IS_ON.load(Ordering::Relaxed) {
        let parent = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
        let _ = span.set_parent(parent);
    }
}

/// A part of the current request's work. Outside a request there is no span.
pub fn step(name: &'static str, subject: &str) -> Span {
    match is_in_trace() {
        true => tracing::info_span!("step", otel.name = name, subject),
        false => Span::none(),
    }
}

/// Has the next process carry the current trace on.
pub fn pass_on(headers: &mut HeaderMap) {
    if is_in_trace() {
        let propagator = TraceContextPropagator::new();
        propagator.inject_context(&Context::current(), &mut HeaderInjector(headers));
    }
}

/// The value of `traceparent` for whatever the current span sets going.
pub fn parent() -> Option<String> {
    let mut headers = HeaderMap::new();
    pass_on(&mut headers);
    Some(headers.get(PARENT)?.to_str().ok()?.to_owned())
}

fn is_in_trace() -> bool {
    IS_ON.load(Ordering::Relaxed) && Context::map_current(|it| it.span().span_context().is_valid())
}
