//! One jailed Firecracker: starting it, and reaching the files in its root.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use aenv_backend::{Cgroup, Process, ProcessId, Spawn, on_own_thread};
use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, mknodat, openat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind, mount_change, mount_remount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::net::UnixStream;

use crate::{Programs, console, copies};

/// The names in every jail. A snapshot remembers those of its drive and its socket.
pub mod file {
    pub const API: &str = "api.sock";
    pub const CONFIG: &str = "config.json";
    pub const CONSOLE: &str = "console";
    pub const DRIVE: &str = "drive";
    pub const INITRAMFS: &str = "initramfs";
    pub const KERNEL: &str = "vmlinux";
    pub const MEMORY: &str = "memory";
    pub const NEW_MEMORY: &str = "memory.new";
    pub const NEW_STATE: &str = "state.new";
    /// Firecracker, where the jailer is not to copy it.
    pub const SHARED_PROGRAM: &str = "bin/firecracker";
    pub const STATE: &str = "state";
    pub const VSOCK: &str = "vsock.sock";
}

const ARGUMENTS: [&str; 4] = ["--api-sock", file::API, "--level", "Error"];
/// Above the ids that containers have.
const USERS: std::ops::Range<u32> = 0x7100_0000..0x7200_0000;
/// For the jailer's copy of Firecracker, and a snapshot's device state.
pub const OVERHEAD_BYTES: u64 = 128 << 20;

/// A user, and group, for one jail. Two jails that draw the same one still share no file and no process ids.
pub fn new_user() -> u32 {
    rand::random_range(USERS)
}

pub enum Content {
    /// A file of the host that anybody may read. It is the same inode, so jails share its page cache.
    ReadOnly(PathBuf),
    /// A block device, or a regular file.
    Drive(PathBuf),
    Bytes(Vec<u8>),
}

pub struct Plan {
    pub id: String,
    pub user: u32,
    pub programs: Arc<Programs>,
    /// Any folder that holds nothing which the jail needs. It is covered only in the jail's mount namespace.
    pub mount_point: PathBuf,
    /// What Firecracker may write, besides the overhead.
    pub room_bytes: u64,
    pub files: Vec<(&'static str, Content)>,
    pub netns: Option<PathBuf>,
    pub cgroup: Option<Cgroup>,
}

pub struct Jail {
    pub process: Process,
    root: OwnedFd,
    console: File,
}

impl Jail {
    /// Firecracker boots at once if the plan has a [`file::CONFIG`], and otherwise waits for its API to be called.
    pub async fn start(plan: Plan) -> Result<Self> {
        let (pid, root, console) = on_own_thread(|| plan.spawn())
            .await
            .context("cannot start Firecracker's jailer")?;
        Ok(Self {
            process: Process::open(pid)?,
            root,
            console,
        })
    }

    /// No jail at all, but a folder with the same names in it, and an empty network namespace.
    pub async fn unconfined(firecracker: &Path, folder: &Path) -> Result<Self> {
        let root = open_directory(folder)?;
        let [console, output, errors] = make_console(&root)?;
        let mut command = Command::new(firecracker);
        command
            .current_dir(folder)
            .args(ARGUMENTS)
            .stdin(Stdio::null())
            .stdout(output)
            .stderr(errors);
        let child = on_own_thread(move || {
            // SAFETY: the table of descriptors stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            Ok(command.spawn()?)
        })
        .await?;
        Ok(Self {
            process: Process::open(child.id().try_into()?)?,
            root,
            console,
        })
    }

    pub fn find(id: &ProcessId) -> Result<Self> {
        let root = root_of(id).context("Firecracker has ended")?;
        // Only now is it certain whose root that is.
        let process = Process::find(id)?;
        let console = open_pipe(&root).context("opening the console")?;
        Ok(Self {
            process,
            root,
            console,
        })
    }

    pub fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    pub fn printed(&self) -> String {
        console::drain(&self.console)
    }

