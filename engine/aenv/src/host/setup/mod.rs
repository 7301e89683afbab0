//! `setup`: installs what the host lacks, and carries on past what it cannot get.

pub mod apt;
mod criu;
mod criu_source;
mod prefetch;

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Args;

use super::{Doctor, act_as_root, container, find_program, firecracker};
use crate::output::{note, out};
use crate::settings::{BackendChoice, Settings};

/// Each program, and its package.
const PROGRAMS: &[(&str, &str)] = &[
    ("mke2fs", "e2fsprogs"),
    ("nft", "nftables"),
    ("mmdebstrap", "mmdebstrap"),
    ("setpriv", "util-linux"),
    ("modprobe", "kmod"),
];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const MODULES: [&str; 5] = ["fuse", "loop", "overlay", "tun", "veth"];

#[derive(Args)]
pub struct Setup {
    /// Also bootstrap the Debian systems of this file or built-in template, so that it builds offline
    #[arg(long, value_name = "FILE")]
    prefetch: Vec<String>,
    /// Only build CRIU if need be, and print its path
    #[arg(long, conflicts_with = "prefetch")]
    criu_only: bool,
}

impl Setup {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        act_as_root("setup")?;
        if self.criu_only {
            if criu::is_wanted(settings) {
                criu::build(settings).await.context("CRIU")?;
            }
            out!("{}", container::find_criu(settings)?.path.display());
            return Ok(ExitCode::SUCCESS);
        }
        carry_on("the host's packages", install_programs());
        // A module may be built in, or not be needed. `doctor` says what is really missing.
        let _ = Command::new("modprobe").arg("-qa").args(MODULES).output();
        if settings.backend != BackendChoice::Container {
            carry_on("Firecracker", firecracker::setup(settings).await);
        }
        if settings.backend != BackendChoice::Firecracker && criu::is_wanted(settings) {
            carry_on("CRIU", criu::build(settings).await);
        }
        for source in &self.prefetch {
            prefetch::prefetch(settings, source).await?;
        }
        Doctor::default().run(settings).await
    }
}

fn carry_on(what: &str, outcome: Result<()>) {
    if let Err(why) = outcome {
        note!("Carrying on without {what}: {why:#}");
    }
}

fn install_programs() -> Result<()> {
    let missing = PROGRAMS
        .iter()
        .filter(|(program, _)| find_program(program).is_none())
        .map(|(_, package)| *package);
    let keyring = (!Path::new(KEYRING).exists()).then_some("debian-archive-keyring");
    apt::install(&missing.chain(keyring).collect::<Vec<_>>())
}
