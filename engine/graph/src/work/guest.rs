//! Steps and commands in one sandbox. Each is told its user, directory and environment, whatever the sandbox's are.

use std::path::Path;
use std::time::Duration;

use aenv_control::WorkSandbox;
use aenv_guest::{Client, Command, Event, Exit, Extract, FileType, Process};
use aenv_model::{ErrorKind, Fault};
use aenv_wire::init::Defaults;
use axum::body::Body;

use super::Work;
use super::output::{Lines, Tail};
use crate::recipe::Op;
use crate::{Error, Result, blobs};

const RUN_TIMEOUT_SECS: u64 = 3600;
/// How much longer than a command's own timeout the host waits for the guest to say that it has ended.
const GRACE: Duration = Duration::from_secs(30);
/// For a step that only moves files.
pub(super) const FILES_TIMEOUT: Duration = Duration::from_secs(3600);
/// Of one command. The rest is kept only as the tail.
const MOST_BYTES_SHOWN: usize = 4 << 20;

#[derive(Clone)]
pub(super) struct Guest<'a> {
    pub work: &'a Work,
    pub sandbox: &'a WorkSandbox,
    pub client: Client,
    /// Which one of a group it is, unless it is the main one by default.
    pub service: Option<&'a str>,
    /// A job's children would drown each other out.
    pub quiet: bool,
    /// The index of the job's child that it works for.
    pub child: Option<u32>,
    /// A command that is ended for its timeout has not failed.
    pub forgives_timeouts: bool,
}

/// A command that is running, and what it has said.
pub(super) struct Running {
    process: Process,
    stdout: Lines,
    stderr: Lines,
    shown: usize,
    pub tail: Tail,
    /// The last line of its standard output that is not blank.
    pub last_line: String,
    timed_out: bool,
}

#[derive(Default)]
pub(super) struct Performed {
    pub changed_files: bool,
    pub output: String,
    pub timed_out: bool,
}

pub(super) fn command(script: &str, user: Option<&str>, defaults: &Defaults) -> Command {
    let user = user.or(defaults.user.as_deref()).unwrap_or("0");
    let command = Command::shell(script).envs(&defaults.env).user(user);
    match &defaults.workdir {
        Some(workdir) => command.cwd(workdir),
        None => command,
    }
}

/// With no shell. As in Docker, it starts in `/` unless there is a working directory.
pub(super) fn image_command(argv: &[String], user: Option<&str>, defaults: &Defaults) -> Command {
    Command::argv(argv)
        .envs(&defaults.env)
        .user(user.or(defaults.user.as_deref()).unwrap_or("0"))
        .cwd(defaults.workdir.as_deref().unwrap_or("/"))
}

/// envd refuses a call for what is in the sandbox: a missing user or folder, or a full disk.
pub(super) fn refusal(error: aenv_model::Error) -> Error {
    match error.kind {
        ErrorKind::Invalid | ErrorKind::NotFound | ErrorKind::Conflict | ErrorKind::Exhausted => {
            Error {
                fault: Fault::Guest,
                ..error
            }
        }
        _ => error,
    }
}

impl<'a> Guest<'a> {
    pub fn new(work: &'a Work, sandbox: &'a WorkSandbox) -> Self {
        let client =
            Client::for_sandbox(work.graph.control().traffic.clone(), sandbox.id().clone());
        Self {
            work,
            sandbox,
            client,
            service: None,
            quiet: false,
            child: None,
            forgives_timeouts: false,
        }
    }

    /// The service that `work` builds, in its group's sandbox.
    pub fn of_service(work: &'a Work, sandbox: &'a WorkSandbox) -> Self {
        let group = Self::new(work, sandbox);
        let service = work.recipe.name.as_str();
        Self {
            client: group.client.in_service(service),
            service: Some(service),
            ..group
        }
    }

    pub fn quietly(&self) -> Self {
        Self {
            quiet: true,
            ..self.clone()
        }
    }

    /// `defaults` are as the step leaves them.
    pub async fn perform(&self, op: &Op, defaults: &Defaults) -> Result<Performed> {
        if let Op::Run {
            command: script,
            user,
            timeout_secs,
            secrets,
        } = op
        {
            let mut command = command(script, user.as_deref(), defaults);
            for name in secrets {
                command = command.env(name, self.work.secret(name)?);
            }
            let ran = self.run(command, *timeout_secs).await?;
            return Ok(Performed {
                changed_files: true,
                output: ran.tail.text(),
                timed_out: ran.timed_out,
            });
        }
        let changed_files = self
            .within(FILES_TIMEOUT, self.change_files(op, defaults))
            .await?;
        Ok(Performed {
            changed_files,
            ..Performed::default()
        })
    }

    async fn change_files(&self, op: &Op, defaults: &Defaults) -> Result<bool> {
        let user = defaults.user.as_deref().unwrap_or("0");
        match op {
            Op::Run { .. } | Op::Env(_) | Op::User(_) | Op::Home => return Ok(false),
            Op::Copy {
                blob,
                pattern,
                destination,
                owner,
                mode,
            } => {
                let tar =
                    blobs::file_body(&self.work.graph.0.blobs.path(&self.work.project, *blob)?)
                        .await?;
                let extract = Extract {
                    replaces: None,
                    destination: destination.to_string(),
                    sources: Some(vec![pattern.clone()]),
                    owner: Some(
                        owner
                            .as_ref()
                            .map_or_else(|| user.to_owned(), ToString::to_string),
                    ),
                    keeps_owners: false,
                    mode: *mode,
                    workdir: Some(self.workdir(defaults).await?),
                };
                self.client
                    .put_archive(&extract, tar)
                    .await
                    .map_err(refusal)?;
            }
            Op::Write { path, text } => {
                let path = path.to_string();
                let path = match &defaults.workdir {
                    Some(workdir) if !path.starts_with(['/', '~']) => format!("{workdir}/{path}"),
                    _ => path,
                };
                self.client
                    .write_file(&path, Some(user), Body::from(text.clone()))
                    .await
                    .map_err(refusal)?;
            }
            Op::Workdir(path) => match self.client.stat(&path.to_string(), Some(user)).await {
                Ok(entry) if entry.kind == FileType::Directory => return Ok(false),
                Err(error) if error.kind != ErrorKind::NotFound => return Err(refusal(error)),
                _ => self
                    .client
                    .make_dir(&path.to_string(), Some(user))
                    .await
                    .map_err(refusal)?,
            },
            Op::Take(_) => return Err(Error::invalid("`take` is only for a `grade` with `from=`")),
            Op::Account(name) => self.sandbox.add_account(name.clone()).await?,
            Op::Folder(folder) => self.make_folder(folder, user).await.map_err(refusal)?,
        }
        Ok(true)
    }