    /// Waits for the end, and gives the cause.
    pub async fn ended(&self) -> String {
        let how = self.process.exited().await;
        match console::likely_cause(&self.printed()) {
            Some(words) => format!("Firecracker {how} after printing: {words}"),
            None => format!("Firecracker {how}"),
        }
    }

    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let socket = pin(&self.root, name, FileType::Socket)?;
        UnixStream::connect(path_of(&socket)).await
    }

    /// Opens a file of the host that is bound into the jail. The binds went with the jailer to a mount namespace of its
    /// own, so `root` shows only the empty files under them.
    pub fn open_bound(&self, name: &str) -> io::Result<File> {
        open_file(&root_of(self.process.id())?, name)
    }

    /// Opens a file that Firecracker wrote, and removes its name, so that it is freed with the handle.
    pub fn take(&self, name: &str, most_bytes: u64) -> Result<File> {
        let file = open_file(&self.root, name);
        self.remove(name);
        let file = file.with_context(|| format!("opening Firecracker's {name}"))?;
        ensure!(
            file.metadata()?.len() <= most_bytes,
            "Firecracker's {name} is too large"
        );
        Ok(file)
    }

    pub fn remove(&self, name: &str) {
        let _ = rustix::fs::unlinkat(&self.root, name, AtFlags::empty());
    }

    /// Leaves a mark that a later server will see too. False if it was there already.
    pub fn mark(&self, name: &str) -> io::Result<bool> {
        match mknodat(&self.root, name, FileType::RegularFile, Mode::empty(), 0) {
            Err(rustix::io::Errno::EXIST) => Ok(false),
            made => Ok(made.map(|()| true)?),
        }
    }
}

impl Plan {
    fn spawn(self) -> Result<(i32, OwnedFd, File)> {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWPID) }
            .context("making namespaces")?;
        mount_change(
            "/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        // Only a tmpfs is sure to tell a Diff's holes from its zeroes, page by page. It also makes syncing free.
        let options = CString::new(format!(
            "mode=0700,huge=never,size={}",
            self.room_bytes + OVERHEAD_BYTES
        ))?;
        mount(
            "aenv-jail",
            &self.mount_point,
            "tmpfs",
            MountFlags::NOSUID,
            options.as_c_str(),
        )
        .with_context(|| format!("mounting a tmpfs at {}", self.mount_point.display()))?;

        let mut program = self.programs.firecracker.clone();
        let path = self
            .mount_point
            .join(program.file_name().unwrap_or_default())
            .join(&self.id)
            .join("root");
        fs::create_dir_all(&path)?;
        if self.has(file::SHARED_PROGRAM) {
            program = path.with_file_name(program.file_name().unwrap_or_default());
            fs::write(
                &program,
                copies::launcher(&format!("/{}", file::SHARED_PROGRAM)),
            )?;
            fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
            make_folders_for(&path.join(file::SHARED_PROGRAM), &path)?;
        }
        for (name, content) in &self.files {
            content
                .place(&path.join(name), self.user)
                .with_context(|| format!("putting {name} in the jail"))?;
        }
        for library in &self.programs.libraries {
            let target = path.join(library.strip_prefix("/")?);
            make_folders_for(&target, &path)?;
            bind(library, &target, MountFlags::RDONLY)
                .with_context(|| library.display().to_string())?;
        }
        let root = open_directory(&path)?;
        let [console, output, errors] = make_console(&root)?;
        let stdio = [None, Some(output.as_fd()), Some(errors.as_fd())];
        let spawn = Spawn {
            command: &self.command(&program),
            stdio,
            cgroup: self.cgroup.as_ref(),
            merge_pages: false,
        };
        Ok((spawn.start()?, root, console))
    }

    fn has(&self, name: &str) -> bool {
        self.files.iter().any(|(other, _)| *other == name)
    }

    /// The jailer becomes Firecracker, which is thus our child, and the first process of its pid namespace.
    fn command(&self, program: &Path) -> Command {
        let user = self.user.to_string();
        let mut command = Command::new(&self.programs.jailer);
        command.args(["--id", &self.id, "--uid", &user, "--gid", &user]);
        command
            .arg("--exec-file")
            .arg(program)
            .arg("--chroot-base-dir")
            .arg(&self.mount_point);
        if let Some(netns) = &self.netns {
            command.arg("--netns").arg(netns);
        }
        command.arg("--").args(ARGUMENTS);
        if self.has(file::CONFIG) {
            command.args(["--config-file", file::CONFIG]);
        }
        command
    }
}

