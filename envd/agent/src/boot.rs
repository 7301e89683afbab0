//! From a microVM's initramfs to its root disk.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{chdir, chroot};

use crate::error::{Context, Result};
use crate::init::network;
use crate::modules;

const NEW_ROOT: &str = "/sysroot";
const DEVICE_TIMEOUT: Duration = Duration::from_secs(30);
const KERNEL_FS: MsFlags = MsFlags::MS_NOSUID
    .union(MsFlags::MS_NODEV)
    .union(MsFlags::MS_NOEXEC);

nix::ioctl_write_ptr!(ext4_resize, b'f', 16, u64);

pub fn boot(device: &Path, disk_mib: Option<u64>) -> io::Result<()> {
    if !crate::is_init() {
        return Err(io::Error::other("--root is only for pid 1 of a microVM"));
    }
    steps(device, disk_mib).map_err(|failure| io::Error::other(failure.message))
}

fn steps(device: &Path, disk_mib: Option<u64>) -> Result<()> {
    attach("devtmpfs", "/dev", MsFlags::MS_NOSUID, "mode=0755")?;
    modules::load_all("/modules")?;
    modules::load_all("/modules/nesting")?;
    switch_root(device)?;
    mount_kernel_filesystems()?;
    grow(device)?;
    if let Some(mib) = disk_mib {
        crate::reserved_blocks::leave_free(mib).doing("limit the disk")?;
    }
    setrlimit(Resource::RLIMIT_NOFILE, 65_536, 1 << 20).doing("raise the limit on open files")?;
    network::bring_up("lo")?;
    // As in Docker, any user may listen on any port, and may ping.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
    Ok(())
}

fn attach(kind: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target).on("create", target.as_ref())?;
    mount(Some(kind), target, Some(kind), flags, Some(options)).on("mount", target.as_ref())
}

fn switch_root(device: &Path) -> Result<()> {
    let started = Instant::now();
    while !device.exists() && started.elapsed() < DEVICE_TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
    fs::create_dir_all(NEW_ROOT).doing("create the new root")?;
    // Zeroing inode tables in the background would fill the sandbox's private layer.
    mount(
        Some(device),
        NEW_ROOT,
        Some("ext4"),
        MsFlags::MS_NOATIME,
        Some("noinit_itable"),
    )
    .on("mount", device)?;

    // An initramfs cannot be unmounted, only emptied.
    let _ = fs::remove_dir_all("/modules");
    let _ = fs::remove_file("/init");
    umount2("/dev", MntFlags::MNT_DETACH).doing("unmount the first /dev")?;

    chdir(NEW_ROOT).doing("enter the new root")?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .doing("move the new root")?;
    chroot(".")
        .and_then(|()| chdir("/"))
        .doing("switch to the new root")
}

fn mount_kernel_filesystems() -> Result<()> {
    attach("proc", "/proc", KERNEL_FS, "")?;
    attach("sysfs", "/sys", KERNEL_FS, "")?;
    // Every command joins a cgroup, which without this option waits for an RCU grace period.
    attach("cgroup2", "/sys/fs/cgroup", KERNEL_FS, "favordynmods")
        .or_else(|_| attach("cgroup2", "/sys/fs/cgroup", KERNEL_FS, ""))?;
    attach("devtmpfs", "/dev", MsFlags::MS_NOSUID, "mode=0755")?;
    attach(
        "devpts",
        "/dev/pts",
        MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC,
        "gid=5,mode=0620,ptmxmode=0666",
    )?;
    attach(
        "tmpfs",
        "/dev/shm",
        MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
        "mode=1777",
    )?;
    // A kernel may be built without message queues.
    let _ = attach("mqueue", "/dev/mqueue", KERNEL_FS, "");
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        let link = Path::new("/dev").join(name);
        symlink(format!("/proc/self/fd{target}"), &link).on("create", &link)?;
    }
    Ok(())
}

/// Grows the filesystem to the size of its device.
fn grow(device: &Path) -> Result<()> {
    let mut disk = File::open(device).on("open", device)?;
    let mut superblock = [0; 1024];
    disk.read_exact_at(&mut superblock, 1024)
        .on("read", device)?;
    let word = |at: usize| {
        superblock[at..at + 4]
            .iter()
            .rev()
            .fold(0, |word, byte| word << 8 | u64::from(*byte))
    };
    let blocks = word(0x4) | word(0x150) << 32;
    let block_size = 1024 << word(0x18);
    let wanted =
        io::Seek::seek(&mut disk, io::SeekFrom::End(0)).on("measure", device)? / block_size;
    if wanted > blocks {
        let root = File::open("/").doing("open the root directory")?;
        let remount = |option| {
            let flags = MsFlags::MS_REMOUNT | MsFlags::MS_NOATIME;
            mount(None::<&str>, "/", None::<&str>, flags, Some(option))
                .doing("remount the root filesystem")
        };
        // Under `noinit_itable` the kernel zeroes the new inode tables at once, which are a 64th of the disk.
        remount("init_itable")?;
        // SAFETY: the call reads one u64, which outlives it.
        unsafe { ext4_resize(root.as_raw_fd(), &wanted) }.doing("grow the root filesystem")?;
        remount("noinit_itable")?;
    }
    Ok(())
}
