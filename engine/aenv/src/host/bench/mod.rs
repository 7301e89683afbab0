//! `bench`: times a private server beside the floor, in turns, so that both see the same machine.
//!
//! Every stopwatch runs from the request until a command has succeeded in the last child.

mod bare;
mod report;
mod subject;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;

use self::bare::Bare;
use self::report::Row;
use self::subject::Subject;
use super::require_root;
use crate::interrupt::{self, Interrupts};
use crate::output::note;
use crate::server::Shutdown;
use crate::settings::Settings;

/// A single sandbox is quick to time, so it is timed this many times a round.
const SINGLES_A_ROUND: u32 = 6;
/// Lets the kernel finish tearing down the last sample's namespaces.
const SETTLE: Duration = Duration::from_millis(150);

#[derive(Args)]
pub struct Bench {
    /// How many times to take each fork, after one to warm up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// How many children the fork has
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1000))]
    forks: u32,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        require_root("bench")?;
        // In the home, so that it measures the disk that sandboxes would use.
        std::fs::create_dir_all(&settings.home).context("cannot make the home")?;
        let home = tempfile::Builder::new().prefix("bench-").tempdir_in(&settings.home)?.keep();
        let settings = settings.for_private_server(home.clone());
        let mut interrupts = Interrupts::new()?;
        let outcome = tokio::select! {
            rows = self.measure(&settings) => Ok(rows),
            signal = interrupts.next() => Err(signal),
        };
        Subject::delete_leftovers(&settings).await;
        Shutdown::default().run(&settings).await?;
        std::fs::remove_dir_all(&home).with_context(|| format!("cannot remove {}", home.display()))?;
        match outcome {
            Ok(rows) => report::print(&rows?, self.json).map(|()| ExitCode::SUCCESS),
            Err(signal) => Ok(interrupt::exit_code(signal)),
        }
    }

    async fn measure(&self, settings: &Settings) -> Result<Vec<Row>> {
        let subject = Subject::start(settings).await?;
        // The first start mounts the image, which the floor then shares.
        subject.fork(1).await?;
        let bare = Bare::beside(settings).await?;
        let floor = async |count| bare.restore(count).await;
        let singles = self.rounds * SINGLES_A_ROUND;
        let (fork, restores) = (async || subject.fork(self.forks).await, async || floor(self.forks).await);
        let mut rows = vec![
            compare("start", bare.name(), singles, async || subject.fork(1).await, async || floor(1).await).await?,
            compare("resume", bare.name(), singles, async || subject.resume().await, async || floor(1).await).await?,
            compare(&format!("fork-{}", self.forks), bare.name(), self.rounds, fork, restores).await?,
        ];

        let running = subject.add_pool().await?;
        let command = async || subject.command_and_call(&running).await;
        rows.insert(
            0,
            compare("claim", "a command and a call", singles, async || subject.claim().await, command).await?,
        );
        Ok(rows)
    }
}

async fn compare(
    name: &str,
    baseline: &'static str,
    samples: u32,
    ours: impl AsyncFn() -> Result<Duration>,
    floor: impl AsyncFn() -> Result<Duration>,
) -> Result<Row> {
    note!("Timing {name}");
    let (mut our_times, mut floor_times) = (Vec::new(), Vec::new());
    for sample in 0..=samples {
        tokio::time::sleep(SETTLE).await;
        let our_time = ours().await.with_context(|| format!("timing {name}"))?;
        tokio::time::sleep(SETTLE).await;
        let floor_time = floor().await.with_context(|| format!("timing {baseline}"))?;
        if sample > 0 {
            our_times.push(our_time);
            floor_times.push(floor_time);
        }
    }
    Ok(Row::new(name, our_times, baseline, floor_times))
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(Duration, T)> {
    let started = Instant::now();
    let outcome = work.await?;
    Ok((started.elapsed(), outcome))
}

async fn run_command(sandbox: &aenv_guest::Client) -> Result<()> {
    let output = sandbox.run(&aenv_guest::Command::argv(["/bin/true"])).await?;
    anyhow::ensure!(output.exit.code == 0, "/bin/true exited with {}", output.exit.code);
    Ok(())
}
