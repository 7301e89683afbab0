//! Firecracker and its jailer, and the home's copies of them.
//!
//! Only the Firecracker that saved a guest is sure to load it. So the home has a copy of each one that runs, and every
//! memory snapshot has hard links to its own: they last exactly as long as something needs them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

/// Guests that an older one restores fault on processors with CET.
const MINIMUM: [u32; 3] = [1, 16, 1];
pub const FIRECRACKER: &str = "firecracker";
const JAILER: &str = "jailer";

#[derive(Clone, Debug)]
pub struct Programs {
    pub(crate) firecracker: PathBuf,
    pub(crate) jailer: PathBuf,
    /// What a jail needs besides, for a Firecracker that is not static as its makers' releases are.
    pub(crate) libraries: Vec<PathBuf>,
    version: String,
    id: String,
}

impl Programs {
    /// The jailer is the file beside `firecracker` that has `jailer` in its name in place of `firecracker`.
    pub fn open(firecracker: &Path) -> Result<Self> {
        let firecracker = firecracker
            .canonicalize()
            .with_context(|| format!("no {}", firecracker.display()))?;
        let version = version(&firecracker)?;
        let name = firecracker
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let name = if name.contains(FIRECRACKER) {
            name.replacen(FIRECRACKER, JAILER, 1)
        } else {
            JAILER.into()
        };
        let jailer = firecracker.with_file_name(name);
        ensure!(
            jailer.is_file(),
            "Firecracker's jailer is missing: put it at {}",
            jailer.display()
        );
        let id = crate::digest(
            &fs::read(&firecracker).with_context(|| firecracker.display().to_string())?,
        );
        Ok(Self {
            libraries: libraries(&firecracker),
            firecracker,
            jailer,
            version,
            id,
        })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// A digest of Firecracker.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Puts both in a snapshot's folder.
    pub(crate) fn link_into(&self, folder: &Path) -> Result<()> {
        for (from, name) in [(&self.firecracker, FIRECRACKER), (&self.jailer, JAILER)] {
            // A file can have only so many links.
            let to = folder.join(name);
            fs::hard_link(from, &to)
                .or_else(|_| fs::copy(from, &to).map(drop))
                .context("keeping Firecracker")?;
        }
        Ok(())
    }

    fn in_folder(folder: &Path, id: &str, version: &str) -> Self {
        let firecracker = folder.join(FIRECRACKER);
        let jailer = folder.join(JAILER);
        Self {
            libraries: libraries(&firecracker),
            firecracker,
            jailer,
            version: version.into(),
            id: id.into(),
        }
    }
}

fn version(firecracker: &Path) -> Result<String> {
    let output = Command::new(firecracker)
        .arg("--version")
        .stdin(Stdio::null())
        .output();
    let output = output.with_context(|| format!("cannot run {}", firecracker.display()))?;
    parse_version(&String::from_utf8_lossy(&output.stdout))
        .with_context(|| firecracker.display().to_string())
}

fn parse_version(output: &str) -> Result<String> {
    let version = output
        .lines()
        .find_map(|line| line.strip_prefix("Firecracker v"))
        .context("it is not Firecracker")?;
    let numbers = version
        .split(['.', '-'])
        .map_while(|number| number.trim().parse::<u32>().ok());
    let [major, minor, patch] = MINIMUM;
    ensure!(
        numbers.ge(MINIMUM),
        "it is Firecracker {version}, and aenv needs {major}.{minor}.{patch} or later"
    );
    Ok(version.trim().to_owned())
}

/// The shared libraries that a program loads.
pub fn libraries(program: &Path) -> Vec<PathBuf> {
    let listing = Command::new("ldd")
        .arg(program)
        .stdin(Stdio::null())
        .output()
        .map(|output| output.stdout);
    let listing = String::from_utf8_lossy(&listing.unwrap_or_default()).into_owned();
    let paths = listing
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
        .map(PathBuf::from);
    paths.collect::<HashSet<_>>().into_iter().collect()
}

/// The home's copies, a folder for each id.
pub struct InstalledPrograms {
    directory: PathBuf,
    in_use: Mutex<HashMap<String, Arc<Programs>>>,
}

impl InstalledPrograms {
    pub fn open(directory: PathBuf) -> Result<Self> {
        fs::create_dir_all(&directory).with_context(|| directory.display().to_string())?;
        Ok(Self {
            directory,
            in_use: Mutex::default(),
        })
    }

