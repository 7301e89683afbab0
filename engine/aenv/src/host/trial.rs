//! The proof that a host works: a server of its own builds a template, starts it and forks it, with no download.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::{Command, Stdio};

use aenv_model::BackendKind;
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::find_program;
use crate::client::local;
use crate::interrupt::Interrupts;
use crate::output;
use crate::settings::Settings;

const FILE: &str = r#"template "trial" {
    from image="docker-archive:image.tar"
    cpus 1
    memory "128MiB"
    disk "64MiB"
    run "echo built >/built"
    start "echo $$ >/pid; exec sleep 1000000"
    ready run="test -s /pid"
}
"#;
const CHECK: &str =
    "read -r step </built && test $step = built && read -r pid </pid && kill -0 $pid";
const PROGRAMS: [&str; 2] = ["sh", "sleep"];

/// It works inside the home, whose filesystem is part of what is tried.
pub async fn run(settings: &Settings, backend: BackendKind) -> Result<String> {
    let is_new = !settings.home.exists();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&settings.home)
        .context("cannot make the home")?;
    let home = tempfile::Builder::new()
        .prefix("trial-")
        .tempdir_in(&settings.home)?
        .keep();
    let trial = Trial {
        settings: settings.for_private_server(home.clone()),
        backend,
    };
    let mut interrupts = Interrupts::new()?;
    let outcome = tokio::select! {
        outcome = trial.build_and_fork() => outcome,
        _ = interrupts.next() => Err(anyhow::anyhow!("interrupted")),
    };
    if home.join("server.json").exists() {
        let _ = trial.aenv(&["rm", "--all"]).await;
        trial.aenv(&["shutdown"]).await?;
    }
    fs::remove_dir_all(&home).with_context(|| format!("cannot remove {}", home.display()))?;
    if is_new {
        let _ = fs::remove_dir(&settings.home);
    }
    outcome.map(|()| "a template was built, started, and forked with its memory".to_owned())
}

struct Trial {
    settings: Settings,
    backend: BackendKind,
}

impl Trial {
    async fn build_and_fork(&self) -> Result<()> {
        let home = &self.settings.home;
        write_image(&home.join("image.tar")).context("cannot make an image of the host's shell")?;
        fs::write(home.join("trial.aenv.kdl"), FILE)?;
        self.aenv(&["apply", "--quiet", "trial.aenv.kdl"])
            .await
            .context("a build failed")?;
        let sandbox = self
            .aenv(&["start", "--detach", "trial"])
            .await
            .context("a start failed")?;
        self.aenv(&["fork", sandbox.trim(), "--", "sh", "-c", CHECK])
            .await
            .context("a fork failed")
            .map(drop)
    }

    async fn aenv(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(std::env::current_exe()?);
        self.settings.pass_to(&mut command);
        command
            .env("AENV_BACKEND", self.backend.to_string())
            .current_dir(&self.settings.home);
        let mut command = tokio::process::Command::from(command);
        let done = command
            .args(arguments)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await?;
        if !done.status.success() {
            let complaint = String::from_utf8_lossy(&done.stderr);
            let words = complaint
                .lines()
                .filter(|line| !line.starts_with(local::STARTING));
            bail!(
                output::plain(
                    &words
                        .flat_map(str::split_whitespace)
                        .collect::<Vec<_>>()
                        .join(" ")
                )
                .to_string()
            );
        }
        Ok(String::from_utf8_lossy(&done.stdout).into_owned())
    }
}

fn write_image(path: &Path) -> Result<()> {
    let layer = layer_of_programs()?;
    let architecture = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", hex::encode(Sha256::digest(&layer)))]});
    let config =
        json!({"os": "linux", "architecture": architecture, "config": {}, "rootfs": rootfs});
    let manifest = json!([{"Config": "config.json", "Layers": ["layer.tar"]}]);
    let mut archive = tar::Builder::new(fs::File::create(path)?);
    append(
        &mut archive,
        Path::new("manifest.json"),
        manifest.to_string().as_bytes(),
    )?;
    append(
        &mut archive,
        Path::new("config.json"),
        config.to_string().as_bytes(),
    )?;
    append(&mut archive, Path::new("layer.tar"), &layer)?;
    Ok(archive.finish()?)
}

fn layer_of_programs() -> Result<Vec<u8>> {
    let mut layer = tar::Builder::new(Vec::new());
    let mut libraries = BTreeSet::new();
    for name in PROGRAMS {
        let program = find_program(name).with_context(|| format!("{name} is not on PATH"))?;
        append(
            &mut layer,
            &Path::new("bin").join(name),
            &fs::read(&program)?,
        )?;
        libraries.extend(aenv_firecracker::libraries(&program));
    }
    for library in libraries {
        ensure!(library.is_file(), "{} is missing", library.display());
        append(&mut layer, library.strip_prefix("/")?, &fs::read(&library)?)?;
    }
    Ok(layer.into_inner()?)
}

fn append(
    archive: &mut tar::Builder<impl std::io::Write>,
    path: &Path,
    content: &[u8],
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    Ok(archive.append_data(&mut header, path, content)?)
}
