//! The gateway role. It reads from the database where a sandbox is and whose a key is, and remembers both for a while.
//! While the database is away, all traffic goes by the scheduler, which knows that from memory.

mod routes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_api::Tls;
use aenv_api::cluster::KEYS_LAST;
use aenv_api::gateway::{CannotTell, Directory, Location, Unanswered};
use aenv_control::KeyInfo;
use aenv_model::Principal;
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use async_trait::async_trait;
use axum::Json;
use axum::body::Body;
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use hyper::body::Body as _;
use parking_lot::Mutex;
use sqlx::any::AnyRow;
use sqlx::{AnyPool, Row};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::routes::Routes;
use crate::database::{self, Session};
use crate::peer::{Peer, PeerConnection, Peers};
use crate::remote::Remote;
use crate::roster::{Petition, Reply};
use crate::trust::Trust;
use crate::{Config, protocol};

const LOCATE: &str = "SELECT sandbox.record, node.name, node.address, node.epoch
    FROM sandboxes AS sandbox JOIN cluster_sandboxes AS place USING (id)
    JOIN cluster_nodes AS node ON node.epoch = place.node_epoch
    WHERE id = $1 AND place.running AND NOT node.lost";
const KEYS: &str = "SELECT record FROM api_keys UNION ALL SELECT admin_key FROM cluster_scheduler WHERE admin_key IS NOT NULL";
const CONNECTIONS: u32 = 8;
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(200);
const PROMPTLY: Duration = Duration::from_secs(2);
/// How long a call waits for a scheduler, beyond the lease of the last.
const TAKEOVER: Duration = Duration::from_secs(15);
const LARGEST_PETITION: usize = 1 << 20;

/// The epoch of the lease, and its holder once that is ready.
type Leader = (i64, Option<Arc<Peer>>);

struct Gateway {
    database: AnyPool,
    trust: Arc<Trust>,
    /// Absent unless nodes may join here.
    joining: Mutex<Option<Arc<Trust>>>,
    lease: Duration,
    has_database: AtomicBool,
    /// Whether the scheduler answered when the database last did not.
    has_scheduler: AtomicBool,
    /// With when they were last asked for. It is locked while they are read.
    keys: tokio::sync::Mutex<Option<(Instant, Vec<KeyInfo>)>>,
    scheduler: watch::Sender<Leader>,
    nodes: Peers,
    routes: Routes,
}

/// Serves until `terminate` completes.
pub async fn serve(
    listener: TcpListener,
    config: Config,
    api: aenv_api::Config,
    terminate: impl Future<Output = ()>,
) -> Result<()> {
    let mut terminate = std::pin::pin!(terminate);
    let greeting = tokio::select! {
        greeting = database::greet(&config) => greeting?,
        () = &mut terminate => return Ok(()),
    };
    let options = aenv_control::catalog_options()
        .max_connections(CONNECTIONS)
        .test_before_acquire(false);
    let gateway = Arc::new(Gateway {
        database: options.connect_lazy(&config.database)?,
        trust: Trust::of_cluster(&greeting.secret)?,
        joining: Mutex::default(),
        lease: config.lease,
        has_database: AtomicBool::new(true),
        has_scheduler: AtomicBool::new(true),
        keys: Default::default(),
        scheduler: watch::Sender::new((0, None)),
        nodes: Peers::default(),
        routes: Routes::default(),
    });
    tokio::spawn(gateway.clone().follow_scheduler(Session::new(&config)));
    tracing::info!("listening at {}", listener.local_addr()?);
    let for_nodes = gateway.clone();
    let tls = Tls::with_roles(api.tls.as_ref(), move |name| {
        for_nodes.joining.lock().as_ref()?.certificate_for(name)
    })?;
    let api = aenv_api::Config {
        tls: Some(tls),
        ..api
    };
    aenv_api::gateway::serve(listener, gateway, api, terminate).await;
    Ok(())
}