impl Content {
    fn place(&self, target: &Path, user: u32) -> Result<()> {
        match self {
            Self::ReadOnly(source) => {
                let mode = fs::metadata(source)
                    .with_context(|| source.display().to_string())?
                    .mode();
                ensure!(
                    mode & 0o004 != 0,
                    "a jail cannot read it: run `chmod a+r {}`",
                    source.display()
                );
                return Ok(bind(source, target, MountFlags::RDONLY)?);
            }
            Self::Drive(source) => {
                match fs::metadata(source).with_context(|| source.display().to_string())? {
                    device if device.file_type().is_block_device() => {
                        mknodat(
                            CWD,
                            target,
                            FileType::BlockDevice,
                            Mode::RUSR | Mode::WUSR,
                            device.rdev(),
                        )?;
                    }
                    _ => bind(source, target, MountFlags::NOEXEC)?,
                }
            }
            Self::Bytes(bytes) => fs::write(target, bytes)?,
        }
        Ok(chown(target, Some(user), Some(user))?)
    }
}

fn make_folders_for(target: &Path, root: &Path) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(root))?;
    let mut folders = target
        .ancestors()
        .skip(1)
        .take_while(|folder| *folder != root);
    folders.try_for_each(|folder| fs::set_permissions(folder, fs::Permissions::from_mode(0o755)))
}

fn bind(source: &Path, target: &Path, flags: MountFlags) -> io::Result<()> {
    File::create(target)?;
    mount_bind(source, target)?;
    Ok(mount_remount(
        target,
        flags | MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV,
        "",
    )?)
}

fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        path,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

fn root_of(process: &ProcessId) -> io::Result<OwnedFd> {
    open_directory(format!("/proc/{}/root", process.pid).as_ref())
}

fn open_file(root: &OwnedFd, name: &str) -> io::Result<File> {
    File::open(path_of(&pin(root, name, FileType::RegularFile)?))
}

/// The host's end, and Firecracker's two. They are opened apart, since it may change their flags.
fn make_console(root: &OwnedFd) -> io::Result<[File; 3]> {
    mknodat(
        root,
        file::CONSOLE,
        FileType::Fifo,
        Mode::RUSR | Mode::WUSR,
        0,
    )?;
    Ok([open_pipe(root)?, open_pipe(root)?, open_pipe(root)?])
}

fn open_pipe(root: &OwnedFd) -> io::Result<File> {
    let pipe = pin(root, file::CONSOLE, FileType::Fifo)?;
    Ok(rustix::fs::open(
        path_of(&pipe),
        OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?
    .into())
}

/// Takes hold of what a name is now, without opening it or following it.
fn pin(root: &OwnedFd, name: &str, kind: FileType) -> io::Result<OwnedFd> {
    let pinned = openat(
        root,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    match FileType::from_raw_mode(rustix::fs::fstat(&pinned)?.st_mode) == kind {
        true => Ok(pinned),
        false => Err(io::Error::other(format!(
            "{name} in the jail has been replaced"
        ))),
    }
}

fn path_of(pinned: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", pinned.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_in_a_jail_is_never_followed() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("plain"), "").unwrap();
        std::os::unix::fs::symlink("plain", folder.path().join("link")).unwrap();
        let root = open_directory(folder.path()).unwrap();
        assert!(pin(&root, "plain", FileType::RegularFile).is_ok());
        assert!(pin(&root, "plain", FileType::Socket).is_err());
        assert!(pin(&root, "link", FileType::RegularFile).is_err());
    }
}
