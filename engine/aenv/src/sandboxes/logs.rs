//! `logs`

use std::process::ExitCode;

use aenv_api::native::{Command, Event, SandboxLogs};
use aenv_graph::view::{Build, NameDetail};
use anyhow::Result;
use chrono::SecondsFormat;
use clap::Args;
use reqwest::{Method, StatusCode};

use crate::client::{Api, is_status};
use crate::output::{self, note, out, plain};
use crate::settings::Settings;

#[derive(Args)]
pub struct Logs {
    /// A sandbox, or a name for its last build
    #[arg(value_name = "ID_OR_NAME")]
    id: String,
    /// The service of a group [default: its main one]
    #[arg(short, long, value_name = "NAME")]
    service: Option<String>,
    /// Print them as JSON
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let request = api.request(Method::GET, "/aenv/v1/sandboxes/{}/logs", &[&self.id]);
        let logs = api.json::<SandboxLogs>(request.query(&[("service", &self.service)]));
        match logs.await {
            Ok(logs) if self.json => output::json(&logs)?,
            Ok(logs) => show_sandbox(logs),
            Err(error) if is_status(&error, StatusCode::NOT_FOUND) && self.service.is_none() => {
                let name = api
                    .get::<NameDetail>("/aenv/v1/catalog/{}", &[&self.id])
                    .await;
                match name.map_err(|_| error)? {
                    name if self.json => output::json(&name)?,
                    name => show_name(name),
                }
            }
            Err(error) => return Err(error),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn after_colon(text: Option<&str>) -> String {
    text.map(|text| format!(": {}", plain(text)))
        .unwrap_or_default()
}

fn show_output<'a>(lines: impl Iterator<Item = &'a str>) {
    lines.for_each(|line| out!("  | {}", plain(line)));
}

fn show_sandbox(logs: SandboxLogs) {
    for Event { at, state, cause } in logs.events {
        let at = at.to_rfc3339_opts(SecondsFormat::Millis, true);
        out!("{at}  {state}{}", after_colon(cause.as_deref()));
    }
    for Command {
        pid,
        command,
        millis,
        status,
        cause,
        output,
        ..
    } in logs.commands
    {
        let lasted = millis.map(|millis| format!(" after {}", output::duration(millis)));
        let lasted = lasted.unwrap_or_default();
        out!(
            "\nProcess {pid}, {}{lasted}{}",
            plain(&status),
            after_colon(cause.as_deref())
        );
        command.lines().for_each(|line| out!("  $ {}", plain(line)));
        show_output(output.lines());
    }
    if let Some(note) = logs.note {
        note!("note: {}", plain(&note));
    }
}

fn show_name(NameDetail { view, build, .. }: NameDetail) {
    let state = format!("{:?}", view.state).to_lowercase();
    out!(
        "{}: {state}{}",
        plain(&view.name),
        after_colon(view.note.as_deref())
    );
    if let Some(scores) = view.scores {
        let others = format!("{} failed, {} unscored", scores.failed, scores.unscored);
        out!("{} of {} children ok, {others}", scores.ok, scores.total);
    }
    let Some(Build {
        steps,
        failure,
        first_line,
        lines,
    }) = build
    else {
        return;
    };
    let between = |from: usize, to: usize| {
        let numbered = lines.iter().zip(first_line..);
        let wanted = numbered.filter(move |(_, number)| (from..to).contains(number));
        wanted.map(|(line, _)| line.as_str())
    };
    let start_of = |index: usize| steps.get(index).map_or(usize::MAX, |step| step.line);
    show_output(between(0, start_of(0)));
    for (index, step) in steps.iter().enumerate() {
        let how = match step.millis {
            _ if step.cached => "cached".to_owned(),
            Some(millis) => output::duration(millis),
            None => "running".to_owned(),
        };
        out!("{} ({how})", plain(&step.text));
        show_output(between(step.line, start_of(index + 1)));
    }
    if let Some(failure) = failure {
        let place = failure.place.map(|place| format!("{place}: "));
        out!(
            "\n{}{}",
            plain(&place.unwrap_or_default()),
            plain(&failure.message)
        );
        show_output(failure.output.lines());
    }
}
