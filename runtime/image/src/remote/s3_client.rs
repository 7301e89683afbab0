//! Where a bucket is and how to sign for it. The region is learnt from the server when it refuses the one assumed.

use std::sync::Arc;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{
    BackoffConfig, Certificate, ClientConfigKey, ClientOptions, Error, RetryConfig,
};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use crate::RegistryConfig;
use crate::registry::{Registries, install_tls_provider};

const RETRIES: usize = 7;
const AMAZON: &str = "https://s3.amazonaws.com";

/// The setting `s3-endpoint`. It has no `Debug`, as it may hold a key.
pub struct S3Endpoint {
    url: Url,
    key_and_secret: Option<(String, String)>,
}

impl S3Endpoint {
    /// The secret is cut out first, since Amazon's have characters that would end a URL's host.
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text
            .split_once("://")
            .filter(|(scheme, _)| ["http", "https"].contains(scheme))?;
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let plain = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some(Self {
            url: format!("{scheme}://{place}").parse().ok()?,
            key_and_secret: login
                .split_once(':')
                .map(|(key, secret)| (plain(key), plain(secret))),
        })
    }
}

pub struct Client {
    builder: AmazonS3Builder,
    bucket: String,
    endpoint: String,
    network: RegistryConfig,
    current: Mutex<Arc<AmazonS3>>,
}

impl Client {
    pub fn new(
        bucket: &str,
        endpoint: Option<&str>,
        network: &RegistryConfig,
    ) -> Result<Self, String> {
        install_tls_provider();
        let mut options = ClientOptions::new()
            .with_connect_timeout(network.timeout)
            .with_read_timeout(network.timeout)
            .with_timeout(10 * network.timeout);
        for file in &network.ca_files {
            let pem =
                std::fs::read(file).map_err(|error| format!("{}: {error}", file.display()))?;
            let authorities =
                Certificate::from_pem_bundle(&pem).map_err(|error| error.to_string())?;
            options = authorities
                .into_iter()
                .fold(options, ClientOptions::with_root_certificate);
        }
        let backoff = BackoffConfig {
            init_backoff: network.timeout / 300,
            max_backoff: network.timeout / 3,
            base: 3.0,
        };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_client_options(options)
            .with_retry(RetryConfig {
                backoff,
                max_retries: RETRIES,
                retry_timeout: 4 * network.timeout,
            })
            // It is used only where an endpoint was spelt with http://.
            .with_config(
                AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp),
                "true",
            );
        if let Some(endpoint) = endpoint {
            let S3Endpoint {
                url,
                key_and_secret,
            } = S3Endpoint::parse(endpoint).ok_or("s3-endpoint is not a URL")?;
            if let Some((key, secret)) = key_and_secret {
                builder = builder
                    .with_access_key_id(key)
                    .with_secret_access_key(secret);
            }
            builder = builder.with_config(
                AmazonS3ConfigKey::S3Endpoint,
                url.as_str().trim_end_matches('/'),
            );
        }
        let endpoint = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
            .iter()
            .find_map(|key| builder.get_config_value(key))
            .unwrap_or_else(|| AMAZON.into());
        let current = Mutex::new(Arc::new(
            builder.clone().build().map_err(|error| error.to_string())?,
        ));
        Ok(Self {
            builder,
            bucket: bucket.into(),
            endpoint,
            network: network.clone(),
            current,
        })
    }

    pub fn current(&self) -> Arc<AmazonS3> {
        self.current.lock().clone()
    }

    /// Moves to the bucket's region, and says whether that could be found.
    pub async fn find_region(&self, refusal: &Error) -> bool {
        let text = refusal.to_string();
        let named = text
            .split_once("<Region>")
            .and_then(|(_, rest)| Some(rest.split_once('<')?.0.to_owned()));
        // Amazon's regional servers may name their own region in a refusal, and not the bucket's.
        let region = self.ask_for_region().await.or(named);
        let is_name = |text: &String| {
            text.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let Some(region) = region.filter(is_name) else {
            return false;
        };
        let mut builder = self.builder.clone().with_region(&region);
        if let Some(endpoint) = amazons_endpoint_in(&region, &self.endpoint) {
            // With this option an endpoint is taken to name the bucket too.
            builder = builder.with_virtual_hosted_style_request(false);
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
        }
        builder
            .build()
            .map(|client| *self.current.lock() = Arc::new(client))
            .is_ok()
    }

    /// Amazon tells anybody, whatever the status of its answer.
    async fn ask_for_region(&self) -> Option<String> {
        let url: Url = format!("{}/{}", self.endpoint.trim_end_matches('/'), self.bucket)
            .parse()
            .ok()?;
        let response = Registries::new(self.network.clone())
            .client(&url)
            .ok()?
            .head(url)
            .send()
            .await
            .ok()?;
        Some(
            response
                .headers()
                .get("x-amz-bucket-region")?
                .to_str()
                .ok()?
                .to_owned(),
        )
    }
}

pub fn is_for_another_region(error: &Error) -> bool {
    let text = error.to_string();
    let signs = [
        "redirect without LOCATION",
        "AuthorizationHeaderMalformed",
        "IllegalLocationConstraint",
    ];
    signs.iter().any(|sign| text.contains(sign))
}

/// Absent unless `endpoint` is Amazon's ordinary one, for any region or for none.
fn amazons_endpoint_in(region: &str, endpoint: &str) -> Option<String> {
    let (scheme, host) = endpoint.trim_end_matches('/').split_once("://")?;
    let old_region = host.strip_prefix("s3.")?.strip_suffix("amazonaws.com")?;
    let is_ordinary = old_region.is_empty()
        || old_region
            .strip_suffix('.')
            .is_some_and(|name| !name.contains('.'));
    is_ordinary.then(|| format!("{scheme}://s3.{region}.amazonaws.com"))
}
