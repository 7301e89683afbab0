//! From a request to a running process.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;

use aenv_wire::process::{ProcessConfig, PtySize, Shell, StartRequest};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::SigSet;
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid, Uid};
use tokio::io::Interest;

use super::command::Descriptor;
use super::log::Channel;
use super::tree::Label;
use crate::agent::Agent;
use crate::error::{Context, Failure, Result};
use crate::files::make_directories;
use crate::users::User;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Debian's and Alpine's `/etc/profile` overwrite `PATH`, then read this folder in order. The first script puts the
/// sandbox's `PATH` back, and later ones still add to it.
const PATH_SCRIPT: &str = "/etc/profile.d/00-aenv-path.sh";
const PATH_SCRIPT_TEXT: &str = "# Gives a login shell the PATH that it was started with.\n\
    if [ -n \"${AENV_LOGIN_PATH-}\" ]; then PATH=$AENV_LOGIN_PATH; unset AENV_LOGIN_PATH; fi\n";

/// Clients name a command by its pid even after it has ended, and a restored container hands pids out from the start.
const PID_IS_TAKEN: i32 = libc::ENOTUNIQ;

pub struct Launched {
    pub pid: u32,
    pub input: Option<Descriptor>,
    pub outputs: Vec<(Channel, Descriptor)>,
    pub terminal: Option<Descriptor>,
}

pub fn launch(
    agent: &Agent,
    request: &StartRequest,
    user: &User,
    label: Option<Label>,
) -> Result<Launched> {
    let mut env = environment(agent, request, user)?;
    let directory = directory(agent, request, user)?;
    let path = env.get("PATH").cloned().unwrap_or_default();
    let shell = request.aenv.and_then(|options| options.shell);
    let (program, name, args) = invocation(&request.process, shell, user, &path, &directory)?;
    let is_login = name.ends_with("sh")
        && args
            .iter()
            .take_while(|arg| arg.starts_with('-'))
            .any(|arg| arg == "-l");
    if is_login && path != DEFAULT_PATH && install_path_script() {
        env.insert("AENV_LOGIN_PATH".into(), path);
    }

    let mut command = std::process::Command::new(program);
    command
        .arg0(&name)
        .args(args)
        .env_clear()
        .envs(env)
        .current_dir(directory);
    let mut launched = match request.pty {
        Some(pty) => connect_terminal(&mut command, pty.size, user).doing("open a terminal")?,
        None => {
            connect_pipes(&mut command, request.stdin.unwrap_or(true), user).doing("make pipes")?
        }
    };
    let setup = child_setup(
        user,
        request.pty.is_some(),
        agent.processes.remembered_pids(),
        label,
    );
    // SAFETY: `setup` only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(setup) };
    launched.pid = loop {
        match command.spawn() {
            Err(error) if error.raw_os_error() == Some(PID_IS_TAKEN) => {}
            spawned => break spawned.doing(&format!("run {name} as {}", user.name))?.id(),
        }
    };
    Ok(launched)
}

fn environment(
    agent: &Agent,
    request: &StartRequest,
    user: &User,
) -> Result<BTreeMap<String, String>> {
    let home = user.home.to_string_lossy();
    let hostname = unistd::gethostname().unwrap_or_default();
    let hostname = hostname.to_string_lossy();
    let basics = [
        ("PATH", DEFAULT_PATH),
        ("HOME", &home),
        ("HOSTNAME", &hostname),
        ("USER", &user.name),
        ("LOGNAME", &user.name),
    ];
    let basics = basics
        .into_iter()
        .chain(request.pty.map(|_| ("TERM", "xterm-256color")));
    let mut env: BTreeMap<_, _> = basics
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    env.extend(agent.defaults.borrow().env.clone());
    env.extend(request.process.envs.clone());
    match env
        .keys()
        .find(|name| name.is_empty() || name.contains('='))
    {
        Some(name) => Err(Failure::invalid(format!(
            "'{name}' cannot name an environment variable"
        ))),
        None => Ok(env),
    }
}

fn directory(agent: &Agent, request: &StartRequest, user: &User) -> Result<PathBuf> {
    let workdir = agent.workdir(user);
    let Some(cwd) = request.process.cwd.as_deref().filter(|cwd| !cwd.is_empty()) else {
        return match workdir {
            // As in Docker, an image's directory need not exist beforehand.
            Some(workdir) if workdir.is_dir() => Ok(workdir),
            Some(workdir) => make_directories(&workdir, &agent.user(None)?).map(|()| workdir),
            None if user.home.is_dir() => Ok(user.home.clone()),
            None => Ok("/".into()),
        };
    };
    let base = workdir
        .as_ref()
        .filter(|_| request.aenv.is_some())
        .unwrap_or(&user.home);
    let directory = user.resolve_from(base, cwd);
    if !directory.is_dir() {
        return Err(Failure::invalid(format!(
            "cwd '{}' does not exist or is no directory",
            directory.display()
        )));
    }
    Ok(directory)
}

