//! Choosing a node for a call. A node that is full or gone is passed over for the next.

use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, Remedy, Result};
use aenv_node::Exported;
use aenv_node_api::{DiskSpace, GetDiskSpace, Request};
use futures::future::join_all;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Shared;
use super::member::Member;
use super::state::{FleetState, NodeEntry};
use crate::placement::{Locality, NodeIndex, Want};
use crate::protocol::Order;
use crate::remote::Failure;

/// How many nodes one call tries.
const MOST_TRIES: usize = 8;
const AMPLE_BYTES: u64 = 16 << 30;
const LONGEST_ANSWER: Duration = Duration::from_secs(10);

/// Work that counts towards a node's load until this is dropped.
pub struct Reservation<'a> {
    shared: &'a Shared,
    pub member: Arc<Member>,
    /// The node has yet to load the snapshot.
    pub is_first: bool,
    memory_mib: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.shared
            .state()
            .placement
            .end_start(self.member.index, self.memory_mib);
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
        if self
            .best
            .as_ref()
            .is_none_or(|best| hope(remedy) >= hope(best.remedy))
        {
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

impl FleetState {
    fn explain_no_choice(&self, want: Want<'_>) -> Error {
        let is_candidate = |index: NodeIndex| want.only.is_none_or(|only| only == index);
        let mut ready = self
            .nodes
            .iter()
            .filter(|it| is_candidate(it.member.index) && self.state_of(it) == "ready");
        let mismatch = ready.find_map(|entry| {
            let mismatch = self
                .placement
                .platform(entry.member.index)?
                .mismatch(want.platform?)?;
            Some(format!(
                "no ready node can restore its memory: node {} {mismatch}",
                entry.member.name
            ))
        });
        if let Some(why) = mismatch {
            let message = format!(
                "{why}. Bring back a node like the one that captured it, or build it again"
            );
            return Error::new(ErrorKind::Invalid, message).with_remedy(Remedy::WithoutMemory);
        }
        let why = match want.only.map(|index| &self.nodes[index]) {
            Some(entry) => format!(
                "this needs node {}, which is {}",
                entry.member.name,
                self.state_of(entry)
            ),
            None => "no node is ready".to_owned(),
        };
        Error::new(ErrorKind::Exhausted, format!("{why}: see `aenv node ls`"))
            .with_remedy(Remedy::Wait)
    }
}

impl Shared {
    pub fn reserve(&self, want: Want<'_>, tries: &Tries) -> Result<Reservation<'_>> {
        let mut state = self.state();
        let chosen = state.placement.choose(Want {
            avoid: &tries.nodes,
            ..want
        });
        let Some((index, locality)) = chosen.filter(|_| tries.nodes.len() < MOST_TRIES) else {
            return Err(tries
                .best
                .clone()
                .unwrap_or_else(|| state.explain_no_choice(want)));
        };
        state.placement.begin_start(index, want.memory_mib);
        if let Some(snapshot) = want.snapshot {
            state.placement.add_copy(snapshot, want.image, index);
        }
        Ok(Reservation {
            is_first: locality != Locality::All,
            shared: self,
            member: state.nodes[index].member.clone(),
            memory_mib: want.memory_mib,
        })
    }

    /// A disk with much room is as its node last reported it. One that could fill sooner is asked about.
    pub async fn disk_spaces(&self) -> Vec<DiskSpace> {
        let is_tight = |entry: &NodeEntry| entry.disks.iter().any(|disk| disk.free < AMPLE_BYTES);
        let mut spaces = self.ask_those(is_tight, GetDiskSpace()).await.concat();
        let state = self.state();
        let ample = state
            .nodes
            .iter()
            .filter(|it| it.answers == Some(true) && !is_tight(it));
        spaces.extend(ample.flat_map(|it| &it.disks));
        spaces
    }

    /// Asks every node that answers, and gives the answers that come in time.
    pub async fn ask_all<R: Request + Clone>(&self, request: R) -> Vec<R::Answer> {
        self.ask_those(|_| true, request).await
    }

    async fn ask_those<R: Request + Clone>(
        &self,
        is_asked: impl Fn(&NodeEntry) -> bool,
        request: R,
    ) -> Vec<R::Answer> {
        let members: Vec<_> = {
            let state = self.state();
            let answering = state
                .nodes
                .iter()
                .filter(|it| it.answers == Some(true) && is_asked(it));
            answering.map(|entry| entry.member.clone()).collect()
        };
        let calls = members
            .iter()
            .map(|member| timeout(LONGEST_ANSWER, member.try_ask(request.clone())));
        join_all(calls)
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect()
    }

    /// Gives an order that starts nothing, and gives the node that answered.
    pub async fn order_any<T: DeserializeOwned>(
        &self,
        want: Want<'_>,
        order: &Order,
    ) -> Result<(T, Arc<Member>)> {
        let mut tries = Tries::default();
        loop {
            let reservation = self.reserve(want, &tries)?;
            match reservation.member.try_order(order).await {
                Ok(answer) => return Ok((answer, reservation.member.clone())),
                Err(failure) => tries.pass_over(&reservation.member, harmless(failure))?,
            }
        }
    }

    /// As [`Self::order_any`]. `published` is the request's snapshot, which the node may lack.
    pub async fn ask_any<R: Request>(
        &self,
        want: Want<'_>,
        request: R,
        published: Option<Exported>,
    ) -> Result<(R::Answer, Arc<Member>)> {
        let (answer, member) = self
            .order_any(want, &Order::node(request, published))
            .await?;
        Ok((R::read(answer)?, member))
    }
}