    async fn make_folder(&self, folder: &aenv_dsl::Folder, user: &str) -> Result<()> {
        let path = folder.path.as_str();
        // A link, such as `/var/run`, stays a link.
        let target = self.client.stat(path, Some("0")).await.ok();
        if target.is_some() && !folder.is_emptied {
            return Ok(());
        }
        let target = target.and_then(|entry| entry.symlink_target.filter(|it| it.starts_with('/')));
        let path = target.as_deref().unwrap_or(path);
        // A sandbox boots with its own `/dev`, and `/dev/shm` is such a folder already.
        if Path::new(path).starts_with("/dev") {
            return Ok(());
        }
        self.client.remove(path, Some("0")).await?;
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Directory);
        header.set_mode(folder.mode);
        header.set_size(0);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, path.trim_start_matches('/'), std::io::empty())?;
        let extract = Extract {
            destination: "/".to_owned(),
            owner: Some(if folder.is_users { user } else { "0" }.to_owned()),
            ..Extract::default()
        };
        self.client
            .put_archive(&extract, Body::from(tar.into_inner()?))
            .await
    }

    /// Where relative paths start.
    pub async fn workdir(&self, defaults: &Defaults) -> Result<String> {
        if let Some(workdir) = &defaults.workdir {
            return Ok(workdir.clone());
        }
        match self
            .client
            .stat("~", Some(defaults.user.as_deref().unwrap_or("0")))
            .await
        {
            Err(error) if error.kind == ErrorKind::NotFound => Ok("/".to_owned()),
            home => Ok(home.map_err(refusal)?.path),
        }
    }

    /// To its end, which must be a success.
    pub async fn run(&self, command: Command, timeout_secs: Option<u64>) -> Result<Running> {
        let timeout = Duration::from_secs(timeout_secs.unwrap_or(RUN_TIMEOUT_SECS));
        let mut running = self.start(command.timeout(timeout)).await?;
        match self
            .within(timeout.saturating_add(GRACE), self.wait(&mut running))
            .await
        {
            Ok(exit) if exit.timed_out && self.forgives_timeouts => Ok(Running {
                timed_out: true,
                ..running
            }),
            Ok(exit) if exit.timed_out => {
                let message = format!(
                    "it did not end within {} s; `timeout=` gives it longer",
                    timeout.as_secs()
                );
                Err(running.blame(Error::guest(message)))
            }
            Ok(exit) => self.check(&mut running, exit).await.map(|()| running),
            Err(error) => Err(running.blame(error)),
        }
    }

    pub async fn start(&self, command: Command) -> Result<Running> {
        let process = self
            .within(4 * GRACE, async {
                self.client.start(&command).await.map_err(refusal)
            })
            .await?;
        let lines = || Lines::new(&self.work.secrets);
        Ok(Running {
            process,
            stdout: lines(),
            stderr: lines(),
            shown: 0,
            tail: Tail::default(),
            last_line: "".into(),
            timed_out: false,
        })
    }

    /// Cancel-safe.
    pub async fn wait(&self, running: &mut Running) -> Result<Exit> {
        loop {
            let (stdout, stderr, exit) = match running.process.next().await? {
                Event::Stdout(bytes) => (running.stdout.push(&bytes), Vec::new(), None),
                Event::Stderr(bytes) => (Vec::new(), running.stderr.push(&bytes), None),
                Event::Cut(_) => continue,
                Event::Exit(exit) => (running.stdout.finish(), running.stderr.finish(), Some(exit)),
            };
            if let Some(line) = stdout.iter().rfind(|line| !line.trim().is_empty()) {
                running.last_line.clone_from(line);
            }
            if let Some((trace, index)) = self.work.trace.as_ref().zip(self.child) {
                trace.child_said(index, &stdout);
                trace.child_said(index, &stderr);
            }
            for line in stdout.into_iter().chain(stderr) {
                if !self.quiet && running.shown < MOST_BYTES_SHOWN {
                    // An event costs about this much even if its line is empty.
                    running.shown += line.len() + 64;
                    self.work.line(line.clone());
                    if running.shown >= MOST_BYTES_SHOWN {
                        self.work
                            .line("(the rest of this command's output is not shown)".to_owned());
                    }
                }
                running.tail.push(line);
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    /// The guest is not trusted to answer.
    pub async fn within<T>(
        &self,
        limit: Duration,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let silent = |_| {
            Error::internal(format!(
                "the sandbox did not answer within {} s",
                limit.as_secs()
            ))
        };
        self.work
            .or_cancel(tokio::time::timeout(limit, future))
            .await?
            .map_err(silent)?
    }
}

impl Running {
    pub fn blame(&self, error: Error) -> Error {
        Error {
            output: self.tail.text(),
            ..error
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }
}
