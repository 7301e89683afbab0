//! Firecracker on this host.

mod cgroup_moves;
mod kernel;
mod release;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use aenv_backend::Backend;
use aenv_envd_embed::ENVD;
use aenv_firecracker::{Config, Kernel, MicroVms, Programs, boot_a_guest, check_cpu};
use anyhow::{Context, Result, ensure};

use super::find_program;
use crate::settings::{BackendChoice, Settings};

/// Linux 6.3 to 6.14 count all ublk devices against this, which starts at 64.
const UBLK_LIMIT: &str = "/sys/module/ublk_drv/parameters/ublks_max";
const WANTED_UBLK_LIMIT: u32 = 4096;

fn directory(home: &Path) -> PathBuf {
    home.join("firecracker")
}

/// Where `setup` puts the kernel and the programs that it gets.
fn downloads(settings: &Settings) -> PathBuf {
    settings.cache_dir.join("firecracker")
}

fn locate_firecracker(settings: &Settings) -> Option<PathBuf> {
    let downloaded = || Some(release::installed(settings)).filter(|program| program.exists());
    settings
        .firecracker
        .clone()
        .or_else(|| find_program("firecracker"))
        .or_else(downloaded)
}

fn find_programs(settings: &Settings) -> Result<Programs> {
    Programs::open(&locate_firecracker(settings).context("it is not installed: run `aenv setup`")?)
}

fn find_kernel(settings: &Settings) -> Result<Kernel> {
    if let Some(path) = &settings.kernel {
        return Kernel::open(path);
    }
    let path = kernel::installed(settings);
    ensure!(path.exists(), "there is no guest kernel: run `aenv setup`");
    Kernel::open(&path)
}

/// A line that describes it, or why it cannot be used.
pub async fn check(settings: &Settings) -> Result<String> {
    // Only booting a guest can tell whether these two were built for PVM.
    if !(aenv_firecracker::has_pvm() && settings.kernel.is_some() && settings.firecracker.is_some())
    {
        check_cpu()?;
    }
    let programs = find_programs(settings)?;
    let kernel = find_kernel(settings)?;
    ensure!(
        Path::new("/dev/kvm").exists(),
        "/dev/kvm is missing: run `modprobe kvm_intel` or `modprobe kvm_amd`"
    );

    // A success holds until the host restarts, so that a server's start need not wait for a guest's.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let note = downloads(settings).join("booted");
    let tried = format!("{} {} {boot}", programs.id(), kernel.id());
    if !fs::read_to_string(&note).is_ok_and(|noted| noted == tried) {
        boot_a_guest(&programs, &kernel, ENVD).await?;
        let _ = fs::create_dir_all(downloads(settings)).and_then(|()| fs::write(note, tried));
    }
    Ok(format!("Firecracker {} boots a guest", programs.version()))
}

/// Adds to what [`check`] found whatever slows microVMs down.
pub fn with_advice(found: String) -> String {
    match cgroup_moves::complaint() {
        Some(complaint) => format!("{found}, but {complaint}"),
        None => found,
    }
}

pub async fn setup(settings: &Settings) -> Result<()> {
    let cpu = check_cpu();
    // Asked for by name, it is fetched without virtualisation too: the cache may be meant for another host.
    let is_wanted = cpu.is_ok() || settings.backend == BackendChoice::Firecracker;
    let is_missing = locate_firecracker(settings).is_none();
    let programs = if is_wanted && is_missing {
        release::install(settings).await
    } else {
        Ok(())
    };
    let has_kernel = find_kernel(settings).is_ok() && kernel::is_whole(settings);
    if is_wanted && settings.kernel.is_none() && !has_kernel {
        kernel::install(settings).context("cannot get a guest kernel")?;
    }
    programs.and(cpu.map(|()| tune_host()))
}

/// None of it lasts past a restart of the host, so the server does it too.
fn tune_host() {
    make_room_for_disks();
    cgroup_moves::quicken();
}

/// Where a step fails, FUSE serves the disks that ublk cannot.
fn make_room_for_disks() {
    if !Path::new("/dev/ublk-control").exists() {
        let _ = Command::new("modprobe").args(["-q", "ublk_drv"]).output();
    }
    if ublk_limit().is_some_and(|limit| limit < WANTED_UBLK_LIMIT) {
        let _ = fs::write(UBLK_LIMIT, WANTED_UBLK_LIMIT.to_string());
    }
}

pub fn ublk_limit() -> Option<u32> {
    fs::read_to_string(UBLK_LIMIT).ok()?.trim().parse().ok()
}

pub async fn open(settings: &Settings, host: &aenv_node::Host) -> Result<Arc<dyn Backend>> {
    tune_host();
    let config = Config {
        directory: directory(&host.home),
        store: host.store.clone(),
        parts: host.parts.clone(),
        cgroups: host.cgroups.clone(),
        block: host.block.clone(),
        networks: host.networks.clone(),
        programs: find_programs(settings)?,
        kernel: find_kernel(settings)?,
        envd: ENVD,
    };
    Ok(Arc::new(MicroVms::open(config).await?))
}
