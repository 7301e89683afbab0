//! Further commands in a running container. They are not recorded, so a new front does not know them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_guest::{Client, Control, Event, Process};
use aenv_model::ErrorKind;
use axum::response::{IntoResponse, Response};
use bollard_stubs::models::{ExecConfig, ExecInspectResponse, ExecStartConfig, ProcessConfig};
use bytes::Bytes;
use http::StatusCode;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::container::{Container, Status, terminal_size, variables};
use crate::error::{Error, Result};
use crate::hijack::{Input, Output, alongside, frame, hijack, pass_input};
use crate::log::Stream;
use crate::request::{Query, Request, created, given, json, read_json, typed};
use crate::run::{KILLED, diagnose};
use crate::{Front, attach, create, new_id};

/// Docker's exit code for a command that did not start, whatever the reason.
const NOT_STARTED: i32 = 126;
/// How long one is kept after its end, as in Docker.
const KEPT: Duration = Duration::from_secs(300);

pub(crate) struct Exec {
    container: Arc<Container>,
    config: ExecConfig,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    is_started: bool,
    pid: u32,
    control: Option<Control>,
    ended: Option<(i32, Instant)>,
}

impl Front {
    fn exec(&self, id: &str) -> Result<Arc<Exec>> {
        let exec = self.execs.lock().get(id).cloned();
        exec.ok_or_else(|| Error::not_found(format!("No such exec instance: {id}")))
    }

    pub fn forget_execs_of(&self, container: &Container) {
        let mut execs = self.execs.lock();
        execs.retain(|_, exec| exec.container.id != container.id);
    }
}

fn running_sandbox(container: &Container) -> Result<String> {
    match (container.status(), container.sandbox()) {
        (Status::Running, Some(sandbox)) => Ok(sandbox),
        (Status::Paused, _) => Err(container.paused()),
        _ => Err(container.not_running()),
    }
}

pub(crate) async fn create(
    front: &Front,
    container: Arc<Container>,
    mut request: Request,
) -> Result<Response> {
    let config: ExecConfig = typed(read_json(&mut request).await?)?;
    if config.cmd.as_ref().is_none_or(Vec::is_empty) {
        return Err(Error::invalid("No exec command specified"));
    }
    if config.privileged == Some(true) {
        return Err(Error::unsupported("privileged commands (Privileged)"));
    }
    create::check_variables(&config.env)?;
    running_sandbox(&container)?;
    let id = new_id();
    let exec = Exec {
        container,
        config,
        state: watch::Sender::default(),
    };
    let mut execs = front.execs.lock();
    // Only when the table is about to grow, which keeps the cost of each create constant.
    if execs.len() == execs.capacity() {
        execs.retain(|_, it| {
            it.state
                .borrow()
                .ended
                .is_none_or(|(_, at)| at.elapsed() < KEPT)
        });
    }
    execs.insert(id.clone(), Arc::new(exec));
    Ok(created(serde_json::json!({"Id": id})))
}

pub(crate) async fn start(front: &Arc<Front>, id: &str, mut request: Request) -> Result<Response> {
    let options: ExecStartConfig = typed(read_json(&mut request).await?)?;
    let exec = front.exec(id)?;
    let sandbox = running_sandbox(&exec.container)?;
    let is_first = |state: &mut State| !std::mem::replace(&mut state.is_started, true);
    if !exec.state.send_if_modified(is_first) {
        return Err(Error::conflict(format!(
            "Exec command {id} has already run"
        )));
    }
    let is_raw = options.tty == Some(true);
    let size = options.console_size.or(exec.config.console_size.clone());
    let run = Run {
        guest: front.server.guest(&sandbox),
        front: front.clone(),
        exec,
        sandbox,
        size,
        is_raw,
    };
    if options.detach != Some(true) {
        return Ok(hijack(request, is_raw, |input, output| {
            run.attached(input, output)
        }));
    }
    let detach = async move {
        let process = run.launch().await?;
        tokio::spawn(async move {
            run.relay(process, &mut (Box::new(tokio::io::sink()) as Output))
                .await
        });
        Ok(StatusCode::OK.into_response())
    };
    front.finish(detach).await
}

struct Run {
    front: Arc<Front>,
    exec: Arc<Exec>,
    sandbox: String,
    guest: Client,
    size: Option<Vec<usize>>,
    /// Its client wants no frames.
    is_raw: bool,
}

