//! The node's side of the [protocol](crate::protocol).

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node::{Exported, LocalNode};
use aenv_node_api::{
    Answer, Call, Connection, GetSnapshot, Kill, ListSandboxes, Locks, Node, Publish, Resume,
    Rollback, SandboxId, SandboxStatus, SnapshotId, Start, State, Traffic,
};
use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};

use super::standing::{Membership, Standing};
use crate::internal;
use crate::protocol::{self, Order, Report};

const LONGEST_WATCH: Duration = Duration::from_secs(2);
const LARGEST_CALL: usize = 64 << 20;
const NO_LEASE: i64 = 0;

pub struct Service {
    node: LocalNode,
    standing: Arc<Standing>,
    imports: PathBuf,
    secret: Mutex<Option<String>>,
    epoch: AtomicI64,
    /// The highest that has been seen.
    scheduler_epoch: AtomicI64,
    leaving: AtomicBool,
    changes: watch::Receiver<u64>,
    loading: Locks,
}

impl Service {
    /// `imports` is a folder for images on their way in.
    pub fn new(
        node: LocalNode,
        standing: Arc<Standing>,
        imports: PathBuf,
    ) -> std::io::Result<Arc<Self>> {
        let _ = std::fs::remove_dir_all(&imports);
        std::fs::create_dir_all(&imports)?;
        let (counter, changes) = watch::channel(0);
        tokio::spawn(count_changes(node.clone(), node.changes(), counter));
        Ok(Arc::new(Self {
            node,
            standing,
            imports,
            secret: Mutex::default(),
            epoch: AtomicI64::new(NO_LEASE),
            scheduler_epoch: AtomicI64::new(0),
            leaving: AtomicBool::new(false),
            changes,
            loading: Locks::default(),
        }))
    }

    pub fn open(&self, membership: &Membership) {
        // A home may have been another cluster's, whose epochs mean nothing here.
        let earlier = self.secret.lock().replace(membership.secret.clone());
        if earlier.as_ref() != Some(&membership.secret) {
            self.scheduler_epoch.store(0, SeqCst);
        }
        self.hear_of_scheduler(membership.scheduler_epoch);
        self.epoch.store(membership.epoch, SeqCst);
    }

    pub fn hear_of_scheduler(&self, epoch: i64) {
        self.scheduler_epoch.fetch_max(epoch, SeqCst);
    }

    pub fn close(&self) {
        self.epoch.store(NO_LEASE, SeqCst);
    }

    pub fn is_open(&self) -> bool {
        self.epoch.load(SeqCst) != NO_LEASE
    }

    /// Gives the epoch, if the node has a lease.
    pub fn begin_leaving(&self) -> Option<i64> {
        self.leaving.store(true, SeqCst);
        Some(self.epoch.load(SeqCst)).filter(|epoch| *epoch != NO_LEASE)
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.load(SeqCst)
    }

    pub async fn handle(self: Arc<Self>, mut request: Request<Body>) -> Response {
        if request.uri().path() == "/health" {
            return if self.is_open() {
                StatusCode::NO_CONTENT
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            }
            .into_response();
        }
        let (epoch, is_scheduler) = match self.admit(&mut request) {
            Ok(admitted) => admitted,
            Err(denial) => return denial.into_response(),
        };
        match self.route(epoch, is_scheduler, request).await {
            Ok(mut response) => {
                // A guest must not speak for its node.
                response.headers_mut().remove(protocol::REFUSAL);
                response
            }
            Err(error) => refusal(StatusCode::BAD_REQUEST, error),
        }
    }

