//! The calls of the process service.

use std::rc::Rc;
use std::time::Duration;

use aenv_wire::Empty;
use aenv_wire::init::Hook;
use aenv_wire::process::*;
use aenv_wire::route::header;
use tokio::time::timeout;

use super::command::{Outcome, describe};
use super::{launch, reader, supervise};
use crate::agent::Agent;
use crate::error::{Code, Context, Failure, Result};
use crate::http::{self, Head, Response};

/// How long one call waits for a command to take input. The host then asks again, so a capture can come between.
const INPUT_PATIENCE: Duration = Duration::from_millis(200);
const HOOK_OUTPUT: usize = 4096;

pub fn start(agent: &Rc<Agent>, head: &Head, request: StartRequest) -> Result<Response> {
    let user = agent.user(http::username(head)?.as_deref())?;
    let lifetime = http::number(head, header::TIMEOUT_MS)?
        .filter(|ms| *ms > 0)
        .map(Duration::from_millis);
    let reader = http::number(head, header::READER)?;
    Ok(reader::follow(
        supervise::spawn(agent, request, &user, lifetime)?,
        reader,
        Some(0),
    ))
}

pub fn connect(agent: &Agent, head: &Head, request: ConnectRequest) -> Result<Response> {
    agent.processes.apply(&request.marks);
    let command = agent.processes.running_or_ended(&request.process)?;
    let offset = request.offset.or(http::number(head, header::OFFSET)?);
    let end = command.log.borrow().end();
    if let Some(offset) = offset.filter(|offset| *offset > end) {
        return Err(Failure::invalid(format!(
            "offset {offset} is past the {end} bytes that the command has written"
        )));
    }
    Ok(reader::follow(
        command,
        http::number(head, header::READER)?,
        offset,
    ))
}

pub fn update(agent: &Agent, request: UpdateRequest) -> Result<Response> {
    let command = agent.processes.running(&request.process)?;
    if let Some(pty) = request.pty {
        let terminal = command
            .live
            .borrow()
            .as_ref()
            .and_then(|live| live.terminal.clone());
        let terminal =
            terminal.ok_or_else(|| Failure::invalid("the command has no terminal to resize"))?;
        launch::resize(terminal.get_ref(), pty.size).doing("resize the terminal")?;
    }
    Ok(http::json(&Empty {}))
}

pub async fn send_input(agent: &Agent, request: SendInputRequest) -> Result<Response> {
    let command = agent.processes.running(&request.process)?;
    let closed = || {
        Failure::new(
            Code::FailedPrecondition,
            "the command's stdin is closed, or it was started without",
        )
    };
    let input = command
        .live
        .borrow()
        .as_ref()
        .and_then(|live| live.input.clone())
        .ok_or_else(closed)?;
    let (Input::Stdin(bytes) | Input::Pty(bytes)) = request.input;
    match timeout(INPUT_PATIENCE, input.send(bytes)).await {
        Ok(sent) => sent.map(|()| http::json(&Empty {})).map_err(|_| closed()),
        Err(_) => {
            let mut response = http::unary_failure(Failure::new(
                Code::Unavailable,
                "the command is not reading",
            ));
            http::set_header(&mut response, header::RETRY, 1);
            Ok(response)
        }
    }
}

pub fn close_stdin(agent: &Agent, request: CloseStdinRequest) -> Result<Response> {
    let command = agent.processes.running(&request.process)?;
    if command.has_terminal {
        return Err(Failure::invalid(
            "a terminal's input cannot be closed: send Ctrl-D (0x04)",
        ));
    }
    if let Some(live) = command.live.borrow_mut().as_mut() {
        live.input = None;
    }
    Ok(http::json(&Empty {}))
}

pub async fn send_signal(agent: &Agent, request: SendSignalRequest) -> Result<Response> {
    let command = agent.processes.running(&request.process)?;
    let number = match &request.signal {
        Signal::Number(number) => {
            Some(*number).filter(|number| (1..=libc::SIGRTMAX()).contains(number))
        }
        Signal::Name(name) => {
            let known = name
                .strip_prefix("SIGNAL_")
                .and_then(|name| name.parse::<nix::sys::signal::Signal>().ok());
            known.map(|signal| signal as i32)
        }
    };
    let number = number.ok_or_else(|| {
        Failure::invalid("unknown signal: use SIGNAL_SIGTERM, SIGNAL_SIGKILL or a number")
    })?;
    if [libc::SIGKILL, libc::SIGTERM].contains(&number) {
        command.history.killer.set(Some(Killer::Client));
    }
    match number {
        // Callers expect the processes to be gone at their next command.
        libc::SIGKILL => command.tree.kill().await,
        libc::SIGTERM => command.tree.signal(number),
        // As from a terminal, whose Ctrl-C and hang-up spare what was detached from it.
        _ => command.tree.signal_group(number),
    }
    Ok(http::json(&Empty {}))
}

/// Runs an `on-fork` command to its end.
pub async fn run_hook(agent: &Rc<Agent>, hook: Hook) -> Result<()> {
    let failed =
        |how: &str| Failure::invalid(format!("the on-fork command `{}` {how}", hook.command));
    let request = StartRequest {
        process: ProcessConfig {
            cmd: hook.command.clone(),
            ..Default::default()
        },
        stdin: Some(false),
        aenv: Some(StartOptions {
            shell: Some(Shell::Script),
            keep: Keep::Latest,
        }),
        ..Default::default()
    };
    let lifetime = (hook.timeout_ms > 0).then(|| Duration::from_millis(hook.timeout_ms));
    let command = agent
        .user(hook.user.as_deref())
        .and_then(|user| supervise::spawn(agent, request, &user, lifetime));
    let command =
        command.map_err(|failure| failed(&format!("did not start: {}", failure.message)))?;
    let how = match command.wait_for(|command| command.outcome.get()).await {
        Outcome::Finished(status) if status.success() => return Ok(()),
        Outcome::Finished(status) => match status.code() {
            Some(code) => format!("failed with exit code {code}"),
            None => format!("failed with {}", describe(status).status),
        },
        Outcome::TimedOut => format!("did not finish within {} ms", hook.timeout_ms),
    };
    let output = command.log.borrow().tail(HOOK_OUTPUT);
    Err(failed(
        format!("{how}\n{}", String::from_utf8_lossy(&output)).trim_end(),
    ))
}
