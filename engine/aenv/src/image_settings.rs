//! The values of the settings about images.

use std::time::Duration;

use aenv_image::{ImagesConfig, ObjectStoreConfig, S3Endpoint};

const SMALLEST_CACHE_MIB: u64 = 8;

/// Other names are left alone.
pub fn set(images: &mut ImagesConfig, name: &str, value: &str) -> Result<(), String> {
    let expected = |what: &str| format!("expected {what}, not {value:?}");
    let items = || value.split([',', ' ']).filter(|item| !item.is_empty());
    let registry = &mut images.registry;
    match name {
        "buildkit-host" | "docker-host" if !value.starts_with("unix://") && !value.starts_with("tcp://") => {
            return Err(expected("unix://PATH or tcp://HOST:PORT"));
        }
        "buildkit-host" => images.buildkit_host = Some(value.into()),
        "docker-host" => images.docker_host = Some(value.into()),
        "docker-config" => registry.docker_config = Some(value.into()),
        "registry-mirrors" => {
            for item in items() {
                let pair = item.split_once('=').filter(|(_, url)| is_http(url));
                let (name, url) = pair.ok_or_else(|| expected("the likes of docker.io=https://mirror.example.com"))?;
                registry.mirrors.entry(name.into()).or_default().push(url.into());
            }
        }
        "plain-http" if value.contains('/') => return Err(expected("registries such as registry.example.com:5000")),
        "plain-http" => registry.plain_http = items().map(Into::into).collect(),
        "registry-ca" => registry.ca_files = vec![value.into()],
        "registry-timeout" => registry.timeout = Duration::from_secs(aenv_dsl::parse_duration(value)?.max(1)),
        "overlaybd-registries" => images.overlaybd_registries = items().map(Into::into).collect(),
        "object-store" if value.strip_prefix("s3://").is_none_or(|rest| rest.is_empty() || rest.starts_with('/')) => {
            return Err(expected("s3://BUCKET or s3://BUCKET/PREFIX"));
        }
        "object-store" => images.object_store = Some(ObjectStoreConfig { url: value.into(), endpoint: None }),
        // The value is not repeated, as it may hold a key.
        "s3-endpoint" if S3Endpoint::parse(value).is_none() => {
            return Err("expected a URL such as https://s3.example.com".into());
        }
        // Settings are applied in alphabetical order.
        "s3-endpoint" => images.object_store.iter_mut().for_each(|store| store.endpoint = Some(value.into())),
        "cache-size" => match aenv_dsl::parse_size(value)? {
            ..SMALLEST_CACHE_MIB => return Err(expected(&format!("at least {SMALLEST_CACHE_MIB}MiB"))),
            mebibytes => images.cache_bytes = mebibytes.saturating_mul(1 << 20),
        },
        _ => {}
    }
    Ok(())
}

fn is_http(url: &str) -> bool {
    url.parse().is_ok_and(|url: reqwest::Url| ["http", "https"].contains(&url.scheme()))
}