    /// Checks a request's credentials and removes them. Gives the node's epoch, and whether the scheduler sent it.
    fn admit(&self, request: &mut Request<Body>) -> Result<(i64, bool), Denial> {
        let mut take = |name| {
            Some(
                request
                    .headers_mut()
                    .remove(name)?
                    .to_str()
                    .ok()?
                    .to_owned(),
            )
        };
        let [secret, epoch, scheduler] = [
            protocol::SECRET,
            protocol::NODE_EPOCH,
            protocol::SCHEDULER_EPOCH,
        ]
        .map(&mut take);
        let own = self.secret.lock().clone().ok_or(Denial::NotJoined)?;
        if !secret.is_some_and(|secret| aenv_control::same_secret(&secret, &own)) {
            return Err(Denial::Stranger);
        }
        let own = self.epoch.load(SeqCst);
        if own == NO_LEASE || epoch != Some(own.to_string()) {
            return Err(Denial::OtherLease);
        }
        let Some(scheduler) = scheduler.map(|epoch| epoch.parse().unwrap_or(-1)) else {
            return Ok((own, false));
        };
        let highest = self.scheduler_epoch.fetch_max(scheduler, SeqCst);
        if scheduler < highest {
            Err(Denial::Replaced)
        } else {
            Ok((own, true))
        }
    }

    async fn route(
        self: Arc<Self>,
        epoch: i64,
        is_scheduler: bool,
        mut request: Request<Body>,
    ) -> Result<Response> {
        let invalid = |why: &str| Error::new(ErrorKind::Invalid, why);
        let unknown =
            || invalid("the node does not know that request: do all roles run the same aenv?");
        let target = request
            .uri()
            .path_and_query()
            .map(ToString::to_string)
            .unwrap_or_default();
        let parts: Vec<_> = target
            .strip_prefix(protocol::PREFIX)
            .ok_or_else(unknown)?
            .splitn(3, '/')
            .collect();
        if let [_, _, rest] = parts[..] {
            *request.uri_mut() = format!("/{rest}").parse().map_err(|_| unknown())?;
        }
        match parts[..] {
            ["envd", sandbox, _] => self.node.envd(sandbox.parse()?, request).await,
            ["dial", sandbox, port] => {
                let port = port.split('?').next().and_then(|port| port.parse().ok());
                let service = request.uri().query().map(str::to_owned);
                let guest = self
                    .node
                    .dial(
                        sandbox.parse()?,
                        service.as_deref(),
                        port.ok_or_else(unknown)?,
                    )
                    .await?;
                tokio::spawn(tunnel(request, guest));
                let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")];
                Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
            }
            ["database"] => Ok(Json(self.standing.has_database()).into_response()),
            _ if !is_scheduler => Err(invalid("only the scheduler may ask that of a node")),
            ["volume", volume, _] => self.node.volume_content(volume.parse()?, request).await,
            ["import"] => {
                super::import::import(self.node.clone(), &self.imports, request.into_body()).await
            }
            ["call"] => {
                let body = axum::body::to_bytes(request.into_body(), LARGEST_CALL)
                    .await
                    .map_err(internal)?;
                let order = serde_json::from_slice(&body).map_err(|_| unknown())?;
                tokio::spawn(async move { self.obey(epoch, order).await })
                    .await
                    .map_err(internal)?
            }
            _ => Err(unknown()),
        }
    }

    async fn obey(&self, epoch: i64, order: Order) -> Result<Response> {
        fn json(answer: Result<impl Serialize>) -> Result<Response> {
            answer.map(|answer| Json(answer).into_response())
        }
        let node = &self.node;
        match order {
            Order::Node { call, published } => json(self.call(epoch, call, published).await),
            Order::Watch { changes } => json(self.watch(changes).await),
            Order::CapturePaused { request, paused } => {
                json(node.capture_paused(request, paused).await)
            }
            Order::Assemble { request, files } => {
                json(node.assemble_exported(request, files).await)
            }
            Order::ExportSnapshot(snapshot) => json(node.export_snapshot(snapshot).await),
            Order::ExportPaused(sandbox) => json(node.export_paused(sandbox).await),
            Order::LayersAmong(keys) => json(Ok(node.layers_among(keys))),
            Order::ImportPaused { sandbox, paused } => {
                let _ = node.call(Kill(sandbox.clone()).into()).await;
                json(node.import_paused(sandbox, paused).await)
            }
        }
    }