    /// Copies and never links, since an upgrade may write over the host's files.
    pub fn install(&self, programs: &Programs) -> Result<Arc<Programs>> {
        self.get_or_fill(&programs.id, &programs.version, |folder| {
            for (from, name) in [
                (&programs.firecracker, FIRECRACKER),
                (&programs.jailer, JAILER),
            ] {
                fs::copy(from, folder.join(name))
                    .with_context(|| format!("copying {}", from.display()))?;
                fs::File::open(folder.join(name))?.sync_all()?;
            }
            Ok(())
        })
    }

    /// Those that a snapshot was made with, from its folder if they are no longer installed.
    pub fn get(&self, id: &str, version: &str, snapshot: Option<&Path>) -> Result<Arc<Programs>> {
        self.get_or_fill(id, version, |folder| {
            let snapshot = snapshot
                .with_context(|| format!("the home's copy of Firecracker {version} is gone"))?;
            Programs::in_folder(snapshot, id, version).link_into(folder)
        })
    }

    /// Removes those that this server has not used.
    pub fn sweep(&self) -> Result<()> {
        let in_use = self.in_use.lock();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if !entry
                .file_name()
                .to_str()
                .is_some_and(|id| in_use.contains_key(id))
            {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn get_or_fill(
        &self,
        id: &str,
        version: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Arc<Programs>> {
        let mut in_use = self.in_use.lock();
        if let Some(programs) = in_use.get(id) {
            return Ok(programs.clone());
        }
        let folder = self.directory.join(id);
        if !folder.exists() {
            let draft = tempfile::tempdir_in(&self.directory)?;
            fill(draft.path())?;
            fs::rename(draft.path(), &folder)?;
        }
        Ok(in_use
            .entry(id.into())
            .or_insert(Arc::new(Programs::in_folder(&folder, id, version)))
            .clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_firecracker_and_another_program_are_refused() {
        assert_eq!(
            parse_version("Firecracker v1.17.0-dev\n\nexiting").unwrap(),
            "1.17.0-dev"
        );
        assert_eq!(parse_version("Firecracker v2.0.0").unwrap(), "2.0.0");
        assert_eq!(parse_version("Firecracker v1.16.1").unwrap(), "1.16.1");
        for old in [
            "Firecracker v1.9.1",
            "Firecracker v1.14.4",
            "Firecracker v1.16.0",
        ] {
            assert!(
                parse_version(old)
                    .unwrap_err()
                    .to_string()
                    .contains("1.16.1 or later")
            );
        }
        assert!(
            parse_version("true (GNU coreutils) 9.1")
                .unwrap_err()
                .to_string()
                .contains("not Firecracker")
        );
    }

    #[test]
    fn a_snapshot_keeps_its_programs_after_the_home_has_dropped_them() {
        let home = tempfile::tempdir().unwrap();
        let snapshot = tempfile::tempdir().unwrap();
        [FIRECRACKER, JAILER]
            .iter()
            .for_each(|name| fs::write(home.path().join(name), name).unwrap());
        let open = || InstalledPrograms::open(home.path().join("programs")).unwrap();
        let installed = open()
            .install(&Programs::in_folder(home.path(), "old", "1"))
            .unwrap();
        installed.link_into(snapshot.path()).unwrap();
        fs::write(home.path().join(FIRECRACKER), "upgraded").unwrap();

        open().sweep().unwrap();
        assert!(open().get("old", "1", None).is_err());
        let kept = open().get("old", "1", Some(snapshot.path())).unwrap();
        assert_eq!(fs::read_to_string(&kept.firecracker).unwrap(), FIRECRACKER);
    }
}
