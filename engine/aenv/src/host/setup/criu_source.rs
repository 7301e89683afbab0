//! Gets the source of the pinned version of CRIU. Its checksum is built in, so it may come from anywhere.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_container::{PINNED_CRIU, PINNED_CRIU_SHA1, PINNED_CRIU_SHA256};
use anyhow::{Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::apt;
use crate::output::note;
use crate::settings::Settings;

/// It keeps every file that Debian has ever had, where a mirror drops a version that has been replaced.
const PAST_PACKAGES: &str = "http://snapshot.debian.org/file";
const MOST_BYTES: usize = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// The archive, which stays in the cache.
pub async fn get(settings: &Settings) -> Result<PathBuf> {
    let name = format!("criu_{PINNED_CRIU}.orig.tar.xz");
    let target = settings.cache_dir.join(&name);
    if check(&target).is_ok() {
        return Ok(target);
    }
    note!("Downloading {name}");
    fs::create_dir_all(&settings.cache_dir)?;
    let mut failures = String::new();
    for url in urls(settings.debian_mirror.as_deref(), &name) {
        let work = tempfile::tempdir_in(&settings.cache_dir)?;
        let draft = work.path().join(&name);
        match download(&url, &draft).await.and_then(|()| check(&draft)) {
            Ok(()) => {
                fs::rename(draft, &target)?;
                return Ok(target);
            }
            Err(why) => failures += &format!("\n  {url}: {why:#}"),
        }
    }
    bail!(
        "cannot get its source; name another `debian-mirror`, or put the file at {}{failures}",
        target.display()
    )
}

/// A mirror that the settings name is the only place that is asked.
fn urls(mirror: Option<&str>, name: &str) -> Vec<String> {
    let in_pool =
        |mirror: &str| format!("{}/pool/main/c/criu/{name}", mirror.trim_end_matches('/'));
    if let Some(mirror) = mirror {
        return vec![in_pool(mirror)];
    }
    let mut urls = Vec::from_iter(apt::hosts_mirror().as_deref().map(in_pool));
    urls.push(in_pool(apt::PUBLIC_MIRROR));
    urls.push(format!("{PAST_PACKAGES}/{PINNED_CRIU_SHA1}"));
    urls.dedup();
    urls
}

fn check(file: &Path) -> Result<()> {
    ensure!(
        hex::encode(Sha256::digest(fs::read(file)?)) == PINNED_CRIU_SHA256,
        "it does not match its checksum"
    );
    Ok(())
}

async fn download(url: &str, file: &Path) -> Result<()> {
    if apt::can_download() {
        return apt::download(url, file);
    }
    // This fails only if the process has a provider already, which serves as well.
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder()
        .connect_timeout(PATIENCE)
        .read_timeout(PATIENCE)
        .build()?;
    let mut response = client.get(url).send().await?.error_for_status()?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend_from_slice(&chunk);
        ensure!(bytes.len() <= MOST_BYTES, "it is far too large");
    }
    Ok(fs::write(file, bytes)?)
}