    async fn call(&self, epoch: i64, call: Call, published: Option<Exported>) -> Result<Answer> {
        if let Some(published) = published
            && let Call::Start(Start { snapshot, .. })
            | Call::Rollback(Rollback(Start { snapshot, .. }))
            | Call::Publish(Publish { snapshot, .. }) = &call
        {
            self.load(snapshot, published).await?;
        }
        match &call {
            Call::Start(Start { sandbox, .. })
            | Call::Rollback(Rollback(Start { sandbox, .. }))
            | Call::Resume(Resume { sandbox, .. }) => {
                self.under_lease(epoch, sandbox.clone(), call).await
            }
            _ => self.node.call(call).await,
        }
    }

    async fn watch(&self, seen: Option<u64>) -> Result<Report> {
        self.standing.vouch(tokio::time::Instant::now());
        let mut changes = self.changes.clone();
        let longest = LONGEST_WATCH.min(self.standing.lease() / 4);
        let _ = tokio::time::timeout(longest, changes.wait_for(|count| Some(*count) != seen)).await;
        let changes = *changes.borrow();
        Ok(Report {
            changes,
            sandboxes: <dyn Node>::ask(&self.node, ListSandboxes()).await?,
        })
    }

    async fn load(&self, snapshot: &SnapshotId, published: Exported) -> Result<()> {
        let _loading = self.loading.lock(snapshot.as_str()).await;
        match self.node.call(GetSnapshot(snapshot.clone()).into()).await {
            Ok(_) => Ok(()),
            Err(_) => self.node.import_snapshot(snapshot.clone(), published).await,
        }
    }

    /// Gives a sandbox a guest, and takes it away again if the lease has ended meanwhile.
    async fn under_lease(&self, epoch: i64, id: SandboxId, launch: Call) -> Result<Answer> {
        let is_held = || self.epoch.load(SeqCst) == epoch;
        if is_held() {
            let launched = self.node.call(launch).await;
            if is_held() {
                return launched;
            }
            let _ = self.node.call(Kill(id).into()).await;
        }
        Err(internal("the node lost its lease"))
    }
}

/// Counts the changes that a node makes unasked, which the scheduler must hear of at once.
async fn count_changes(
    node: LocalNode,
    mut statuses: mpsc::UnboundedReceiver<SandboxStatus>,
    counter: watch::Sender<u64>,
) {
    let mut evicted = HashSet::new();
    while let Some(status) = statuses.recv().await {
        if status.is_evicted != evicted.contains(&status.id) {
            // It is listed afresh, as a sandbox that is killed gets no last status.
            let sandboxes = <dyn Node>::ask(&node, ListSandboxes())
                .await
                .unwrap_or_default();
            evicted = sandboxes
                .into_iter()
                .filter(|it| it.is_evicted)
                .map(|it| it.id)
                .collect();
        } else if status.state() != State::Stopped {
            continue;
        }
        counter.send_modify(|count| *count += 1);
    }
}

/// A connection that breaks is reset. Were it closed, a response that a capture cut short could pass for a whole one.
async fn tunnel(request: Request<Body>, mut guest: Connection) {
    let Ok(mut caller) = hyper::upgrade::on(request).await.map(TokioIo::new) else {
        return;
    };
    if tokio::io::copy_bidirectional(&mut caller, &mut guest)
        .await
        .is_err()
        && let Ok(caller) = caller.into_inner().downcast::<TokioIo<TcpStream>>()
    {
        let _ = caller.io.inner().set_zero_linger();
    }
}

enum Denial {
    NotJoined,
    Stranger,
    OtherLease,
    Replaced,
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let unavailable = |why| refusal(StatusCode::SERVICE_UNAVAILABLE, internal(why));
        match self {
            Self::NotJoined => unavailable("the node has not joined its cluster yet"),
            Self::Stranger => refusal(
                StatusCode::UNAUTHORIZED,
                internal("this is a node of a cluster: send requests to a gateway"),
            ),
            Self::OtherLease => unavailable("the node no longer holds that lease"),
            Self::Replaced => (
                [(protocol::REPLACED, "1")],
                unavailable("another scheduler has taken over"),
            )
                .into_response(),
        }
    }
}

fn refusal(status: StatusCode, error: Error) -> Response {
    (status, [(protocol::REFUSAL, "1")], Json(error)).into_response()
}
