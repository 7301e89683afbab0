//! The host's package manager.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::host::find_program;
use crate::output::note;

const LINES_SHOWN_ON_FAILURE: usize = 15;

/// Runs a command to its end, and gives its output. An error holds the end of what it complained of.
pub fn run(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    command.env("DEBIAN_FRONTEND", "noninteractive").env("LC_ALL", "C").stdin(Stdio::null());
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = complaints.lines().collect();
    let last = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE)..];
    ensure!(output.status.success(), "{name} failed:\n{}", last.join("\n"));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn install(packages: &[&str]) -> Result<()> {
    let is_installed = |package: &str| {
        run(Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", package])).is_ok_and(|it| it == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(", ");
    ensure!(find_program("apt-get").is_some(), "this host has no apt: install what Debian calls {names}");
    note!("Installing {names}");
    // One broken source fails an update, and may not be one that matters.
    let _ = run(Command::new("apt-get").arg("update"));
    run(Command::new("apt-get").args(["install", "-y", "--no-install-recommends"]).args(missing)).map(drop)
}

/// Downloads the upstream archive of a package in Debian unstable into `work`.
pub fn download_source(package: &str, mirror: Option<&str>, work: &Path) -> Result<()> {
    let apt = Private::open("deb-src", "sid", mirror, work)?;
    apt.run("apt-get", &["source", "--download-only", "--tar-only", package]).map(drop)
}

/// apt with one suite of Debian, checked by Debian's keys. The system's own sources and lists stay as they are.
pub struct Private<'a>(&'a Path);

impl<'a> Private<'a> {
    /// Its lists and its downloads go in `work`.
    pub fn open(kind: &str, suite: &str, mirror: Option<&str>, work: &'a Path) -> Result<Self> {
        let mirror = mirror.map(str::to_owned).or_else(hosts_mirror);
        let mirror = mirror.context("apt knows no mirror of Debian: run `apt-get update`, or set `debian-mirror`")?;
        fs::write(work.join("sources.list"), format!("{kind} [signed-by={}] {mirror} {suite} main\n", super::KEYRING))?;
        fs::write(work.join("status"), "")?;
        for folder in ["lists/partial", "cache/archives/partial", "parts"] {
            fs::create_dir_all(work.join(folder))?;
        }
        Self(work).run("apt-get", &["update", "--error-on=any"]).map(|_| Self(work))
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(program);
        let sources = [("Etc::SourceList", "sources.list"), ("Etc::SourceParts", "parts")];
        let state = [("State::Lists", "lists"), ("State::status", "status"), ("Cache", "cache")];
        for (option, name) in sources.into_iter().chain(state) {
            command.arg(format!("-oDir::{option}={}", self.0.join(name).display()));
        }
        run(command.args(["-oAPT::Sandbox::User=root", "-oAcquire::Retries=3"]).args(arguments).current_dir(self.0))
    }
}

fn hosts_mirror() -> Option<String> {
    let format = "$(LABEL) $(REPO_URI)";
    let targets = run(Command::new("apt-get").args(["indextargets", "--format", format])).ok()?;
    targets.lines().find_map(|line| line.strip_prefix("Debian ")).filter(|url| !url.contains(' ')).map(str::to_owned)
}
