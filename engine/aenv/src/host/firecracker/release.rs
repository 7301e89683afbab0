//! Downloads Firecracker from its makers, and checks it against the checksum that they publish with it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::downloads;
use crate::output::note;
use crate::settings::Settings;

const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const VERSION: &str = "v1.16.1";
const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];
const MOST_BYTES: usize = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub fn installed(settings: &Settings) -> PathBuf {
    downloads(settings).join(VERSION).join("firecracker")
}

pub async fn install(settings: &Settings) -> Result<()> {
    let suffix = format!("{VERSION}-{}", std::env::consts::ARCH);
    let releases = settings
        .firecracker_mirror
        .as_deref()
        .unwrap_or(RELEASES)
        .trim_end_matches('/');
    let name = format!("firecracker-{suffix}.tgz");
    let folder = format!("{releases}/{VERSION}");
    note!("Downloading Firecracker {VERSION}");
    let published = fetch(&folder, &format!("{name}.sha256.txt")).await?;
    let archive = fetch(&folder, &name).await?;
    let actual = hex::encode(Sha256::digest(&archive));
    ensure!(
        String::from_utf8_lossy(&published)
            .split_whitespace()
            .next()
            .is_some_and(|it| it.eq_ignore_ascii_case(&actual)),
        "{name} does not match the checksum published with it, so it was not installed: try again, or another mirror"
    );

    fs::create_dir_all(downloads(settings))?;
    let draft = tempfile::tempdir_in(downloads(settings))?;
    unpack(&archive, &suffix, draft.path()).with_context(|| format!("cannot unpack {name}"))?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))?;
    let target = installed(settings).with_file_name("");
    let _ = fs::remove_dir_all(&target);
    Ok(fs::rename(&draft, target)?)
}

async fn fetch(folder: &str, name: &str) -> Result<Vec<u8>> {
    let download = async {
        // This fails only if the process has a provider already, which serves as well.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder()
            .connect_timeout(PATIENCE)
            .read_timeout(PATIENCE)
            .build()?;
        let mut response = client
            .get(format!("{folder}/{name}"))
            .send()
            .await?
            .error_for_status()?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            bytes.extend_from_slice(&chunk);
            ensure!(bytes.len() <= MOST_BYTES, "it is far larger than a release");
        }
        Ok(bytes)
    };
    download.await.with_context(|| {
        format!("cannot download {name}; put Firecracker and its jailer on PATH instead")
    })
}

/// Takes the two programs and nothing else, so that no path in the archive matters.
fn unpack(archive: &[u8], suffix: &str, folder: &Path) -> Result<()> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.file_name().unwrap_or_default().to_owned();
        if let Some(program) = PROGRAMS
            .iter()
            .find(|program| name == *format!("{program}-{suffix}"))
        {
            let mut file = File::create(folder.join(program))?;
            io::copy(&mut entry, &mut file)?;
            file.set_permissions(fs::Permissions::from_mode(0o755))?;
            file.sync_all()?;
        }
    }
    for program in PROGRAMS {
        ensure!(
            folder.join(program).exists(),
            "it has no {program}-{suffix}"
        );
    }
    Ok(())
}
