//! Choosing a node and giving a sandbox a guest there. A node that is full or gone is passed over for the next.

use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Machine, Remedy, Result};
use aenv_node_api::{Resume, SandboxId, SandboxStatus, Start, State};
use serde::de::DeserializeOwned;

use super::{Books, Fleet, Member, Placed};
use crate::internal;
use crate::placement::{NodeIndex, Want};
use crate::protocol::Call;
use crate::remote::Failure;

/// How many nodes one call tries.
const MOST_TRIES: usize = 8;

/// Work that counts towards a node's load until this is dropped.
pub struct Claim {
    fleet: Fleet,
    pub member: Arc<Member>,
    memory_mib: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.fleet.books().placement.end_start(self.member.index, self.memory_mib);
    }
}

/// The nodes that one call has tried.
#[derive(Default)]
pub struct Tries {
    nodes: Vec<NodeIndex>,
    /// The refusal about which most can be done.
    best: Option<Error>,
}

impl Tries {
    /// Fails unless the node did nothing that would stand in the way of another.
    pub fn pass_over(&mut self, member: &Member, failure: Failure) -> Result<()> {
        let (message, remedy) = match failure {
            Failure::Refused(error) if error.kind == ErrorKind::Exhausted => {
                (format!("node {}: {error}", member.name), error.remedy)
            }
            Failure::NotSent(error) | Failure::Lost(error) => (error.message, Some(Remedy::Wait)),
            Failure::Refused(error) | Failure::Cut(error) => return Err(error),
        };
        self.nodes.push(member.index);
        let hope = |remedy| match remedy {
            Some(Remedy::Evict) => 3,
            Some(Remedy::Free { .. }) => 2,
            Some(Remedy::Wait) => 1,
            _ => 0,
        };
        if self.best.as_ref().is_none_or(|best| hope(remedy) >= hope(best.remedy)) {
            self.best = Some(Error::new(ErrorKind::Exhausted, message).with_remedy(remedy));
        }
        Ok(())
    }
}

/// For a call that starts nothing, a cut connection is no worse than none.
pub fn harmless(failure: Failure) -> Failure {
    match failure {
        Failure::Cut(error) => Failure::NotSent(error),
        other => other,
    }
}

impl Books {
    fn explain_no_choice(&self, want: Want<'_>) -> Error {
        let is_candidate = |index: NodeIndex| want.only.is_none_or(|only| only == index);
        let mut ready = self.seats.iter().filter(|it| is_candidate(it.member.index) && self.state_of(it) == "ready");
        let mismatch = ready.find_map(|seat| {
            let mismatch = self.placement.platform(seat.member.index)?.mismatch(want.platform?)?;
            Some(format!("no ready node can restore its memory: node {} {mismatch}", seat.member.name))
        });
        if let Some(why) = mismatch {
            let message = format!("{why}. Bring back a node like the one that captured it, or build it again");
            return Error::new(ErrorKind::Invalid, message).with_remedy(Remedy::WithoutMemory);
        }
        let why = match want.only.map(|index| &self.seats[index]) {
            Some(seat) => format!("this needs node {}, which is {}", seat.member.name, self.state_of(seat)),
            None => "no node is ready".to_owned(),
        };
        Error::new(ErrorKind::Exhausted, format!("{why}: see `aenv node ls`")).with_remedy(Remedy::Wait)
    }
}

impl Fleet {
    pub(super) fn claim(&self, want: Want<'_>, tries: &Tries) -> Result<Claim> {
        let mut books = self.books();
        let chosen = books.placement.choose(Want { avoid: &tries.nodes, ..want });
        let Some((index, _)) = chosen.filter(|_| tries.nodes.len() < MOST_TRIES) else {
            return Err(tries.best.clone().unwrap_or_else(|| books.explain_no_choice(want)));
        };
        books.placement.begin_start(index, want.memory_mib);
        want.snapshot.inspect(|snapshot| books.placement.add_copy(snapshot, want.image, index));
        Ok(Claim { fleet: self.clone(), member: books.seats[index].member.clone(), memory_mib: want.memory_mib })
    }

    /// Makes a call that starts nothing, and gives the node that answered.
    pub(super) async fn ask_any<T: DeserializeOwned>(&self, want: Want<'_>, call: &Call) -> Result<(T, Arc<Member>)> {
        let mut tries = Tries::default();
        loop {
            let claim = self.claim(want, &tries)?;
            match claim.member.try_call(call).await {
                Ok(answer) => return Ok((answer, claim.member.clone())),
                Err(failure) => tries.pass_over(&claim.member, harmless(failure))?,
            }
        }
    }