impl Gateway {
    async fn follow_scheduler(self: Arc<Self>, mut session: Session) {
        loop {
            let row = session
                .fetch(sqlx::query(
                    "SELECT epoch, address, join_token FROM cluster_scheduler",
                ))
                .await;
            let had_database = self.has_database.swap(row.is_ok(), Ordering::Relaxed);
            if had_database && let Err(error) = &row {
                tracing::warn!("cannot reach the database: {error}");
            }
            if row.is_err() {
                self.has_scheduler
                    .store(self.scheduler_answers().await, Ordering::Relaxed);
            }
            if let Ok(Some(row)) = row
                && let Err(error) = self.take_in(&row)
            {
                tracing::warn!("cannot read the scheduler's lease: {error:#}");
            }
            sleep(RETRY).await;
        }
    }

    fn take_in(&self, row: &AnyRow) -> Result<()> {
        let epoch = row.try_get(0)?;
        let address: Option<String> = row.try_get(1)?;
        self.scheduler.send_if_modified(|known| {
            let has_changed = known.0 != epoch || known.1.is_some() != address.is_some();
            if has_changed {
                *known = (epoch, address.map(|it| Peer::new(it, self.trust.clone())));
            }
            has_changed
        });
        let mut joining = self.joining.lock();
        if let Some(token) = row.try_get::<Option<String>, _>(2)?
            && joining.as_ref().is_none_or(|trust| trust.secret != token)
        {
            *joining = Some(Trust::of_joining(&token)?);
        }
        Ok(())
    }

    async fn petition(&self, body: Body) -> Result<Option<Reply>> {
        let body = axum::body::to_bytes(body, LARGEST_PETITION).await?;
        let petition: Petition = serde_json::from_slice(&body)?;
        let row = self
            .read(petition.statement().fetch_optional(&self.database))
            .await;
        row.context("it cannot reach the database")?
            .map(Reply::read)
            .transpose()
    }

    /// A scheduler that hangs would otherwise keep its streams open, and their clients waiting.
    fn cut_when_replaced(&self, epoch: i64, body: Body) -> Body {
        if body.size_hint().exact().is_some() {
            return body;
        }
        let scheduler = self.scheduler.subscribe();
        let next = move |state: Option<(axum::body::BodyDataStream, watch::Receiver<Leader>)>| async move {
            let (mut chunks, mut scheduler) = state?;
            let replaced = async { _ = scheduler.wait_for(|(current, _)| *current != epoch).await };
            let chunk = tokio::select! {
                biased;
                chunk = chunks.next() => chunk?,
                () = replaced => Err(axum::Error::new("another scheduler has taken over")),
            };
            let state = chunk.is_ok().then_some((chunks, scheduler));
            Some((chunk, state))
        };
        Body::from_stream(stream::unfold(
            Some((body.into_data_stream(), scheduler)),
            next,
        ))
    }

    /// A connection on which the scheduler has just said that it leads, and its epoch. The kernel accepts connections
    /// for one that hangs, and nobody could tell what became of a call that was sent on such a one.
    async fn reach_scheduler(&self) -> Option<(i64, PeerConnection)> {
        let (epoch, peer) = self.scheduler.borrow().clone();
        let greet = async {
            let mut connection = peer?.connect().await.ok()?;
            let probe = Request::get("/health")
                .header(protocol::LEADER_ONLY, "1")
                .body(Body::empty())
                .ok()?;
            connection
                .ask(probe)
                .await
                .ok()?
                .is_success()
                .then_some((epoch, connection))
        };
        self.until_replaced(epoch, greet).await?
    }

    fn has_database(&self) -> bool {
        self.has_database.load(Ordering::Relaxed)
    }

    /// Absent if the query fails, or the database is away or goes away meanwhile.
    async fn read<T>(&self, query: impl Future<Output = sqlx::Result<T>>) -> Option<T> {
        let away = async {
            while self.has_database() {
                sleep(RETRY).await;
            }
        };
        tokio::select! {
            biased;
            () = away => None,
            answer = timeout(QUERY_TIMEOUT, query) => answer.ok()?.ok(),
        }
    }

