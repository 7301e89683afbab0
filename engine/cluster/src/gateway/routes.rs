//! The routes to sandboxes that a gateway has used lately.
//!
//! What it needs of a sandbox's record never changes, and a node refuses what it no longer runs. So a route that is out
//! of date costs only a detour, and routes expire only to give their memory back.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_api::gateway::Location;
use aenv_control::Sandbox;
use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{Connection, SandboxId, Traffic};
use async_trait::async_trait;
use axum::body::Body;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::remote::{Failure, Remote};

const KEPT_FOR: Duration = Duration::from_secs(60);
const JUST_NOW: Duration = Duration::from_millis(50);
const PROMPTLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Routes(Mutex<HashMap<SandboxId, (Instant, Location)>>);

impl Routes {
    /// Gives the route for the request that has just read it.
    pub fn remember(&self, sandbox: Sandbox, node: Remote) -> Location {
        let sandbox = Arc::new(sandbox);
        let location = |is_recalled| Location {
            sandbox: sandbox.clone(),
            node: Arc::new(Way {
                node: node.clone(),
                is_recalled,
            }),
        };
        let mut routes = self.0.lock();
        if routes.len() == routes.capacity() {
            routes.retain(|_, (read, _)| read.elapsed() < KEPT_FOR);
        }
        routes.insert(sandbox.id.clone(), (Instant::now(), location(true)));
        location(false)
    }

    pub fn recall(&self, id: &SandboxId) -> Option<Location> {
        let routes = self.0.lock();
        let (read, location) = routes.get(id)?;
        (read.elapsed() < KEPT_FOR).then(|| location.clone())
    }

    pub fn forget(&self, id: &SandboxId) {
        self.0.lock().remove(id);
    }
}

struct Way {
    node: Remote,
    is_recalled: bool,
}

impl Way {
    /// A node that is cut off refuses nothing, and its sandbox may since have been resumed on another.
    async fn answering_node(&self) -> Result<&Remote> {
        let is_there = !self.is_recalled
            || self.node.peer.has_answered_within(JUST_NOW)
            || matches!(timeout(PROMPTLY, self.node.has_database()).await, Ok(Ok(_)));
        let silent = || Error::new(ErrorKind::NotRunning, "its node does not answer");
        is_there.then_some(&self.node).ok_or_else(silent)
    }
}

#[async_trait]
impl Traffic for Way {
    async fn envd(&self, sandbox: SandboxId, request: Request<Body>) -> Result<Response<Body>> {
        let node = self.answering_node().await?;
        node.relay("envd", sandbox.as_str(), request)
            .await
            .map_err(for_gateway)
    }

    async fn dial(
        &self,
        sandbox: SandboxId,
        service: Option<&str>,
        port: u16,
    ) -> Result<Connection> {
        let node = self.answering_node().await?;
        node.dial(&sandbox, service, port)
            .await
            .map_err(for_gateway)
    }
}

/// A node that is not there may have handed its sandboxes on.
fn for_gateway(failure: Failure) -> Error {
    match failure {
        Failure::NotSent(error) => Error::new(ErrorKind::NotRunning, error.message),
        other => other.into(),
    }
}