    pub(super) async fn start_now(&self, request: Start) -> Result<()> {
        let (id, machine) = (request.sandbox.clone(), request.machine);
        if self.placed(&id).is_ok() {
            return Err(Error::new(ErrorKind::Conflict, format!("there already is a sandbox {id}")));
        }
        let (stored, has_volumes) = (self.stored(&request.snapshot)?, !request.mounts.is_empty());
        let (only, image) = (self.volumes_node(has_volumes)?, stored.image.clone());
        let (memory_mib, snapshot) = (machine.memory_mib, Some(&request.snapshot));
        let platform = stored.platform().filter(|_| !request.boot);
        let want = Want { memory_mib, snapshot, image: &image, platform, only, ..Want::default() };
        let mut tries = Tries::default();
        loop {
            let claim = self.claim(want, &tries)?;
            let call =
                Call::Start { request: request.clone(), published: self.share_with(&stored, &claim.member).await? };
            if let Err(failure) = start_once(&claim.member, &id, &call).await {
                tries.pass_over(&claim.member, failure)?;
                continue;
            }
            let (home, limits_hit) = (Some(claim.member.clone()), Default::default());
            let status =
                SandboxStatus { id, state: State::Running, machine, has_memory: true, cause: None, limits_hit };
            // If this fails the sandbox is a stray, and the node's watch removes it.
            return self.record(Placed { home, status, image, has_volumes, paused: None }).await;
        }
    }

    pub(super) async fn resume_now(&self, request: Resume) -> Result<()> {
        let (id, machine) = (request.sandbox.clone(), request.machine);
        if self.placed(&id)?.is_live() {
            return Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is already running")));
        }
        self.revive(&id, machine, Call::Resume(request)).await
    }

    pub(super) async fn rollback_now(&self, request: Start) -> Result<()> {
        let (id, machine) = (request.sandbox.clone(), request.machine);
        let stored = self.stored(&request.snapshot)?;
        let call = Call::Rollback { request, published: Some(self.share(&stored).await?) };
        if !self.placed(&id)?.is_live() {
            return self.revive(&id, Some(machine), call).await;
        }
        let home = self.home(&id)?;
        self.books().placement.add_copy(&stored.info.id, &stored.image, home.index);
        self.record(self.placed(&id)?.in_state(State::Resuming)).await?;
        let outcome = home.call::<()>(&call).await;
        self.settle(&id).await;
        Ok(outcome?)
    }

    /// Makes a call that sets a paused sandbox running, on whichever node suits it now.
    async fn revive(&self, id: &SandboxId, machine: Option<Machine>, call: Call) -> Result<()> {
        let mut tries = Tries::default();
        loop {
            let placed = self.placed(id)?;
            let paused_on = placed.home.as_ref().map(|home| home.index);
            let only = match placed.paused {
                Some(_) => self.volumes_node(placed.has_volumes)?,
                None => Some(self.home(id)?.index),
            };
            let memory_mib = machine.unwrap_or(placed.status.machine).memory_mib;
            let platform = match &call {
                Call::Resume(Resume { boot: false, .. }) => placed.paused.as_deref(),
                Call::Rollback { request: Start { boot: false, .. }, published } => published.as_ref(),
                _ => None,
            };
            let platform = platform.and_then(|restored| restored.platform.as_ref());
            let want = Want { memory_mib, paused_on, image: &placed.image, platform, only, ..Want::default() };
            let claim = self.claim(want, &tries)?;
            let member = &claim.member;

            // Until the node has shown that it is there, the copy must stand.
            let prepared = match placed.paused.as_deref().filter(|_| !placed.is_on(member)).cloned() {
                Some(paused) => member.try_call(&Call::ImportPaused { sandbox: id.clone(), paused }).await,
                None => member.try_call::<SandboxStatus>(&Call::Sandbox(id.clone())).await.map(drop),
            };
            if let Err(failure) = prepared {
                tries.pass_over(member, harmless(failure))?;
                continue;
            }
            let placed = Placed { home: Some(member.clone()), ..placed };
            if let Call::Rollback { request, .. } = &call {
                self.books().placement.add_copy(&request.snapshot, &placed.image, member.index);
            }
            let keeping = self.0.parts.read().await;
            self.record(Placed { paused: None, ..placed.clone() }.in_state(State::Resuming)).await?;
            let outcome = launch(member, &call).await;
            if let Err(Failure::NotSent(_)) = outcome {
                self.note(placed).await;
            } else {
                drop(keeping);
                self.settle(id).await;
            }
            match outcome {
                Ok(()) => return Ok(()),
                Err(failure) => tries.pass_over(member, failure)?,
            }
        }
    }
}

/// A node that is lost may run on behind a partition, so no other may be given a start that this one was sent. It is
/// sent only to a node that has just answered, which leaves one that has gone silent free to be passed over.
async fn start_once(member: &Member, id: &SandboxId, start: &Call) -> Result<(), Failure> {
    let _slot = member.starts.acquire().await;
    match member.try_call::<SandboxStatus>(&Call::Sandbox(id.clone())).await {
        Ok(_) | Err(Failure::Refused(_)) => {}
        Err(failure) => return Err(harmless(failure)),
    }
    member.try_call(start).await.map_err(|failure| match failure {
        Failure::Lost(error) => Failure::Cut(internal(format!("{error} while it started the sandbox: try again"))),
        other => other,
    })
}

async fn launch(member: &Member, call: &Call) -> Result<(), Failure> {
    let _slot = member.starts.acquire().await;
    member.try_call(call).await
}
