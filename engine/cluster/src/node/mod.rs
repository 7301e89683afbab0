//! The node role: joins the cluster, and runs sandboxes for as long as it cannot have been given up.

mod entrance;
mod host;
mod import;
mod leaving;
mod neighbours;
mod reports;
mod service;
mod standing;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_api::Tls;
use aenv_node_api::{Kill, ListSandboxes, MakeRoom, Node, SandboxStatus, State};
use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, oneshot};
use tokio::time::{Instant, sleep, timeout};

pub use self::entrance::Entrance;
use self::entrance::Petitioner;
pub use self::host::Host;
use self::service::Service;
use self::standing::Standing;
use crate::lease::{self, Renewal};
use crate::protocol::NodeRecord;
pub use crate::protocol::Transfer;
use crate::roster::{Listing, Petition, Reply};

const KILLS_AT_ONCE: usize = 64;

pub struct Config {
    pub entrance: Entrance,
    /// How long it may be silent before it is given up.
    pub lease: Duration,
    /// The `host:port` at which the other roles reach it, if that is not where it listens.
    pub advertise: Option<String>,
    pub name: String,
    pub home: PathBuf,
    /// The `s3://` URL, which all roles must agree on.
    pub object_store: String,
}

struct Role {
    config: Config,
    home_id: String,
    node: Arc<dyn Host>,
    service: Arc<Service>,
    standing: Arc<Standing>,
    /// Known once the cluster has been reached.
    address: OnceCell<String>,
}

/// Serves until `terminate` completes and the sandboxes have been moved away or paused.
pub async fn serve(
    listener: TcpListener,
    node: Arc<dyn Host>,
    config: Config,
    terminate: impl Future<Output = ()>,
) -> Result<()> {
    let home_id = home_id(&config.home)?;
    let standing = Arc::new(Standing::new(&config.home, config.lease));
    let scratch = config.home.join("imports");
    let service = Service::new(node.clone(), standing.clone(), scratch, home_id.clone())?;
    let role = Role {
        config,
        home_id,
        node,
        service: service.clone(),
        standing,
        address: OnceCell::new(),
    };
    let trusted = service.clone();
    let tls = Tls::with_roles(None, move |name| trusted.trust()?.certificate_for(name))?;
    let listening = listener.local_addr()?;
    let life = async {
        tokio::select! {
            outcome = role.belong(listening) => outcome,
            left = async { terminate.await; role.leave().await } => left,
            never = keep_room(role.node()) => match never {},
        }
    };
    aenv_api::run(
        listener,
        Some(&tls),
        move |request| service.clone().handle(request),
        life,
    )
    .await
}

impl Role {
    fn node(&self) -> &dyn Node {
        &*self.node
    }

    fn petitioner(&self) -> Result<Petitioner> {
        Petitioner::new(&self.config.entrance, self.config.lease)
    }

    async fn belong(&self, listening: SocketAddr) -> Result<()> {
        let carry_on = async {
            let joined = tokio::select! {
                joined = self.join(listening, Petition::CarryOn) => joined?,
                never = self.carry_on_from_memory() => match never {},
            };
            match joined {
                Some(epoch) => self.renew(epoch).await,
                None => Ok(()),
            }
        };
        self.unless_alone(carry_on).await?;
        loop {
            if self.service.is_leaving() {
                self.service.close();
                return std::future::pending().await;
            }
            // Its pauses count for as long as it has not been given up.
            self.stop_sandboxes(is_not_paused).await;
            let mut joined = self.join(listening, Petition::CarryOn).await?;
            if joined.is_none() {
                self.stop_sandboxes(|_| true).await;
                joined = self.join(listening, Petition::Join).await?;
            }
            match joined {
                Some(epoch) => self.unless_alone(self.renew(epoch)).await?,
                None => {
                    let name = &self.config.name;
                    tracing::warn!(
                        "another host holds the name {name}: waiting for it to be lost; see --node-name"
                    );
                    sleep(self.config.lease / 4).await;
                }
            }
        }
    }

