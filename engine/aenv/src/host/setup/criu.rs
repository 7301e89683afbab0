//! Builds CRIU from Debian's source package, with the changes that let forks share memory.

use std::fs;
use std::path::Path;
use std::process::Command;

use aenv_container::{CRIU_CHANGES, Criu, PINNED_CRIU};
use anyhow::{Context, Result, ensure};

use super::apt::{self, run};
use crate::host::container;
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

pub fn build(settings: &Settings) -> Result<()> {
    ensure!(
        settings.criu.is_none(),
        "the one that the settings name does not work"
    );
    apt::install(&BUILD_PACKAGES)?;
    note!("Building CRIU from Debian's source package, which takes about a minute");
    let target = container::built_criu(settings);
    fs::create_dir_all(target.with_file_name(""))?;
    let work = tempfile::tempdir_in(&settings.cache_dir)?;
    apt::download_source("criu", settings.debian_mirror.as_deref(), work.path())?;

    let is_upstream = |name: &str| name.contains(".orig.tar.") && !name.ends_with(".asc");
    let mut files = fs::read_dir(&work)?.flatten();
    let tarball = files.find(|file| file.file_name().to_str().is_some_and(is_upstream));
    let source = work.path().join("source");
    fs::create_dir(&source)?;
    let tarball = tarball
        .context("the source package has no upstream archive")?
        .path();
    run(Command::new("tar")
        .args(["--strip-components=1", "-xf"])
        .arg(&tarball)
        .current_dir(&source))?;

    let is_pinned = tarball
        .to_string_lossy()
        .contains(&format!("criu_{PINNED_CRIU}.orig."));
    if is_pinned {
        apply_changes(&source)?;
    } else {
        let is_better = |criu: Criu| criu.shares_memory();
        ensure!(
            !container::find_criu(settings).is_ok_and(is_better),
            "Debian no longer has CRIU {PINNED_CRIU}"
        );
        note!(
            "Debian no longer has CRIU {PINNED_CRIU}, so forks will copy their memory: upgrade aenv"
        );
    }

    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let jobs = format!("-j{jobs}");
    let id = format!("GITID={}", Criu::build_id(is_pinned));
    run(Command::new("make")
        .args([&jobs, &id, "WERROR=0", "NO_GNUTLS=1", "criu"])
        .current_dir(&source))?;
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
