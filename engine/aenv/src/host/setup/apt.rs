//! The host's package manager.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::host::find_program;
use crate::output::note;

const LINES_SHOWN_ON_FAILURE: usize = 15;
const DOWNLOADER: &str = "/usr/lib/apt/apt-helper";
pub const PUBLIC_MIRROR: &str = "http://deb.debian.org/debian";
/// The parts of the host's configuration that say how to reach a mirror, such as its proxy.
const WAYS_OUT: [&str; 5] = [
    "Acquire::http",
    "Acquire::https",
    "Acquire::ForceIPv4",
    "Acquire::ForceIPv6",
    "Acquire::Check-Valid-Until",
];

/// Runs a command to its end, and gives its output. An error holds the end of what it complained of.
pub fn run(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    command
        .env("DEBIAN_FRONTEND", "noninteractive")
        .env("LC_ALL", "C")
        .stdin(Stdio::null());
    let output = command
        .output()
        .with_context(|| format!("cannot run {name}"))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = complaints.lines().collect();
    let last = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE)..];
    ensure!(
        output.status.success(),
        "{name} failed:\n{}",
        last.join("\n")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn install(packages: &[&str]) -> Result<()> {
    let is_installed = |package: &str| {
        run(Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", package]))
            .is_ok_and(|it| it == "installed")
    };
    let missing: Vec<_> = packages
        .iter()
        .copied()
        .filter(|package| !is_installed(package))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(", ");
    ensure!(
        find_program("apt-get").is_some(),
        "this host has no apt: install what Debian calls {names}"
    );
    note!("Installing {names}");
    // One broken source fails an update, and may not be one that matters.
    let _ = run(Command::new("apt-get").arg("update"));
    run(Command::new("apt-get")
        .args(["install", "-y", "--no-install-recommends"])
        .args(missing))
    .map(drop)
}

pub fn can_download() -> bool {
    Path::new(DOWNLOADER).exists()
}

/// Downloads any file with apt's proxy and TLS settings.
pub fn download(url: &str, file: &Path) -> Result<()> {
    run(Command::new(DOWNLOADER)
        .args(["-oAPT::Sandbox::User=root", "-oAcquire::Retries=3"])
        .args(["download-file", url])
        .arg(file))
    .map(drop)
}

/// apt with one suite of Debian, checked by Debian's keys, on any distribution. The system's own sources and lists stay
/// as they are, and its default release, pins and hooks do not apply.
pub struct Private<'a>(&'a Path);

impl<'a> Private<'a> {
    /// Its lists and its downloads go in `work`. Without a `mirror` it tries the host's, and then the public one.
    pub fn open(kind: &str, suite: &str, mirror: Option<&str>, work: &'a Path) -> Result<Self> {
        let apt = Self(work);
        apt.configure()?;
        let update = |mirror: &str| {
            let source = format!(
                "{kind} [signed-by={}] {mirror} {suite} main\n",
                work.join("debian.gpg").display()
            );
            fs::write(work.join("sources.list"), source)?;
            apt.run("apt-get", &["update", "--error-on=any"])
        };
        match mirror {
            Some(mirror) => update(mirror)?,
            // The host's may carry only the suite that the host runs.
            None => match hosts_mirror()
                .filter(|mirror| mirror != PUBLIC_MIRROR)
                .map(|mirror| update(&mirror))
            {
                Some(Ok(output)) => output,
                _ => update(PUBLIC_MIRROR)
                    .context("cannot use Debian's mirror; `debian-mirror` names another")?,
            },
        };
        Ok(apt)
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        run(Command::new(program)
            .env("APT_CONFIG", self.0.join("apt.conf"))
            .args(arguments)
            .current_dir(self.0))
    }

    fn configure(&self) -> Result<()> {
        for folder in ["lists/partial", "cache/archives/partial", "none"] {
            fs::create_dir_all(self.0.join(folder))?;
        }
        fs::write(self.0.join("debian.gpg"), aenv_image::debian_keyring())?;
        fs::write(self.0.join("empty"), "")?;
        let mut config = run(Command::new("apt-config").arg("dump").args(WAYS_OUT))?;
        config += "APT::Sandbox::User \"root\";\nAcquire::Retries \"3\";\n";
        for (option, name) in [
            ("Etc::Main", "empty"),
            ("Etc::Parts", "none"),
            ("Etc::Preferences", "empty"),
            ("Etc::PreferencesParts", "none"),
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("State::status", "empty"),
            ("Cache", "cache"),
        ] {
            config += &format!("Dir::{option} \"{}\";\n", self.0.join(name).display());
        }
        Ok(fs::write(self.0.join("apt.conf"), config)?)
    }
}

/// That of Debian's main archive, and not of its security updates or backports.
pub fn hosts_mirror() -> Option<String> {
    let targets = run(Command::new("apt-get").args([
        "indextargets",
        "--format",
        "$(REPO_URI)",
        "Label: Debian",
    ]))
    .ok()?;
    let mirror = targets
        .lines()
        .find(|url| !url.is_empty() && !url.contains(' '))?;
    Some(mirror.trim_end_matches('/').to_owned())
}
