//! A container's record, and finding it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_guest::{Command, Control, PtySize};
use bollard_stubs::models::{ContainerConfig, HostConfig};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::images::Image;
use crate::ports::Port;
use crate::request::given;
use crate::{Front, log, store};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    /// It has a sandbox only once something has needed its files.
    #[default]
    Created,
    Running,
    /// Its sandbox is paused with its memory.
    Paused,
    /// Its sandbox is paused without.
    Exited,
    /// Clients no longer see it. The record stays until its sandbox is deleted.
    Removed,
}

impl Status {
    pub fn has_process(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Exited => "exited",
            Self::Removed => "removing",
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub name: String,
    pub created_at: DateTime<Utc>,
    pub image: Image,
    /// The image's, with the request's over it.
    pub config: ContainerConfig,
    pub host: HostConfig,
    pub cpus: u32,
    pub memory_mib: u64,
    /// As they were asked for.
    pub ports: Vec<Port>,

    pub sandbox: Option<String>,
    pub status: Status,
    /// In the sandbox.
    pub pid: u32,
    /// As they are bound while it runs.
    pub bound_ports: Vec<Port>,
    /// Where the output of its latest start begins in the log.
    pub log_start: u64,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub exit_code: i32,
    pub error: String,
    pub out_of_memory: bool,
}

impl Record {
    pub fn argv(&self) -> Vec<String> {
        let parts = [&self.config.entrypoint, &self.config.cmd];
        parts.into_iter().flatten().flatten().cloned().collect()
    }

    pub fn has_terminal(&self) -> bool {
        self.config.tty == Some(true)
    }

    /// With the container's user, directory and variables.
    pub fn command(&self, argv: Vec<String>) -> Command {
        let config = &self.config;
        let command = Command::argv(argv)
            .cwd(given(&config.working_dir).unwrap_or("/"))
            .envs(variables(&config.env));
        match given(&config.user) {
            Some(user) => command.user(user),
            None => command,
        }
    }
}

pub(crate) fn variables(env: &Option<Vec<String>>) -> impl Iterator<Item = (&str, &str)> {
    env.iter().flatten().filter_map(|it| it.split_once('='))
}

/// From Docker's `[height, width]`.
pub(crate) fn terminal_size(size: Option<&[usize]>) -> PtySize {
    match size {
        Some(&[rows @ 1..=0xffff, cols @ 1..=0xffff]) => PtySize {
            rows: rows as u32,
            cols: cols as u32,
        },
        _ => PtySize { rows: 24, cols: 80 },
    }
}

/// What waiters watch.
pub(crate) struct State {
    pub record: Record,
    /// How much of the log is written.
    pub log_end: u64,
    /// How many times it has ended, failed to start or been removed, under this front.
    pub ends: u64,
    /// Of the latest of those, which a new start does not hide from a slow waiter.
    pub last_exit_code: i32,
    pub control: Option<Control>,
}

pub(crate) struct Container {
    pub id: String,
    folder: PathBuf,
    pub state: watch::Sender<State>,
    /// One operation at a time. It guards the listeners of its published ports.
    pub operations: Arc<tokio::sync::Mutex<crate::ports::Listeners>>,
}

impl Container {
    pub fn new(front_folder: &Path, id: String, record: Record) -> Self {
        let state = State {
            last_exit_code: record.exit_code,
            record,
            log_end: 0,
            ends: 0,
            control: None,
        };
        Self {
            id,
            folder: front_folder.join("containers"),
            state: watch::Sender::new(state),
            operations: Arc::default(),
        }
    }

    pub fn log_path(&self) -> PathBuf {
        self.folder.join(format!("{}.log", self.id))
    }

    fn record_path(&self) -> PathBuf {
        self.folder.join(format!("{}.json", self.id))
    }

    pub fn record(&self) -> Record {
        self.state.borrow().record.clone()
    }

    pub fn status(&self) -> Status {
        self.state.borrow().record.status
    }

    pub fn sandbox(&self) -> Option<String> {
        self.state.borrow().record.sandbox.clone()
    }

    pub fn save(&self) -> io::Result<()> {
        store::save(&self.record_path(), &self.state.borrow().record)
    }

    /// The change has happened whether or not it can be recorded, and a full disk must not keep a container from going.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            if let Err(error) = store::save(&self.record_path(), &state.record) {
                tracing::warn!(container = self.id, %error, "cannot save a record");
            }
        });
    }

    pub fn erase(&self) {
        let _ = std::fs::remove_file(self.log_path());
        let _ = std::fs::remove_file(self.record_path());
    }

    pub fn gone(&self) -> Error {
        no_container(&self.id)
    }

    pub fn not_running(&self) -> Error {
        Error::conflict(format!("Container {} is not running", self.id))
    }

    pub fn paused(&self) -> Error {
        let id = &self.id;
        Error::conflict(format!("Container {id} is paused, unpause it first"))
    }

    pub async fn until(&self, is_so: impl FnMut(&State) -> bool) {
        // This holds the sender, so the wait cannot fail.
        let _ = self.state.subscribe().wait_for(is_so).await;
    }
}

pub(crate) fn load_all(front_folder: &Path) -> io::Result<HashMap<String, Arc<Container>>> {
    let folder = front_folder.join("containers");
    std::fs::create_dir_all(&folder)?;
    let mut containers = HashMap::new();
    for file in std::fs::read_dir(folder)? {
        let file = file?;
        let name = file.file_name();
        let Some(id) = name.to_str().and_then(|name| name.strip_suffix(".json")) else {
            continue;
        };
        let load = || {
            let container = Container::new(front_folder, id.into(), store::load(&file.path())?);
            let log_end = log::mend(&container.log_path())?;
            container.state.send_modify(|it| it.log_end = log_end);
            io::Result::Ok(container)
        };
        match load() {
            Ok(container) => drop(containers.insert(id.to_owned(), Arc::new(container))),
            Err(error) => tracing::warn!(container = id, %error, "a container is left out"),
        }
    }
    Ok(containers)
}

impl Front {
    pub fn listed(&self) -> Vec<Arc<Container>> {
        let containers = self.containers.lock();
        let all = containers.values();
        all.filter(|it| it.status() != Status::Removed)
            .cloned()
            .collect()
    }

    /// By its id, its name, or the start of its id.
    pub fn container(&self, text: &str) -> Result<Arc<Container>> {
        let by_id = self.containers.lock().get(text).cloned();
        if let Some(container) = by_id.filter(|it| it.status() != Status::Removed) {
            return Ok(container);
        }
        let mut all = self.listed();
        let name = text.trim_start_matches('/');
        if let Some(named) = all.iter().find(|it| it.state.borrow().record.name == name) {
            return Ok(named.clone());
        }
        all.retain(|it| !text.is_empty() && it.id.starts_with(text));
        if all.len() > 1 {
            let message = format!("multiple IDs found with provided prefix: {text}");
            return Err(Error::invalid(message));
        }
        all.pop().ok_or_else(|| no_container(text))
    }
}

fn no_container(text: &str) -> Error {
    Error::not_found(format!("No such container: {text}"))
}
