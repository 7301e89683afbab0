//! The stopwatch.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use crate::note;
use crate::report::Row;

/// Longer than the server waits before it makes things ahead of time.
const QUIET_SPELL: Duration = Duration::from_millis(300);
/// A host that never is quiet is measured as it is.
const MOST_SPELLS: u32 = 8;
/// In processors.
const QUIET_LOAD: f64 = 0.15;

#[derive(Clone, Copy)]
pub struct Sample {
    /// Until the last child had started.
    pub start: Duration,
    /// From there until a command had succeeded in each.
    pub command: Duration,
}

pub async fn time<C>(
    start: impl Future<Output = Result<Vec<C>>>,
    command: impl AsyncFn(&C) -> Result<()>,
) -> Result<(Sample, Vec<C>)> {
    let began = Instant::now();
    let children = start.await?;
    let start = began.elapsed();
    try_join_all(children.iter().map(|child| command(child))).await?;
    Ok((
        Sample {
            start,
            command: began.elapsed() - start,
        },
        children,
    ))
}

/// For a call after which no command runs.
pub async fn time_call(call: impl Future<Output = Result<()>>) -> Result<Sample> {
    let began = Instant::now();
    call.await.map(|()| Sample {
        start: began.elapsed(),
        command: Duration::ZERO,
    })
}

/// Takes each in turn, after one of each to warm up.
pub async fn compare(
    (name, ours): (&str, impl AsyncFn() -> Result<Sample>),
    (baseline, theirs): (&str, impl AsyncFn() -> Result<Sample>),
    samples: u32,
) -> Result<Row> {
    note(&format!("Timing {name} beside {baseline}"));
    let mut our_samples = Vec::new();
    let mut their_samples = Vec::new();
    for _ in 0..=samples {
        our_samples.extend(
            repeat(&ours, 1)
                .await
                .with_context(|| format!("timing {name}"))?,
        );
        their_samples.extend(
            repeat(&theirs, 1)
                .await
                .with_context(|| format!("timing {baseline}"))?,
        );
    }
    Ok(Row::new(
        name,
        &our_samples[1..],
        baseline,
        &their_samples[1..],
    ))
}

pub async fn repeat(take: &impl AsyncFn() -> Result<Sample>, count: u32) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for _ in 0..count {
        settle().await?;
        samples.push(take().await?);
    }
    Ok(samples)
}

/// Waits out what the last sample left for the server and the kernel to do, so that the next does not pay for it.
pub async fn settle() -> Result<()> {
    for _ in 0..MOST_SPELLS {
        let before = busy_seconds()?;
        tokio::time::sleep(QUIET_SPELL).await;
        if busy_seconds()? - before < QUIET_LOAD * QUIET_SPELL.as_secs_f64() {
            break;
        }
    }
    Ok(())
}

/// Of all processors together, since the boot.
fn busy_seconds() -> Result<f64> {
    let text = std::fs::read_to_string("/proc/stat")?;
    let hundredths = text
        .split_whitespace()
        .skip(1)
        .map_while(|count| count.parse::<f64>().ok());
    // The user's, at either priority, the kernel's, and that of interrupts.
    Ok(hundredths
        .enumerate()
        .filter(|(column, _)| matches!(column, 0..=2 | 5 | 6))
        .map(|(_, it)| it / 100.0)
        .sum())
}

pub async fn run(sandbox: &aenv_guest::Client, argv: &[&str]) -> Result<()> {
    let output = sandbox
        .run(&aenv_guest::Command::argv(argv.iter().copied()))
        .await?;
    ensure!(
        output.exit.success(),
        "{argv:?} ended with {}: {}",
        output.exit,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

pub const COMMAND: &[&str] = &["/bin/true"];
