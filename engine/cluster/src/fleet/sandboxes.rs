//! Where each sandbox is, and making that record true again when a node says otherwise.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::{
    Configure, GetSandbox, Kill, Locks, Measure, Measured, Pause, SandboxId, SandboxStatus, State,
};
use tokio::task::JoinHandle;

use super::Shared;
use super::member::Member;
use super::record::Placed;
use crate::protocol::Transfer;
use crate::remote::Failure;

#[derive(Clone)]
pub struct Sandboxes {
    shared: Arc<Shared>,
    /// A record changes only under its lock.
    locks: Arc<Locks>,
}

impl Sandboxes {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            locks: Arc::default(),
        }
    }

    pub async fn load(&self) -> Result<()> {
        let query = sqlx::query_as("SELECT node_epoch, record FROM cluster_sandboxes");
        let rows: Vec<(i64, String)> = query.fetch_all(self.shared.database()).await?;
        let mut state = self.shared.state();
        let members = state
            .nodes
            .iter()
            .map(|entry| &entry.member)
            .filter(|member| !member.lost.is_cancelled());
        let members: HashMap<_, _> = members
            .map(|member| (member.epoch, member.clone()))
            .collect();
        for (epoch, record) in rows {
            let placed = Placed::read(&record)?;
            state.set_sandbox(match members.get(&epoch) {
                Some(member) => Placed {
                    node: Some(member.clone()),
                    ..placed
                },
                None => placed.without_node("it was lost with its node".into()),
            });
        }
        Ok(())
    }

    pub fn placed(&self, id: &SandboxId) -> Result<Placed> {
        let placed = self.shared.state().sandboxes.get(id).cloned();
        placed.ok_or_else(|| Error::not_found(format!("sandbox {id} was not found")))
    }

    /// The node to ask about a sandbox.
    pub fn node_of(&self, id: &SandboxId) -> Result<Arc<Member>> {
        let Placed { node, status, .. } = self.placed(id)?;
        if let Some(node) = node.as_ref().filter(|it| self.shared.state().is_parked(it)) {
            let name = &node.name;
            let why = format!(
                "sandbox {id} is paused on node {name}, which has stopped: start that node again"
            );
            return Err(Error::conflict(why));
        }
        node.ok_or_else(|| {
            let what = status
                .cause
                .map_or("is paused".into(), |cause| format!("has stopped: {cause}"));
            Error::new(ErrorKind::NotRunning, format!("sandbox {id} {what}"))
        })
    }

    /// Writes the database, and then memory.
    pub async fn record(&self, placed: Placed) -> Result<()> {
        const SAVE: &str = "INSERT INTO cluster_sandboxes VALUES ($1, $2, $3, $4)
            ON CONFLICT (id) DO UPDATE SET node_epoch = $2, running = $3, record = $4";
        let id = placed.status.id.as_str();
        let epoch = placed.node.as_ref().map_or(0, |node| node.epoch);
        let record = serde_json::to_string(&placed)?;
        self.shared
            .write(|| {
                sqlx::query(SAVE)
                    .bind(id)
                    .bind(epoch)
                    .bind(placed.takes_traffic())
                    .bind(&record)
            })
            .await?;
        self.shared.state().set_sandbox(placed);
        Ok(())
    }

    /// Records what has already happened. If the database fails, the next scheduler learns it from the node.
    pub async fn note(&self, placed: Placed) {
        if let Err(error) = self.record(placed.clone()).await {
            tracing::warn!(sandbox = %placed.status.id, %error, "cannot record where a sandbox is");
            self.shared.state().set_sandbox(placed);
        }
    }

    /// Runs an operation under the sandbox's lock. The caller must not drop this before it ends.
    pub async fn operate(
        &self,
        id: &SandboxId,
        operation: impl Future<Output = Result<()>>,
    ) -> Result<SandboxStatus> {
        let _lock = self.locks.lock(id.as_str()).await;
        let outcome = operation.await;
        // Its node may have been given up before the record named it.
        if self.node_of(id).is_ok_and(|node| node.lost.is_cancelled()) {
            self.settle(id).await;
        }
        outcome?;
        Ok(self.placed(id)?.status)
    }

    /// Takes in the status from a call that was made without the lock, and gives the newest.
    pub async fn hear(&self, member: &Member, status: SandboxStatus) -> Result<SandboxStatus> {
        let id = status.id.clone();
        let take_in = async {
            let placed = self.placed(&id)?;
            if placed.is_on(member) && !placed.is_changing && placed.node_version < status.version {
                self.accept(member, placed, status).await;
            }
            Ok(())
        };
        self.operate(&id, take_in).await
    }

    pub async fn configure(&self, request: Configure) -> Result<SandboxStatus> {
        let id = &request.sandbox;
        let node = self.node_of(id)?;
        if let Some(mounts) = &request.mounts {
            let has_volumes = self.shared.state().is_pinned_by(mounts);
            if self
                .shared
                .state()
                .volumes_node(has_volumes)?
                .is_some_and(|only| only != node.index)
            {
                return Err(Error::conflict(format!(
                    "sandbox {id} is not on the volumes' node"
                )));
            }
            self.operate(id, async {
                self.record(Placed {
                    has_volumes,
                    ..self.placed(id)?
                })
                .await
            })
            .await?;
        }
        // Without the lock, so that a kill can cut an `on-fork` command short.
        let status = node.try_ask(request).await?;
        self.hear(&node, status).await
    }

    pub async fn measure(&self, id: SandboxId) -> Result<Measured> {
        let placed = self.placed(&id)?;
        let Some(node) = placed.node else {
            return Ok(Measured {
                samples: Vec::new(),
                status: placed.status,
            });
        };
        let Measured { samples, status } = node.try_ask(Measure(id)).await?;
        Ok(Measured {
            samples,
            status: self.hear(&node, status).await?,
        })
    }

    pub async fn pause(&self, request: Pause) -> Result<SandboxStatus> {
        let id = &request.sandbox.clone();
        let pause = async {
            let placed = self.placed(id)?;
            if !placed.is_live() && placed.status.state() == State::Paused {
                return Err(Error::conflict(format!("sandbox {id} is already paused")));
            }
            let node = self.node_of(id)?;
            // From here gateways leave its traffic to the scheduler, which may wake it.
            self.record(Placed {
                is_changing: true,
                ..placed
            })
            .await?;
            let outcome = node.ask(request).await;
            let outcome = self.finish_change(&node, id, outcome).await;
            // The node may have paused it even though its answer was lost.
            if self.placed(id)?.is_live() {
                Ok(outcome?)
            } else {
                Ok(())
            }
        };
        let status = self.operate(id, pause).await?;
        match &status.cause {
            Some(cause) => Err(Error::internal(format!(
                "sandbox {id} has stopped: {cause}"
            ))),
            None if self.placed(id)?.paused.is_none() => {
                let why = "is paused only on its node, and would be lost with it, until the object store takes a copy";
                Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("sandbox {id} {why}"),
                ))
            }
            None => Ok(status),
        }
    }

    pub async fn kill(&self, id: &SandboxId) -> Result<()> {
        let _lock = self.locks.lock(id.as_str()).await;
        let placed = self.placed(id)?;
        if let Some(node) = &placed.node {
            let kill = Kill(id.clone());
            let may_run = placed.is_live() && !self.shared.state().is_parked(node);
            // A paused copy on a node that does not answer is removed when it does.
            let killed = if may_run {
                node.ask(kill).await
            } else {
                node.try_ask(kill).await
            };
            match killed {
                Err(Failure::Refused(error)) if error.kind != ErrorKind::NotFound => {
                    return Err(error);
                }
                Err(Failure::Cut(error) | Failure::NotSent(error)) if may_run => {
                    return Err(error);
                }
                _ => {}
            }
        }
        self.shared
            .write(|| sqlx::query("DELETE FROM cluster_sandboxes WHERE id = $1").bind(id.as_str()))
            .await?;
        self.shared.state().remove_sandbox(id);
        Ok(())
    }

    /// Records how a call to the sandbox's node has left it. The caller has the lock.
    pub async fn finish_change(
        &self,
        node: &Member,
        id: &SandboxId,
        outcome: Result<SandboxStatus, Failure>,
    ) -> Result<(), Failure> {
        match (&outcome, self.placed(id)) {
            (Ok(status), Ok(placed)) => self.accept(node, placed, status.clone()).await,
            _ => self.settle(id).await,
        }
        outcome.map(drop)
    }

    /// Asks its node about a sandbox, and records the answer. The caller has the lock.
    async fn settle(&self, id: &SandboxId) {
        let Ok(placed) = self.placed(id) else { return };
        let Some(node) = placed.node.clone() else {
            return;
        };
        match node.ask(GetSandbox(id.clone())).await {
            Ok(status) => self.accept(&node, placed, status).await,
            Err(Failure::Lost(_)) => {
                self.note(placed.without_node(lost_with(&node))).await;
            }
            Err(Failure::Refused(error)) if error.kind == ErrorKind::NotFound => {
                self.note(
                    placed.without_node(format!("its node, {}, no longer has it", node.name)),
                )
                .await;
            }
            Err(_) => {}
        }
    }

    /// Records a status of the sandbox's node, and copies a lasting pause to the object store.
    async fn accept(&self, node: &Member, before: Placed, status: SandboxStatus) {
        // Nothing would say promptly that such a state had ended. The status that follows it has it as `passed`.
        if status.state().is_passing() {
            return;
        }
        let took_traffic = before.takes_traffic();
        let placed = before.with_status(status);
        if placed.is_live() && took_traffic {
            // Gateways need not know, and the next scheduler asks the node.
            self.shared.state().set_sandbox(placed);
        } else if placed.is_live() {
            self.note(Placed {
                paused: None,
                ..placed
            })
            .await;
        } else if placed.status.state() == State::Stopped {
            // What the node keeps of it is a stray from here on.
            self.note(Placed {
                node: None,
                paused: None,
                ..placed
            })
            .await;
        } else if placed.paused.is_some() {
            self.shared.state().set_sandbox(placed);
        } else {
            let id = &placed.status.id;
            let exported = node
                .order(&Transfer::ExportPaused(id.clone()).into())
                .await
                .map_err(Error::from);
            if let Err(error) = &exported {
                tracing::warn!(sandbox = %id, %error, "a pause is only on its node so far");
            }
            self.note(Placed {
                paused: exported.ok().map(Arc::new),
                ..placed
            })
            .await;
        }
    }

    /// Gives up what ran on a member that is lost.
    pub async fn settle_all_on(&self, member: &Member) {
        let ids = member.sandboxes.lock().clone();
        for id in ids {
            let _lock = self.locks.lock(id.as_str()).await;
            self.settle(&id).await;
        }
    }

    /// For a member that is about to stop and to keep only its pauses.
    pub async fn give_up_live_on(&self, member: &Member) {
        let ids = member.sandboxes.lock().clone();
        for id in ids {
            // One that is changing may yet become a pause, and its lock is held until it has.
            let Some(_lock) = self.locks.try_lock(id.as_str()) else {
                continue;
            };
            if let Ok(placed) = self.placed(&id)
                && placed.is_on(member)
                && placed.takes_traffic()
            {
                self.note(placed.without_node(lost_with(member))).await;
            }
        }
    }

    /// A node that parks with no scheduler there has paused all that it ran. It gives the details when it is back.
    pub async fn note_pauses_on(&self, parked: &Member) {
        let ids = parked.sandboxes.lock().clone();
        for id in ids {
            if let Some(_lock) = self.locks.try_lock(id.as_str())
                && let Ok(placed) = self.placed(&id)
                && placed.is_on(parked)
                && placed.is_live()
            {
                let status = SandboxStatus {
                    reported_state: State::Paused,
                    has_memory: true,
                    is_evicted: false,
                    passed: None,
                    ..placed.status.clone()
                };
                self.note(placed.with_status(status)).await;
            }
        }
    }

    /// Starts a repair for each sandbox that the node and the records disagree about. The list may be out of date, so
    /// a repair waits for no operation, and asks again.
    pub fn compare(
        &self,
        member: &Arc<Member>,
        listed: &HashMap<SandboxId, SandboxStatus>,
    ) -> Vec<JoinHandle<()>> {
        let state = self.shared.state();
        let agrees = |id: &SandboxId| {
            let both = state.sandboxes.get(id).zip(listed.get(id));
            both.is_some_and(|(placed, status)| placed.is_on(member) && placed.agrees_with(status))
        };
        let mut doubtful = Vec::from_iter(listed.keys().filter(|id| !agrees(id)).cloned());
        doubtful.extend(
            member
                .sandboxes
                .lock()
                .iter()
                .filter(|id| !listed.contains_key(id))
                .cloned(),
        );
        member.is_in_step.store(doubtful.is_empty(), SeqCst);
        drop(state);
        let repair = |id: SandboxId| {
            let lock = self.locks.try_lock(id.as_str())?;
            let this = self.clone();
            let member = member.clone();
            Some(tokio::spawn(async move {
                let _lock = lock;
                match this.placed(&id).is_ok_and(|placed| placed.is_on(&member)) {
                    true => this.settle(&id).await,
                    false => drop(member.try_ask(Kill(id)).await),
                }
            }))
        };
        doubtful.into_iter().filter_map(repair).collect()
    }
}

fn lost_with(node: &Member) -> String {
    format!("it was lost with its node, {}", node.name)
}
