//! How a node reaches its row in the database: by a connection of its own, or by way of a gateway.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Body;
use http::Request;
use tokio::time::{sleep, timeout};

use crate::database::{self, Session};
use crate::lease::Lease;
use crate::peer::{self, Peer};
use crate::roster::{Petition, Reply};
use crate::trust::Trust;
use crate::{Config, protocol};

const LARGEST_REPLY: usize = 1 << 20;

/// It has no `Debug`, as it holds secrets.
#[derive(Clone)]
pub enum Entrance {
    /// A `postgres://` URL.
    Database(String),
    /// Each address is a `host:port`, and there is at least one.
    Gateways {
        addresses: Vec<String>,
        token: String,
    },
}

pub struct Petitioner {
    way: Way,
    lease: Duration,
}

enum Way {
    Database(Config, Session),
    /// The first is in use, until it fails.
    Gateways(Vec<Arc<Peer>>),
}

impl Petitioner {
    pub fn new(entrance: &Entrance, lease: Duration) -> Result<Self> {
        let way = match entrance.clone() {
            Entrance::Database(database) => {
                let config = Config { database, lease };
                let session = Session::new(&config);
                Way::Database(config, session)
            }
            Entrance::Gateways { addresses, token } => {
                let trust = Trust::of_joining(&token)?;
                let mut peers =
                    Vec::from_iter(addresses.into_iter().map(|it| Peer::new(it, trust.clone())));
                let first = rand::random_range(0..peers.len());
                peers.rotate_left(first);
                Way::Gateways(peers)
            }
        };
        Ok(Self { way, lease })
    }

    /// Waits until the cluster can be reached, and gives the address from which that was done.
    pub async fn greet(&mut self) -> Result<Option<IpAddr>> {
        let gateways = match &mut self.way {
            Way::Database(config, _) => return Ok(database::greet(config).await?.seen_from),
            Way::Gateways(gateways) => gateways,
        };
        loop {
            match peer::dial(&gateways[0].address).await {
                Ok(stream) => return Ok(Some(stream.local_addr()?.ip())),
                Err(error) => tracing::warn!(
                    "waiting for the gateway at {}: {error}",
                    gateways[0].address
                ),
            }
            gateways.rotate_left(1);
            sleep(self.lease / 16).await;
        }
    }

    pub async fn ask(&mut self, petition: &Petition) -> Result<Option<Reply>> {
        let gateways = match &mut self.way {
            Way::Database(_, session) => {
                return session
                    .fetch(petition.statement())
                    .await?
                    .map(Reply::read)
                    .transpose();
            }
            Way::Gateways(gateways) => gateways,
        };
        let gateway = gateways[0].clone();
        let answer = timeout(self.lease / 4, ask_gateway(&gateway, petition)).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        if answer.is_err() {
            gateways.rotate_left(1);
        }
        answer.with_context(|| format!("the gateway at {}", gateway.address))
    }

    pub fn into_lease(self, epoch: i64) -> NodeLease {
        NodeLease {
            petitioner: self,
            epoch,
        }
    }
}

async fn ask_gateway(gateway: &Arc<Peer>, petition: &Petition) -> Result<Option<Reply>> {
    let request = Request::post("/")
        .header(protocol::JOIN_TOKEN, gateway.trust.secret.clone())
        .body(Body::from(serde_json::to_vec(petition)?))?;
    let connection = gateway.connect().await.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => {
            anyhow!("it does not know this --join-token: give the schedulers the same one, and start one of them")
        }
        _ => error.into(),
    })?;
    let (head, body) = connection.send(request).await?.into_parts();
    let body = axum::body::to_bytes(body, LARGEST_REPLY).await?;
    ensure!(
        head.status.is_success(),
        "{}",
        String::from_utf8_lossy(&body)
    );
    Ok(serde_json::from_slice(&body)?)
}

pub struct NodeLease {
    petitioner: Petitioner,
    epoch: i64,
}

impl Lease for NodeLease {
    type Grant = Reply;

    async fn renew(&mut self) -> Result<Option<Reply>> {
        let petition = Petition::Renew {
            epoch: self.epoch,
            lease_seconds: self.petitioner.lease.as_secs_f64(),
        };
        self.petitioner.ask(&petition).await
    }
}
