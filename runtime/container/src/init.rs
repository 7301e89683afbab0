//! Booting a container: a helper process makes the namespaces, confines itself and becomes envd.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use aenv_backend::Process;
use aenv_model::ReadOnly;
use aenv_seccomp::Filter;
use anyhow::{Context, Result, ensure};
use rustix::mount::{self, MountFlags, UnmountFlags};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid, WaitOptions, waitpid};
use rustix::thread::CapabilitySet;

use crate::dev::{BOOT_ID, GUEST_ENVD, GUEST_SOCKET};
use crate::stage::{self, Confinement, DEV, ENVD, ROOT};
use crate::{nesting, size};

/// Enough for package managers and sudo. They count only inside the guest's user namespace.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::AUDIT_WRITE);

/// In place of a mount's source: the guest's own files at its target.
const READ_ONLY: &str = "read-only";
const WRITABLE: &str = "writable";

const OPEN_FILES: u64 = 16_384;

pub fn command(helper: &[OsString]) -> Result<Command> {
    let (program, args) = helper
        .split_first()
        .context("no helper command is configured")?;
    let mut command = Command::new(program);
    command.args(args).env_clear();
    Ok(command)
}

/// The host's half. Call it on the stage's thread. On an error the caller destroys the cgroup.
///
/// `born` is called as soon as the guest has its namespaces, so that its network can be made while it mounts its files.
pub fn boot(
    helper: &[OsString],
    confinement: &Confinement,
    read_only: &ReadOnly,
    born: impl FnOnce(Process),
) -> Result<()> {
    let (stdin, input) = io::pipe()?;
    let (output, stdout) = io::pipe()?;
    let (mut errors, stderr) = io::pipe()?;
    let stdio = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].map(Some);
    let mut command = command(helper)?;
    let verb = if confinement.nesting {
        "boot-nesting"
    } else {
        "boot"
    };
    command.arg(verb).args(
        confinement
            .cgroup
            .iter()
            .flat_map(|cgroup| size::mounts_to_boot(cgroup, confinement.nesting))
            .flatten(),
    );
    for (path, is_read_only) in read_only {
        command.args([if *is_read_only { READ_ONLY } else { WRITABLE }, path]);
    }
    let launcher = confinement.spawn(&command, stdio)?;
    drop((stdin, stdout, stderr));
    let released = release(output, input).map(|process| process.map(born));
    rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(launcher), WaitOptions::empty()))?;
    // The pipe closes when envd takes over, or when the attempt ends.
    let mut complaint = String::new();
    errors.read_to_string(&mut complaint)?;
    if released?.is_none() || !complaint.is_empty() {
        return Err(aenv_backend::program_error(
            format!("the container did not start: {}", complaint.trim()),
            &complaint,
        ));
    }
    Ok(())
}

/// Gives the guest that the launcher names its ids, and lets it go on. Without that word it ends.
fn release(output: io::PipeReader, mut input: io::PipeWriter) -> Result<Option<Process>> {
    let mut line = String::new();
    BufReader::new(output).read_line(&mut line)?;
    let Ok(pid) = line.trim().parse() else {
        return Ok(None);
    };
    let process = Process::open(pid)?;
    if let Err(error) = crate::idmap::write_maps(pid).and_then(|()| Ok(input.write_all(b"\n")?)) {
        tokio::spawn(async move { process.kill().await });
        return Err(error);
    }
    Ok(Some(process))
}

