//! The container backend on this host.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_backend::Backend;
use aenv_container::{Config, Containers, Criu};
use anyhow::{Context, Result, ensure};

use super::{find_program, helper};
use crate::settings::Settings;

pub fn directory(home: &Path) -> PathBuf {
    home.join("container")
}

/// Where `setup` puts the CRIU that it builds.
pub fn built_criu(settings: &Settings) -> PathBuf {
    settings.cache_dir.join("bin/criu")
}

/// A CRIU that is recent enough, and if possible one with this program's changes.
pub fn find_criu(settings: &Settings) -> Result<Criu> {
    if let Some(criu) = &settings.criu {
        return Criu::at(criu.clone());
    }
    let places = [aenv_programs::packaged("criu"), Some(built_criu(settings))];
    let ours = places.into_iter().flatten().flat_map(Criu::at);
    if let Some(criu) = ours.min_by_key(|criu| !criu.is_current()) {
        return Ok(criu);
    }
    find_program("criu")
        .context("CRIU is not installed")
        .and_then(Criu::at)
        .context("run `aenv setup` to get a CRIU that works")
}

/// A line that describes it, or why it cannot be used.
pub fn check(settings: &Settings) -> Result<String> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    ensure!(
        is_recent(&release),
        "containers need Linux 5.19 or later, and this is {}",
        release.trim()
    );
    let filesystems = std::fs::read_to_string("/proc/filesystems").unwrap_or_default();
    let has_overlay = filesystems.contains("\toverlay\n")
        || std::process::Command::new("modprobe")
            .arg("overlay")
            .output()
            .is_ok_and(|it| it.status.success());
    ensure!(has_overlay, "this kernel has no overlayfs");
    let user_namespaces =
        std::fs::read_to_string("/proc/sys/user/max_user_namespaces").unwrap_or_default();
    ensure!(
        user_namespaces
            .trim()
            .parse()
            .is_ok_and(|most: u64| most > 0),
        "user namespaces are turned off: raise the sysctl user.max_user_namespaces"
    );
    let criu = find_criu(settings)?;
    let memory = match criu.shares_memory() {
        true => "with aenv's changes: forks share memory",
        false => {
            "without aenv's changes: each fork copies its memory, until `aenv setup` builds one with them"
        }
    };
    Ok(format!(
        "CRIU {} at {}, {memory}",
        criu.version,
        criu.path.display()
    ))
}

/// Before 5.19, overlayfs takes no layer whose ids are mapped.
fn is_recent(kernel_release: &str) -> bool {
    let numbers = kernel_release
        .split(|letter: char| !letter.is_ascii_digit())
        .map_while(|it| it.parse::<u32>().ok());
    numbers.ge([5, 19])
}

pub async fn open(settings: &Settings, host: &aenv_node::Host) -> Result<Arc<dyn Backend>> {
    let config = Config {
        directory: directory(&host.home),
        parts: host.parts.clone(),
        cgroups: host.cgroups.clone(),
        block: host.block.clone(),
        store: host.store.clone(),
        networks: host.networks.clone(),
        criu: find_criu(settings)?,
        merge_pages: settings.merge_pages,
        spare_disks: settings.spare_disks,
        envd: aenv_envd_embed::ENVD,
        helper: helper("container"),
    };
    Ok(Arc::new(Containers::open(config).await?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kernel_before_5_19_is_too_old() {
        let releases = [
            "4.19.0-26-amd64",
            "5.15.0-122-generic",
            "5.19.0",
            "5.19-rc1",
            "6.1.0-40-cloud-amd64",
        ];
        assert_eq!(
            releases.map(super::is_recent),
            [false, false, true, true, true]
        );
    }
}
