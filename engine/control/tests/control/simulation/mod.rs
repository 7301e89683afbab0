//! Random operations, several at once, against a node that refuses, stalls, loses answers and restarts.
//!
//! A seed fixes the operations and the node's run of mishaps. Which call meets which mishap also depends on timing, so a
//! failure may take a few runs to repeat. `AENV_TEST_SEEDS=100` runs more seeds, and `AENV_TEST_SEED=7` starts from 7.

mod checks;
mod operations;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use futures::future::join_all;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{sleep, timeout};

use self::checks::Bounds;
use self::operations::Operation;
use crate::*;

const SEEDS_AT_ONCE: usize = 8;
/// Of the server, for each seed.
const RUNS: usize = 4;
const STEPS_PER_RUN: usize = 15;
const POOL_MAX: u32 = 3;
const STUCK: Duration = Duration::from_secs(30);

/// One run of the server.
struct Server<'a> {
    control: Control,
    node: &'a FakeNode,
    promises: &'a Mutex<Promises>,
}

#[derive(Default)]
struct Promises {
    handed_out: BTreeSet<SandboxId>,
    /// Those that somebody has asked to end, whatever came of it.
    ended: BTreeSet<SandboxId>,
}

impl Promises {
    fn kept(&self) -> impl Iterator<Item = &SandboxId> {
        self.handed_out.difference(&self.ended)
    }
}

#[test]
fn control_and_a_failing_node_agree_and_nothing_leaks() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let first = setting("AENV_TEST_SEED", 0);
    let seeds: Vec<_> = (first..first + setting("AENV_TEST_SEEDS", SEEDS_AT_ONCE as u64)).collect();
    for batch in seeds.chunks(SEEDS_AT_ONCE) {
        let spawn = |&seed| {
            (
                seed,
                std::thread::Builder::new()
                    .name(format!("seed {seed}"))
                    .spawn(move || simulate(seed)),
            )
        };
        let threads: Vec<_> = batch.iter().map(spawn).collect();
        let failed: Vec<_> = threads
            .into_iter()
            .filter_map(|(seed, thread)| thread.unwrap().join().err().map(|_| seed))
            .collect();
        assert!(
            failed.is_empty(),
            "seeds {failed:?} failed: repeat one with AENV_TEST_SEED={} AENV_TEST_SEEDS=1",
            failed[0]
        );
    }
}

fn simulate(seed: u64) {
    let mut chance = StdRng::seed_from_u64(seed);
    let home = TempDir::new().unwrap();
    let node = FakeNode::new(BackendKind::Container);
    let promises = Mutex::default();
    for run in 0..RUNS {
        // Dropping it ends every task where it stands, as a crash does.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(async {
            let server = Server {
                control: reopen(&home, &node, &mut chance).await,
                node: &node,
                promises: &promises,
            };
            server.settle(&format!("restart {run}")).await;
            if run == 0 {
                server
                    .step(Operation::first_definitions(), &mut chance)
                    .await;
            }
            for _ in 0..STEPS_PER_RUN {
                server
                    .step(Operation::several(&mut chance), &mut chance)
                    .await;
            }
            if run + 1 == RUNS {
                server.remove_everything().await
            } else {
                server.end(&mut chance).await
            }
        });
        drop(runtime);
        // SQLite's thread may still have a statement to run, which a real crash would have ended too.
        std::thread::sleep(Duration::from_millis(50));
        node.restart(chance.random_bool(0.25));
    }
}

fn begin_mishaps(node: &FakeNode, chance: &mut StdRng) {
    node.world.lock().chance = Some(StdRng::seed_from_u64(chance.random()));
}

/// A server whose node fails may refuse to start.
async fn reopen(home: &TempDir, node: &Arc<FakeNode>, chance: &mut StdRng) -> Control {
    begin_mishaps(node, chance);
    for _ in 0..20 {
        match open(home, node).await {
            Ok((control, _)) => return control,
            Err(error) => assert_eq!(error.kind, ErrorKind::Internal, "{error}"),
        }
    }
    panic!("the server does not start");
}

impl Server<'_> {
    async fn step(&self, operations: Vec<Operation>, chance: &mut StdRng) {
        let what = format!("{operations:?}");
        let bounds = Bounds::during(self, &operations);
        begin_mishaps(self.node, chance);
        let perform = async |operation| {
            self.perform(operation).await;
            bounds.check_pools(self, &what);
        };
        let performed = timeout(STUCK, join_all(operations.iter().map(perform))).await;
        performed.unwrap_or_else(|_| panic!("stuck in {what}"));
        self.settle(&what).await;
        bounds.check_peaks(self, &what);
    }

    /// Lets the node behave, and waits until control has made up for what went wrong.
    async fn settle(&self, what: &str) {
        let began = Instant::now();
        self.node.world.lock().chance = None;
        self.node.world.lock().tell();
        while let Err(difference) = self.compare() {
            assert!(began.elapsed() < STUCK, "after {what}: {difference}");
            sleep(Duration::from_millis(2)).await;
        }
        assert_eq!(self.node.world.lock().mistakes, [""; 0], "in {what}");
    }

    /// By a stop, a shutdown, or a crash in the middle of a step.
    async fn end(&self, chance: &mut StdRng) {
        begin_mishaps(self.node, chance);
        let mut operations = Operation::several(chance);
        // A crash between a volume's making and its record leaves an empty folder, which no call lists.
        operations.retain(|operation| !operation.changes_volumes());
        let ending = async {
            sleep(Duration::from_millis(chance.random_range(0..8))).await;
            match chance.random_range(0..4) {
                0 => self.control.sandboxes.stop().await,
                1 => self.shut_down().await,
                _ => {}
            }
        };
        let work = async {
            join_all(operations.iter().map(|operation| self.perform(operation))).await;
            std::future::pending().await
        };
        tokio::select! {
            () = ending => {}
            () = work => {}
        }
    }

    /// It deletes the sandboxes that have died.
    async fn shut_down(&self) {
        self.control.sandboxes.stop().await;
        let dead = self
            .node
            .ids()
            .into_iter()
            .filter(|id| self.node.guest(id).status.state() == State::Stopped);
        self.promises.lock().ended.extend(dead);
        self.control.sandboxes.shut_down().await;
    }

    async fn remove_everything(&self) {
        let Control {
            sandboxes,
            names,
            volumes,
            ..
        } = &self.control;
        let handed_out = std::mem::take(&mut self.promises.lock().handed_out);
        assert!(
            handed_out.len() >= 5,
            "only {} sandboxes were ever handed out",
            handed_out.len()
        );
        for project in projects() {
            sandboxes.kill_matching(&project, |_| true).await.unwrap();
            names
                .remove(
                    &project,
                    names
                        .list(&project)
                        .iter()
                        .map(|entry| entry.name().into())
                        .collect(),
                )
                .await
                .unwrap();
            for volume in volumes.list(&project) {
                volumes.delete(&project, &volume.name).await.unwrap();
            }
        }
        self.settle("removing everything").await;
        collect(&self.control).await.unwrap();
        let world = self.node.world.lock();
        assert_eq!(
            [
                world.guests.len(),
                world.snapshots.len(),
                world.volumes.len()
            ],
            [0; 3],
            "guests, snapshots, volumes"
        );
    }
}

fn projects() -> [Project; 3] {
    [PROJECT.clone(), OTHER.clone(), PROJECT.dev()]
}
