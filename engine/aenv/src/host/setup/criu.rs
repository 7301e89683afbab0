//! Builds CRIU from Debian's source package: the stable releases' own fail on current kernels, and unstable's binary
//! needs a newer C library.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::apt::{self, run};
use crate::host::{cache_dir, container};
use crate::output::note;
use crate::settings::Settings;

const BUILD_PACKAGES: [&str; 11] = [
    "build-essential",
    "libcap-dev",
    "libnet1-dev",
    "libnl-3-dev",
    "libprotobuf-c-dev",
    "libprotobuf-dev",
    "pkg-config",
    "protobuf-c-compiler",
    "protobuf-compiler",
    "uuid-dev",
    "xz-utils",
];

pub fn build(settings: &Settings) -> Result<()> {
    ensure!(settings.criu.is_none(), "the one that the settings name does not work");
    apt::install(&BUILD_PACKAGES)?;
    note!("Building CRIU from Debian's source package, which takes about a minute");
    let target = container::built_criu(settings);
    fs::create_dir_all(target.with_file_name(""))?;
    let work = tempfile::tempdir_in(cache_dir(settings))?;
    apt::download_source("criu", settings.debian_mirror.as_deref(), work.path())?;

    let is_upstream = |name: &str| name.contains(".orig.tar.") && !name.ends_with(".asc");
    let mut files = fs::read_dir(&work)?.flatten();
    let tarball = files.find(|file| file.file_name().to_str().is_some_and(is_upstream));
    let source = work.path().join("source");
    fs::create_dir(&source)?;
    let tarball = tarball.context("the source package has no upstream archive")?.path();
    run(Command::new("tar").args(["--strip-components=1", "-xf"]).arg(tarball).current_dir(&source))?;

    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    run(Command::new("make").args([&format!("-j{jobs}"), "WERROR=0", "NO_GNUTLS=1", "criu"]).current_dir(&source))?;
    let built = source.join("criu/criu");
    run(Command::new("strip").arg(&built))?;
    aenv_container::check_criu(&built)?;
    Ok(fs::rename(built, target)?)
}
