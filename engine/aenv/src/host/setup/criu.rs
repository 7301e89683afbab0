//! Builds the pinned version of CRIU, with the changes that let forks share memory.

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_container::{CRIU_CHANGES, Criu, PINNED_CRIU};
use anyhow::{Context, Result, ensure};

use super::apt::{self, run};
use super::criu_source;
use crate::host::{container, find_program};
use crate::output::note;
use crate::settings::Settings;

const BUILD_PACKAGES: [&str; 12] = [
    "build-essential",
    "libcap-dev",
    "libnet1-dev",
    "libnl-3-dev",
    "libprotobuf-c-dev",
    "libprotobuf-dev",
    "patch",
    "pkg-config",
    "protobuf-c-compiler",
    "protobuf-compiler",
    "uuid-dev",
    "xz-utils",
];

/// One that the settings name is the user's choice, as long as it works.
pub fn is_wanted(settings: &Settings) -> bool {
    !container::find_criu(settings).is_ok_and(|criu| criu.is_current() || settings.criu.is_some())
}

pub async fn build(settings: &Settings) -> Result<()> {
    ensure!(
        settings.criu.is_none(),
        "the one that the settings name does not work"
    );
    let archive = criu_source::get(settings).await?;
    // A host with another package manager may have these under other names.
    if find_program("apt-get").is_some() {
        apt::install(&BUILD_PACKAGES)?;
    }
    note!("Building CRIU {PINNED_CRIU}, which takes about a minute");
    compile(settings, &archive).with_context(|| {
        let packages = BUILD_PACKAGES.join(", ");
        format!("cannot build it; that needs what Debian calls {packages}, and aenv's packages have it built")
    })
}

fn compile(settings: &Settings, archive: &Path) -> Result<()> {
    let target = container::built_criu(settings);
    fs::create_dir_all(target.with_file_name(""))?;
    let work = tempfile::tempdir_in(&settings.cache_dir)?;
    let source = work.path();
    run(Command::new("tar")
        .args(["--strip-components=1", "--no-same-owner", "-xf"])
        .arg(archive)
        .current_dir(source))?;
    apply_changes(source)?;

    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let jobs = format!("-j{jobs}");
    let id = format!("GITID={}", Criu::build_id());
    run(Command::new("make")
        .args([&jobs, &id, "WERROR=0", "NO_GNUTLS=1", "criu"])
        .current_dir(source))?;
    let built = source.join("criu/criu");
    run(Command::new("strip").arg(&built))?;
    Ok(fs::rename(Criu::at(built)?.path, target)?)
}

fn apply_changes(source: &Path) -> Result<()> {
    for (name, text) in CRIU_CHANGES {
        let path = source
            .join(if name.ends_with(".h") {
                "criu/include"
            } else {
                "criu"
            })
            .join(name);
        fs::write(&path, text)?;
        if name.ends_with(".patch") {
            run(Command::new("patch")
                .args(["--batch", "--strip=1", "--input"])
                .arg(path)
                .current_dir(source))
            .with_context(|| format!("applying {name}"))?;
        }
    }
    Ok(())
}
