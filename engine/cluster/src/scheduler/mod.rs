//! The scheduler role: stands by until it holds the lease, and is then control and the API over every node.

mod copies;
mod files;
mod kubernetes;
mod relay;

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::cluster::{Cluster, Drained, NodeRow};
use aenv_control::{ADMIN_KEY_ID, Catalog, Control};
use aenv_graph::Graph;
use aenv_image::Bucket;
use anyhow::{Result, bail};
use async_trait::async_trait;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use sqlx::Row;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::copies::Copies;
use self::files::Files;
use self::kubernetes::Kubernetes;
use crate::database::{self, Session};
use crate::fleet::{self, Drain, Fleet};
use crate::lease::{self, Lease};
use crate::remote::Leadership;
use crate::trust::Trust;
use crate::{Config, protocol};

const IS_FREE: &str = "SELECT expires_at = '-infinity', expires_at < now() FROM cluster_scheduler";
const TAKE: &str = "UPDATE cluster_scheduler
    SET epoch = nextval('cluster_epochs'), expires_at = now() + $1 * interval '1 second', address = NULL,
        join_token = coalesce(nullif($2, ''), join_token)
    WHERE expires_at < now() RETURNING epoch";
const RENEW: &str = "UPDATE cluster_scheduler SET expires_at = now() + $1 * interval '1 second' WHERE epoch = $2 RETURNING 1";
const ANNOUNCE: &str = "UPDATE cluster_scheduler SET address = $2, admin_key = $3 WHERE epoch = $1";
const RELEASE: &str =
    "UPDATE cluster_scheduler SET expires_at = '-infinity', address = NULL WHERE epoch = $1";
const REPLACED: &str = "this scheduler has lost its lease: another has taken over";
const RETRY: Duration = Duration::from_millis(250);
const FLEET_CONNECTIONS: u32 = 4;

pub struct Options {
    /// The `host:port` at which gateways reach it, if that is not where it listens.
    pub advertise: Option<String>,
    /// With which nodes may join by way of a gateway. Absent, the last one stands.
    pub join_token: Option<String>,
    pub control: aenv_control::Config,
    pub api: aenv_api::Config,
    pub bucket: Bucket,
    /// The `s3://` URL, which all roles must agree on.
    pub object_store: String,
    /// On Kubernetes, the label selector of the nodes' pods.
    pub node_pods: Option<String>,
    /// How long the template of an image is kept unused.
    pub image_retention: Duration,
}

struct Scheduler {
    fleet: Fleet,
    files: Files,
}

/// What a scheduler has once the lease is its own.
struct Tenure {
    epoch: i64,
    address: String,
    trust: Arc<Trust>,
}

struct SchedulerLease {
    session: Session,
    epoch: i64,
    length: Duration,
}

impl Lease for SchedulerLease {
    type Grant = ();

    async fn renew(&mut self) -> Result<Option<()>> {
        let renew = sqlx::query(RENEW)
            .bind(self.length.as_secs_f64())
            .bind(self.epoch);
        Ok(self.session.fetch(renew).await?.map(drop))
    }
}

/// What a scheduler has once it has taken over.
struct Leader {
    control: Control,
    graph: Graph,
    catalog: Catalog,
    scheduler: Arc<Scheduler>,
}

/// Serves until `terminate` completes. Losing the lease is an error, after which the process must end.
pub async fn serve(
    listener: TcpListener,
    config: Config,
    options: Options,
    terminate: impl Future<Output = ()>,
) -> Result<()> {
    let kubernetes = options
        .node_pods
        .as_deref()
        .map(Kubernetes::from_pod)
        .transpose()?;
    let listener = listener.into_std()?;
    let terminating = CancellationToken::new();
    let mut terminate = pin!(async {
        terminate.await;
        terminating.cancel();
    });
    let listen = || TcpListener::from_std(listener.try_clone()?);
    let copies = Copies::new(&options.control.home, options.bucket.clone())?;
    let taking = async {
        tokio::select! {
            taken = take_lease(&config, &options, listener.local_addr()?) => taken.map(Some),
            () = &mut terminate => Ok(None),
            never = copies.follow(&config) => match never {},
        }
    };
    let Some(Tenure {
        epoch,
        address,
        trust,
    }) = aenv_api::run(listen()?, None, stand_by, taking).await?
    else {
        return Ok(());
    };
    tracing::info!("taking over, with epoch {epoch}");
    let leadership = Leadership {
        epoch,
        replaced: CancellationToken::new(),
    };

    let lead = async {
        let opening = terminate.as_mut();
        let opening = async {
            tokio::select! {
                opened = take_over(&config, &options, kubernetes, &trust, &leadership) => opened.map(Some),
                () = opening => Ok(None),
            }
        };
        let leader = aenv_api::run(listen()?, None, stand_by, opening).await?;
        let Some(Leader {
            control,
            graph,
            catalog,
            scheduler,
        }) = leader
        else {
            return Ok(());
        };
        // Gateways check keys by their hashes, and the administrator's is not in the catalog.
        let admin_key = serde_json::to_string(
            &control
                .keys
                .list()
                .into_iter()
                .find(|key| key.id == ADMIN_KEY_ID),
        )?;
        sqlx::query(ANNOUNCE)
            .bind(epoch)
            .bind(&address)
            .bind(admin_key)
            .execute(catalog.pool())
            .await?;
        tracing::info!("serving at {address}");
        let trust = trust.clone();
        let api = aenv_api::Config {
            tls: Some(aenv_api::Tls::with_roles(None, move |name| {
                trust.certificate_for(name)
            })?),
            cluster: Some(scheduler),
            ..options.api.clone()
        };
        aenv_api::serve(listen()?, control, graph, api, terminate)
            .await
            .map(drop)
    };
    let own_lease = SchedulerLease {
        session: Session::new(&config),
        epoch,
        length: config.lease,
    };
    let led = tokio::select! {
        led = lead => led,
        _ = lease::hold(own_lease, config.lease, drop) => bail!(REPLACED),
        () = leadership.replaced.cancelled() => bail!(REPLACED),
        // An orderly stop writes to the database. Its successor clears up instead, as after a crash.
        () = async { terminating.cancelled().await; until_database_is_away(&config).await } => return Ok(()),
    };
    // It would expire anyway, and this only spares the next scheduler the wait.
    let _ = Session::new(&config)
        .fetch(sqlx::query(RELEASE).bind(epoch))
        .await;
    led
}

