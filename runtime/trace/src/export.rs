//! Sending spans to a collector, by OTLP over HTTP.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response};
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::Handle;
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

const PATIENCE: Duration = Duration::from_secs(10);

/// Dropping it sends the last spans.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `collector` is the URL above `/v1/traces`.
    pub fn start(collector: &str, role: &'static str) -> Result<Self> {
        let client = Client {
            http: reqwest::Client::builder().timeout(PATIENCE).build()?,
            runtime: Handle::current(),
        };
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(client)
            .with_endpoint(format!("{collector}/v1/traces"))
            .build()?;
        let resource = Resource::builder()
            .with_service_name("aenv")
            .with_attribute(KeyValue::new("aenv.role", role))
            .build();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource)
            .build();
        crate::IS_ON.store(true, Ordering::Relaxed);
        Ok(Self(provider))
    }

    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("aenv"))
            .with_location(false)
            .with_threads(false)
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

/// The SDK exports from a thread of its own, which has no runtime.
#[derive(Debug)]
struct Client {
    http: reqwest::Client,
    runtime: Handle,
}

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let http = self.http.clone();
        let send = async move {
            let answer = http
                .execute(request.try_into()?)
                .await?
                .error_for_status()?;
            answer.bytes().await.map(Response::new)
        };
        let sent = self.runtime.spawn(send).await?;
        Ok(sent.inspect_err(|error| tracing::warn!("cannot send traces: {error}"))?)
    }
}
