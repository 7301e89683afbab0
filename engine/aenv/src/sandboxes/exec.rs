//! `exec` and `connect`: a command in a sandbox, joined to this process's input, output and signals.

use std::io::{ErrorKind, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use aenv_api::native::Access;
use aenv_guest::{Client, Command, Control, Event, Exit, Process};
use anyhow::{Context, Result};
use clap::Args;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use super::terminal::{self, RawMode};
use crate::arguments;
use crate::client::Api;
use crate::interrupt::{self, Interrupts};
use crate::output::{self, note};
use crate::settings::Settings;

/// As in `timeout` and `docker run`, so that a script can tell these from the command's own codes.
const TIMED_OUT: u8 = 124;
const COULD_NOT_RUN: u8 = 125;
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Exec {
    /// The service of a group [default: its main one]
    #[arg(short, long, value_name = "NAME")]
    service: Option<String>,
    /// Run it as this user
    #[arg(short, long)]
    user: Option<String>,
    /// Run it in this folder
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = arguments::pair)]
    env: Vec<(String, String)>,
    /// Run it on a terminal
    #[arg(short, long)]
    tty: bool,
    /// Input is always passed on; this is for fingers that type `-it`
    #[arg(short, long, hide = true)]
    interactive: bool,
    /// Kill it after this long, such as 90 or 10m
    #[arg(long, value_name = "DURATION", value_parser = aenv_dsl::parse_duration)]
    timeout: Option<u64>,
    /// The sandbox
    #[arg(value_parser = arguments::sandbox_id)]
    id: String,
    /// The program and its arguments, which no shell sees
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        Ok(self
            .exec(settings)
            .await
            .inspect_err(output::report)
            .unwrap_or(COULD_NOT_RUN.into()))
    }

    async fn exec(self, settings: &Settings) -> Result<ExitCode> {
        let mut command = Command::argv(self.command);
        if self.tty {
            command = terminal::give_to(command);
        }
        command = command.envs(self.env);
        if let Some(user) = self.user {
            command = command.user(user);
        }
        if let Some(workdir) = self.workdir {
            command = command.cwd(workdir);
        }
        if let Some(seconds) = self.timeout {
            command = command.timeout(Duration::from_secs(seconds));
        }
        let api = Api::connect(settings).await?;
        let sandbox = api.service(&self.id, None, self.service.as_deref());
        match attach(&sandbox, command, self.tty).await {
            Err(error) => Err(api.explain(&self.id, error).await),
            exit => exit,
        }
    }
}

#[derive(Args)]
pub struct Connect {
    /// The service of a group [default: its main one]
    #[arg(short, long, value_name = "NAME")]
    service: Option<String>,
    /// Log in as this user
    #[arg(short, long)]
    user: Option<String>,
    /// The sandbox, which is woken if it is paused
    #[arg(value_parser = arguments::sandbox_id)]
    id: String,
}

impl Connect {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let access: Access = api
            .post(
                "/aenv/v1/sandboxes/{}/connect",
                &[&self.id],
                &serde_json::json!({}),
            )
            .await?;
        match shell(
            &api.service(
                &access.id,
                Some(&access.access_token),
                self.service.as_deref(),
            ),
            self.user,
        )
        .await
        {
            Err(error) => Err(api.explain(&self.id, error).await),
            exit => exit,
        }
    }
}

/// Without a terminal here, the shell reads its commands from standard input.
pub(super) async fn shell(sandbox: &Client, user: Option<String>) -> Result<ExitCode> {
    let on_terminal = std::io::stdin().is_terminal();
    let mut command = if on_terminal {
        terminal::give_to(Command::login_shell())
    } else {
        Command::login_shell()
    };
    if let Some(user) = user {
        command = command.user(user);
    }
    attach(sandbox, command, on_terminal).await
}

