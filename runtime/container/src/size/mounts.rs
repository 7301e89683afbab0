//! Where a guest finds its size.
//!
//! To CRIU all these mounts are external, so a restored program's open files lead to the new sandbox's figures. Their
//! keys are stored in CRIU's images.

use std::fs;
use std::path::Path;

use aenv_backend::{Cgroup, Cgroups};
use anyhow::Result;

use super::figures::Figure;
use crate::criu::External;
use crate::stage::place;

const STAGED_FIGURES: &str = "/run/figures";
/// On v1, a folder with a mount point for each controller.
const STAGED_CONTROLLERS: &str = "/run/controllers";
const CGROUP: &str = "/sys/fs/cgroup";
/// A JVM ignores v1's limits unless it finds all of these.
const CONTROLLERS: [&str; 4] = ["cpu", "cpuacct", "cpuset", "memory"];
/// What a container engine needs besides.
const FOR_NESTING: [&str; 3] = ["devices", "freezer", "pids"];

#[derive(Clone, Copy)]
enum Mount {
    Figure(Figure),
    Unified,
    Controllers,
    Controller(&'static str),
}

impl Mount {
    fn all() -> impl Iterator<Item = Self> {
        let figures = Figure::ALL.into_iter().map(Self::Figure);
        figures
            .chain([Self::Unified, Self::Controllers])
            .chain(CONTROLLERS.map(Self::Controller))
    }

    fn of_layout(unified: bool) -> impl Iterator<Item = Self> {
        Self::all().filter(move |mount| match mount {
            Self::Figure(_) => true,
            Self::Unified => unified,
            Self::Controllers | Self::Controller(_) => !unified,
        })
    }

    fn key(self) -> String {
        match self {
            Self::Figure(figure) => figure.name().to_owned(),
            Self::Unified => "cgroup2".to_owned(),
            Self::Controllers => "cgroup1".to_owned(),
            Self::Controller(name) => format!("cgroup1-{name}"),
        }
    }

    fn target(self) -> String {
        match self {
            Self::Figure(figure) => figure.path().to_owned(),
            Self::Unified | Self::Controllers => CGROUP.to_owned(),
            Self::Controller(name) => format!("{CGROUP}/{name}"),
        }
    }

    /// A snapshot may come from a host with other controllers. What this one lacks, the memory's folder stands in for.
    fn source(self, cgroup: &Cgroup) -> String {
        let directory = match self {
            Self::Figure(figure) => {
                return format!("{STAGED_FIGURES}/{}", figure.file_name(cgroup.name()));
            }
            Self::Controllers => return STAGED_CONTROLLERS.to_owned(),
            Self::Controller(name) => {
                Some(cgroup.directory(name)).filter(|directory| directory.exists())
            }
            Self::Unified => None,
        };
        directory
            .unwrap_or_else(|| cgroup.directory("memory"))
            .display()
            .to_string()
    }
}

pub fn stage(run: &Path, figures: &Path) -> Result<()> {
    fs::create_dir(place(run, STAGED_FIGURES))?;
    rustix::mount::mount_bind(figures, place(run, STAGED_FIGURES))?;
    stage_controllers(run)
}

fn stage_controllers(run: &Path) -> Result<()> {
    let controllers = place(run, STAGED_CONTROLLERS);
    for directory in [controllers.clone()]
        .into_iter()
        .chain(CONTROLLERS.map(|name| controllers.join(name)))
    {
        fs::create_dir(&directory)?;
        // The guest looks through them, whatever the server's umask.
        rustix::fs::chmod(&directory, rustix::fs::Mode::from_raw_mode(0o755))?;
    }
    Ok(())
}

/// Each a path on the stage and one in the guest, with parents first.
pub fn mounts_to_boot(cgroup: &Cgroup, is_nesting: bool) -> impl Iterator<Item = [String; 2]> {
    let needed = |mount: &Mount| !matches!(mount, Mount::Figure(figure) if !figure.is_needed());
    let unified = Cgroups::host_is_unified();
    let more = FOR_NESTING
        .into_iter()
        .filter(move |_| is_nesting && !unified);
    Mount::of_layout(unified)
        .filter(needed)
        .chain(more.map(Mount::Controller))
        .map(|mount| [mount.source(cgroup), mount.target()])
}

/// After [`stage`].
pub fn stage_for_nesting(run: &Path) -> Result<()> {
    let controllers = place(run, STAGED_CONTROLLERS);
    Ok(FOR_NESTING
        .iter()
        .try_for_each(|name| fs::create_dir(controllers.join(name)))?)
}

/// `pid` is the guest's first process. CRIU passes over a mount that the guest does not have.
pub fn mounts_to_dump(pid: i32) -> impl Iterator<Item = External> {
    // The guest keeps the layout of the host that booted it.
    let filesystem = rustix::fs::statfs(format!("/proc/{pid}/root{CGROUP}"));
    let unified = !filesystem.is_ok_and(|filesystem| filesystem.f_type == libc::TMPFS_MAGIC);
    Mount::of_layout(unified).map(|mount| External {
        key: mount.key(),
        path: mount.target(),
    })
}

/// CRIU takes those that the snapshot has.
pub fn mounts_to_restore(cgroup: &Cgroup) -> impl Iterator<Item = External> {
    Mount::all().map(|mount| External {
        key: mount.key(),
        path: mount.source(cgroup),
    })
}

/// Stages the host's own files, for a restore on this host that has no cgroup.
pub fn stage_stand_ins(run: &Path) -> Result<Vec<External>> {
    stage_controllers(run)?;
    let path = |mount: Mount| match mount {
        Mount::Controllers => STAGED_CONTROLLERS.to_owned(),
        _ => mount.target(),
    };
    Ok(Mount::all()
        .map(|mount| External {
            key: mount.key(),
            path: path(mount),
        })
        .collect())
}
