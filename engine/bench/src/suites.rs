//! What is compared with what.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::bare::Bare;
use crate::peers::{Docker, Files, Gvisor};
use crate::report::Row;
use crate::subject::Subject;
use crate::templates::{
    CHANGE_HEAP, CHANGE_LARGE_FILE, GROUP, SERVICES, Template, WRITE_LARGE_FILE, WRITE_MANY_FILES,
};
use crate::timing::{compare, repeat, run};
use crate::{Server, Setup, note};

/// A single sandbox is quick to time, so it is timed this many times a round.
const SINGLES_A_ROUND: u32 = 6;
const SMALL: Template = Template::SMALL;
const MEDIUM: Template = Template::Server(256);
const LARGE: Template = Template::Server(1024);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// Claims, starts, a resume and a fork, beside bare CRIU or bare Firecracker
    Floor,
    /// Forks of a group of three, beside three times as many sandboxes
    Groups,
    /// Forks, snapshots and pauses with heaps of 256 MiB and 1 GiB
    Heaps,
    /// A fork beside gVisor's restores, and a start beside `docker run`
    Peers,
    /// A fork four times as wide, and a start on a crowded host
    Scale,
    /// A second capture, with and without a GiB of data or 200,000 files from before the first
    Snapshots,
}

#[derive(Args)]
pub struct Options {
    /// What to measure
    #[arg(
        long = "suite",
        value_name = "NAME",
        value_enum,
        value_delimiter = ',',
        default_value = "floor"
    )]
    suites: Vec<Suite>,
    /// How many times to take each fork, after one to warm up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// How many children the fork has
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1000))]
    forks: u32,
    /// How many sandboxes make a crowded host
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(1..=4000))]
    crowd: u32,
    /// The CRIU to run bare, such as a stock one [default: the server's own]
    #[arg(long, value_name = "PATH")]
    bare_criu: Option<PathBuf>,
}

struct Run<'a> {
    setup: &'a Setup<'a>,
    options: &'a Options,
    subject: Subject<'a>,
    singles: u32,
}

/// The server must be the benchmark's own: all of its sandboxes are deleted.
pub async fn measure(
    options: &Options,
    server: &dyn Server,
    setup: &Setup<'_>,
) -> Result<Vec<Row>> {
    let suites = &options.suites;
    let subject = Subject {
        server,
        home: &setup.home,
    };
    let run = Run {
        setup,
        options,
        subject,
        singles: options.rounds * SINGLES_A_ROUND,
    };
    let bare = run.add(SMALL).await?;
    let mut rows = Vec::new();
    for suite in Suite::value_variants()
        .iter()
        .filter(|suite| suites.contains(suite))
    {
        rows.extend(match suite {
            Suite::Floor => run.floor(&bare).await?,
            Suite::Groups => run.groups().await?,
            Suite::Heaps => run.heaps().await?,
            Suite::Peers => run.peers().await?,
            Suite::Scale => run.scale().await?,
            Suite::Snapshots => run.snapshots().await?,
        });
        run.subject.delete_all().await?;
    }
    // Last, since every later start would take from its pool.
    if suites.contains(&Suite::Floor) {
        rows.splice(..0, run.claims().await?);
    }
    Ok(rows)
}

