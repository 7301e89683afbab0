//! Control against a node in memory and a real catalog.

mod admission;
mod catalog;
mod fake;
mod names;
mod pools;
mod postgres;
mod races;
mod sandboxes;
mod simulation;
mod tenancy;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use aenv_control::*;
use aenv_model::{
    BackendKind, ErrorKind, Machine, Mount, Principal, Project, Remedy, Result, Rule,
};
use aenv_node_api::{SandboxId, SnapshotId, State};
use aenv_wire::init::Hook;
use tempfile::TempDir;

use crate::fake::FakeNode;

static PROJECT: LazyLock<Project> = LazyLock::new(|| Project::stored("team"));
static OTHER: LazyLock<Project> = LazyLock::new(|| Project::stored("other"));

struct Rig {
    home: TempDir,
    node: Arc<FakeNode>,
    control: Control,
    builds: Option<BuildRequests>,
}

impl Rig {
    async fn new() -> Self {
        Self::on(BackendKind::Container).await
    }

    async fn on(backend: BackendKind) -> Self {
        let home = TempDir::new().unwrap();
        let node = FakeNode::new(backend);
        let (control, builds) = open(&home, &node).await.unwrap();
        Self {
            home,
            node,
            control,
            builds: Some(builds),
        }
    }

    /// As after a crash: the old server's tasks end, and it tidies nothing.
    async fn restart(&mut self) {
        self.control.stopping().cancel();
        let (control, builds) = open(&self.home, &self.node).await.unwrap();
        self.control = control;
        self.builds = Some(builds);
    }

    fn capture(&self, profile: Profile) -> Held {
        capture(&self.control, &self.node, profile)
    }

    async fn template(&self, name: &str, profile: Profile) -> SnapshotId {
        let held = self.capture(profile);
        self.control
            .pools
            .define(&PROJECT, vec![template(name, Some(&held))], false)
            .await
            .unwrap();
        held.target.snapshot
    }

    /// Defines the template `snap` and the pool `pool` of it.
    async fn pool(&self, profile: Profile, warm: u32, max: Option<u32>) -> SnapshotId {
        let held = self.capture(profile);
        let pool = pool_of("snap", Some(&held), warm, max);
        self.control
            .pools
            .define(&PROJECT, vec![template("snap", Some(&held)), pool], false)
            .await
            .unwrap();
        held.target.snapshot
    }

    fn status(&self) -> PoolStatus {
        self.control.pools.statuses(&PROJECT).remove(0)
    }

    async fn create(&self, name: &str) -> Arc<Sandbox> {
        self.create_with(name, Request::default()).await
    }

    async fn create_with(&self, name: &str, request: Request) -> Arc<Sandbox> {
        self.control
            .starts
            .create(&PROJECT, name, request)
            .await
            .unwrap()
    }

    fn state(&self, id: &SandboxId) -> Option<State> {
        self.control
            .sandboxes
            .find(id)
            .map(|sandbox| sandbox.state())
    }
}

async fn catalog(home: &TempDir) -> Catalog {
    match postgres::catalog_of(home.path()).await {
        Some(pool) => Catalog::in_postgres(pool),
        None => Catalog::in_home(home.path()).await.unwrap(),
    }
}

async fn open(home: &TempDir, node: &Arc<FakeNode>) -> Result<(Control, BuildRequests)> {
    let config = Config {
        home: home.path().into(),
        built_in: vec!["base".into()],
        ..Config::default()
    };
    Control::open(config, node.clone(), catalog(home).await).await
}

fn capture(control: &Control, node: &FakeNode, profile: Profile) -> Held {
    let reference = control.snapshots.new_reference();
    node.world
        .lock()
        .snapshots
        .insert(reference.id().clone(), Some(profile.machine));
    Held {
        target: Target {
            snapshot: reference.id().clone(),
            profile,
        },
        reference,
    }
}

/// What `aenv gc` asks of control.
async fn collect(control: &Control) -> Result<Collected> {
    let before = control.snapshots.list().await?;
    control.names.drop_untagged_versions().await?;
    control
        .snapshots
        .release(
            control
                .snapshots
                .holders(|holder| matches!(holder, Holder::Step { .. })),
        )
        .await?;
    control.snapshots.delete_unheld(before).await
}

fn template(name: &str, held: Option<&Held>) -> (Definition, Option<Target>) {
    let file = Some("envs.aenv.kdl".into());
    let definition = Definition {
        name: name.into(),
        kind: Kind::Template,
        file,
        declaration: Some("steps".into()),
        pool: None,
    };
    (definition, held.map(|held| held.target.clone()))
}

/// It is called `pool`.
fn pool_of(
    from: &str,
    held: Option<&Held>,
    warm: u32,
    max: Option<u32>,
) -> (Definition, Option<Target>) {
    let (definition, target) = template("pool", held);
    (
        Definition {
            kind: Kind::Pool,
            pool: Some(PoolSpec {
                from: from.into(),
                warm,
                max,
            }),
            ..definition
        },
        target,
    )
}

fn with_hook(command: &str) -> Profile {
    Profile {
        on_fork: vec![Hook {
            command: command.into(),
            user: None,
            timeout_ms: 1000,
        }],
        ..Profile::default()
    }
}

fn pairs(pairs: &[(&str, &str)]) -> Labels {
    pairs
        .iter()
        .map(|(key, value)| (key.to_string(), value.to_string()))
        .collect()
}

async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait)
        .await
        .unwrap_or_else(|_| panic!("never happened: {what}"));
}
