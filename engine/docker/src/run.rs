//! A container's sandbox and its main process. Whoever calls a function that takes `Listeners` has the container's lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::native::Fork;
use aenv_guest::{Client, Event, Process};
use aenv_model::ErrorKind;
use chrono::Utc;

use crate::Front;
use crate::container::{Container, Record, Status, terminal_size};
use crate::error::{Error, Result, if_found};
use crate::log::{Log, Stream};
use crate::ports::{self, Listeners};
use crate::request::given;

/// A container has no timeout. The server cuts this to the longest that it has.
const FOR_EVER: u64 = u32::MAX as u64;
/// As after SIGKILL.
pub(crate) const KILLED: i32 = 137;
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct End {
    code: i32,
    error: String,
}

impl Front {
    /// Takes up where the last front stopped.
    pub async fn recover(self: &Arc<Self>) {
        let containers: Vec<_> = self.containers.lock().values().cloned().collect();
        for container in containers {
            let record = container.record();
            match (record.status, &record.sandbox) {
                (Status::Removed, _) => self.delete_later(container, record.exit_code).await,
                (Status::Running | Status::Paused, Some(sandbox)) => {
                    match ports::bind(&record.bound_ports).await {
                        Ok(bound) => {
                            *container.operations.lock().await = ports::serve(self, sandbox, bound)
                        }
                        Err(error) => tracing::warn!(container = container.id, error.message),
                    }
                    let control = self.server.guest(sandbox).rejoin(record.pid, 0).control();
                    container.state.send_modify(|it| it.control = Some(control));
                    tokio::spawn(self.clone().follow(container, sandbox.clone(), None));
                }
                _ => {}
            }
        }
    }

    /// For one that has no process: gives it a running sandbox, with its files.
    pub async fn wake(&self, container: &Container, _: &Listeners) -> Result<String> {
        let record = container.record();
        if let Some(sandbox) = record.sandbox {
            let resumed = if_found(self.server.resume(&sandbox, false).await)?;
            let lost = || Error::conflict(format!("the container's sandbox, {sandbox}, is gone"));
            resumed.ok_or_else(lost)?;
            return Ok(sandbox);
        }
        let request = self.sandbox_request(&container.id, &record);
        let sandbox = match self.server.start(request.clone()).await {
            // A container that its client saw go may still count against the project's limit.
            Err(error) if error.kind == ErrorKind::Exhausted => {
                drop(self.deletions.write().await);
                self.server.start(request).await?
            }
            started => started?,
        };
        container.update(|state| state.record.sandbox = Some(sandbox.clone()));
        Ok(sandbox)
    }

    fn sandbox_request(&self, id: &str, record: &Record) -> Fork {
        let image = &record.image;
        let is_resized = (record.cpus, record.memory_mib) != (image.cpus, image.memory_mib);
        let is_cut_off = record.config.network_disabled == Some(true)
            || record.host.network_mode.as_deref() == Some("none");
        let mut labels = BTreeMap::from_iter(record.config.labels.clone().unwrap_or_default());
        labels.insert("docker.id".into(), id.into());
        labels.insert("docker.name".into(), record.name.clone());
        Fork {
            source: image.source.clone(),
            timeout: Some(FOR_EVER),
            labels,
            cpus: Some(record.cpus),
            memory_mib: Some(record.memory_mib),
            memory: (is_resized && self.server.runs_microvms()).then_some(false),
            internet_access: is_cut_off.then_some(false),
            public_ports: Some(false),
            ..Fork::default()
        }
    }