    /// Absent if another scheduler takes over first.
    async fn until_replaced<T>(&self, epoch: i64, work: impl Future<Output = T>) -> Option<T> {
        let mut scheduler = self.scheduler.subscribe();
        tokio::select! {
            outcome = work => Some(outcome),
            _ = scheduler.wait_for(|(current, _)| *current != epoch) => None,
        }
    }
}

#[async_trait]
impl Directory for Gateway {
    fn is_healthy(&self) -> bool {
        self.has_database() || self.has_scheduler.load(Ordering::Relaxed)
    }

    async fn locate(&self, id: &SandboxId) -> Option<Location> {
        let query = sqlx::query_as(LOCATE)
            .bind(id.as_str())
            .fetch_optional(&self.database);
        let (record, name, address, epoch): (String, String, String, i64) =
            self.read(query).await??;
        let node = Remote {
            name,
            peer: self.nodes.get(&address, &self.trust),
            epoch,
            scheduler: None,
        };
        Some(
            self.routes
                .remember(serde_json::from_str(&record).ok()?, node),
        )
    }

    /// Without the database it could not tell that a key has been revoked.
    fn recall(&self, id: &SandboxId) -> Option<Location> {
        self.routes.recall(id).filter(|_| self.has_database())
    }

    fn forget(&self, id: &SandboxId) {
        self.routes.forget(id);
    }

    fn is_from_node(&self, request: &Request<Body>) -> bool {
        let shown = request.headers().get(protocol::JOIN_TOKEN);
        shown.is_some_and(|shown| {
            self.joining
                .lock()
                .as_ref()
                .is_some_and(|it| it.is_secret(shown))
        })
    }

    async fn answer_node(&self, request: Request<Body>) -> Response<Body> {
        match self.petition(request.into_body()).await {
            Ok(reply) => Json(reply).into_response(),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")).into_response(),
        }
    }

    async fn authenticate(&self, key: &str) -> Result<Option<Principal>, CannotTell> {
        let arrived = Instant::now();
        let is_stale = |(asked, _): &(Instant, _)| *asked + KEYS_LAST < arrived;
        let mut keys = self.keys.lock().await;
        if keys.as_ref().is_none_or(is_stale) {
            let asked = Instant::now();
            let query = sqlx::query_scalar::<_, String>(KEYS).fetch_all(&self.database);
            let records = self.read(query).await.ok_or(CannotTell)?;
            let known = records
                .iter()
                .filter_map(|record| serde_json::from_str(record).ok());
            *keys = Some((asked, known.collect()));
        }
        Ok(KeyInfo::authenticate(
            &keys.as_ref().ok_or(CannotTell)?.1,
            key,
        ))
    }

    async fn scheduler_answers(&self) -> bool {
        let reached = timeout(PROMPTLY, self.reach_scheduler())
            .await
            .ok()
            .flatten();
        reached
            .map(|(_, connection)| connection.give_back())
            .is_some()
    }

    async fn pass(&self, request: Request<Body>) -> Result<Response<Body>, Unanswered> {
        let reach = async {
            loop {
                match self.reach_scheduler().await {
                    Some(reached) => return reached,
                    None => sleep(RETRY).await,
                }
            }
        };
        let absent =
            |_| Unanswered::NotSent("no scheduler answers: start one, or see its log".into());
        let (epoch, connection) = timeout(self.lease + TAKEOVER, reach)
            .await
            .map_err(absent)?;
        let why = match self.until_replaced(epoch, connection.send(request)).await {
            Some(Ok(response)) => {
                return Ok(response.map(|body| self.cut_when_replaced(epoch, body)));
            }
            Some(Err(error)) => error.to_string(),
            None => "another has taken over".into(),
        };
        Err(Unanswered::Cut(format!(
            "the scheduler did not answer ({why}), and may have acted: try again if it has not"
        )))
    }
}
