//! Control against a node in memory and a real catalog.

mod admission;
mod catalog;
mod fake;
mod names;
mod pools;
mod postgres;
mod races;
mod sandboxes;
mod tenancy;

use std::sync::Arc;
use std::time::Duration;

use aenv_control::*;
use aenv_model::{BackendKind};
use aenv_node_api::{SandboxId, SnapshotId, State};
use aenv_wire::init::Hook;
use tempfile::TempDir;

use crate::fake::FakeNode;

const PROJECT: &str = "team";

struct Rig {
    home: TempDir,
    node: Arc<FakeNode>,
    control: Control,
}

impl Rig {
    async fn new() -> Self {
        Self::on(BackendKind::Container).await
    }

    async fn on(backend: BackendKind) -> Self {
        let (home, node) = (TempDir::new().unwrap(), FakeNode::new(backend));
        Self { control: open(&home, &node).await.unwrap(), home, node }
    }

    /// As after a crash: the old server's tasks end, and it tidies nothing.
    async fn restart(&mut self) {
        self.control.stopping().cancel();
        self.control = open(&self.home, &self.node).await.unwrap();
    }

    fn capture(&self, profile: Profile) -> Held {
        capture(&self.control, &self.node, profile)
    }

    async fn template(&self, name: &str, profile: Profile) -> SnapshotId {
        let held = self.capture(profile);
        self.control.define(PROJECT, vec![template(name, Some(&held))], false).await.unwrap();
        held.target.snapshot
    }

    /// Defines the template `snap` and the pool `pool` of it.
    async fn pool(&self, profile: Profile, warm: u32, max: Option<u32>) -> SnapshotId {
        let held = self.capture(profile);
        let spec = Some(PoolSpec { from: "snap".into(), warm, max });
        let pool = Definition { kind: Kind::Pool, pool: spec, ..template("pool", Some(&held)) };
        self.control.define(PROJECT, vec![template("snap", Some(&held)), pool], false).await.unwrap();
        held.target.snapshot
    }

    fn status(&self) -> PoolStatus {
        self.control.pools(PROJECT).remove(0)
    }

    async fn create(&self, name: &str) -> Sandbox {
        self.create_with(name, Request::default()).await
    }

    async fn create_with(&self, name: &str, request: Request) -> Sandbox {
        self.control.create(PROJECT, name, request).await.unwrap()
    }

    fn state(&self, id: &SandboxId) -> Option<State> {
        self.control.any_sandbox(id).map(|sandbox| sandbox.state)
    }
}

async fn open(home: &TempDir, node: &Arc<FakeNode>) -> Result<Control> {
    let config = Config { home: home.path().into(), require_vm: false, api_key: None, open_ranges: Vec::new() };
    match postgres::catalog_of(home.path()).await {
        Some(database) => Control::open_with(config, node.clone(), database).await,
        None => Control::open(config, node.clone()).await,
    }
}

fn capture(control: &Control, node: &FakeNode, profile: Profile) -> Held {
    let lease = control.new_snapshot();
    node.world.lock().snapshots.insert(lease.id().clone(), Some(profile.machine));
    Held { target: Target { snapshot: lease.id().clone(), profile }, lease }
}

fn template(name: &str, held: Option<&Held>) -> Definition {
    Definition {
        name: name.into(),
        kind: Kind::Template,
        file: Some("envs.aenv.kdl".into()),
        declaration: Some("steps".into()),
        target: held.map(|held| held.target.clone()),
        pool: None,
    }
}

fn with_hook(command: &str) -> Profile {
    Profile { on_fork: vec![Hook { command: command.into(), user: None, timeout_ms: 1000 }], ..Profile::default() }
}

fn pairs(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap_or_else(|_| panic!("never happened: {what}"));
}
