//! What a container needs to run containers of its own.
//!
//! It keeps every capability in its user namespace, and is given its cgroup. An engine's files cannot be on overlayfs,
//! so their folders come straight from the sandbox's disk.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{self, OpenTreeFlags};

use crate::files::Copier;
use crate::idmap::ROOT;
use crate::stage::{self, place};

pub const NO_CAPTURE: &str = "a container with `nesting` cannot be saved with its processes, since Linux has no way to \
    save nested ones. Use `--no-memory`, start its daemon with `on-fork`, or run it on microVMs";

/// On a disk, beside overlayfs's folders.
const ON_DISK: &str = "nested";
const STAGED: &str = "/run/nested";
/// In `/var/lib`.
const ENGINES: [&str; 4] = ["docker", "containerd", "containers", "buildkit"];
const CGROUP: &str = "/sys/fs/cgroup";

/// `tree` is the disk's upper directory. A new disk gets a copy of what the nearest one under it has.
pub fn prepare_disk(tree: &Path, lower: &[PathBuf]) -> Result<()> {
    let folder = tree.with_file_name(ON_DISK);
    if folder.exists() {
        return Ok(());
    }
    let mut earlier = lower.iter().rev().map(|it| it.with_file_name(ON_DISK));
    if let Some(earlier) = earlier.find(|it| it.exists()) {
        let copied = Copier::default().tree(&earlier, &folder);
        return copied.context("copying the images that the template's steps left");
    }
    for engine in ENGINES.map(|name| folder.join(name)) {
        fs::create_dir_all(&engine)?;
        chown(&engine, Some(ROOT), Some(ROOT))?;
    }
    Ok(fs::set_permissions(folder, Permissions::from_mode(0o755))?)
}

/// After [`stage::mount_root`].
pub fn stage(run: &Path) -> Result<()> {
    fs::create_dir(place(run, STAGED))?;
    let folder = stage::disk_in(run).join(ON_DISK);
    Ok(mount::mount_bind(folder, place(run, STAGED))?)
}

/// The engines' folders, taken from the stage by the guest before it leaves that.
pub struct Folders(Vec<OwnedFd>);

impl Folders {
    pub fn take() -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let open = |name| mount::open_tree(CWD, Path::new(STAGED).join(name), flags);
        Ok(Self(
            ENGINES.into_iter().map(open).collect::<Result<_, _>>()?,
        ))
    }

    /// In the guest's own root, where no link in the image can lead out.
    pub fn attach(self) -> Result<()> {
        for (name, tree) in ENGINES.iter().zip(self.0) {
            let target = Path::new("/var/lib").join(name);
            let mounted = fs::create_dir_all(&target)
                .and_then(|()| Ok(stage::attach(&tree, &target.canonicalize()?)?));
            mounted.with_context(|| format!("mounting {}", target.display()))?;
        }
        Ok(())
    }
}

/// On v2 a cgroup hands its controllers down only if it has no process itself.
pub fn leave_top_cgroup() -> Result<()> {
    let top = Path::new(CGROUP);
    let Ok(controllers) = fs::read_to_string(top.join("cgroup.controllers")) else {
        return Ok(());
    };
    let leaf = top.join("init");
    fs::create_dir(&leaf)?;
    fs::write(leaf.join("cgroup.procs"), "0")?;
    for controller in controllers.split_whitespace() {
        fs::write(top.join("cgroup.subtree_control"), format!("+{controller}"))?;
    }
    // Programs size themselves by the cgroup that they are in.
    for limit in ["memory.max", "cpu.max"] {
        fs::write(leaf.join(limit), fs::read(top.join(limit))?)?;
    }
    Ok(())
}
