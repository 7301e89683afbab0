//! One sandbox's network: its link, its policy, and the names that it has looked up.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use aenv_model::{Error, ErrorKind};
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;

use crate::addresses::Slot;
use crate::group::{Membership, Pairs, Passage};
use crate::guest_link::{self, GuestLink};
use crate::policy_chains::{Installed, Resolved};
use crate::router::Router;
use crate::router_firewall::RELEASED_GROUP;

const MAX_REMEMBERED_ANSWERS: usize = 1024;
const MAX_DNS_IN_FLIGHT: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum LinkState {
    Absent,
    Attached,
    /// The slot may be another sandbox's by now.
    Released,
}

pub struct Sandbox {
    pub id: SandboxId,
    pub slot: Slot,
    pub dns_permits: Arc<Semaphore>,
    pub membership: OnceLock<Membership>,
    pairs: OnceLock<Arc<Pairs>>,
    /// Held for the whole of any change.
    link: Mutex<LinkState>,
    policy: Mutex<Arc<Installed>>,
    /// So that a new policy's names apply to the connections that are already open.
    answers: Mutex<VecDeque<Resolved>>,
}

impl Sandbox {
    pub fn new(id: SandboxId, slot: Slot, link: LinkState, policy: Installed) -> Self {
        let dns_permits = Arc::new(Semaphore::new(MAX_DNS_IN_FLIGHT));
        Self {
            id,
            slot,
            dns_permits,
            membership: OnceLock::new(),
            pairs: OnceLock::new(),
            link: link.into(),
            policy: Arc::new(policy).into(),
            answers: Mutex::default(),
        }
    }

    pub fn policy(&self) -> Arc<Installed> {
        self.policy.lock().clone()
    }

    pub fn set_pairs(&self, pairs: Arc<Pairs>) {
        self.pairs.get_or_init(|| pairs);
    }

    pub fn attach(&self, router: &Router, add: impl FnOnce(GuestLink) -> Result<()>) -> Result<()> {
        let mut link = self.lock_link()?;
        if *link == LinkState::Attached {
            router.delete_link(self.slot.link_index())?;
        }
        // Even a failure may leave a link to clean up.
        *link = LinkState::Attached;
        add(GuestLink {
            router,
            slot: self.slot,
            owner: &self.id,
            group: self.policy().group(),
            group_address: self.membership.get().map(|it| it.address),
        })
        .with_context(|| format!("cannot connect sandbox {} to its network", self.id))
    }

    pub fn set_policy(&self, router: &Router, policy: Installed) -> Result<()> {
        let _link = self.lock_link()?;
        // In this order, an answer that arrives meanwhile is either in our copy or learnt by whoever brings it.
        let policy = Arc::new(policy);
        let previous = std::mem::replace(&mut *self.policy.lock(), policy.clone());
        let answers = Vec::from(self.answers.lock().clone());
        policy
            .learn(router, &answers)
            .and_then(|()| guest_link::set_group(router, self.slot, policy.group()))
            .inspect_err(|_| *self.policy.lock() = previous)
    }

    /// Returns the policy that must learn these answers.
    pub fn remember(&self, new: &[Resolved]) -> Arc<Installed> {
        let mut answers = self.answers.lock();
        answers.retain(|old| {
            !new.iter()
                .any(|new| new.address == old.address && new.name == old.name)
        });
        answers.extend(new.iter().cloned());
        let excess = answers.len().saturating_sub(MAX_REMEMBERED_ANSWERS);
        answers.drain(..excess);
        self.policy()
    }

    /// Cuts the link, and leaves deleting it to the caller. False if that was done before.
    pub fn release(&self, router: &Router) -> Result<bool> {
        let Ok(mut link) = self.lock_link() else {
            return Ok(false);
        };
        if let Some(pairs) = self.pairs.get() {
            pairs.set(router, Passage::Ended)?;
        }
        guest_link::set_group(router, self.slot, RELEASED_GROUP)?;
        *link = LinkState::Released;
        Ok(true)
    }

    fn lock_link(&self) -> Result<MutexGuard<'_, LinkState>, Error> {
        Some(self.link.lock())
            .filter(|link| **link != LinkState::Released)
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::NotRunning,
                    format!("sandbox {} has no network any more", self.id),
                )
            })
    }
}
