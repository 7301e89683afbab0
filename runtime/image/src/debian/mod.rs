//! Images bootstrapped from Debian's packages by mmdebstrap.
//!
//! A bootstrap is kept, already converted, in a cache that homes share: `<cache>/debian/<format>/<recipe>/<layer id>`.
//! The recipe names what was asked for. The layer's id comes from its contents, which change as Debian does.
//! A tenant's is not kept there, since nothing would ever remove it.

#[allow(unsafe_code)]
mod jail;

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use aenv_model::Result;
use aenv_node_api::{ImageConfig, Progress};
use aenv_overlaybd::Stack;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

use self::jail::{Jail, KEYS, SEARCH_PATH};
use crate::convert::FORMAT;
use crate::converter::{Converter, Tarball, layer_id};
use crate::error::{Context, blocking, internal, invalid};
use crate::oci::{Digest, architecture};
use crate::{Image, LayerId, LayerStore};

const DEADLINE: Duration = Duration::from_secs(3600);
const LINES_SHOWN_ON_FAILURE: usize = 20;

/// They stay in the image, so they hold for what a template installs later too.
const DPKG_OPTIONS: [&str; 9] = [
    "force-unsafe-io",
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/man/*",
    // Packages fail to install if they cannot link an alternative into these.
    "path-include=/usr/share/man/man[1-8]",
    "path-exclude=/usr/share/locale/*",
    "path-include=/usr/share/locale/locale.alias",
    "path-exclude=/usr/share/lintian/*",
];

/// Takes out what mmdebstrap copied from this host, and any password in the mirror's URL.
const FORGET_THE_HOST: &str = r#"set -e; cd "$1/etc"
rm -f resolv.conf hostname apt/apt.conf.d/99mmdebstrap
: > resolv.conf
echo localhost > hostname
sed -i -E 's#://[^/ ]*@#://#' apt/sources.list"#;

pub struct Recipe {
    suite: String,
    packages: BTreeSet<String>,
    mirror: Option<String>,
    /// What [`Recipe::survey`] answered. Without it, any earlier bootstrap will do.
    edition: Option<Digest>,
}

impl Recipe {
    pub fn new(suite: &str, packages: &[String], mirror: Option<&str>) -> Result<Self> {
        let is_name = |text: &str, marks: &[u8]| {
            let is_plain = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
            (2..=128).contains(&text.len())
                && is_plain(&text.as_bytes()[0])
                && text
                    .bytes()
                    .all(|byte| is_plain(&byte) || marks.contains(&byte))
        };
        if !is_name(suite, b"-") {
            return Err(invalid(format!(
                "{suite:?} is not the name of a Debian suite, such as \"bookworm\""
            )));
        }
        // To apt, a closing `-` means "remove".
        if let Some(name) = packages
            .iter()
            .find(|name| !is_name(name, b"+-.") || name.ends_with('-'))
        {
            return Err(invalid(format!(
                "{name:?} is not the name of a Debian package: names have lowercase letters, digits, `+`, `-` and `.`"
            )));
        }
        let is_url = |url: &str| url.starts_with("http://") || url.starts_with("https://");
        if mirror.is_some_and(|url| !is_url(url) || url.contains(char::is_whitespace)) {
            return Err(invalid(
                "the Debian mirror must be one http:// or https:// URL",
            ));
        }
        Ok(Self {
            suite: suite.into(),
            packages: packages.iter().cloned().collect(),
            mirror: mirror.map(Into::into),
            edition: None,
        })
    }

    pub fn digest(&self) -> Digest {
        Digest::of(
            serde_json::json!([
                "debian",
                1,
                architecture(),
                self.suite,
                self.packages,
                self.mirror
            ])
            .to_string(),
        )
    }

    pub fn with_edition(self, edition: Option<Digest>) -> Self {
        Self { edition, ..self }
    }

    /// A digest of the names and versions of the packages that a bootstrap would install now. It downloads none.
    pub async fn survey(&self, cache: &Path) -> Result<Digest> {
        let unwritable = format!("cannot write to the cache at {}", cache.display());
        let cache = std::path::absolute(cache).context(&unwritable)?;
        let work = fs::create_dir_all(&cache)
            .and_then(|()| tempfile::tempdir_in(&cache))
            .context(&unwritable)?;
        let mut command = self.command(work.path())?;
        let output = timeout(
            DEADLINE,
            command
                .args(["--simulate", "--verbose"])
                .stdout(Stdio::piped())
                .output(),
        )
        .await;
        let output = output
            .map_err(|_| internal("mmdebstrap took over an hour"))?
            .context("cannot run mmdebstrap")?;
        let log = self.without_password(&String::from_utf8_lossy(
            &[output.stdout, output.stderr].concat(),
        ));
        // Such as `Inst git (1:2.39.5-0+deb12u2 Debian:12.9/stable [amd64])`.
        let installed = log.lines().filter_map(|line| line.strip_prefix("Inst "));
        let versions: BTreeSet<Vec<&str>> = installed
            .map(|line| line.split(' ').take(2).collect())
            .collect();
        if !output.status.success() || versions.is_empty() {
            let errors: Vec<_> = log.lines().filter(|line| line.starts_with("E: ")).collect();
            return Err(invalid(format!(
                "mmdebstrap cannot list the packages:\n{}",
                errors.join("\n")
            )));
        }
        Ok(Digest::of(serde_json::json!(versions).to_string()))
    }

    /// Takes it from the cache, or else makes it: in `scratch` if that is given, and otherwise in the cache.
    pub async fn find(
        &self,
        cache: &Path,
        scratch: Option<&Path>,
        converter: &Converter,
        progress: &Progress,
    ) -> Result<(Image, Bootstrap)> {
        let digest = self.edition.as_ref().map_or_else(
            || self.digest(),
            |edition| self.digest().chained_on(Some(edition)),
        );
        let entry = std::path::absolute(cache)
            .context("cache directory")?
            .join("debian")
            .join(FORMAT)
            .join(digest.hex());
        if let Some(file) = cached(&entry).map(|layer| entry.join(layer.as_str())) {
            blocking(move || {
                crate::cache_checksum::remove_if_damaged(&file).context(file.display())
            })
            .await?;
        }
        let scratch = scratch
            .filter(|_| cached(&entry).is_none())
            .map(tempfile::tempdir_in)
            .transpose()
            .context("cannot write to the layer store")?;
        let entry = scratch.as_ref().map_or(entry, |it| it.path().to_owned());
        let layer = match cached(&entry) {
            Some(layer) => layer,
            None => self.fill(&entry, converter, progress).await?,
        };
        let config = ImageConfig {
            env: [("PATH".into(), SEARCH_PATH.into())].into(),
            process: Some(Default::default()),
            ..ImageConfig::default()
        };
        Ok((
            Image {
                layers: vec![layer.clone()],
                digest: digest.to_string(),
                config,
            },
            Bootstrap {
                entry,
                layer,
                _scratch: scratch,
            },
        ))
    }

    async fn fill(
        &self,
        entry: &Path,
        converter: &Converter,
        progress: &Progress,
    ) -> Result<LayerId> {
        let unwritable = format!("cannot write to the cache at {}", entry.display());
        fs::create_dir_all(entry).context(&unwritable)?;
        let _lock = lock(File::open(entry).context(&unwritable)?, progress).await?;
        if let Some(layer) = cached(entry) {
            return Ok(layer);
        }

        let work = entry.join("work");
        clear(work.clone()).await?;
        fs::create_dir(&work).context(&unwritable)?;
        let made = async {
            let tar = work.join("root.tar");
            let converted = work.join("layer");
            let bootstrap = timeout(DEADLINE, self.bootstrap(&work, &tar, progress));
            bootstrap
                .await
                .map_err(|_| internal("mmdebstrap took over an hour"))??;
            let _ = progress.send("converting the bootstrap to a layer".into());
            let tarball = Tarball {
                file: File::open(&tar).context(tar.display())?,
                length: u64::MAX,
            };
            let layer = layer_id(
                &converter
                    .convert(tarball, Stack::default(), &converted)
                    .await?,
            );
            let draft = converted.clone();
            let file = entry.join(layer.as_str());
            blocking(move || crate::cache_checksum::note(&draft, &file).context(file.display()))
                .await?;
            fs::rename(&converted, entry.join(layer.as_str())).context(&unwritable)?;
            Ok(layer)
        }
        .await;
        clear(work).await?;
        made
    }

    async fn bootstrap(&self, work: &Path, tar: &Path, progress: &Progress) -> Result<()> {
        let _ = progress.send(format!("bootstrapping Debian {}", self.suite));
        let is_installed = |program: &str| {
            std::env::split_paths(SEARCH_PATH).any(|directory| directory.join(program).exists())
        };
        if !is_installed("mmdebstrap") {
            return Err(internal(match is_installed("apt-get") {
                true => "mmdebstrap is not installed: run `aenv setup`",
                false => {
                    "making a Debian system needs apt, which this host lacks: use `from image=`, set docker-host or \
                     buildkit-host for a Dockerfile, or run the server from aenv's own image"
                }
            }));
        }
        let mut child = self
            .command(work)?
            .stdout(File::create(tar).context(tar.display())?)
            .spawn()
            .context("cannot run mmdebstrap")?;
        let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
        let mut last_lines = VecDeque::new();
        while let Some(line) = lines
            .next_segment()
            .await
            .context("cannot read from mmdebstrap")?
        {
            let line = self.without_password(String::from_utf8_lossy(&line).trim_end());
            if let Some(stage) = line
                .strip_prefix("I: ")
                .filter(|stage| stage.ends_with("...") && !stage.contains('/'))
            {
                let _ = progress.send(stage.trim_end_matches('.').into());
            } else if !line.starts_with("I: ") {
                last_lines.push_back(line);
                last_lines.drain(..last_lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE));
            }
        }
        if child
            .wait()
            .await
            .context("cannot wait for mmdebstrap")?
            .success()
        {
            return Ok(());
        }
        Err(invalid(format!(
            "mmdebstrap failed:\n{}",
            Vec::from(last_lines).join("\n")
        )))
    }

    /// It writes a tar to its standard output.
    fn command(&self, work: &Path) -> Result<Command> {
        let jail = Jail::lay_out(work.join("jail")).context("cannot prepare for mmdebstrap")?;
        let mut command = jail
            .command("mmdebstrap")
            .context("cannot make a user namespace for mmdebstrap")?;
        command.args([
            "--mode=root",
            "--variant=minbase",
            "--format=tar",
            "--skip=chroot/mount/sys",
            "--aptopt=Acquire::Retries \"3\"",
        ]);
        command.args(["--keyring", KEYS]);
        command.args(DPKG_OPTIONS.map(|option| format!("--dpkgopt={option}")));
        command.args(
            self.packages
                .iter()
                .map(|package| format!("--include={package}")),
        );
        command.arg(format!("--customize-hook={FORGET_THE_HOST}"));
        if let Some(file) = jail.authorities {
            command.arg(format!("--aptopt=Acquire::https::CaInfo \"{file}\""));
        }
        command.arg(&self.suite).arg("-").args(&self.mirror);
        command.stderr(Stdio::piped());
        Ok(command)
    }

    fn without_password(&self, line: &str) -> String {
        match self
            .mirror
            .as_ref()
            .and_then(|url| url.split_once("://")?.1.rsplit_once('@'))
        {
            Some((user_and_password, _)) => line.replace(&format!("{user_and_password}@"), ""),
            None => line.into(),
        }
    }
}

fn cached(entry: &Path) -> Option<LayerId> {
    fs::read_dir(entry)
        .ok()?
        .find_map(|file| file.ok()?.file_name().to_str()?.parse().ok())
}

async fn lock(entry: File, progress: &Progress) -> Result<File> {
    let deadline = Instant::now() + 2 * DEADLINE;
    let mut announced = false;
    while Instant::now() < deadline {
        match entry.try_lock() {
            Ok(()) => return Ok(entry),
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the cache"),
            Err(TryLockError::WouldBlock) if announced => sleep(Duration::from_millis(200)).await,
            Err(TryLockError::WouldBlock) => {
                let _ = progress.send("waiting for another bootstrap of the same packages".into());
                announced = true;
            }
        }
    }
    Err(internal(
        "another bootstrap of the same packages has held the cache for two hours",
    ))
}

async fn clear(work: PathBuf) -> Result<()> {
    blocking(move || match fs::remove_dir_all(&work) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.context(work.display()),
    })
    .await
}

/// A layer that is yet to be put in the store.
pub struct Bootstrap {
    entry: PathBuf,
    layer: LayerId,
    _scratch: Option<TempDir>,
}

impl Bootstrap {
    pub async fn link_into(self, store: &LayerStore) -> Result<()> {
        let store = store.clone();
        blocking(move || {
            self.link(&store)
                .context("cannot take a layer from the cache")
        })
        .await
    }

    fn link(self, store: &LayerStore) -> io::Result<()> {
        let layer = &self.layer;
        let source = self.entry.join(layer.as_str());
        if !store.contains(layer)
            && fs::hard_link(&source, store.path(layer)).is_err()
            && !store.contains(layer)
        {
            let copy = store.staging_file().map_err(io::Error::other)?;
            io::copy(&mut File::open(source)?, &mut copy.as_file())?;
            copy.as_file().sync_all()?;
            store.adopt_as(copy.path(), layer)?;
        }
        Ok(())
    }
}
