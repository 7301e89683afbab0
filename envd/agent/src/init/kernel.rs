//! A microVM's clock, random numbers and volumes.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use aenv_volume_client::Mount;
use aenv_wire::init::{Interface, NfsMount, Wake};
use nix::mount::MsFlags;
use nix::time::{ClockId, clock_settime};
use tokio::sync::OwnedMutexGuard;

use super::network;
use crate::blocking;
use crate::error::{Context, Result};

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct Seed {
    bits: libc::c_int,
    length: libc::c_int,
    bytes: [u8; 32],
}

const RNDADDENTROPY: libc::Ioctl = nix::request_code_write!(b'R', 3, 2 * size_of::<libc::c_int>());
const RNDRESEEDCRNG: libc::Ioctl = nix::request_code_none!(b'R', 7);

/// What earlier inits have set up, so that a fork repeats none of it.
#[derive(Default)]
pub struct Kernel {
    interface: Option<Interface>,
    mounts: Vec<(NfsMount, Mount)>,
    are_volumes_held: bool,
    has_woken: bool,
}

impl Kernel {
    pub fn has_volumes(&self) -> bool {
        !self.mounts.is_empty()
    }

    /// It blocks.
    pub fn hold_volumes(&mut self) {
        // The last first, since it may be reached through an earlier one.
        self.mounts.iter().rev().for_each(|(_, mount)| mount.hold());
        self.are_volumes_held = true;
    }

    pub fn release_volumes(&mut self) {
        if self.are_volumes_held {
            self.mounts.iter().for_each(|(_, mount)| mount.release());
        }
        self.are_volumes_held = false;
    }
}

pub async fn wake(mut kernel: OwnedMutexGuard<Kernel>, wake: &Wake) -> Result<()> {
    wake.clock_nanos.map_or(Ok(()), set_clock)?;
    reseed(&wake.entropy)?;
    if let Some(interface) = wake
        .interface
        .as_ref()
        .filter(|_| kernel.interface != wake.interface)
    {
        network::configure(interface)?;
        kernel.interface = Some(interface.clone());
    }
    if !kernel.has_woken {
        wake.read_only
            .iter()
            .try_for_each(|(path, it)| bind(path, *it))?;
        kernel.has_woken = true;
    }
    let mounted = kernel.mounts.iter().map(|(volume, _)| volume);
    if mounted.eq(&wake.nfs_mounts) {
        return Ok(());
    }
    let wanted = wake.nfs_mounts.clone();
    blocking::run(move || remount(&mut kernel, &wanted)).await
}

fn bind(path: &str, is_read_only: bool) -> Result<()> {
    let call = |flags| nix::mount::mount(Some(path), path, None::<&str>, flags, None::<&str>);
    let mut flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT;
    flags.set(MsFlags::MS_RDONLY, is_read_only);
    call(MsFlags::MS_BIND)
        .and_then(|()| call(flags))
        .on("mount", path.as_ref())
}

fn set_clock(nanos: u64) -> Result<()> {
    clock_settime(ClockId::CLOCK_REALTIME, Duration::from_nanos(nanos).into())
        .doing("set the clock")
}

/// Adding entropy alone would leave siblings drawing the same numbers until the kernel's next reseed.
fn reseed(entropy: &[u8; 32]) -> Result<()> {
    let random = File::open("/dev/urandom").doing("open /dev/urandom")?;
    let seed = Seed {
        bits: 256,
        length: 32,
        bytes: *entropy,
    };
    // SAFETY: the first call reads a header and `length` bytes, all within `seed`. The second takes no argument.
    let failed = unsafe {
        libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &seed) < 0
            || libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) < 0
    };
    if failed {
        Err(std::io::Error::last_os_error()).doing("reseed the kernel")
    } else {
        Ok(())
    }
}

fn remount(kernel: &mut Kernel, wanted: &[NfsMount]) -> Result<()> {
    // One volume may be mounted inside another.
    kernel.release_volumes();
    kernel.mounts.retain(|(volume, _)| wanted.contains(volume));
    for volume in wanted {
        if kernel.mounts.iter().any(|(mounted, _)| mounted == volume) {
            continue;
        }
        let path = volume.path.as_ref();
        fs::create_dir_all(path).on("create", path)?;
        let mount = mount(volume).on("mount a volume at", path)?;
        kernel.mounts.push((volume.clone(), mount));
    }
    Ok(())
}

fn mount(volume: &NfsMount) -> io::Result<Mount> {
    let source = volume.source.split_once(':');
    let (address, export) = source.ok_or(io::ErrorKind::InvalidInput)?;
    let address: std::net::IpAddr = address.parse().map_err(io::Error::other)?;
    let server = (address, aenv_wire::volume::PORT).into();
    Mount::new(server, export, volume.path.as_ref())
}
