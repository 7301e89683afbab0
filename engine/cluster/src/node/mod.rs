//! The node role: joins the cluster, and runs sandboxes for as long as it cannot have been given up.

mod import;
mod service;
mod standing;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_node::LocalNode;
use aenv_node_api::{Kill, ListSandboxes, MakeRoom, Node, Pause, SandboxId, SandboxStatus};
use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use sqlx::Row;
use sqlx::any::AnyRow;
use tokio::net::TcpListener;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use self::service::Service;
use self::standing::{Membership, Standing};
use crate::database::{self, Greeting, Session};
use crate::lease::Renewal;
use crate::protocol::NodeRecord;
use crate::{Config, lease};

/// Makes a statement on a node's row give what [`membership`] reads.
macro_rules! giving_membership {
    ($statement:literal) => {
        concat!(
            $statement,
            " RETURNING epoch, (SELECT epoch FROM cluster_scheduler), (SELECT coalesce(json_agg(witness), '[]')::text
            FROM (SELECT epoch, address FROM cluster_nodes WHERE NOT lost ORDER BY epoch LIMIT 5) AS witness)"
        )
    };
}

const RENEW: &str = giving_membership!(
    "UPDATE cluster_nodes SET expires_at = now() + $1 * interval '1 second' WHERE epoch = $2 AND NOT lost"
);
/// A process that restarts before its loss is noticed keeps its epoch, and so its sandboxes.
const CARRY_ON: &str = giving_membership!(
    "UPDATE cluster_nodes
    SET address = $3, record = $4, expires_at = now() + $5 * interval '1 second', leaving = false
    WHERE name = $1 AND home = $2 AND NOT lost"
);
const JOIN: &str = giving_membership!(
    "INSERT INTO cluster_nodes AS old
    VALUES ($1, $2, $3, $4, nextval('cluster_epochs'), now() + $5 * interval '1 second')
    ON CONFLICT (name) DO UPDATE SET home = $2, address = $3, record = $4, epoch = excluded.epoch,
        expires_at = excluded.expires_at, lost = false, leaving = false
    WHERE old.lost OR old.home = $2"
);
/// Says whether a scheduler is there to move the sandboxes. It gives no row once that is done.
const LEAVE: &str = "UPDATE cluster_nodes SET leaving = true WHERE epoch = $1 AND NOT lost
    RETURNING (SELECT expires_at > now() FROM cluster_scheduler)";
const RETRY: Duration = Duration::from_millis(250);
const KILLS_AT_ONCE: usize = 64;

pub struct Identity {
    pub name: String,
    pub home: PathBuf,
    /// The `s3://` URL, which all roles must agree on.
    pub object_store: String,
}

struct Role {
    config: Config,
    identity: Identity,
    node: LocalNode,
    service: Arc<Service>,
    standing: Arc<Standing>,
    /// Known once the database has been reached.
    greeting: OnceCell<Greeting>,
}

/// Serves until `terminate` completes and the sandboxes have been moved away or paused.
pub async fn serve(
    listener: TcpListener,
    node: LocalNode,
    config: Config,
    identity: Identity,
    terminate: impl Future<Output = ()>,
) -> Result<()> {
    let standing = Arc::new(Standing::new(&identity.home, config.lease));
    let service = Service::new(
        node.clone(),
        standing.clone(),
        identity.home.join("imports"),
    )?;
    let role = Role {
        config,
        identity,
        node,
        service: service.clone(),
        standing,
        greeting: OnceCell::new(),
    };
    let listening = listener.local_addr()?;
    let life = async {
        tokio::select! {
            outcome = role.belong(listening) => outcome,
            () = async { terminate.await; role.leave().await } => Ok(()),
            never = keep_room(role.node()) => match never {},
        }
    };
    aenv_api::run(
        listener,
        None,
        move |request| service.clone().handle(request),
        life,
    )
    .await
}

impl Role {
    fn node(&self) -> &dyn Node {
        &self.node
    }

