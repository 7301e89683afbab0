//! Commands and files in a sandbox, through the server's proxy.

use aenv_api::native::SandboxRow;
use aenv_guest::{Client, ENVD_PORT, Transport};
use aenv_model::{Error, ErrorKind};
use anyhow::anyhow;
use axum::body::{Body, HttpBody};

use super::Api;

struct Proxy {
    api: Api,
    sandbox: String,
    token: Option<String>,
}

#[async_trait::async_trait]
impl Transport for Proxy {
    async fn send(&self, request: http::Request<Body>) -> Result<http::Response<Body>, Error> {
        let (parts, body) = request.into_parts();
        let mut request = self
            .api
            .request_url(parts.method, format!("{}{}", self.api.url(), parts.uri))
            .headers(parts.headers)
            .header("e2b-sandbox-id", &self.sandbox)
            .header("e2b-sandbox-port", ENVD_PORT);
        if let Some(token) = &self.token {
            request = request.header("x-access-token", token);
        }
        let request = match body.size_hint().exact() {
            Some(_) => {
                let bytes = axum::body::to_bytes(body, usize::MAX).await;
                request.body(
                    bytes.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?,
                )
            }
            None => request.body(reqwest::Body::wrap_stream(body.into_data_stream())),
        };
        match request.send().await {
            Ok(response) => Ok(http::Response::from(response).map(Body::new)),
            Err(error) => Err(Error::new(
                ErrorKind::Internal,
                self.api.unreachable(error).to_string(),
            )),
        }
    }
}

impl Api {
    /// Without the sandbox's access token, the API key serves as one.
    pub fn sandbox(&self, id: &str, token: Option<&str>) -> Client {
        Client::new(Proxy {
            api: self.clone(),
            sandbox: id.to_owned(),
            token: token.map(str::to_owned),
        })
    }

    /// Without a service, it is a group's main one.
    pub fn service(&self, id: &str, token: Option<&str>, service: Option<&str>) -> Client {
        let sandbox = self.sandbox(id, token);
        match service {
            Some(service) => sandbox.in_service(service),
            None => sandbox,
        }
    }

    /// A TCP connection to one of its ports.
    pub async fn tunnel(
        &self,
        id: &str,
        service: Option<&str>,
        port: u16,
    ) -> anyhow::Result<reqwest::Upgraded> {
        let request = self
            .stream(http::Method::GET, "/aenv/v1/sandboxes/{}/tunnel", &[id])
            .query(&[("port", port)])
            .query(&[("service", service)])
            .header(http::header::CONNECTION, "upgrade")
            .header(http::header::UPGRADE, "tcp");
        let upgraded = self.send(request).await?.upgrade().await;
        upgraded.map_err(|error| self.unreachable(error))
    }

    /// The proxy only says that a sandbox did not answer. This says why, if its state is the reason.
    pub async fn explain(&self, id: &str, error: anyhow::Error) -> anyhow::Error {
        if !error.is::<Error>() {
            return error;
        }
        match self.get::<SandboxRow>("/aenv/v1/sandboxes/{}", &[id]).await {
            Ok(row) if row.state == "paused" => {
                anyhow!("the sandbox {id} is paused: `aenv resume {id}` wakes it")
            }
            Ok(SandboxRow {
                cause: Some(cause), ..
            }) => anyhow!("the sandbox {id} has stopped: {cause}"),
            Err(refusal) if refusal.is::<super::Refusal>() => refusal,
            _ => error,
        }
    }
}
