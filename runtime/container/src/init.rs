//! Booting a container: a helper process makes the namespaces, confines itself and becomes envd.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use aenv_backend::Process;
use anyhow::{Context, Result, ensure};
use rustix::mount::{self, MountFlags, UnmountFlags};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid, WaitOptions, waitpid};
use rustix::thread::CapabilitySet;

use crate::dev::{BOOT_ID, GUEST_ENVD, GUEST_SOCKET};
use crate::size;
use crate::stage::{self, Confinement, DEV, ENVD, ROOT};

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
    born: impl FnOnce(Process),
) -> Result<()> {
    let (stdin, input) = io::pipe()?;
    let (output, stdout) = io::pipe()?;
    let (mut errors, stderr) = io::pipe()?;
    let stdio = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].map(Some);
    let mut command = command(helper)?;
    command.arg("boot").args(
        confinement
            .cgroup
            .iter()
            .flat_map(size::mounts_to_boot)
            .flatten(),
    );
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
        ["boot", ref mounts @ ..] => launch(mounts.as_chunks().0),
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
fn launch(mounts: &[[&str; 2]]) -> Result<()> {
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
        0 => become_envd(mounts),
        -1 => Err(std::io::Error::last_os_error()).context("making namespaces"),
        pid => {
            println!("{pid}");
            Ok(())
        }
    }
}

fn become_envd(mounts: &[[&str; 2]]) -> Result<()> {
    std::io::stdin()
        .read_exact(&mut [0])
        .context("waiting for the id maps")?;
    rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    enter_root(mounts)?;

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
    aenv_seccomp::Filter::default()
        .install()
        .context("installing the seccomp filter")?;
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !CAPABILITIES.contains(capability) {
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

fn enter_root(mounts: &[[&str; 2]]) -> Result<()> {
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
    mount::mount("sysfs", "sys", "sysfs", inert | MountFlags::RDONLY, None)
        .context("mounting /sys")?;
    mount::mount_bind(DEV, "dev").context("mounting /dev")?;
    mount::mount_bind(ENVD, Path::new(GUEST_ENVD).strip_prefix("/")?).context("mounting envd")?;
    mount::mount_bind(
        Path::new("dev").join(BOOT_ID),
        "proc/sys/kernel/random/boot_id",
    )
    .context("setting the boot id")?;
    for [source, target] in mounts {
        let inside = target.trim_start_matches('/');
        mount::mount_bind(*source, inside)
            .and_then(|()| {
                mount::mount_remount(inside, inert | MountFlags::BIND | MountFlags::RDONLY, "")
            })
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
