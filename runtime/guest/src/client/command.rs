use std::collections::BTreeMap;
use std::time::Duration;

use aenv_wire::process::{Keep, ProcessConfig, Pty, PtySize, Shell, StartOptions, StartRequest};

/// What to run. Unless changed it has the sandbox's default user, directory and environment, no input and no deadline.
#[derive(Clone, Default)]
pub struct Command {
    config: ProcessConfig,
    shell: Option<Shell>,
    pub(super) user: Option<String>,
    pub(super) timeout: Option<Duration>,
    stdin: bool,
    pty: Option<PtySize>,
    tag: Option<String>,
    pub(super) background: bool,
}

impl Command {
    /// A program, looked up in the command's `PATH`, and its arguments. No shell sees them.
    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut args = argv.into_iter().map(Into::into);
        let cmd = args.next().unwrap_or_default();
        Self {
            config: ProcessConfig {
                cmd,
                args: args.collect(),
                ..Default::default()
            },
            ..Default::default()
        }
    }

    /// A script for bash, or for sh where the image has no bash. No profile is read.
    pub fn shell(script: impl Into<String>) -> Self {
        Self {
            shell: Some(Shell::Script),
            ..Self::argv([script])
        }
    }

    /// The user's login shell, for use with [`Self::pty`].
    pub fn login_shell() -> Self {
        Self {
            shell: Some(Shell::Login),
            ..Default::default()
        }
    }

    /// envd does not remember these variables, so they may hold secrets.
    pub fn envs(
        mut self,
        envs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let envs: BTreeMap<_, _> = envs
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        self.config.envs.extend(envs);
        self
    }

    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.envs([(name, value)])
    }

    /// A name, a number, or either with `:group`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    pub fn cwd(mut self, directory: impl Into<String>) -> Self {
        self.config.cwd = Some(directory.into());
        self
    }

    /// When this much time has passed, all that the command started is killed and [`super::Exit::timed_out`] is set.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Gives the command a pipe for [`super::Control::send`] in place of `/dev/null`.
    pub fn stdin(mut self) -> Self {
        self.stdin = true;
        self
    }

    /// Runs the command on a terminal. Its output arrives as [`super::Event::Stdout`].
    pub fn pty(mut self, size: PtySize) -> Self {
        self.pty = Some(size);
        self
    }

    /// Names the command in the sandbox's process list.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.tag = Some(tag.into());
        self
    }

    /// For a command that is left running: it never waits for a reader, and loses its oldest output instead.
    pub fn background(mut self) -> Self {
        self.background = true;
        self
    }

    pub(super) fn request(&self) -> StartRequest {
        let keep = if self.background {
            Keep::Latest
        } else {
            Keep::All
        };
        StartRequest {
            process: self.config.clone(),
            pty: self.pty.map(|size| Pty { size }),
            tag: self.tag.clone(),
            stdin: Some(self.stdin),
            aenv: Some(StartOptions {
                shell: self.shell,
                keep,
            }),
        }
    }
}