/// The file to run, the name to run it under, and its arguments.
fn invocation(
    config: &ProcessConfig,
    shell: Option<Shell>,
    user: &User,
    path: &str,
    directory: &Path,
) -> Result<(PathBuf, String, Vec<String>)> {
    let is_program = |file: &PathBuf| {
        fs::metadata(file).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let search = |name: &str| {
        path.split(':')
            .map(|folder| directory.join(folder).join(name))
            .find(is_program)
    };
    let any_shell = || {
        let find = |name| {
            Some(Path::new("/bin").join(name))
                .filter(is_program)
                .or_else(|| search(name))
        };
        find("bash")
            .or_else(|| find("sh"))
            .ok_or_else(|| Failure::invalid("the image has neither bash nor sh"))
    };
    let named = |program: PathBuf, args| {
        (
            program.clone(),
            program.to_string_lossy().into_owned(),
            args,
        )
    };
    let ProcessConfig { cmd, args, .. } = config;
    match shell {
        Some(Shell::Script) => Ok(named(any_shell()?, vec!["-c".into(), cmd.clone()])),
        Some(Shell::Login) => {
            let own = user
                .shell
                .clone()
                .filter(|shell| is_program(shell) && shell.to_string_lossy().ends_with("sh"));
            Ok(named(
                own.map_or_else(any_shell, Ok)?,
                vec!["-i".into(), "-l".into()],
            ))
        }
        None if cmd.is_empty() => Err(Failure::invalid("the command is empty")),
        // E2B's SDKs ask for it whatever the image.
        None if cmd == "/bin/bash" => Ok(named(any_shell()?, args.clone())),
        None if cmd.contains('/') => Ok((directory.join(cmd), cmd.clone(), args.clone())),
        None => match search(cmd) {
            Some(program) => Ok((program, cmd.clone(), args.clone())),
            None => Err(Failure::invalid(format!(
                "command '{cmd}' not found in PATH ({path})"
            ))),
        },
    }
}

/// Returns whether the script is there. An image without the folder has no profile that would read it.
fn install_path_script() -> bool {
    Path::new(PATH_SCRIPT).exists() || fs::write(PATH_SCRIPT, PATH_SCRIPT_TEXT).is_ok()
}

fn descriptor(ours: OwnedFd) -> io::Result<Descriptor> {
    fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(Rc::new(crate::readiness::register(
        ours.into(),
        Interest::READABLE | Interest::WRITABLE,
    )?))
}

fn connect_pipes(
    command: &mut std::process::Command,
    stdin: bool,
    user: &User,
) -> io::Result<Launched> {
    let pipe = || {
        let (read, write) = unistd::pipe2(OFlag::O_CLOEXEC)?;
        // Only a pipe's owner may open it again as `/dev/stdout`.
        fchown(&read, Some(user.uid), None)?;
        io::Result::Ok((read, write))
    };
    let (stdout, their_stdout) = pipe()?;
    let (stderr, their_stderr) = pipe()?;
    command
        .stdin(Stdio::null())
        .stdout(their_stdout)
        .stderr(their_stderr);
    let mut input = None;
    if stdin {
        let (theirs, ours) = pipe()?;
        command.stdin(theirs);
        input = Some(descriptor(ours)?);
    }
    let outputs = vec![
        (Channel::Stdout, descriptor(stdout)?),
        (Channel::Stderr, descriptor(stderr)?),
    ];
    Ok(Launched {
        pid: 0,
        input,
        outputs,
        terminal: None,
    })
}

fn connect_terminal(
    command: &mut std::process::Command,
    size: PtySize,
    user: &User,
) -> io::Result<Launched> {
    let master = OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open("/dev/ptmx")?;
    // SAFETY: both calls take a descriptor that is open, and TIOCGPTPEER returns a new one that nothing else owns.
    let slave = unsafe {
        nix::Error::result(libc::unlockpt(master.as_raw_fd()))?;
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        OwnedFd::from_raw_fd(nix::Error::result(libc::ioctl(
            master.as_raw_fd(),
            libc::TIOCGPTPEER,
            flags,
        ))?)
    };
    fchown(&slave, Some(user.uid), None)?;
    resize(&master, size)?;
    command
        .stdin(slave.try_clone()?)
        .stdout(slave.try_clone()?)
        .stderr(slave);
    let master = descriptor(master.into())?;
    let outputs = vec![(Channel::Terminal, master.clone())];
    Ok(Launched {
        pid: 0,
        input: Some(master.clone()),
        outputs,
        terminal: Some(master),
    })
}

pub fn resize(master: &File, size: PtySize) -> io::Result<()> {
    let clamp = |cells: u32| cells.try_into().unwrap_or(u16::MAX);
    let size = libc::winsize {
        ws_row: clamp(size.rows),
        ws_col: clamp(size.cols),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the call reads one winsize, which outlives it.
    nix::Error::result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size) })?;
    Ok(())
}

/// What the child does between fork and exec.
fn child_setup(
    user: &User,
    has_terminal: bool,
    taken: Vec<u32>,
    label: Option<Label>,
) -> impl FnMut() -> io::Result<()> + Send + Sync + 'static {
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    move || {
        if taken.contains(&std::process::id()) {
            return Err(io::Error::from_raw_os_error(PID_IS_TAKEN));
        }
        SigSet::empty().thread_set_mask()?;
        unistd::setsid()?;
        if let Some(label) = &label {
            label.label_self();
        }
        if has_terminal {
            // SAFETY: the call takes an integer, and descriptor 0 is the terminal.
            nix::Error::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
        }
        // When memory runs out, the kernel is to pick a command and never envd.
        if let Ok(score) =
            nix::fcntl::open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty())
        {
            let _ = unistd::write(score, b"500");
        }
        unistd::setgroups(&groups)?;
        unistd::setgid(gid)?;
        Ok(unistd::setuid(uid)?)
    }
}
