//! Giving a sandbox a guest on a node, by a start, a resume or a rollback.

use std::sync::Arc;

use aenv_model::{Error, Machine, Result};
use aenv_node::Exported;
use aenv_node_api::{
    GetSandbox, Request, Resume, Rollback, SandboxId, SandboxStatus, SnapshotId, Start,
};

use super::Shared;
use super::choice::{Tries, harmless};
use super::member::Member;
use super::record::Placed;
use super::sandboxes::Sandboxes;
use super::snapshots::Snapshots;
use crate::internal;
use crate::placement::Want;
use crate::protocol::{Order, Transfer};
use crate::remote::Failure;

#[derive(Clone)]
pub struct Launcher {
    pub shared: Arc<Shared>,
    pub sandboxes: Sandboxes,
    pub snapshots: Snapshots,
}

/// What a resume or a rollback needs of a node.
struct Needs {
    machine: Option<Machine>,
    boot: bool,
    /// What a rollback starts from, in place of the pause.
    snapshot: Option<(SnapshotId, Exported)>,
}

impl Launcher {
    pub async fn start(&self, request: Start) -> Result<SandboxStatus> {
        self.sandboxes
            .operate(&request.sandbox, self.start_anywhere(&request))
            .await
    }

    pub async fn resume(&self, request: Resume) -> Result<SandboxStatus> {
        let id = &request.sandbox.clone();
        let resume = async {
            if !self.sandboxes.placed(id)?.is_live() {
                let needs = Needs {
                    machine: request.machine,
                    boot: request.boot,
                    snapshot: None,
                };
                return self.launch_paused(id, needs, request).await;
            }
            // It runs, or its node has evicted it.
            let node = self.sandboxes.node_of(id)?;
            let outcome = node.ask(request).await;
            Ok(self.sandboxes.finish_change(&node, id, outcome).await?)
        };
        self.sandboxes.operate(id, resume).await
    }

    pub async fn rollback(&self, request: Start) -> Result<SandboxStatus> {
        let id = &request.sandbox.clone();
        let rollback = async {
            let stored = self.snapshots.stored(&request.snapshot)?;
            let published = self.snapshots.share(&stored).await?;
            let placed = self.sandboxes.placed(id)?;
            if !placed.is_live() {
                let snapshot = Some((request.snapshot.clone(), published));
                let needs = Needs {
                    machine: Some(request.machine),
                    boot: request.boot,
                    snapshot,
                };
                return self.launch_paused(id, needs, Rollback(request)).await;
            }
            let node = self.sandboxes.node_of(id)?;
            self.shared
                .state()
                .placement
                .add_copy(&stored.info.id, &stored.image, node.index);
            self.sandboxes
                .record(Placed {
                    is_changing: true,
                    ..placed
                })
                .await?;
            let outcome = node.ask_with(Rollback(request), Some(published)).await;
            Ok(self.sandboxes.finish_change(&node, id, outcome).await?)
        };
        self.sandboxes.operate(id, rollback).await
    }

    async fn start_anywhere(&self, request: &Start) -> Result<()> {
        if self.sandboxes.placed(&request.sandbox).is_ok() {
            return Err(Error::conflict(format!(
                "there already is a sandbox {}",
                request.sandbox
            )));
        }
        let stored = self.snapshots.stored(&request.snapshot)?;
        let has_volumes = self.shared.state().is_pinned_by(&request.mounts);
        let want = Want {
            memory_mib: request.machine.memory_mib,
            snapshot: Some(&request.snapshot),
            image: &stored.image,
            platform: stored.platform().filter(|_| !request.boot),
            only: self.shared.state().volumes_node(has_volumes)?,
            ..Want::default()
        };
        let mut tries = Tries::default();
        loop {
            let reservation = self.shared.reserve(want, &tries)?;
            let member = &reservation.member;
            if reservation.is_first {
                stored.readers.add(member.whereabouts());
            }
            let order = Order::Node {
                call: request.clone().into(),
                published: self.snapshots.share_with(&stored, member).await?,
                neighbours: stored.readers.ancestors_of(member.epoch),
            };
            match start_once(member, &request.sandbox, &order).await {
                Ok(status) => {
                    let placed = Placed {
                        node: Some(member.clone()),
                        node_version: status.version,
                        status,
                        is_changing: false,
                        image: stored.image.clone(),
                        has_volumes,
                        paused: None,
                    };
                    // If this fails the sandbox is a stray, and the node's watch removes it.
                    return self.sandboxes.record(placed).await;
                }
                Err(failure) => tries.pass_over(member, failure)?,
            }
        }
    }

