//! The gateway role. It asks the database where a sandbox is for every request, so it has nothing that could go stale.
//! While the database is away, all traffic goes by the scheduler, which knows that from memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_api::gateway::{Directory, Unanswered};
use aenv_control::{KeyInfo, Sandbox};
use aenv_model::Principal;
use aenv_node_api::{Connection, SandboxId, Traffic};
use anyhow::Result;
use async_trait::async_trait;
use axum::body::Body;
use http::{HeaderValue, Request, Response};
use parking_lot::Mutex;
use sqlx::{AnyPool, Row};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::database::{self, Session};
use crate::peer::{Peer, PeerConnection};
use crate::remote::Remote;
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
/// Past this many, the connections kept to all nodes are dropped, as most are to addresses that are no more.
const MOST_PEERS: usize = 4096;

struct Gateway {
    database: AnyPool,
    secret: HeaderValue,
    lease: Duration,
    has_database: AtomicBool,
    /// Whether the scheduler answered when the database last did not.
    has_scheduler: AtomicBool,
    /// As they were last read.
    keys: Mutex<Vec<KeyInfo>>,
    /// The epoch of the lease, and its holder once that is ready.
    scheduler: watch::Sender<(i64, Option<Arc<Peer>>)>,
    nodes: Mutex<HashMap<String, Arc<Peer>>>,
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
        greeting = database::greet(&config, listener.local_addr()?) => greeting?,
        () = &mut terminate => return Ok(()),
    };
    let options = aenv_control::catalog_options()
        .max_connections(CONNECTIONS)
        .test_before_acquire(false);
    let gateway = Arc::new(Gateway {
        database: options.connect_lazy(&config.database)?,
        secret: greeting.secret.try_into()?,
        lease: config.lease,
        has_database: AtomicBool::new(true),
        has_scheduler: AtomicBool::new(true),
        keys: Mutex::default(),
        scheduler: watch::Sender::new((0, None)),
        nodes: Mutex::default(),
    });
    tokio::spawn(gateway.clone().follow_scheduler(Session::new(&config)));
    tracing::info!("listening at {}", listener.local_addr()?);
    aenv_api::gateway::serve(listener, gateway, api, terminate).await;
    Ok(())
}

impl Gateway {
    async fn follow_scheduler(self: Arc<Self>, mut session: Session) {
        loop {
            let row = session
                .fetch(sqlx::query("SELECT epoch, address FROM cluster_scheduler"))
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
                && let Ok(epoch) = row.try_get(0)
                && let Ok(address) = row.try_get::<Option<String>, _>(1)
            {
                self.scheduler.send_if_modified(|known| {
                    let has_changed = known.0 != epoch || known.1.is_some() != address.is_some();
                    if has_changed {
                        *known = (epoch, address.map(Peer::new));
                    }
                    has_changed
                });
            }
            sleep(RETRY).await;
        }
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

    async fn locate(&self, id: &SandboxId) -> Option<(Sandbox, Box<dyn Traffic>)> {
        let query = sqlx::query_as(LOCATE)
            .bind(id.as_str())
            .fetch_optional(&self.database);
        let (record, name, address, epoch): (String, String, String, i64) =
            self.read(query).await??;
        let sandbox = serde_json::from_str(&record).ok()?;
        let mut nodes = self.nodes.lock();
        if nodes.len() > MOST_PEERS {
            nodes.clear();
        }
        let peer = nodes
            .entry(address)
            .or_insert_with_key(|address| Peer::new(address.clone()))
            .clone();
        Some((
            sandbox,
            Box::new(Remote {
                name,
                peer,
                secret: self.secret.clone(),
                epoch,
                scheduler: None,
            }),
        ))
    }

    async fn authenticate(&self, key: &str) -> Option<Principal> {
        while self.has_database() {
            let query = sqlx::query_scalar::<_, String>(KEYS).fetch_all(&self.database);
            let Some(records) = self.read(query).await else {
                sleep(RETRY).await;
                continue;
            };
            let mut known = self.keys.lock();
            *known = records
                .iter()
                .filter_map(|record| serde_json::from_str(record).ok())
                .collect();
            return KeyInfo::authenticate(&known, key);
        }
        // Only a request whose sandbox was located just before the database went away comes here.
        KeyInfo::authenticate(&self.keys.lock(), key)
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
            Some(Ok(response)) => return Ok(response),
            Some(Err(error)) => error.to_string(),
            None => "another has taken over".into(),
        };
        Err(Unanswered::Cut(format!(
            "the scheduler did not answer ({why}), and may have acted: try again if it has not"
        )))
    }
}

#[async_trait]
impl Traffic for Remote {
    async fn envd(
        &self,
        sandbox: SandboxId,
        request: Request<Body>,
    ) -> aenv_model::Result<Response<Body>> {
        Ok(self.relay("envd", sandbox.as_str(), request).await?)
    }

    async fn dial(
        &self,
        sandbox: SandboxId,
        service: Option<&str>,
        port: u16,
    ) -> aenv_model::Result<Connection> {
        Ok(Remote::dial(self, &sandbox, service, port).await?)
    }
}
