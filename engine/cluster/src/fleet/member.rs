//! One node during one lease, and the ways to ask it for something.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use aenv_node::Exported;
use aenv_node_api::{Request, SandboxId};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Config;
use crate::internal;
use crate::peer::Peer;
use crate::placement::NodeIndex;
use crate::protocol::{NodeAt, NodeRecord, Order};
use crate::remote::{Failure, Remote};

const RETRY: Duration = Duration::from_millis(250);

pub struct Member {
    pub name: String,
    pub index: NodeIndex,
    pub epoch: i64,
    pub record: NodeRecord,
    /// A node that restarts may come back at another address.
    remote: Mutex<Remote>,
    pub lost: CancellationToken,
    patience: Duration,
    pub starts: Semaphore,
    /// Those whose records name it, in any state.
    pub sandboxes: Mutex<HashSet<SandboxId>>,
    /// Whether those records were found to agree with its list, and neither has changed since.
    pub is_in_step: AtomicBool,
}

impl Member {
    pub fn new(
        config: &Config,
        name: &str,
        address: &str,
        index: NodeIndex,
        epoch: i64,
        record: NodeRecord,
    ) -> Self {
        let remote = Remote {
            name: name.into(),
            peer: Peer::new(address.into(), config.trust.clone()),
            epoch,
            scheduler: Some(config.leadership.clone()),
        };
        Self {
            name: name.into(),
            index,
            epoch,
            starts: Semaphore::new(record.info.parallelism.max(1)),
            record,
            remote: Mutex::new(remote),
            lost: CancellationToken::new(),
            patience: config.patience(),
            sandboxes: Mutex::default(),
            is_in_step: AtomicBool::new(false),
        }
    }

    pub fn set_address(&self, address: String) {
        let mut remote = self.remote.lock();
        if remote.peer.address != address {
            remote.peer = Peer::new(address, remote.peer.trust.clone());
        }
    }

    pub fn remote(&self) -> Remote {
        self.remote.lock().clone()
    }

    pub async fn until_lost<T>(
        &self,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let lost = || {
            Err(Failure::Lost(internal(format!(
                "node {} was lost",
                self.name
            ))))
        };
        self.lost
            .run_until_cancelled(call)
            .await
            .unwrap_or_else(lost)
    }

    pub async fn try_order<T: DeserializeOwned>(&self, order: &Order) -> Result<T, Failure> {
        self.until_lost(self.remote().order(order)).await
    }

    /// Waits for a node that cannot be reached to come back or be lost. One that only the database hears is neither.
    pub async fn order<T: DeserializeOwned>(&self, order: &Order) -> Result<T, Failure> {
        let deadline = Instant::now() + self.patience;
        loop {
            match self.try_order(order).await {
                Err(Failure::NotSent(_)) if Instant::now() < deadline => sleep(RETRY).await,
                outcome => return outcome,
            }
        }
    }

    pub fn whereabouts(&self) -> NodeAt {
        NodeAt {
            epoch: self.epoch,
            address: self.remote.lock().peer.address.clone(),
        }
    }

    pub async fn try_ask<R: Request>(&self, request: R) -> Result<R::Answer, Failure> {
        self.try_ask_with(request, None).await
    }

    /// `published` is the request's snapshot, which the node may lack.
    pub async fn try_ask_with<R: Request>(
        &self,
        request: R,
        published: Option<Exported>,
    ) -> Result<R::Answer, Failure> {
        R::read(self.try_order(&Order::node(request, published)).await?).map_err(Failure::Cut)
    }

    pub async fn ask<R: Request>(&self, request: R) -> Result<R::Answer, Failure> {
        self.ask_with(request, None).await
    }

    pub async fn ask_with<R: Request>(
        &self,
        request: R,
        published: Option<Exported>,
    ) -> Result<R::Answer, Failure> {
        R::read(self.order(&Order::node(request, published)).await?).map_err(Failure::Cut)
    }
}