/// The helper's half, which must be the only thread of its process.
pub fn container_init_main(args: Vec<OsString>) -> ExitCode {
    let args: Vec<&str> = args.iter().map_while(|arg| arg.to_str()).collect();
    let outcome = match args[..] {
        ["userns"] => lend_user_namespace(),
        ["boot", ref mounts @ ..] => launch(mounts.as_chunks().0, false),
        ["boot-nesting", ref mounts @ ..] => launch(mounts.as_chunks().0, true),
        [size::VERB, cgroups] => size::serve(cgroups),
        _ => Err(anyhow::anyhow!("only the server runs this")),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn lend_user_namespace() -> Result<()> {
    stage::unshare(libc::CLONE_NEWUSER)?;
    println!();
    Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

/// Each of `mounts` is a path on the stage, and where the guest is to see it.
fn launch(mounts: &[[&str; 2]], is_nesting: bool) -> Result<()> {
    let namespaces = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWUTS
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWCGROUP;
    // SAFETY: with no new stack this is a fork, and there is no other thread whose locks the child could inherit.
    match unsafe {
        libc::syscall(
            libc::SYS_clone,
            namespaces | libc::CLONE_PARENT | libc::SIGCHLD,
            0,
            0,
            0,
            0,
        )
    } {
        0 => become_envd(mounts, is_nesting),
        -1 => Err(std::io::Error::last_os_error()).context("making namespaces"),
        pid => {
            println!("{pid}");
            Ok(())
        }
    }
}

fn become_envd(mounts: &[[&str; 2]], is_nesting: bool) -> Result<()> {
    std::io::stdin()
        .read_exact(&mut [0])
        .context("waiting for the id maps")?;
    rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let engines = is_nesting.then(nesting::Folders::take).transpose()?;
    let (own, staged): (Vec<_>, Vec<_>) = mounts
        .iter()
        .partition(|[source, _]| [READ_ONLY, WRITABLE].contains(source));
    enter_root(&staged, is_nesting)?;
    for [access, path] in own {
        let mut flags = MountFlags::BIND | MountFlags::NODEV;
        flags.set(MountFlags::RDONLY, access == READ_ONLY);
        mount::mount_bind(path, path)
            .and_then(|()| mount::mount_remount(path, flags, ""))
            .with_context(|| format!("mounting {path}"))?;
    }
    if let Some(engines) = engines {
        engines.attach()?;
        nesting::leave_top_cgroup().context("dividing the cgroup")?;
    }

    let open_files = rustix::process::getrlimit(Resource::Nofile)
        .maximum
        .unwrap_or(OPEN_FILES)
        .min(OPEN_FILES);
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(open_files),
            maximum: Some(open_files),
        },
    )?;
    rustix::process::setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(0),
            maximum: Some(0),
        },
    )?;
    let (filter, kept) = match is_nesting {
        true => (
            Filter::for_nesting(),
            CapabilitySet::from_bits_retain(u64::MAX),
        ),
        false => (Filter::default(), CAPABILITIES),
    };
    filter.install().context("installing the seccomp filter")?;
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !kept.contains(capability) {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                Ok(()) | Err(rustix::io::Errno::INVAL) => {}
                Err(errno) => return Err(errno).context("dropping capabilities"),
            }
        }
    }

    // CRIU cannot save a descriptor that leads out of the container, so none that the server inherited may get in.
    // SAFETY: this only marks descriptors to be closed by the exec.
    let marked = unsafe {
        libc::syscall(
            libc::SYS_close_range,
            3,
            u32::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        )
    };
    ensure!(
        marked == 0,
        "closing descriptors: {}",
        std::io::Error::last_os_error()
    );
    let mut host = File::from(std::io::stderr().as_fd().try_clone_to_owned()?);
    let mut envd = Command::new(GUEST_ENVD);
    envd.args(["--listen", &format!("unix:{GUEST_SOCKET}")])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let error = envd.exec();
    writeln!(host, "starting envd: {error}")?;
    Err(error.into())
}

fn enter_root(mounts: &[[&str; 2]], is_nesting: bool) -> Result<()> {
    mount::mount_bind(ROOT, ROOT).context("binding the root")?;
    rustix::process::chdir(ROOT)?;
    for name in ["proc", "sys", "dev"] {
        // An image could make one of these a link, and so choose where the mount lands.
        if !fs::symlink_metadata(name).is_ok_and(|status| status.is_dir()) {
            let _ = fs::remove_file(name);
            fs::create_dir(name).with_context(|| format!("making /{name}"))?;
        }
    }
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("proc", "proc", "proc", inert, None).context("mounting /proc")?;
    // An engine writes to its own cgroups and network devices. The rest belongs to the host's root in any case.
    let mut system = inert;
    system.set(MountFlags::RDONLY, !is_nesting);
    mount::mount("sysfs", "sys", "sysfs", system, None).context("mounting /sys")?;
    mount::mount_bind(DEV, "dev").context("mounting /dev")?;
    mount::mount_bind(ENVD, Path::new(GUEST_ENVD).strip_prefix("/")?).context("mounting envd")?;
    mount::mount_bind(
        Path::new("dev").join(BOOT_ID),
        "proc/sys/kernel/random/boot_id",
    )
    .context("setting the boot id")?;
    for [source, target] in mounts {
        let inside = target.trim_start_matches('/');
        let flags = match inside.starts_with("sys/fs/cgroup") {
            true => system,
            false => inert | MountFlags::RDONLY,
        };
        mount::mount_bind(*source, inside)
            .and_then(|()| mount::mount_remount(inside, flags | MountFlags::BIND, ""))
            .with_context(|| format!("mounting {target}"))?;
    }
    let terminals = c"newinstance,ptmxmode=0666,mode=0620,gid=5";
    mount::mount(
        "devpts",
        "dev/pts",
        "devpts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        terminals,
    )
    .context("mounting /dev/pts")?;
    rustix::process::pivot_root(".", ".").context("changing the root")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}