async fn attach(sandbox: &Client, command: Command, on_terminal: bool) -> Result<ExitCode> {
    let mut interrupts = Interrupts::new()?;
    let command = if on_terminal {
        command
    } else {
        command.stdin()
    };
    let mut process = tokio::select! {
        process = sandbox.start(&command) => process?,
        signal = interrupts.next() => return Ok(interrupt::exit_code(signal)),
    };
    let control = process.control();
    let raw_mode = if on_terminal { RawMode::enter()? } else { None };
    let exit = tokio::select! {
        exit = relay_output(&mut process) => exit,
        Err(error) = relay_input(&control, on_terminal) => {
            send_signal(&control, libc::SIGKILL).await;
            Err(error)
        }
        signal = relay_signals(&control, interrupts, on_terminal) => return Ok(interrupt::exit_code(signal?)),
    };
    drop(raw_mode);
    match exit {
        Ok(exit) if exit.timed_out => {
            note!("error: the command timed out");
            Ok(TIMED_OUT.into())
        }
        Ok(exit) => Ok((exit.code as u8).into()),
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) =>
        {
            send_signal(&control, libc::SIGKILL).await;
            Ok(interrupt::exit_code(libc::SIGPIPE))
        }
        Err(error) => Err(error),
    }
}

/// Copies the command's output to ours, byte for byte, until it ends.
pub async fn relay_output(process: &mut Process) -> Result<Exit> {
    async fn pass(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> std::io::Result<()> {
        to.write_all(bytes).await?;
        to.flush().await
    }
    loop {
        match process.next().await? {
            Event::Stdout(bytes) => pass(tokio::io::stdout(), &bytes)
                .await
                .context("cannot write the output")?,
            Event::Stderr(bytes) => pass(tokio::io::stderr(), &bytes)
                .await
                .context("cannot write the output")?,
            Event::Cut(bytes) => note!("warning: {bytes} bytes of output were lost"),
            Event::Exit(exit) => return Ok(exit),
        }
    }
}

async fn relay_input(control: &Control, on_terminal: bool) -> Result<()> {
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; 256 << 10];
    // Reading a terminal from the background would stop this process.
    while !terminal::is_in_background() {
        let length = match stdin.read(&mut buffer).await {
            Ok(length @ 1..) => length,
            // Closing the command's input would pass a part off as the whole. A terminal fails when it hangs up.
            Err(error) if !std::io::stdin().is_terminal() => {
                return Err(anyhow::Error::new(error).context("cannot read the input"));
            }
            _ => break,
        };
        match control.send(&buffer[..length]).await {
            Ok(()) => {}
            // Carrying on would leave a gap in the input.
            Err(error)
                if matches!(
                    error.kind,
                    aenv_model::ErrorKind::Internal | aenv_model::ErrorKind::NotRunning
                ) =>
            {
                return Err(anyhow::Error::new(error).context("cannot pass on the input"));
            }
            // The command has ended, or has closed its input.
            Err(_) => return Ok(()),
        }
    }
    const END_OF_FILE: &[u8] = b"\x04";
    let _ = if on_terminal {
        control.send(END_OF_FILE).await
    } else {
        control.close_stdin().await
    };
    Ok(())
}

/// Passes the first signal on, and gives up on the command at the second. Returns that signal.
async fn relay_signals(
    control: &Control,
    mut interrupts: Interrupts,
    on_terminal: bool,
) -> Result<i32> {
    if !on_terminal {
        let first = interrupts.next().await;
        send_signal(control, first).await;
        let second = interrupts.next().await;
        send_signal(control, libc::SIGKILL).await;
        return Ok(second);
    }
    // Here Ctrl-C is a byte of input, so a signal means that the terminal is going away.
    let mut resizes = signal(SignalKind::window_change())?;
    let mut hangups = signal(SignalKind::hangup())?;
    let signal = loop {
        let _ = tokio::time::timeout(SIGNAL_TIMEOUT, control.resize(terminal::size())).await;
        tokio::select! {
            _ = resizes.recv() => {}
            _ = hangups.recv() => break libc::SIGHUP,
            signal = interrupts.next() => break signal,
        }
    };
    send_signal(control, libc::SIGHUP).await;
    Ok(signal)
}

/// The command may have ended already, and the server may be gone.
async fn send_signal(control: &Control, signal: i32) {
    let _ = tokio::time::timeout(SIGNAL_TIMEOUT, control.signal(signal)).await;
}