    async fn unless_alone(&self, tenure: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            ended = tenure => ended,
            () = self.standing.until_alone() => {
                if self.service.is_open() {
                    tracing::warn!("stopping every sandbox, as this node is cut off from the rest of its cluster");
                }
                Ok(())
            }
        }
    }

    /// If the database is slow to answer a new process, serves under the last one's lease meanwhile.
    async fn carry_on_from_memory(&self) -> std::convert::Infallible {
        sleep(self.config.lease / 4).await;
        if let Some(membership) = self.standing.membership() {
            tracing::info!(
                "carrying on with epoch {} until the database answers",
                membership.epoch
            );
            if let Err(error) = self.service.open(&membership) {
                tracing::warn!("cannot carry on: {error:#}");
            }
        }
        std::future::pending().await
    }

    /// Returns once the lease has been ended.
    async fn renew(&self, epoch: i64) -> Result<()> {
        tracing::info!("joined as node {}, with epoch {epoch}", self.config.name);
        let standing = self.standing.clone();
        let service = self.service.clone();
        let report = move |renewal: Renewal<Reply>| match renewal {
            Renewal::Granted { asked, grant } => {
                service.hear_of_scheduler(grant.membership.scheduler_epoch);
                standing.database_answered(asked, grant.membership);
            }
            Renewal::Unanswered => standing.database_is_silent(),
        };
        lease::hold(
            self.petitioner()?.into_lease(epoch),
            self.config.lease,
            report,
        )
        .await?;
        if !self.service.is_leaving() {
            tracing::warn!("stopping every sandbox, as the scheduler has given this node up");
        }
        Ok(())
    }

    /// Waits for the database, and opens the node if the petition is granted. Gives its epoch then.
    async fn join(
        &self,
        listening: SocketAddr,
        petition: fn(Listing) -> Petition,
    ) -> Result<Option<i64>> {
        let mut petitioner = self.petitioner()?;
        let greet = async {
            let own = petitioner.greet().await?;
            crate::address_of(self.config.advertise.as_deref(), listening, own)
        };
        let address = self.address.get_or_try_init(|| greet).await?.clone();
        let record = NodeRecord {
            info: self.node.info().clone(),
            memory_mib: self.node.memory_mib(),
            object_store: self.config.object_store.clone(),
            platform: self.node.platform(),
            shared_volumes: self.node.shared_volumes(),
            bucket_refusal: self.bucket_refusal().await,
        };
        let petition = petition(Listing {
            name: self.config.name.clone(),
            home: self.home_id.clone(),
            address,
            record: serde_json::to_string(&record)?,
            lease_seconds: self.config.lease.as_secs_f64(),
        });
        loop {
            let asked = Instant::now();
            match petitioner.ask(&petition).await {
                Ok(None) => return Ok(None),
                Ok(Some(Reply { membership, .. })) => {
                    self.standing.database_answered(asked, membership.clone());
                    self.service.open(&membership)?;
                    return Ok(Some(membership.epoch));
                }
                Err(error) => tracing::warn!("cannot join the cluster: {error:#}"),
            }
            sleep(self.config.lease / 16).await;
        }
    }

    /// An outage is none: it passes, and is the same for every node.
    async fn bucket_refusal(&self) -> Option<String> {
        let bucket = self.node.bucket()?;
        let (sender, answer) = oneshot::channel();
        std::thread::spawn(move || sender.send(bucket.check()));
        let error = timeout(self.config.lease / 4, answer)
            .await
            .ok()?
            .ok()?
            .err()?;
        let refusal = (error.kind() == ErrorKind::PermissionDenied).then(|| error.to_string())?;
        tracing::error!("this node gets no sandboxes: {refusal}");
        Some(refusal)
    }

    async fn sandboxes(&self) -> Vec<SandboxStatus> {
        self.node().ask(ListSandboxes()).await.unwrap_or_default()
    }

    async fn stop_sandboxes(&self, which: fn(&SandboxStatus) -> bool) {
        self.service.close();
        let kill = |id| async move {
            if let Err(error) = self.node().ask(Kill(id)).await {
                tracing::warn!(%error, "cannot stop a sandbox");
            }
        };
        let mut sandboxes = self.sandboxes().await;
        sandboxes.retain(which);
        stream::iter(sandboxes)
            .for_each_concurrent(KILLS_AT_ONCE, |status| kill(status.id))
            .await;
    }
}

fn is_not_paused(status: &SandboxStatus) -> bool {
    status.is_active() || status.state() != State::Paused
}

async fn keep_room(node: &dyn Node) -> std::convert::Infallible {
    loop {
        sleep(Duration::from_secs(5)).await;
        if let Err(error) = node.ask(MakeRoom()).await {
            tracing::warn!(%error, "cannot make room on the disk");
        }
    }
}

fn home_id(home: &Path) -> Result<String> {
    let path = home.join("node-id");
    if std::fs::metadata(&path).is_ok_and(|file| file.len() > 0) {
        return std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()));
    }
    let id = hex::encode(rand::random::<[u8; 16]>());
    std::fs::write(&path, &id).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(id)
}
