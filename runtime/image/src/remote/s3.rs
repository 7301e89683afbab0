//! Blocking calls on the objects under one prefix of an S3 bucket.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    BackoffConfig, Certificate, ClientConfigKey, ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode,
    RetryConfig,
};
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::{Pending, spawn};
use crate::registry::install_tls_provider;
use crate::store::at;
use crate::{ObjectStoreConfig, RegistryConfig};

const RETRIES: usize = 7;

#[derive(Clone)]
pub struct S3 {
    client: Arc<AmazonS3>,
    url: String,
    prefix: Path,
}

impl S3 {
    pub fn new(config: &ObjectStoreConfig, network: &RegistryConfig) -> io::Result<Self> {
        let url = config.url.trim_end_matches('/');
        let unusable = |why: String| io::Error::other(format!("cannot use the object store {url}: {why}"));
        let place = url.strip_prefix("s3://").ok_or_else(|| unusable("expected s3://BUCKET/PREFIX".into()))?;
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));

        install_tls_provider();
        let mut options = ClientOptions::new()
            .with_connect_timeout(network.timeout)
            .with_read_timeout(network.timeout)
            .with_timeout(10 * network.timeout);
        for file in &network.ca_files {
            let pem = std::fs::read(file).map_err(|error| at(file, error))?;
            let authorities = Certificate::from_pem_bundle(&pem).map_err(|error| unusable(error.to_string()))?;
            options = authorities.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        let backoff =
            BackoffConfig { init_backoff: network.timeout / 300, max_backoff: network.timeout / 3, base: 3.0 };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_client_options(options)
            .with_retry(RetryConfig { backoff, max_retries: RETRIES, retry_timeout: 4 * network.timeout });
        if let Some(endpoint) = &config.endpoint {
            let mut endpoint = Url::parse(endpoint).map_err(|error| unusable(format!("s3-endpoint: {error}")))?;
            if let Some(secret) = endpoint.password() {
                let plain = |text| percent_decode_str(text).decode_utf8_lossy();
                builder = builder.with_access_key_id(plain(endpoint.username())).with_secret_access_key(plain(secret));
            }
            let _ = (endpoint.set_password(None), endpoint.set_username(""));
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.as_str().trim_end_matches('/'));
        }
        // It is used only where an endpoint was spelt with http://.
        let builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), "true");
        let client = builder.build().map_err(|error| unusable(error.to_string()))?;
        Ok(Self { client: Arc::new(client), url: url.into(), prefix: prefix.into() })
    }

    /// Absent if there is no such object.
    pub fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let get = async |client: Arc<AmazonS3>, path| match client.get(&path).await {
            Err(error @ Error::NotFound { .. }) if !error.to_string().contains("NoSuchBucket") => Ok(None),
            found => Ok(Some(found?.bytes().await?.into())),
        };
        self.start(key, get).wait()?
    }

    pub fn range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.start(key, async move |client, path| Ok(client.get_range(&path, range).await?.into())).wait()?
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.start(key, async move |client, path| client.put(&path, bytes.into()).await.map(drop)).wait()?
    }

    /// Leaves an object that is already there as it is.
    pub fn create(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        let create = async move |client: Arc<AmazonS3>, path| match client
            .put_opts(&path, bytes.into(), PutMode::Create.into())
            .await
        {
            Err(Error::AlreadyExists { .. }) => Ok(()),
            created => created.map(drop),
        };
        self.start(key, create).wait()?
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.start(key, async |client, path| client.delete(&path).await).wait()?
    }

    /// Gives the id of an upload in parts.
    pub fn begin(&self, key: &str) -> io::Result<String> {
        self.start(key, async |client, path| client.create_multipart(&path).await).wait()?
    }

    pub fn put_part(&self, key: &str, id: String, number: usize, bytes: Vec<u8>) -> Pending<io::Result<PartId>> {
        self.start(key, async move |client, path| client.put_part(&path, &id, number, bytes.into()).await)
    }

    pub fn complete(&self, key: &str, id: String, parts: Vec<PartId>) -> io::Result<()> {
        self.start(key, async move |client, path| client.complete_multipart(&path, &id, parts).await.map(drop))
            .wait()?
    }

    pub fn abort(&self, key: &str, id: String) -> io::Result<()> {
        self.start(key, async move |client, path| client.abort_multipart(&path, &id).await).wait()?
    }

    fn start<T, F>(&self, key: &str, call: impl FnOnce(Arc<AmazonS3>, Path) -> F) -> Pending<io::Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let path = self.prefix.parts().chain(key.split('/').map(Into::into)).collect();
        let (call, url) = (call(self.client.clone(), path), self.url.clone());
        spawn(async move { call.await.map_err(|error| io::Error::other(explain(&url, &error))) })
    }
}

fn explain(url: &str, error: &Error) -> String {
    let text = error.to_string();
    let advice = match error {
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
            "; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the key in s3-endpoint"
        }
        _ if text.contains("NoSuchBucket") => "; make the bucket, or correct the setting object-store",
        _ => "",
    };
    // S3 answers with a page of XML, of which one element is for people.
    let text = match text.split_once("<?xml").zip(text.split_once("<Message>")) {
        Some(((before, _), (_, message))) => format!("{before}{}", message.split('<').next().unwrap_or_default()),
        None => text,
    };
    format!("the object store {url} failed: {}{advice}", text.trim_end_matches('.'))
}