    /// Makes a call that sets a paused sandbox running, on whichever node suits it now.
    async fn launch_paused<R>(&self, id: &SandboxId, needs: Needs, request: R) -> Result<()>
    where
        R: Request<Answer = SandboxStatus> + Clone,
    {
        let published = needs.snapshot.as_ref().map(|(_, published)| published);
        let mut tries = Tries::default();
        loop {
            let placed = self.sandboxes.placed(id)?;
            let only = match placed.paused {
                Some(_) => self.shared.state().volumes_node(placed.has_volumes)?,
                None => Some(self.sandboxes.node_of(id)?.index),
            };
            let restored = published
                .or(placed.paused.as_deref())
                .filter(|_| !needs.boot);
            let want = Want {
                memory_mib: needs.machine.unwrap_or(placed.status.machine).memory_mib,
                paused_on: placed.node.as_ref().map(|node| node.index),
                image: &placed.image,
                platform: restored.and_then(|restored| restored.platform.as_ref()),
                only,
                ..Want::default()
            };
            let reservation = self.shared.reserve(want, &tries)?;
            let member = &reservation.member;

            // Until the node has shown that it is there, the copy must stand.
            let prepared = match placed
                .paused
                .as_deref()
                .filter(|_| !placed.is_on(member))
                .cloned()
            {
                Some(paused) => {
                    member
                        .try_order(&Order::from(Transfer::ImportPaused {
                            sandbox: id.clone(),
                            paused,
                        }))
                        .await
                }
                None => member.try_ask(GetSandbox(id.clone())).await.map(drop),
            };
            if let Err(failure) = prepared {
                tries.pass_over(member, harmless(failure))?;
                continue;
            }
            let placed = Placed {
                node: Some(member.clone()),
                node_version: 0,
                ..placed
            };
            if let Some((snapshot, _)) = &needs.snapshot {
                self.shared
                    .state()
                    .placement
                    .add_copy(snapshot, &placed.image, member.index);
            }
            self.sandboxes
                .record(Placed {
                    paused: None,
                    is_changing: true,
                    ..placed.clone()
                })
                .await?;
            let slot = member.starts.acquire().await;
            let outcome = member
                .try_ask_with(request.clone(), published.cloned())
                .await;
            drop(slot);
            let outcome = if let Err(Failure::NotSent(_)) = outcome {
                self.sandboxes.note(placed).await;
                outcome.map(drop)
            } else {
                self.sandboxes.finish_change(member, id, outcome).await
            };
            match outcome {
                Ok(()) => return Ok(()),
                Err(failure) => tries.pass_over(member, failure)?,
            }
        }
    }
}

/// A node that is lost may run on behind a partition, so no other may be given a start that this one was sent. It is
/// sent only to a node that has just answered, which leaves one that has gone silent free to be passed over.
async fn start_once(
    member: &Member,
    sandbox: &SandboxId,
    start: &Order,
) -> Result<SandboxStatus, Failure> {
    let _slot = member.starts.acquire().await;
    match member.try_ask(GetSandbox(sandbox.clone())).await {
        Ok(_) | Err(Failure::Refused(_)) => {}
        Err(failure) => return Err(harmless(failure)),
    }
    let answer = member
        .try_order(start)
        .await
        .map_err(|failure| match failure {
            Failure::Lost(error) => Failure::Cut(internal(format!(
                "{error} while it started the sandbox: try again"
            ))),
            other => other,
        })?;
    Start::read(answer).map_err(Failure::Cut)
}
