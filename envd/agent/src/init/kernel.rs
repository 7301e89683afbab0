//! A microVM's clock, random numbers and volumes.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::time::Duration;

use aenv_wire::init::{Interface, NfsMount, Wake};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::time::{ClockId, clock_settime};
use tokio::sync::OwnedMutexGuard;

use super::network;
use crate::blocking;
use crate::error::{Context, Result};
use crate::modules::Modules;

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
pub struct Kernel {
    interface: Option<Interface>,
    mounts: Vec<NfsMount>,
    nfs_modules: Modules,
}

impl Kernel {
    pub fn new(nfs_modules: Modules) -> Self {
        Self {
            interface: None,
            mounts: Vec::new(),
            nfs_modules,
        }
    }

    pub fn volume_paths(&self) -> Vec<String> {
        self.mounts.iter().map(|mount| mount.path.clone()).collect()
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
    if kernel.mounts == wake.nfs_mounts {
        return Ok(());
    }
    let wanted = wake.nfs_mounts.clone();
    blocking::run(move || {
        kernel
            .nfs_modules
            .load()
            .and_then(|()| remount(&mut kernel.mounts, &wanted))
    })
    .await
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

/// Changes what is mounted to what is wanted. `mounted` stays true even if that fails.
fn remount(mounted: &mut Vec<NfsMount>, wanted: &[NfsMount]) -> Result<()> {
    for unwanted in mounted.extract_if(.., |mount| !wanted.contains(mount)) {
        // Fails only if the guest has unmounted it itself.
        let _ = umount2(
            unwanted.path.as_str(),
            MntFlags::MNT_DETACH | MntFlags::MNT_FORCE,
        );
    }
    for volume in wanted {
        if mounted.contains(volume) {
            continue;
        }
        let NfsMount {
            source,
            path,
            options,
        } = volume;
        // The kernel takes the server's address from the options, never from the source.
        let options = match source.split_once(':') {
            Some((address, _)) if !options.split(',').any(|it| it.starts_with("addr=")) => {
                format!("addr={address},{options}")
            }
            _ => options.clone(),
        };
        fs::create_dir_all(path).on("create", path.as_ref())?;
        mount(
            Some(source.as_str()),
            path.as_str(),
            Some("nfs"),
            MsFlags::empty(),
            Some(options.as_str()),
        )
        .on("mount a volume at", path.as_ref())?;
        mounted.push(volume.clone());
    }
    Ok(())
}
