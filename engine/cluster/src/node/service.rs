//! The node's side of the [protocol](crate::protocol).

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node::Exported;
use aenv_node_api::{
    Answer, Call, Connection, GetSnapshot, Kill, Locks, Publish, Resume, Rollback, SandboxId,
    SnapshotId, Start,
};
use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::Host;
use super::neighbours::{Neighbours, Sources};
use super::reports::Reports;
use super::standing::Standing;
use crate::internal;
use crate::protocol::{self, BlobRead, NodeAt, Order};
use crate::roster::Membership;
use crate::trust::Trust;

const LONGEST_WATCH: Duration = Duration::from_secs(2);
const LARGEST_CALL: usize = 64 << 20;
const NO_LEASE: i64 = 0;

pub struct Service {
    node: Arc<dyn Host>,
    standing: Arc<Standing>,
    reports: Reports,
    neighbours: Option<Arc<Neighbours>>,
    scratch: PathBuf,
    home_id: String,
    trust: Mutex<Option<Arc<Trust>>>,
    epoch: AtomicI64,
    /// The highest that has been seen.
    scheduler_epoch: AtomicI64,
    leaving: AtomicBool,
    loading: Locks,
}

impl Service {
    /// `scratch` is a folder for images on their way in, and for what neighbours may ask for.
    pub fn new(
        node: Arc<dyn Host>,
        standing: Arc<Standing>,
        scratch: PathBuf,
        home_id: String,
    ) -> std::io::Result<Arc<Self>> {
        let _ = std::fs::remove_dir_all(&scratch);
        std::fs::create_dir_all(&scratch)?;
        let neighbours = node
            .bucket()
            .map(|bucket| Neighbours::start(bucket, scratch.clone()));
        Ok(Arc::new(Self {
            reports: Reports::new(node.clone()),
            neighbours: neighbours.transpose()?,
            node,
            standing,
            scratch,
            home_id,
            trust: Mutex::default(),
            epoch: AtomicI64::new(NO_LEASE),
            scheduler_epoch: AtomicI64::new(0),
            leaving: AtomicBool::new(false),
            loading: Locks::default(),
        }))
    }

    pub fn open(&self, membership: &Membership) -> anyhow::Result<()> {
        let trust = Trust::of_cluster(&membership.secret)?;
        if let Some(bucket) = self.node.bucket() {
            bucket.hold_as(protocol::holders_prefix(&trust) + &self.home_id);
        }
        // A home may have been another cluster's, whose epochs mean nothing here.
        let earlier = self.trust.lock().replace(trust.clone());
        if earlier.is_none_or(|earlier| earlier.secret != trust.secret) {
            self.scheduler_epoch.store(0, SeqCst);
        }
        self.hear_of_scheduler(membership.scheduler_epoch);
        self.epoch.store(membership.epoch, SeqCst);
        Ok(())
    }

    /// Absent until the node has first joined.
    pub fn trust(&self) -> Option<Arc<Trust>> {
        self.trust.lock().clone()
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

    pub fn begin_leaving(&self) {
        self.leaving.store(true, SeqCst);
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
        let span = aenv_trace::serve_role("node", &request);
        match self
            .route(epoch, is_scheduler, request)
            .instrument(span)
            .await
        {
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
        let trust = self.trust().ok_or(Denial::NotJoined)?;
        let headers = request.headers_mut();
        if !headers
            .remove(protocol::SECRET)
            .is_some_and(|shown| trust.is_secret(&shown))
        {
            return Err(Denial::Stranger);
        }
        let mut take = |name| Some(headers.remove(name)?.to_str().ok()?.to_owned());
        let epoch = take(protocol::NODE_EPOCH);
        let scheduler = take(protocol::SCHEDULER_EPOCH);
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
            ["blob"] => {
                let BlobRead { wanted, neighbours } = read(request).await?;
                let (cache, sources) = self.sources(neighbours).ok_or_else(unknown)?;
                Ok(cache
                    .read(&wanted, &sources)
                    .await
                    .map_err(internal)?
                    .into_response())
            }
            _ if !is_scheduler => Err(Error::invalid("only the scheduler may ask that of a node")),
            ["volume", volume, _] => self.node.volume_content(volume.parse()?, request).await,
            ["import"] => {
                super::import::import(self.node.clone(), &self.scratch, request.into_body()).await
            }
            ["call"] => {
                let order = read(request).await?;
                tokio::spawn(async move { self.obey(epoch, order).await }.in_current_span())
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
        match order {
            Order::Node {
                call,
                published,
                neighbours,
            } => {
                if let Some((published, snapshot)) = published.zip(snapshot_of(&call)) {
                    self.load(snapshot, published, neighbours).await?;
                }
                json(self.call(epoch, call).await)
            }
            Order::Watch { since } => {
                self.standing.vouch(tokio::time::Instant::now());
                let longest = LONGEST_WATCH.min(self.standing.lease() / 4);
                json(self.reports.next(since, longest).await)
            }
            Order::Transfer(transfer) => json(self.node.transfer(transfer).await),
        }
    }

    async fn call(&self, epoch: i64, call: Call) -> Result<Answer> {
        match &call {
            Call::Start(Start { sandbox, .. })
            | Call::Rollback(Rollback(Start { sandbox, .. }))
            | Call::Resume(Resume { sandbox, .. }) => {
                self.under_lease(epoch, sandbox.clone(), call).await
            }
            _ => self.node.call(call).await,
        }
    }

    async fn load(
        &self,
        snapshot: &SnapshotId,
        published: Exported,
        neighbours: Option<Vec<NodeAt>>,
    ) -> Result<()> {
        let _loading = self.loading.lock(snapshot.as_str()).await;
        if self
            .node
            .call(GetSnapshot(snapshot.clone()).into())
            .await
            .is_ok()
        {
            return Ok(());
        }
        if let Some((cache, sources)) = neighbours.and_then(|nodes| self.sources(nodes)) {
            cache.read_from(&sources, published.parts.iter().chain(&published.layers));
        }
        let span = aenv_trace::step("load", snapshot.as_str());
        self.node
            .load(snapshot.clone(), published)
            .instrument(span)
            .await
    }

    fn sources(&self, nodes: Vec<NodeAt>) -> Option<(&Neighbours, Sources)> {
        let trust = self.trust()?;
        Some((self.neighbours.as_deref()?, Sources { nodes, trust }))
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

fn snapshot_of(call: &Call) -> Option<&SnapshotId> {
    match call {
        Call::Start(Start { snapshot, .. })
        | Call::Rollback(Rollback(Start { snapshot, .. }))
        | Call::Publish(Publish { snapshot, .. }) => Some(snapshot),
        _ => None,
    }
}

fn unknown() -> Error {
    let why = "the node does not know that request: do all roles run the same aenv?";
    Error::new(ErrorKind::Invalid, why)
}

async fn read<T: DeserializeOwned>(request: Request<Body>) -> Result<T> {
    let body = axum::body::to_bytes(request.into_body(), LARGEST_CALL).await;
    serde_json::from_slice(&body.map_err(internal)?).map_err(|_| unknown())
}

/// A connection that breaks ends without TLS's last word, so a response that a capture cut short cannot pass for whole.
async fn tunnel(request: Request<Body>, mut guest: Connection) {
    if let Ok(mut caller) = hyper::upgrade::on(request).await.map(TokioIo::new) {
        let _ = tokio::io::copy_bidirectional(&mut caller, &mut guest).await;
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
