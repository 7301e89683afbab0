//! Random operations, all at once. The node does all that it is asked.

use std::collections::BTreeSet;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::*;

const SEEDS: u64 = 30;
const DEADLOCK: Duration = Duration::from_secs(120);

/// Runs the operations side by side, each after a random delay.
async fn race<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    seed: u64,
    operation: impl Fn(u32) -> F,
) -> Vec<T> {
    let mut chance = StdRng::seed_from_u64(seed);
    let tasks = (0..40).map(|_| {
        let delay = Duration::from_micros(chance.random_range(0..8000));
        let work = operation(chance.random_range(0..100));
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            work.await
        })
    });
    let outcomes = tokio::time::timeout(DEADLOCK, join_all(tasks.collect::<Vec<_>>())).await;
    let outcomes = outcomes
        .unwrap_or_else(|_| panic!("seed {seed} deadlocked"))
        .into_iter()
        .map(Result::unwrap);
    let allowed = |outcome: Result<T>| {
        outcome
            .inspect_err(|error| {
                assert_ne!(error.kind, ErrorKind::Internal, "seed {seed}: {error}")
            })
            .ok()
    };
    outcomes.filter_map(allowed).collect()
}

fn is_legal(from: State, to: State) -> bool {
    use State::*;
    matches!(
        (from, to),
        (Creating | Snapshotting | Forking | Resuming, Running)
            | (
                Running,
                Pausing | Snapshotting | Forking | Resuming | Stopped
            )
            | (Pausing, Paused)
            | (Paused, Resuming | Stopped)
    )
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn one_sandbox_only_ever_makes_legal_moves() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    for seed in 0..SEEDS {
        let id = rig.create("snap").await.id.clone();
        let operation = |choice: u32| {
            let control = rig.control.clone();
            let id = id.clone();
            async move {
                match choice {
                    0..20 => control.sandboxes.pause(&PROJECT, &id, choice < 15).await,
                    20..45 => control
                        .sandboxes
                        .connect(&PROJECT, &id, Connect::default())
                        .await
                        .map(drop),
                    45..55 => control
                        .sandboxes
                        .snapshot(&PROJECT, &id, None, true)
                        .await
                        .map(drop),
                    55..70 => control
                        .starts
                        .fork_sandbox(&PROJECT, &id, 2, Request::default())
                        .await
                        .map(drop),
                    70..80 => control.sandboxes.rollback(&PROJECT, &id, "snap").await,
                    80..88 => control.sandboxes.set_timeout(&PROJECT, &id, 600).await,
                    88..98 => control.sandboxes.visit(&id).await.map(drop),
                    _ => control.sandboxes.kill(&PROJECT, &id).await,
                }
            }
        };
        race(seed, operation).await;

        assert_eq!(rig.node.world.lock().mistakes, [""; 0], "seed {seed}");
        assert_eq!(rig.node.world.lock().needless_calls, 0, "seed {seed}");
        // The history keeps its first event even when it drops the next ones.
        let events = rig.control.sandboxes.events(&PROJECT, &id).unwrap();
        for pair in events[1..].windows(2) {
            assert!(
                is_legal(pair[0].state, pair[1].state),
                "seed {seed}: {events:#?}"
            );
        }
        let ours: BTreeSet<_> = rig
            .control
            .sandboxes
            .list(&PROJECT)
            .into_iter()
            .map(|it| (it.id.clone(), it.state().to_string()))
            .collect();
        let nodes = rig
            .node
            .ids()
            .into_iter()
            .map(|id| (id.clone(), rig.node.guest(&id).status.state().to_string()));
        assert_eq!(ours, nodes.collect(), "seed {seed}");
        rig.control
            .sandboxes
            .kill_matching(&PROJECT, |_| true)
            .await
            .unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn one_pool_hands_no_sandbox_out_twice_and_never_passes_its_max() {
    const MAX: u32 = 12;
    let rig = Arc::new(Rig::new().await);
    rig.pool(Profile::default(), 3, Some(MAX)).await;
    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        let operation = |choice: u32| {
            let rig = rig.clone();
            async move {
                let control = &rig.control;
                let handed_out = match choice {
                    0..50 => vec![
                        control
                            .starts
                            .create(&PROJECT, "pool", Request::default())
                            .await?
                            .id
                            .clone(),
                    ],
                    50..65 => {
                        let children = control
                            .starts
                            .fork(&PROJECT, "snap", 3, Request::default())
                            .await?;
                        children
                            .into_iter()
                            .map(|child| child.unwrap().id.clone())
                            .collect()
                    }
                    65..85 => control
                        .sandboxes
                        .kill_matching(&PROJECT, |it| it.seed % 2 == 0)
                        .await
                        .map(|_| Vec::new())?,
                    85..95 => control
                        .pools
                        .warm(&PROJECT, "snap", 4, 1)
                        .await
                        .map(|_| Vec::new())?,
                    _ => {
                        rig.pool(Profile::default(), choice - 94, Some(MAX)).await;
                        Vec::new()
                    }
                };
                assert!(rig.status().claimed <= MAX as usize);
                Ok(handed_out)
            }
        };
        for id in race(seed, operation).await.into_iter().flatten() {
            assert!(seen.insert(id), "seed {seed}");
        }
        rig.control
            .sandboxes
            .kill_matching(&PROJECT, |_| true)
            .await
            .unwrap();
    }
    assert!(seen.len() as u64 > SEEDS);
    rig.control
        .names
        .remove(&PROJECT, vec!["pool".into(), "snap".into()])
        .await
        .unwrap();
    eventually("no guest is left", || rig.node.ids().is_empty()).await;
}