impl Run {
    async fn launch(&self) -> Result<Process> {
        let config = &self.exec.config;
        let record = self.exec.container.record();
        let argv = config.cmd.clone().unwrap_or_default();
        let user = given(&config.user).or(given(&record.config.user));
        let directory = given(&config.working_dir).or(given(&record.config.working_dir));
        let mut command = record.command(argv.clone()).envs(variables(&config.env));
        if let Some(user) = user {
            command = command.user(user);
        }
        if let Some(directory) = directory {
            command = command.cwd(directory);
        }
        if config.tty == Some(true) {
            command = command.pty(terminal_size(self.size.as_deref()));
        } else if config.attach_stdin == Some(true) {
            command = command.stdin();
        }
        let why = match self.guest.start(&command).await {
            Ok(process) => {
                self.exec.state.send_modify(|state| {
                    state.pid = process.pid();
                    state.control = Some(process.control());
                });
                return Ok(process);
            }
            Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::NotFound) => {
                diagnose(&self.guest, &argv, user, directory, error).await.1
            }
            Err(error) => error.message,
        };
        self.end(NOT_STARTED);
        Err(Error::invalid(format!("exec failed: {why}")))
    }

    async fn attached(self, input: Input, mut output: Output) {
        match self.launch().await {
            Ok(process) => {
                let control = process.control();
                let config = &self.exec.config;
                let inwards = async {
                    if config.attach_stdin == Some(true) {
                        pass_input(input, &control, config.tty != Some(true)).await;
                    }
                };
                alongside(self.relay(process, &mut output), inwards).await;
            }
            Err(error) => {
                let text = Bytes::from(error.message + "\r\n");
                let _ = output
                    .write_all(&frame(self.is_raw, Stream::Stdout, text))
                    .await;
            }
        }
        let _ = output.shutdown().await;
    }

    /// Reads on when its client has gone, so that the command does too, and its end is known.
    async fn relay(&self, mut process: Process, output: &mut Output) {
        let Exec {
            container, config, ..
        } = &*self.exec;
        let ends = container.state.borrow().ends;
        let code = loop {
            let (stream, is_wanted, bytes) = match process.next().await {
                Ok(Event::Stdout(bytes)) => (Stream::Stdout, config.attach_stdout, bytes),
                Ok(Event::Stderr(bytes)) => (Stream::Stderr, config.attach_stderr, bytes),
                Ok(Event::Cut(length)) => {
                    let notice = format!("[aenv: {length} bytes of output were lost]\n");
                    (Stream::Stderr, config.attach_stderr, notice.into())
                }
                Ok(Event::Exit(exit)) => break exit.code,
                // Anything but a pause has either ended the command, or outlasted half a minute of reconnecting.
                Err(error) => {
                    let may_be_paused = error.kind == ErrorKind::NotRunning;
                    let lost = self.front.why_lost(container, &self.sandbox, error);
                    let is_over = tokio::select! {
                        lost = lost => lost.is_some() || !may_be_paused,
                        () = container.until(|it| it.ends > ends || it.control.is_none()) => true,
                    };
                    if is_over {
                        break KILLED;
                    }
                    continue;
                }
            };
            if is_wanted == Some(true) {
                let _ = output.write_all(&frame(self.is_raw, stream, bytes)).await;
            }
        };
        self.end(code);
    }

    /// Before the stream closes, since clients then ask for the code at once.
    fn end(&self, code: i32) {
        self.exec.state.send_modify(|state| {
            state.control = None;
            state.ended = Some((code, Instant::now()));
        });
    }
}

pub(crate) async fn resize(front: &Front, id: &str, query: &Query) -> Result<Response> {
    let exec = front.exec(id)?;
    let mut state = exec.state.subscribe();
    // Clients ask as soon as they have the connection, which is before the command runs.
    let _ = state
        .wait_for(|it| !it.is_started || it.control.is_some() || it.ended.is_some())
        .await;
    let control = state.borrow().control.clone();
    let control = control.ok_or_else(|| Error::conflict("the command is not running"))?;
    attach::resize_terminal(&control, query).await
}

pub(crate) fn inspect(front: &Front, id: &str) -> Result<Response> {
    let exec = front.exec(id)?;
    let config = &exec.config;
    let state = exec.state.borrow();
    let mut argv = config.cmd.iter().flatten().cloned();
    let mut body = serde_json::json!(ExecInspectResponse {
        id: Some(id.to_owned()),
        container_id: Some(exec.container.id.clone()),
        running: Some(state.is_started && state.ended.is_none()),
        pid: Some(state.pid.into()),
        open_stdin: Some(config.attach_stdin == Some(true)),
        open_stdout: Some(config.attach_stdout == Some(true)),
        open_stderr: Some(config.attach_stderr == Some(true)),
        process_config: Some(ProcessConfig {
            privileged: Some(false),
            user: config.user.clone(),
            tty: Some(config.tty == Some(true)),
            entrypoint: argv.next(),
            arguments: Some(argv.collect()),
        }),
        ..Default::default()
    });
    // docker-py needs the field even while it is null.
    body["ExitCode"] = state.ended.map(|(code, _)| code).into();
    Ok(json(body))
}
