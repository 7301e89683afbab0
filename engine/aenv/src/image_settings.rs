//! The values of the settings about images.

use std::time::Duration;

use aenv_image::ImagesConfig;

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
        _ => {}
    }
    Ok(())
}

fn is_http(url: &str) -> bool {
    url.parse().is_ok_and(|url: reqwest::Url| ["http", "https"].contains(&url.scheme()))
}