impl Run<'_> {
    async fn add(&self, template: Template) -> Result<Bare> {
        Bare::beside(
            self.setup,
            self.options.bare_criu.as_deref(),
            self.subject.add(template).await?,
        )
        .await
    }

    async fn floor(&self, bare: &Bare) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let singles = self.singles;
        let Options { rounds, forks, .. } = self.options;
        let bare_idle = self.add(Template::Idle).await?;
        let one = (bare.name(), async || bare.restore(1).await);
        let one_idle = (bare.name(), async || bare_idle.restore(1).await);
        let many = (bare.name(), async || bare.restore(*forks).await);
        Ok(vec![
            compare(
                ("start", async || subject.fork(SMALL, 1).await),
                one,
                singles,
            )
            .await?,
            compare(
                ("start-idle", async || subject.fork(Template::Idle, 1).await),
                one_idle,
                singles,
            )
            .await?,
            compare(("resume", async || subject.resume().await), one, singles).await?,
            compare(
                (&format!("fork-{forks}"), async || {
                    subject.fork(SMALL, *forks).await
                }),
                many,
                *rounds,
            )
            .await?,
        ])
    }

    async fn claims(&self) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let Options { rounds, forks, .. } = self.options;
        let running = subject.add_pool(*forks).await?;
        let one = ("a command and a call", async || {
            subject.call_and_commands(&running[..1]).await
        });
        let many = (&*format!("{forks} commands and a call"), async || {
            subject.call_and_commands(&running).await
        });
        Ok(vec![
            compare(
                ("claim", async || subject.claim(1).await),
                one,
                self.singles,
            )
            .await?,
            compare(
                (&format!("claim-{forks}"), async || {
                    subject.claim(*forks).await
                }),
                many,
                *rounds,
            )
            .await?,
        ])
    }

    async fn groups(&self) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let Options { rounds, forks, .. } = self.options;
        let copies = forks.div_ceil(SERVICES);
        subject.add_group().await?;
        let groups = (&*format!("fork-{copies}-groups"), async || {
            subject.fork_group(GROUP, copies).await
        });
        let singles = (&*format!("fork-{}", copies * SERVICES), async || {
            subject.fork(SMALL, copies * SERVICES).await
        });
        let of_snapshots = compare(groups, singles, *rounds).await?;

        let group = subject.start_children(GROUP, 1).await?.remove(0);
        let alone = subject.start_children(&SMALL.name(), SERVICES).await?;
        let live_group = ("live-fork-group", async || {
            subject.fork_group(&group.id, 1).await
        });
        let live_singles = (&*format!("{SERVICES} live forks"), async || {
            subject.fork_each(&alone).await
        });
        let of_running = compare(live_group, live_singles, self.singles).await?;
        Ok(vec![of_snapshots, of_running])
    }

    async fn heaps(&self) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let singles = self.singles;
        let Options { rounds, forks, .. } = self.options;
        let bare_medium = self.add(MEDIUM).await?;
        let bare_large = self.add(LARGE).await?;
        let fork_large = (&*format!("fork-{forks}-1GiB"), async || {
            subject.fork(LARGE, *forks).await
        });
        let fork_medium = (&*format!("fork-{forks}-256MiB"), async || {
            subject.fork(MEDIUM, *forks).await
        });
        let fork_small = (&*format!("fork-{forks}"), async || {
            subject.fork(SMALL, *forks).await
        });
        let start_large = ("start-1GiB", async || subject.fork(LARGE, 1).await);
        let mut rows = vec![
            compare(fork_large, fork_small, *rounds).await?,
            compare(
                fork_medium,
                (bare_medium.name(), async || {
                    bare_medium.restore(*forks).await
                }),
                *rounds,
            )
            .await?,
            compare(
                start_large,
                (bare_large.name(), async || bare_large.restore(1).await),
                *rounds,
            )
            .await?,
        ];

        let large = subject.start_one(LARGE).await?;
        let small = subject.start_one(SMALL).await?;
        run(&large.client, WRITE_LARGE_FILE).await?;
        let changes = &[CHANGE_HEAP, CHANGE_LARGE_FILE];
        let snapshot_large = ("snapshot-1GiB", async || {
            subject.snapshot(&large, changes).await
        });
        let pause_large = ("pause-1GiB", async || subject.pause(&large, changes).await);
        rows.push(
            compare(
                snapshot_large,
                ("snapshot", async || subject.snapshot(&small, changes).await),
                singles,
            )
            .await?,
        );
        if let Bare::Criu(_) = bare_large {
            rows.push(
                compare(
                    snapshot_large,
                    (bare_large.name(), async || bare_large.dump().await),
                    *rounds,
                )
                .await?,
            );
        }
        rows.push(
            compare(
                pause_large,
                ("pause", async || subject.pause(&small, changes).await),
                singles,
            )
            .await?,
        );
        Ok(rows)
    }

    async fn peers(&self) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let Options { rounds, forks, .. } = self.options;
        let files = Files::export(subject, &self.setup.home).await?;
        let start = ("start", async || subject.fork(SMALL, 1).await);
        let fork = (&*format!("fork-{forks}"), async || {
            subject.fork(SMALL, *forks).await
        });
        let mut rows = Vec::new();
        match Docker::import(&files).await {
            Ok(docker) => rows.push(
                compare(
                    start,
                    ("docker run", async || docker.run().await),
                    self.singles,
                )
                .await?,
            ),
            Err(why) => note(&format!("Leaving out Docker: {why:#}")),
        }
        match Gvisor::checkpoint(&files).await {
            Ok(gvisor) => rows.push(
                compare(
                    fork,
                    ("gVisor", async || gvisor.restore(*forks).await),
                    *rounds,
                )
                .await?,
            ),
            Err(why) => note(&format!("Leaving out gVisor: {why:#}")),
        }
        Ok(rows)
    }

    async fn scale(&self) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let singles = self.singles;
        let Options {
            rounds,
            forks,
            crowd,
            ..
        } = self.options;
        let fork = (&*format!("fork-{forks}"), async || {
            subject.fork(SMALL, *forks).await
        });
        let wider = (&*format!("fork-{}", 4 * forks), async || {
            subject.fork(SMALL, 4 * forks).await
        });
        let widths = compare(wider, fork, *rounds).await?;

        note(&format!("Timing a start among {crowd}"));
        let start = async || subject.fork(SMALL, 1).await;
        let mut alone = repeat(&start, singles / 2).await?;
        subject.start_children(&SMALL.name(), *crowd).await?;
        let crowded = repeat(&start, singles).await?;
        subject.delete_all().await?;
        alone.extend(repeat(&start, singles / 2).await?);
        Ok(vec![
            widths,
            Row::new(&format!("start-among-{crowd}"), &crowded, "start", &alone),
        ])
    }

    async fn snapshots(&self) -> Result<Vec<Row>> {
        let subject = &self.subject;
        let sandboxes = subject.start_children(&SMALL.name(), 3).await?;
        let plain = &sandboxes[0];
        let with_data = &sandboxes[1];
        let with_files = &sandboxes[2];
        run(&with_data.client, WRITE_LARGE_FILE).await?;
        run(&with_files.client, WRITE_MANY_FILES).await?;
        let after_data = ("snapshot-after-1GiB", async || {
            subject.snapshot(with_data, &[]).await
        });
        let after_files = ("live-fork-after-200000-files", async || {
            subject.fork_running(with_files).await
        });
        Ok(vec![
            compare(
                after_data,
                ("snapshot", async || subject.snapshot(plain, &[]).await),
                self.singles,
            )
            .await?,
            compare(
                after_files,
                ("live-fork", async || subject.fork_running(plain).await),
                self.singles,
            )
            .await?,
        ])
    }
}