async fn stand_by(request: Request<Body>) -> Response {
    if request.uri().path() == "/health" && !request.headers().contains_key(protocol::LEADER_ONLY) {
        return StatusCode::NO_CONTENT.into_response();
    }
    let body = aenv_api::ErrorBody {
        code: 503,
        message: "this scheduler stands by: send requests to a gateway".into(),
    };
    (StatusCode::SERVICE_UNAVAILABLE, axum::Json(body)).into_response()
}

async fn until_database_is_away(config: &Config) {
    while database::answers(config).await {
        sleep(config.lease / 4).await;
    }
}

async fn take_lease(
    config: &Config,
    options: &Options,
    listening: std::net::SocketAddr,
) -> Result<Tenure> {
    let greeting = database::greet(config).await?;
    let address = crate::address_of(options.advertise.as_deref(), listening, greeting.seen_from)?;
    let trust = Trust::of_cluster(&greeting.secret)?;
    let join_token = options.join_token.as_deref().unwrap_or_default();
    tracing::info!("standing by at {address}");
    let mut session = Session::new(config);
    // A leader cannot renew during an outage, so after one it gets a whole lease to do that.
    let mut last_outage = greeting.had_to_wait.then(Instant::now);
    loop {
        let attempt = async {
            let Some(row) = session.fetch(sqlx::query(IS_FREE)).await? else {
                return Ok(None);
            };
            let is_released: bool = row.try_get(0)?;
            let has_expired: bool = row.try_get(1)?;
            let had_its_time = last_outage.is_none_or(|outage| outage.elapsed() > config.lease);
            match is_released || has_expired && had_its_time {
                true => {
                    session
                        .fetch(
                            sqlx::query(TAKE)
                                .bind(config.lease.as_secs_f64())
                                .bind(join_token),
                        )
                        .await
                }
                false => Ok(None),
            }
        };
        match attempt.await {
            Ok(Some(row)) => {
                let epoch = row.try_get(0)?;
                return Ok(Tenure {
                    epoch,
                    address,
                    trust,
                });
            }
            Ok(None) => sleep(RETRY).await,
            Err(error) => {
                tracing::warn!("cannot ask for the lease: {error}");
                sleep(config.lease / 4).await;
                last_outage = Some(Instant::now());
            }
        }
    }
}

async fn take_over(
    config: &Config,
    options: &Options,
    kubernetes: Option<Kubernetes>,
    trust: &Arc<Trust>,
    leadership: &Leadership,
) -> Result<Leader> {
    let home = &options.control.home;
    let url = relay::start(config, home)?;
    database::fence_out(&url).await?;
    let database = database::fenced(&url, leadership.epoch, FLEET_CONNECTIONS).await?;
    let files = Files::restore(home.clone(), options.bucket.clone(), database.clone()).await?;
    let fleet = Fleet::open(fleet::Config {
        database,
        trust: trust.clone(),
        bucket: options.bucket.clone(),
        leadership: leadership.clone(),
        lease: config.lease,
        object_store: options.object_store.clone(),
        scratch: home.clone(),
    })
    .await?;
    if let Some(kubernetes) = kubernetes {
        kubernetes.follow(fleet.members.clone()).await;
    }
    let catalog = Catalog::in_postgres(database::fenced(&url, leadership.epoch, 1).await?);
    let (control, requests) = Control::open(
        options.control.clone(),
        Arc::new(fleet.clone()),
        catalog.clone(),
    )
    .await?;
    tokio::spawn(Drain::new(&fleet, &control).empty_leaving_nodes());
    let scheduler = Arc::new(Scheduler { fleet, files });
    let graph = Graph::open(
        control.clone(),
        catalog.clone(),
        requests,
        home,
        Some(scheduler.clone()),
        options.image_retention,
    )
    .await?;
    Ok(Leader {
        control,
        graph,
        catalog,
        scheduler,
    })
}

#[async_trait]
impl aenv_graph::Mirror for Scheduler {
    async fn keep(&self, file: &Path) -> aenv_model::Result<()> {
        self.files
            .keep(file)
            .await
            .map_err(|error| aenv_model::Error::internal(format!("{error:#}")))
    }

    async fn collect(&self) -> aenv_model::Result<()> {
        self.files
            .sweep()
            .await
            .map_err(|error| aenv_model::Error::internal(format!("{error:#}")))
    }
}

#[async_trait]
impl Cluster for Scheduler {
    fn nodes(&self) -> Vec<NodeRow> {
        self.fleet.members.rows()
    }

    async fn until_writable(&self) {
        self.fleet.until_writable().await;
    }

    async fn drain(&self, control: &Control, node: &str) -> aenv_model::Result<Drained> {
        Drain::new(&self.fleet, control).drain(node).await
    }

    async fn undrain(&self, node: &str) -> aenv_model::Result<()> {
        self.fleet.members.set_drained(node, false).await
    }
}
