//! `start` and `fork`

use std::process::ExitCode;

use aenv_api::native::{self, Child};
use aenv_guest::{Command, Event, Process};
use anyhow::Result;
use clap::Args;
use futures::StreamExt;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::spool::Spool;
use super::{AT_ONCE, delete, exec, start_one};
use crate::arguments;
use crate::client::Api;
use crate::interrupt::{self, Interrupts};
use crate::output::{self, note, out};
use crate::settings::Settings;

#[derive(Args)]
struct NewSandbox {
    /// How long it lives, such as 90 or 10m [default: the source's timeout, or else 1h]
    #[arg(long, value_name = "DURATION", value_parser = aenv_dsl::parse_duration)]
    timeout: Option<u64>,
    /// Set a variable for its commands
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = arguments::pair)]
    env: Vec<(String, String)>,
    /// Give it a label
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = arguments::pair)]
    labels: Vec<(String, String)>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl NewSandbox {
    fn request(&self, source: &str) -> native::Fork {
        native::Fork {
            source: source.to_owned(),
            timeout: self.timeout,
            env: self.env.iter().cloned().collect(),
            labels: self.labels.iter().cloned().collect(),
            ..Default::default()
        }
    }
}

#[derive(Args)]
pub struct Start {
    /// A template, a snapshot, a pool, or an image such as python:3.12-slim
    #[arg(default_value = "base")]
    name: String,
    /// Print its id, and open no shell
    #[arg(short, long)]
    detach: bool,
    /// Delete it when the shell ends
    #[arg(long, conflicts_with_all = ["detach", "json"])]
    rm: bool,
    #[command(flatten)]
    sandbox: NewSandbox,
}

impl Start {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let (id, sandbox) = start_one(&api, self.sandbox.request(&self.name)).await?;
        if self.sandbox.json {
            output::json(&serde_json::json!({ "id": id }))?;
            return Ok(ExitCode::SUCCESS);
        }
        if self.detach {
            out!("{id}");
            return Ok(ExitCode::SUCCESS);
        }
        note!("Started {id}.");
        let result = exec::shell(&sandbox, None).await;
        if self.rm {
            delete(&api, &id).await?;
        } else {
            note!(
                "{id} runs until its timeout: `aenv connect {id}` goes back, and `aenv rm {id}` deletes it."
            );
        }
        result
    }
}

#[derive(Args)]
pub struct Fork {
    /// A template, a snapshot, a pool, an image or a sandbox's id
    source: String,
    /// How many children
    #[arg(short = 'n', long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Makes the children's AENV_FORK_SEED the same from run to run
    #[arg(long)]
    seed: Option<u64>,
    /// Give them only the source's files, so that they boot
    #[arg(long)]
    no_memory: bool,
    /// Delete the children after the command
    #[arg(long, requires = "command")]
    rm: bool,
    #[command(flatten)]
    sandbox: NewSandbox,
    /// A command to run in every child
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    index: u32,
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    ran: Option<Ran>,
}

#[derive(Serialize)]
struct Ran {
    exit_code: i32,
    stdout: Spool,
    stderr: Spool,
}

impl Fork {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        // With a command, Ctrl-C waits for the children's ids, since it has to stop and perhaps delete them.
        let cancel = CancellationToken::new();
        if !self.command.is_empty() {
            tokio::spawn(cancel_on_signal(Interrupts::new()?, cancel.clone()));
        }
        let count = Some(self.count);
        let memory = self.no_memory.then_some(false);
        let request = native::Fork {
            count,
            memory,
            seed: self.seed,
            ..self.sandbox.request(&self.source)
        };
        let children: Vec<Child> = api.post("/aenv/v1/fork", &[], &request).await?;

        // All at once, since children may wait for each other. Printing comes last: a closed pipe ends this process.
        let reports = futures::future::join_all(
            children
                .into_iter()
                .map(|it| self.run_in(&api, it, &cancel)),
        )
        .await;
        let mut succeeded = reports
            .iter()
            .all(|it| it.error.is_none() && it.ran.iter().all(|ran| ran.exit_code == 0));
        if self.rm {
            let ids = reports.iter().filter_map(|report| report.id.as_deref());
            let deletions = futures::stream::iter(ids)
                .map(|id| delete(&api, id))
                .buffer_unordered(AT_ONCE);
            for error in deletions
                .collect::<Vec<_>>()
                .await
                .into_iter()
                .filter_map(Result::err)
            {
                output::report(&error);
                succeeded = false;
            }
        }
        if self.sandbox.json {
            output::json(&reports)?;
        } else {
            reports.iter().try_for_each(Report::print)?;
        }
        Ok(if cancel.is_cancelled() {
            interrupt::exit_code(libc::SIGINT)
        } else {
            output::exit_code(succeeded)
        })
    }

    async fn run_in(&self, api: &Api, child: Child, cancel: &CancellationToken) -> Report {
        let mut report = Report {
            index: child.index,
            id: child.id,
            error: child.error,
            ran: None,
        };
        let Some(id) = report.id.as_deref().filter(|_| !self.command.is_empty()) else {
            return report;
        };
        let run = async {
            anyhow::ensure!(!cancel.is_cancelled(), "interrupted");
            let process = api
                .sandbox(id, child.access_token.as_deref())
                .start(&Command::argv(&self.command))
                .await?;
            let control = process.control();
            let Some(ran) = cancel.run_until_cancelled(gather(process)).await else {
                control.signal(libc::SIGKILL).await?;
                anyhow::bail!("interrupted");
            };
            ran
        };
        match run.await {
            Ok(ran) => report.ran = Some(ran),
            Err(error) => report.error = Some(format!("{error:#}")),
        }
        report
    }
}

async fn gather(mut process: Process) -> Result<Ran> {
    let mut stdout = Spool::new();
    let mut stderr = Spool::new();
    loop {
        match process.next().await? {
            Event::Stdout(bytes) => stdout.push(&bytes)?,
            Event::Stderr(bytes) => stderr.push(&bytes)?,
            // The command then ends in an error.
            Event::Cut(_) => {}
            Event::Exit(exit) => {
                return Ok(Ran {
                    exit_code: exit.code,
                    stdout,
                    stderr,
                });
            }
        }
    }
}

/// A second signal ends the process.
async fn cancel_on_signal(mut interrupts: Interrupts, cancel: CancellationToken) {
    interrupts.next().await;
    cancel.cancel();
    std::process::exit(128 + interrupts.next().await)
}

impl Report {
    fn print(&self) -> Result<()> {
        let index = self.index;
        let id = self.id.as_deref().unwrap_or_default();
        match (&self.error, &self.ran) {
            (Some(error), _) => note!(
                "error: child {}: {}",
                format!("{index} {id}").trim_end(),
                output::plain(error)
            ),
            (None, None) => out!("{id}"),
            (None, Some(ran)) => {
                let prefix = format!("[{index}] ");
                ran.stdout.print(&prefix, output::write)?;
                ran.stderr.print(&prefix, output::write_note)?;
                out!("{id} exit {}", ran.exit_code);
            }
        }
        Ok(())
    }
}
