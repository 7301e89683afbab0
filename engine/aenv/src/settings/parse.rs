//! Parsers for the values of settings.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use aenv_block::Transport;
use aenv_dsl::Isolation;
use aenv_image::S3Endpoint;
use aenv_net::Ipv4Net;
use aenv_node::VolumeSize;
use reqwest::Url;

use super::BackendChoice;

const SMALLEST_CACHE_MIB: u64 = 8;
const DNS_PORT: u16 = 53;

type Parsed<T> = Result<T, String>;
/// For a registry's name, the URLs to try before it.
pub type Mirrors = BTreeMap<String, Vec<String>>;

fn expected(what: &str, text: &str) -> String {
    format!("expected {what}, not {text:?}")
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ']).filter(|item| !item.is_empty())
}

fn http_url(text: &str) -> Option<Url> {
    text.parse()
        .ok()
        .filter(|url: &Url| ["http", "https"].contains(&url.scheme()))
}

/// Without a last `/`.
pub fn server_url(text: &str) -> Parsed<String> {
    match http_url(text) {
        Some(url) if url.query().is_none() => Ok(text.trim().trim_end_matches('/').to_owned()),
        _ => Err(expected("a URL such as http://127.0.0.1:8000", text)),
    }
}

pub fn api_key(text: &str) -> Parsed<String> {
    let key = text.trim();
    if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("a key holds only visible ASCII characters".to_owned());
    }
    Ok(key.to_owned())
}

pub fn address(text: &str) -> Parsed<SocketAddr> {
    let address = text.to_socket_addrs().ok().and_then(|all| all.min());
    address.ok_or_else(|| expected("an address and a port, such as 127.0.0.1:8000", text))
}

pub fn backend(text: &str) -> Parsed<BackendChoice> {
    match text {
        "auto" => Ok(BackendChoice::Auto),
        "firecracker" => Ok(BackendChoice::Firecracker),
        "container" => Ok(BackendChoice::Container),
        _ => Err(expected("auto, firecracker or container", text)),
    }
}

pub fn isolation(text: &str) -> Parsed<Isolation> {
    match text {
        "vm" => Ok(Isolation::Vm),
        "container" => Ok(Isolation::Container),
        _ => Err(expected("vm or container", text)),
    }
}

pub fn block_transport(text: &str) -> Parsed<Option<Transport>> {
    match text {
        "auto" => Ok(None),
        "ublk" => Ok(Some(Transport::Ublk)),
        "fuse" => Ok(Some(Transport::Fuse)),
        _ => Err(expected("auto, ublk or fuse", text)),
    }
}

pub fn on_or_off(text: &str) -> Parsed<bool> {
    match text {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err(expected("on or off", text)),
    }
}

pub fn private_ranges(text: &str) -> Parsed<Vec<Ipv4Net>> {
    let range = |item: &str| {
        item.parse()
            .or_else(|_| item.parse::<Ipv4Addr>().map(Ipv4Net::from))
            .ok()
    };
    let ranges: Option<_> = items(text)
        .map(|item| range(item).filter(aenv_model::is_private))
        .collect();
    ranges.ok_or_else(|| expected("blocks inside a private range, such as 10.1.0.0/16", text))
}

pub fn resolvers(text: &str) -> Parsed<Vec<SocketAddr>> {
    let resolver = |item: &str| {
        item.parse().or_else(|_| {
            item.parse::<IpAddr>()
                .map(|ip| SocketAddr::new(ip, DNS_PORT))
        })
    };
    let resolvers: Result<_, _> = items(text).map(resolver).collect();
    resolvers.map_err(|_| expected("addresses, such as 10.0.0.2", text))
}

pub fn count<T: FromStr>(text: &str) -> Parsed<T> {
    text.parse().map_err(|_| expected("a count", text))
}

/// At least a second.
pub fn timeout(text: &str) -> Parsed<Duration> {
    Ok(Duration::from_secs(aenv_dsl::parse_duration(text)?.max(1)))
}

pub fn bytes(text: &str) -> Parsed<u64> {
    Ok(aenv_dsl::parse_size(text)?.saturating_mul(1 << 20))
}

/// In bytes a second. nftables overflows at about 17 GiB.
pub fn bandwidth(text: &str) -> Parsed<u64> {
    match bytes(text.trim().trim_end_matches("/s")) {
        Ok(rate) if (1 << 20..=16 << 30).contains(&rate) => Ok(rate),
        _ => Err(expected("1MiB to 16GiB, which is for each second", text)),
    }
}

pub fn collector_url(text: &str) -> Parsed<String> {
    let url =
        server_url(text).map_err(|_| expected("a URL such as http://127.0.0.1:4318", text))?;
    Ok(url.trim_end_matches("/v1/traces").to_owned())
}

pub fn cache_bytes(text: &str) -> Parsed<u64> {
    let size = bytes(text)?;
    if size < SMALLEST_CACHE_MIB << 20 {
        return Err(expected(&format!("at least {SMALLEST_CACHE_MIB}MiB"), text));
    }
    Ok(size)
}

pub fn volume_size(text: &str) -> Parsed<VolumeSize> {
    if text == "unlimited" {
        return Ok(VolumeSize::Unlimited);
    }
    let mib = aenv_dsl::parse_size(text)?;
    if !VolumeSize::RANGE_MIB.contains(&mib) {
        return Err(expected("16MiB to 8TiB, or unlimited", text));
    }
    Ok(VolumeSize::Mib(mib))
}

pub fn daemon_address(text: &str) -> Parsed<String> {
    if !text.starts_with("unix://") && !text.starts_with("tcp://") {
        return Err(expected("unix://PATH or tcp://HOST:PORT", text));
    }
    Ok(text.to_owned())
}

pub fn mirrors(text: &str) -> Parsed<Mirrors> {
    let mut mirrors = Mirrors::new();
    for item in items(text) {
        let pair = item
            .split_once('=')
            .filter(|(_, url)| http_url(url).is_some());
        let (name, url) = pair
            .ok_or_else(|| expected("the likes of docker.io=https://mirror.example.com", text))?;
        mirrors.entry(name.into()).or_default().push(url.into());
    }
    Ok(mirrors)
}

pub fn words(text: &str) -> Parsed<Vec<String>> {
    Ok(items(text).map(str::to_owned).collect())
}

pub fn registries(text: &str) -> Parsed<Vec<String>> {
    if text.contains('/') {
        return Err(expected(
            "registries such as registry.example.com:5000",
            text,
        ));
    }
    words(text)
}

pub fn bucket_url(text: &str) -> Parsed<String> {
    match text.strip_prefix("s3://") {
        Some(rest) if !rest.is_empty() && !rest.starts_with('/') => Ok(text.to_owned()),
        _ => Err(expected("s3://BUCKET or s3://BUCKET/PREFIX", text)),
    }
}

/// The complaint does not repeat the value, as it may hold a key.
pub fn s3_endpoint(text: &str) -> Parsed<String> {
    match S3Endpoint::parse(text) {
        Some(_) => Ok(text.to_owned()),
        None => Err("expected a URL such as https://s3.example.com".to_owned()),
    }
}
