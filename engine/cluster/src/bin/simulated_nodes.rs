//! Many nodes in one process, for measuring a scheduler. Each is the real node role, on a host whose guests cost nothing.
//!
//! `simulated-nodes FOLDER FIRST COUNT GATEWAY`, with `AENV_JOIN_TOKEN` and `AENV_OBJECT_STORE`. They listen on loopback.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::node::{self, Entrance, Host, Transfer};
use aenv_image::Bucket;
use aenv_model::{BackendKind, Error, Platform, Result};
use aenv_node::Exported;
use aenv_node_api::*;
use anyhow::Context;
use async_trait::async_trait;
use axum::body::Body;
use futures::future::try_join_all;
use http::{Request, Response};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

const LEASE: Duration = Duration::from_secs(30);
const MEMORY_MIB: u64 = 128 << 10;
const DISK: DiskSpace = DiskSpace {
    total: 2 << 40,
    free: 1 << 40,
};

struct Simulated {
    info: NodeInfo,
    sandboxes: Mutex<HashMap<SandboxId, SandboxStatus>>,
    listeners: Mutex<Listeners>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, first, count, gateway] = &arguments[..] else {
        anyhow::bail!("usage: simulated-nodes FOLDER FIRST COUNT GATEWAY");
    };
    let variable = |name| std::env::var(name).with_context(|| format!("set {name}"));
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let mut nodes = Vec::new();
    for number in (first.parse::<usize>()?..).take(count.parse()?) {
        let name = format!("simulated-{number}");
        let config = node::Config {
            entrance: Entrance::Gateways {
                addresses: vec![gateway.clone()],
                token: variable("AENV_JOIN_TOKEN")?,
            },
            lease: LEASE,
            advertise: None,
            home: PathBuf::from(folder).join(&name),
            name,
            object_store: variable("AENV_OBJECT_STORE")?,
        };
        std::fs::create_dir_all(&config.home)?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let serving = node::serve(
            listener,
            Arc::new(Simulated::new()),
            config,
            std::future::pending(),
        );
        nodes.push(async { tokio::spawn(serving).await? });
    }
    try_join_all(nodes).await.map(drop)
}

impl Simulated {
    fn new() -> Self {
        let info = NodeInfo {
            backend: BackendKind::Container,
            reason: "it is simulated".into(),
            runtime: "simulated".into(),
            parallelism: 64,
            builder: None,
        };
        Self {
            info,
            sandboxes: Mutex::default(),
            listeners: Mutex::default(),
        }
    }

    fn start(&self, request: Start) -> SandboxStatus {
        let status = SandboxStatus {
            id: request.sandbox,
            version: 1,
            reported_state: State::Running,
            passed: None,
            machine: request.machine,
            has_memory: false,
            is_evicted: false,
            is_lost: false,
            cause: None,
            limits_hit: LimitsHit::default(),
            services: Vec::new(),
        };
        self.sandboxes
            .lock()
            .insert(status.id.clone(), status.clone());
        self.listeners.lock().tell(&status);
        status
    }

    fn status(&self, id: &SandboxId) -> Result<SandboxStatus> {
        let status = self.sandboxes.lock().get(id).cloned();
        status.ok_or_else(|| Error::not_found(format!("there is no sandbox {id}")))
    }
}

fn beyond<T>() -> Result<T> {
    Err(Error::invalid(
        "a simulated node only starts and kills sandboxes",
    ))
}

#[async_trait]
impl Node for Simulated {
    fn info(&self) -> &NodeInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> Result<Answer> {
        Ok(match call {
            Call::Start(request) => Answer::Start(self.start(request)),
            Call::Configure(request) => Answer::Configure(self.status(&request.sandbox)?),
            Call::GetSandbox(GetSandbox(id)) => Answer::GetSandbox(self.status(&id)?),
            Call::Measure(Measure(id)) => Answer::Measure(Measured {
                samples: Vec::new(),
                status: self.status(&id)?,
            }),
            Call::Kill(Kill(id)) => {
                self.sandboxes.lock().remove(&id);
                Answer::Kill(())
            }
            Call::ListSandboxes(_) => {
                Answer::ListSandboxes(self.sandboxes.lock().values().cloned().collect())
            }
            Call::ListSnapshots(_) => Answer::ListSnapshots(Vec::new()),
            Call::DeleteSnapshot(_) => Answer::DeleteSnapshot(()),
            Call::GetDiskSpace(_) => Answer::GetDiskSpace(vec![DISK]),
            Call::MakeRoom(_) => Answer::MakeRoom(()),
            _ => return beyond(),
        })
    }

    fn changes(&self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        self.listeners.lock().add()
    }

    async fn import_image(&self, _: ImportImage, _: Progress) -> Result<ImportedImage> {
        beyond()
    }

    async fn volume_content(&self, _: VolumeId, _: Request<Body>) -> Result<Response<Body>> {
        beyond()
    }
}

#[async_trait]
impl Host for Simulated {
    fn platform(&self) -> Option<Platform> {
        None
    }

    fn memory_mib(&self) -> u64 {
        MEMORY_MIB
    }

    fn shared_volumes(&self) -> Option<String> {
        None
    }

    fn bucket(&self) -> Option<Bucket> {
        None
    }

    async fn load(&self, _: SnapshotId, _: Exported) -> Result<()> {
        Ok(())
    }

    async fn transfer(&self, _: Transfer) -> Result<serde_json::Value> {
        beyond()
    }
}

#[async_trait]
impl Traffic for Simulated {
    async fn envd(&self, _: SandboxId, _: Request<Body>) -> Result<Response<Body>> {
        beyond()
    }

    async fn dial(&self, _: SandboxId, _: Option<&str>, _: u16) -> Result<Connection> {
        beyond()
    }
}

impl Health for Simulated {}
