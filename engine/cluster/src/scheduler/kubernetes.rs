//! On Kubernetes, a node gets nothing new while its pod is not ready or its host is cordoned.
//!
//! It only lists pods and nodes, with the pod's own service account. Losing a node is still up to its lease.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::fleet::Members;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const EVERY: Duration = Duration::from_secs(2);

pub struct Kubernetes {
    client: reqwest::Client,
    server: String,
    namespace: String,
    selector: String,
}

fn account(file: &str) -> Result<String> {
    let path = Path::new(ACCOUNT).join(file);
    std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

impl Kubernetes {
    pub fn from_pod(selector: &str) -> Result<Self> {
        let variable = |name| {
            std::env::var(name).with_context(|| format!("--node-pods works only in a pod: {name}"))
        };
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        let host = if host.contains(':') {
            format!("[{host}]")
        } else {
            host
        };
        let authorities = reqwest::Certificate::from_pem_bundle(account("ca.crt")?.as_bytes())?;
        Ok(Self {
            client: reqwest::Client::builder()
                .tls_certs_only(authorities)
                .no_proxy()
                .timeout(5 * EVERY)
                .build()?,
            server: format!("https://{host}:{port}"),
            namespace: account("namespace")?.trim().into(),
            selector: selector.into(),
        })
    }

    /// Returns after the first look. While Kubernetes does not answer, its last word stands.
    pub async fn follow(self, members: Members) {
        let mut trouble = self.update(&members, None).await;
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(EVERY).await;
                trouble = self.update(&members, trouble).await;
            }
        });
    }

    async fn update(&self, members: &Members, last_trouble: Option<String>) -> Option<String> {
        let trouble = self
            .barred()
            .await
            .map(|barred| members.bar(barred))
            .err()
            .map(|error| format!("{error:#}"));
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != last_trouble) {
            tracing::warn!("cannot follow Kubernetes: {trouble}");
        }
        trouble
    }

    async fn barred(&self) -> Result<HashMap<String, &'static str>> {
        let pods = self
            .list(
                &format!("namespaces/{}/pods", self.namespace),
                ("labelSelector", &self.selector),
            )
            .await?;
        let cordoned = self
            .list("nodes", ("fieldSelector", "spec.unschedulable=true"))
            .await?;
        let is_ready = |pod: &&Value| {
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            pod["metadata"]["deletionTimestamp"].is_null()
                && conditions
                    .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
        };
        let host = |pod: &Value| pod["spec"]["nodeName"].as_str().map(str::to_owned);
        let mut barred: HashMap<_, _> = pods
            .iter()
            .filter_map(host)
            .map(|host| (host, "unready"))
            .collect();
        for host in pods.iter().filter(is_ready).filter_map(host) {
            barred.remove(&host);
        }
        barred.extend(
            cordoned
                .iter()
                .filter_map(|node| Some((node["metadata"]["name"].as_str()?.into(), "cordoned"))),
        );
        Ok(barred)
    }

    async fn list(&self, what: &str, filter: (&str, &str)) -> Result<Vec<Value>> {
        // Version 0 lets the server answer from its cache. The token is replaced every hour.
        let request = self.client.get(format!("{}/api/v1/{what}", self.server));
        let response = request
            .query(&[filter, ("resourceVersion", "0")])
            .bearer_auth(account("token")?.trim())
            .send();
        let response = response.await?;
        let status = response.status();
        let mut body: Value = response.json().await?;
        ensure!(
            status.is_success(),
            "{status}: {}",
            body["message"].as_str().unwrap_or_default()
        );
        let items = body.get_mut("items").and_then(Value::as_array_mut);
        Ok(items.map(std::mem::take).unwrap_or_default())
    }
}
