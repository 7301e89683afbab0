//! The CRIU on this host, and our changes to it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::errors;
use crate::stage::{CRIU_NOTES, Stage};

/// Older ones fail on current kernels.
const OLDEST: [u32; 3] = [4, 2, 1];
/// The version that [`CRIU_CHANGES`] apply to.
pub const PINNED_CRIU: &str = "4.2.1";
/// Of that version's archive in Debian, `criu_VERSION.orig.tar.xz`.
pub const PINNED_CRIU_SHA256: &str =
    "29ec0ee09e296479fe7048c80980e8ef1d0684d0b0204c2b101dfea19f6725b9";
/// The name under which Debian's archive of past packages keeps it.
pub const PINNED_CRIU_SHA1: &str = "943aa42a53e9678fee0c8cb85c544afa2d331229";
/// By name, in order: patches, and new sources and headers.
pub const CRIU_CHANGES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/changes.rs"));
/// How the id of a build begins if it has holders. The number is that of their protocol.
const WITH_HOLDERS: &str = "aenv-1-";

#[derive(Clone)]
pub struct Criu {
    pub path: PathBuf,
    pub version: String,
    /// What its builder gave as `GITID`.
    build: String,
}

impl Criu {
    /// Fails unless it is recent enough.
    pub fn at(path: PathBuf) -> Result<Self> {
        let shown = path.display();
        let output = Command::new(&path)
            .arg("--version")
            .output()
            .with_context(|| format!("cannot run {shown}"))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let field = |name| {
            text.lines()
                .find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
        };
        let version = field("Version: ").with_context(|| format!("{shown} is not CRIU"))?;
        let numbers: Vec<u32> = version
            .split('.')
            .map_while(|number| number.parse().ok())
            .collect();
        let [major, minor, patch] = OLDEST;
        ensure!(
            numbers[..] >= OLDEST[..],
            "{shown} is CRIU {version}, and {major}.{minor}.{patch} is the oldest that works"
        );
        Ok(Self {
            build: field("GitID: ").unwrap_or_default(),
            version,
            path,
        })
    }

    /// The id for a build that this program makes.
    pub fn build_id() -> String {
        format!("{WITH_HOLDERS}{}", digest_of_changes())
    }

    /// Whether building it again would give the same.
    pub fn is_current(&self) -> bool {
        self.version == PINNED_CRIU && self.build == Self::build_id()
    }

    /// Otherwise each restore copies the memory, and each dump stores all of it.
    pub fn shares_memory(&self) -> bool {
        self.build.starts_with(WITH_HOLDERS)
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command.env_clear().env("PATH", aenv_backend::SYSTEM_PATH);
        command
    }

    /// Has it probe the kernel once, and returns its notes. Call it on a thread of its own.
    pub(crate) fn probe_kernel(&self, stage: &Stage) -> Result<Vec<u8>> {
        stage.enter(|_| Ok(()))?;
        let output = self
            .command()
            .arg("check")
            .output()
            .context("running CRIU")?;
        // `check` also fails for features that containers do not use. The notes are written only if the probing worked.
        fs::read(CRIU_NOTES).with_context(|| {
            format!(
                "this kernel is unfit for {}",
                errors(&String::from_utf8_lossy(&output.stderr))
            )
        })
    }
}

fn digest_of_changes() -> String {
    let digest = CRIU_CHANGES
        .iter()
        .fold(Sha256::new(), |digest, (_, text)| digest.chain_update(text));
    hex::encode(&digest.finalize()[..6])
}