    /// Ends every process of a container's sandbox, and keeps its files.
    pub async fn put_to_sleep(&self, container: &Container, _: &Listeners) {
        if let Some(sandbox) = container.sandbox()
            && let Err(error) = self.server.pause(&sandbox, false).await
            && !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict)
        {
            tracing::warn!(container = container.id, %error, "its sandbox runs on");
        }
    }

    pub async fn launch(
        self: &Arc<Self>,
        container: &Arc<Container>,
        listeners: &mut Listeners,
    ) -> Result<()> {
        let record = container.record();
        let mut failed_code = 128;
        let launched = async {
            let bound = ports::bind(&record.ports).await?;
            let sandbox = self.wake(container, listeners).await?;
            let guest = self.server.guest(&sandbox);
            let directory = given(&record.config.working_dir);
            if let Some(new) =
                directory.filter(|_| directory != given(&record.image.config.working_dir))
            {
                guest.make_dir(new, Some("0")).await?;
            }
            let mut command = record.command(record.argv());
            if record.has_terminal() {
                command = command.pty(terminal_size(record.host.console_size.as_deref()));
            } else if record.config.open_stdin == Some(true) {
                command = command.stdin();
            }
            match guest.start(&command).await {
                Ok(process) => Ok((sandbox, bound, process)),
                Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::NotFound) => {
                    let user = given(&record.config.user);
                    let (code, why) =
                        diagnose(&guest, &record.argv(), user, directory, error).await;
                    failed_code = code;
                    Err(Error::invalid(why))
                }
                Err(error) => Err(error.into()),
            }
        };
        let (sandbox, bound, process) = match launched.await {
            Ok(launched) => launched,
            Err(error) => {
                let end = End {
                    code: failed_code,
                    error: error.message.clone(),
                };
                self.conclude(container, listeners, end).await;
                return Err(error);
            }
        };
        container.update(|state| {
            state.control = Some(process.control());
            let record = &mut state.record;
            record.status = Status::Running;
            record.pid = process.pid();
            record.bound_ports = bound.iter().map(|(port, _)| *port).collect();
            record.log_start = state.log_end;
            record.started_at = Some(Utc::now());
            record.exit_code = 0;
            record.error.clear();
            record.out_of_memory = false;
        });
        *listeners = ports::serve(self, &sandbox, bound);
        self.follow_later(container.clone(), sandbox, process);
        Ok(())
    }

    fn follow_later(
        self: &Arc<Self>,
        container: Arc<Container>,
        sandbox: String,
        process: Process,
    ) {
        tokio::spawn(self.clone().follow(container, sandbox, Some(process)));
    }

    /// Copies the main process's output to the log, for as long as it runs.
    async fn follow(
        self: Arc<Self>,
        container: Arc<Container>,
        sandbox: String,
        mut process: Option<Process>,
    ) {
        let following = async {
            loop {
                let error = match self.copy_output(&container, &sandbox, process.take()).await {
                    Ok(code) => {
                        return End {
                            code,
                            ..End::default()
                        };
                    }
                    Err(error) => error,
                };
                if let Some(error) = self.why_lost(&container, &sandbox, error).await {
                    return End {
                        code: KILLED,
                        error,
                    };
                }
            }
        };
        let end = tokio::select! {
            end = following => end,
            () = container.until(|state| state.record.status == Status::Removed) => return,
        };
        let concluding = async {
            let mut listeners = container.operations.lock().await;
            if container.status().has_process() {
                self.conclude(&container, &mut listeners, end).await;
            }
        };
        self.operations.track_future(concluding).await;
    }

    async fn copy_output(
        &self,
        container: &Container,
        sandbox: &str,
        process: Option<Process>,
    ) -> aenv_model::Result<i32> {
        let unlogged = |error| aenv_model::Error::internal(format!("cannot keep the log: {error}"));
        let log = Log::open(&container.log_path()).map_err(unlogged)?;
        let mut end = container.state.borrow().log_end;
        let mut process = match process {
            Some(process) => process,
            None => {
                let record = container.record();
                let offset = log
                    .output_between(record.log_start, end)
                    .map_err(unlogged)?;
                self.server.guest(sandbox).rejoin(record.pid, offset)
            }
        };
        loop {
            let appended = match process.next().await? {
                Event::Stdout(bytes) => log.append(end, Stream::Stdout, &bytes),
                Event::Stderr(bytes) => log.append(end, Stream::Stderr, &bytes),
                Event::Cut(length) => log.append(end, Stream::Cut, &length.to_be_bytes()),
                Event::Exit(exit) => return Ok(exit.code),
            };
            end = appended.map_err(unlogged)?;
            container.state.send_modify(|state| state.log_end = end);
        }
    }

    /// After a command's stream has failed. With `None` the command may still run, and it is time to ask again.
    pub async fn why_lost(
        &self,
        container: &Container,
        sandbox: &str,
        error: aenv_model::Error,
    ) -> Option<String> {
        // A pause cuts the stream before it is recorded.
        drop(container.operations.lock().await);
        if container.status() == Status::Paused {
            container
                .until(|it| it.record.status != Status::Paused)
                .await;
            return None;
        }
        match self.server.describe(sandbox).await {
            Err(gone) if gone.kind == ErrorKind::NotFound => return Some(gone.message),
            Ok(row) if row.state == "stopped" => return Some(row.cause.unwrap_or(error.message)),
            Ok(_) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid) => {
                return Some(error.message);
            }
            _ => tracing::debug!(container = container.id, %error, "cannot follow a command"),
        }
        tokio::time::sleep(RETRY).await;
        None
    }

    /// Its process has ended, or did not start.
    async fn conclude(
        self: &Arc<Self>,
        container: &Arc<Container>,
        listeners: &mut Listeners,
        end: End,
    ) {
        listeners.shutdown().await;
        let record = container.record();
        if record.host.auto_remove == Some(true) {
            self.delete_later(container.clone(), end.code).await;
            return;
        }
        let row = match &record.sandbox {
            Some(sandbox) if end.code == KILLED => self.server.describe(sandbox).await.ok(),
            _ => None,
        };
        self.put_to_sleep(container, listeners).await;
        container.update(|state| {
            state.ends += 1;
            state.last_exit_code = end.code;
            state.control = None;
            let record = &mut state.record;
            if record.status.has_process() {
                record.status = Status::Exited;
                record.finished_at = Some(Utc::now());
            }
            record.pid = 0;
            record.bound_ports.clear();
            record.exit_code = end.code;
            record.error = end.error;
            record.out_of_memory =
                row.is_some_and(|row| row.limits_hit.iter().any(|it| it == "memory"));
        });
    }

    /// The record goes last, so that the next front finishes what this one could not.
    async fn delete(&self, container: &Container) -> Result<()> {
        if let Some(sandbox) = container.sandbox() {
            if_found(self.server.delete(&sandbox).await)?;
        }
        self.forget(container);
        Ok(())
    }

    pub fn forget(&self, container: &Container) {
        container.erase();
        self.containers.lock().remove(&container.id);
        self.forget_execs_of(container);
    }

    /// Its client need not wait for the sandbox to go.
    async fn delete_later(self: &Arc<Self>, container: Arc<Container>, exit_code: i32) {
        let front = self.clone();
        let deleting = (
            self.deletions.clone().read_owned().await,
            self.operations.token(),
        );
        mark_removed(&container, exit_code);
        let delete = async move {
            let mut deleted = front.delete(&container).await;
            drop(deleting);
            while deleted.is_err() {
                tokio::time::sleep(RETRY * 5).await;
                deleted = front.delete(&container).await;
            }
        };
        tokio::spawn(delete);
    }
}

pub(crate) fn mark_removed(container: &Container, exit_code: i32) {
    container.update(|state| {
        state.ends += 1;
        state.last_exit_code = exit_code;
        state.control = None;
        state.record.status = Status::Removed;
    });
}

/// Why a command did not start, as an exit code and in the words from which Docker's command line makes its own.
pub(crate) async fn diagnose(
    guest: &Client,
    argv: &[String],
    user: Option<&str>,
    directory: Option<&str>,
    error: aenv_model::Error,
) -> (i32, String) {
    let directory = directory.unwrap_or("/");
    let program = argv.first().map_or("", String::as_str);
    if guest.stat(directory, user).await.is_err() {
        return (128, error.message);
    }
    let path = std::path::Path::new(directory).join(program);
    let (code, why) = if !program.contains('/') {
        (127, "executable file not found in $PATH")
    } else if guest.stat(&path.to_string_lossy(), None).await.is_err() {
        (127, "no such file or directory")
    } else {
        (126, "permission denied, or not a program")
    };
    (code, format!("exec: {program:?}: {why} ({error})"))
}
