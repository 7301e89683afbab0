//! `apply`: uploads what the server lacks, then follows its events.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use aenv_dsl::Loaded;
use aenv_graph::client::Prepared;
use aenv_graph::wire::{Blobs, Event, Options, Summary};
use anyhow::{Context, Result, bail};
use clap::Args;
use futures::{StreamExt, TryStreamExt};
use reqwest::Method;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::plan::Choices;
use super::progress::Progress;
use super::{FileArgs, connect, locate, prepare};
use crate::client::{Api, Refusal};
use crate::interrupt::{self, Interrupts};
use crate::output::{self, note};
use crate::settings::Settings;

/// The server says that it is alive every few seconds.
const SILENCE: Duration = Duration::from_secs(300);
/// How long an apply tries to carry on in a cluster that has stopped answering.
const TAKEOVER: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(1);
const UPLOADS_AT_ONCE: usize = 8;

#[derive(Args, Clone, Copy, Default)]
pub struct Reporting {
    /// Show only failures and the summary
    #[arg(short, long)]
    pub quiet: bool,
    /// Print how each node ended as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    choices: Choices,
    /// After a failure, carry on with what does not depend on it
    #[arg(long)]
    keep_going: bool,
    /// How many children of all the jobs may work at once
    #[arg(long, value_name = "N")]
    parallel: Option<std::num::NonZeroU32>,
    #[command(flatten)]
    reporting: Reporting,
}

impl Apply {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let (spec, loaded) = self.file.load()?;
        let api = connect(settings, &spec).await?;
        let options = Options {
            keep_going: self.keep_going,
            parallel: self.parallel,
            ..self.choices.into_options()
        };
        let apply = async {
            apply_until_interrupted(
                &api,
                prepare(spec, options).await?,
                Some(&loaded),
                self.reporting,
            )
            .await
        };
        apply.await.map_err(|error| locate(error, &loaded))
    }
}

/// `loaded` lets a failure show its place.
pub async fn apply_until_interrupted(
    api: &Api,
    prepared: Prepared,
    loaded: Option<&Loaded>,
    reporting: Reporting,
) -> Result<ExitCode> {
    let mut interrupts = Interrupts::new()?;
    let mut progress = Progress::new(loaded, reporting.quiet);
    let outcome = tokio::select! {
        summary = apply(api, prepared, &mut progress) => Ok(summary?),
        signal = interrupts.next() => Err(signal),
    };
    let outcomes = progress.finish();
    if reporting.json {
        output::json(&outcomes)?;
    }
    match outcome {
        Ok(summary) => {
            note!("{}", describe(&summary));
            Ok(output::exit_code(summary.succeeded()))
        }
        Err(signal) => {
            note!("Interrupted. Finished steps are kept, and the next apply carries on from them.");
            Ok(interrupt::exit_code(signal))
        }
    }
}

/// Dropping this cancels the apply.
pub(super) async fn apply(
    api: &Api,
    mut prepared: Prepared,
    progress: &mut Progress<'_>,
) -> Result<Summary> {
    prepared.read_secrets(|name| std::env::var(name).ok());
    // Absent until the server has said that another can take over from it.
    let mut heard_at = None;
    loop {
        let outcome = apply_once(api, &mut prepared, progress, &mut heard_at).await;
        let was_cut = match &outcome {
            Ok(summary) => summary.cancelled,
            Err(error) => error.downcast_ref().is_none_or(Refusal::may_pass),
        };
        if !was_cut || heard_at.is_none_or(|heard: Instant| heard.elapsed() > TAKEOVER) {
            return outcome;
        }
        progress.start_again();
        tokio::time::sleep(RETRY).await;
    }
}

async fn apply_once(
    api: &Api,
    prepared: &mut Prepared,
    progress: &mut Progress<'_>,
    heard_at: &mut Option<Instant>,
) -> Result<Summary> {
    upload(api, prepared, progress).await?;
    let request = api
        .stream(Method::POST, "/aenv/v1/apply", &[])
        .json(&prepared.request);
    let silent = || format!("the server said nothing for {} s", SILENCE.as_secs());
    let response = tokio::time::timeout(SILENCE, api.send(request))
        .await
        .with_context(silent)??;
    let mut lines =
        StreamReader::new(response.bytes_stream().map_err(std::io::Error::other)).lines();
    while let Ok(Some(line)) = tokio::time::timeout(SILENCE, lines.next_line())
        .await
        .with_context(silent)?
    {
        match serde_json::from_str(&line)
            .context("the server sent something that is not an event")?
        {
            Event::Done { summary } => return Ok(summary),
            Event::Resumable { reruns } => {
                prepared.request.options.reruns_planned.extend(reruns);
                heard_at.get_or_insert_with(Instant::now);
            }
            event => progress.show(event),
        }
        *heard_at = heard_at.map(|_| Instant::now());
    }
    bail!(
        "lost the connection to the server at {}. Finished steps are kept: apply again to carry on",
        api.url()
    )
}

async fn upload(api: &Api, prepared: &Prepared, progress: &Progress<'_>) -> Result<()> {
    let wanted = prepared.blobs();
    if wanted.digests.is_empty() {
        return Ok(());
    }
    let missing: Blobs = api.post("/aenv/v1/blobs/missing", &[], &wanted).await?;
    let uploads: Vec<_> = missing
        .digests
        .iter()
        .filter_map(|digest| Some((digest, prepared.upload(digest)?)))
        .collect();
    let bar = progress.uploading(
        uploads.len(),
        uploads.iter().map(|(_, upload)| upload.size).sum(),
    );
    let mut sends = Vec::new();
    for (digest, upload) in uploads {
        let bar = bar.clone();
        let project = wanted
            .project
            .as_ref()
            .map(|project| [("project", project)]);
        sends.push(async move {
            let body = upload
                .stream()
                .inspect_ok(move |chunk| bar.inc(chunk.len() as u64));
            let request = api
                .request(Method::PUT, "/aenv/v1/blobs/{}", &[&digest.to_string()])
                .query(&project);
            let sent = api
                .send(request.body(reqwest::Body::wrap_stream(body)))
                .await;
            sent.map(drop)
                .with_context(|| format!("cannot upload {}", upload.path().display()))
        });
    }
    let result = futures::stream::iter(sends)
        .buffer_unordered(UPLOADS_AT_ONCE)
        .try_collect()
        .await;
    bar.finish_and_clear();
    result
}

pub(super) fn describe(summary: &Summary) -> String {
    let Summary {
        created,
        updated,
        kept,
        removed,
        undeclared,
        failed,
        skipped,
        cancelled,
    } = *summary;
    let counts = [
        (failed, "failed"),
        (skipped, "skipped"),
        (created, "created"),
        (updated, "updated"),
        (removed, "removed"),
    ];
    let mut parts: Vec<_> = counts
        .iter()
        .filter(|(n, _)| *n > 0)
        .map(|(n, what)| format!("{n} {what}"))
        .collect();
    let headline = match () {
        _ if cancelled => "Stopped with the server",
        _ if !summary.succeeded() => "Apply failed",
        _ if parts.is_empty() => "No changes",
        _ => "Applied",
    };
    parts.extend((kept > 0 || parts.is_empty()).then(|| format!("{kept} up to date")));
    let mut text = format!("{headline}: {}.", parts.join(", "));
    if undeclared > 0 {
        text += &format!(
            " {undeclared} no longer declared: `--prune` removes them, and volumes with `--delete-volumes`."
        );
    }
    text
}