    async fn belong(&self, listening: SocketAddr) -> Result<()> {
        let carry_on = async {
            let joined = tokio::select! {
                joined = self.join(listening, CARRY_ON) => joined?,
                never = self.carry_on_from_memory() => match never {},
            };
            match joined {
                Some(membership) => self.renew(membership).await,
                None => Ok(()),
            }
        };
        self.unless_alone(carry_on).await?;
        loop {
            if self.service.is_leaving() {
                self.service.close();
                return std::future::pending().await;
            }
            self.stop_sandboxes().await;
            match self.join(listening, JOIN).await? {
                Some(membership) => self.unless_alone(self.renew(membership)).await?,
                None => {
                    let name = &self.identity.name;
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
            self.service.open(&membership);
        }
        std::future::pending().await
    }

    /// Returns once the lease has been ended.
    async fn renew(&self, Membership { secret, epoch, .. }: Membership) -> Result<()> {
        tracing::info!("joined as node {}, with epoch {epoch}", self.identity.name);
        let standing = self.standing.clone();
        let service = self.service.clone();
        let report = move |renewal| match renewal {
            Renewal::Granted { asked, row } => match membership(&secret, &row) {
                Ok(membership) => {
                    service.hear_of_scheduler(membership.scheduler_epoch);
                    standing.database_answered(asked, membership);
                }
                Err(error) => tracing::warn!("cannot read this node's lease: {error}"),
            },
            Renewal::Unanswered => standing.database_is_silent(),
        };
        lease::hold(&self.config, RENEW, epoch, report).await?;
        if !self.service.is_leaving() {
            tracing::warn!("stopping every sandbox, as the scheduler has given this node up");
        }
        Ok(())
    }

    /// Waits for the database, and opens the node if the statement grants it an epoch.
    async fn join(
        &self,
        listening: SocketAddr,
        statement: &'static str,
    ) -> Result<Option<Membership>> {
        let greeting = self
            .greeting
            .get_or_try_init(|| database::greet(&self.config, listening))
            .await?;
        let Identity {
            name,
            home,
            object_store,
        } = &self.identity;
        let record = NodeRecord {
            info: self.node.info().clone(),
            memory_mib: nix::sys::sysinfo::sysinfo()?.ram_total() >> 20,
            object_store: object_store.clone(),
            platform: Some(self.node.platform().clone()),
        };
        let home = home_id(home)?;
        let record = serde_json::to_string(&record)?;
        let mut session = Session::new(&self.config);
        let seconds = self.config.lease.as_secs_f64();
        loop {
            let query = sqlx::query(statement)
                .bind(name)
                .bind(&home)
                .bind(&greeting.address)
                .bind(&record);
            let asked = Instant::now();
            match session.fetch(query.bind(seconds)).await {
                Ok(None) => return Ok(None),
                Ok(Some(row)) => {
                    let membership = membership(&greeting.secret, &row)?;
                    self.standing.database_answered(asked, membership.clone());
                    self.service.open(&membership);
                    return Ok(Some(membership));
                }
                Err(error) => tracing::warn!("cannot join the cluster: {error}"),
            }
            sleep(self.config.lease / 8).await;
        }
    }

    /// Paused ones go too: the object store has them, and they may be resumed elsewhere.
    async fn stop_sandboxes(&self) {
        self.service.close();
        let kill = |id| async move {
            if let Err(error) = self.node().ask(Kill(id)).await {
                tracing::warn!(%error, "cannot stop a sandbox");
            }
        };
        let sandboxes = self.node().ask(ListSandboxes()).await.unwrap_or_default();
        stream::iter(sandboxes)
            .for_each_concurrent(KILLS_AT_ONCE, |status| kill(status.id))
            .await;
    }

    /// Has the scheduler move the sandboxes. If there is none, they are paused here for this home's next process.
    async fn leave(&self) {
        let Some(epoch) = self.service.begin_leaving() else {
            return self.stop_sandboxes().await;
        };
        let mut session = Session::new(&self.config);
        let mut scheduler_seen = Instant::now();
        while scheduler_seen.elapsed() < self.config.lease / 2 {
            match session.fetch(sqlx::query(LEAVE).bind(epoch)).await {
                Ok(None) => return self.stop_sandboxes().await,
                Ok(Some(row)) if row.try_get(0).unwrap_or(false) => scheduler_seen = Instant::now(),
                _ if !self.service.is_open() => break,
                _ => {}
            }
            sleep(RETRY).await;
        }
        tracing::warn!(
            "no scheduler is there to move this node's sandboxes, so they are paused here"
        );
        self.service.close();
        let sandboxes = self.node().ask(ListSandboxes()).await.unwrap_or_default();
        let running = sandboxes.into_iter().filter(SandboxStatus::is_active);
        stream::iter(running)
            .for_each_concurrent(aenv_node::parallelism(), |it| self.pause_or_kill(it.id))
            .await;
    }

    async fn pause_or_kill(&self, id: SandboxId) {
        for memory in [true, false] {
            let paused = self
                .node()
                .ask(Pause {
                    sandbox: id.clone(),
                    memory,
                })
                .await;
            if paused.is_ok() {
                return;
            }
        }
        let _ = self.node().ask(Kill(id)).await;
    }
}

fn membership(secret: &str, row: &AnyRow) -> Result<Membership> {
    Ok(Membership {
        secret: secret.to_owned(),
        epoch: row.try_get(0)?,
        scheduler_epoch: row.try_get(1)?,
        witnesses: serde_json::from_str(&row.try_get::<String, _>(2)?)?,
    })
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
