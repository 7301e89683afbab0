//! What is compared with what.

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::bare::Bare;
use super::peers::{Docker, Files, Gvisor};
use super::report::Row;
use super::subject::Subject;
use super::timing::{compare, repeat, run};
use crate::output::note;
use crate::settings::Settings;

/// A single sandbox is quick to time, so it is timed this many times a round.
const SINGLES_A_ROUND: u32 = 6;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// A claim, a start, a resume and a fork, beside bare CRIU or bare Firecracker
    Floor,
    /// A fork beside gVisor's restores, and a start beside `docker run`
    Peers,
    /// A fork four times as wide, and a start on a crowded host
    Scale,
    /// A second snapshot, with and without a GiB of files from before the first
    Snapshots,
}

#[derive(Args, Clone, Copy)]
pub struct Size {
    /// How many times to take each fork, after one to warm up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// How many children the fork has
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1000))]
    forks: u32,
    /// How many sandboxes make a crowded host
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(1..=4000))]
    crowd: u32,
}

pub async fn measure(suites: &[Suite], size: Size, settings: &Settings) -> Result<Vec<Row>> {
    let subject = Subject::start(settings).await?;
    // The first start mounts the image, which the floor then shares.
    subject.fork(1).await?;
    let bare = Bare::beside(settings).await?;
    let Size { rounds, forks, crowd } = size;
    let singles = rounds * SINGLES_A_ROUND;
    let (fork_name, wider_name) = (format!("fork-{forks}"), format!("fork-{}", 4 * forks));
    let start = ("start", async || subject.fork(1).await);
    let fork = (fork_name.as_str(), async || subject.fork(forks).await);

    let mut rows = Vec::new();
    if suites.contains(&Suite::Floor) {
        let floor = (bare.name(), async || bare.restore(1).await);
        rows.push(compare(start, floor, singles).await?);
        rows.push(compare(("resume", async || subject.resume().await), floor, singles).await?);
        rows.push(compare(fork, (bare.name(), async || bare.restore(forks).await), rounds).await?);
    }
    if suites.contains(&Suite::Peers) {
        let files = Files::export(&subject, &settings.home).await?;
        match Docker::import(&files).await {
            Ok(docker) => rows.push(compare(start, ("docker run", async || docker.run().await), singles).await?),
            Err(why) => note!("Leaving out Docker: {why:#}"),
        }
        match Gvisor::checkpoint(&files).await {
            Ok(gvisor) => rows.push(compare(fork, ("gVisor", async || gvisor.restore(forks).await), rounds).await?),
            Err(why) => note!("Leaving out gVisor: {why:#}"),
        }
    }
    if suites.contains(&Suite::Scale) {
        rows.push(compare((&wider_name, async || subject.fork(4 * forks).await), fork, rounds).await?);
        note!("Timing a start among {crowd}");
        let mut alone = repeat(&start.1, singles / 2).await?;
        subject.start_children("subject", crowd).await?;
        let crowded = repeat(&start.1, singles).await?;
        subject.delete_all().await?;
        alone.extend(repeat(&start.1, singles / 2).await?);
        rows.push(Row::new(&format!("start-among-{crowd}"), &crowded, "start", &alone));
    }
    if suites.contains(&Suite::Snapshots) {
        let pair = subject.start_children("subject", 2).await?;
        run(&pair[0].client, &["dd", "if=/dev/urandom", "of=/large", "bs=1M", "count=1024"]).await?;
        let large = ("snapshot-after-1GiB", async || subject.snapshot(&pair[0]).await);
        rows.push(compare(large, ("snapshot", async || subject.snapshot(&pair[1]).await), singles).await?);
        subject.delete_all().await?;
    }
    // Last, since every later start would take from its pool.
    if suites.contains(&Suite::Floor) {
        let running = subject.add_pool().await?;
        let command = ("a command and a call", async || subject.call_and_command(&running).await);
        rows.insert(0, compare(("claim", async || subject.claim().await), command, singles).await?);
    }
    Ok(rows)
}
