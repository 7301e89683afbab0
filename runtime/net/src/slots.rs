//! Who has which slot.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use aenv_model::{Error, ErrorKind};
use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::addresses::{MAX_SANDBOXES, Slot};
use crate::router::Router;
use crate::sandbox::Sandbox;
use crate::{conntrack, rtnetlink};

pub struct Slots {
    /// `None` for a link that an earlier server left and nobody has adopted.
    taken: Mutex<HashMap<Slot, Option<Arc<Sandbox>>>>,
    /// Slots of which the kernel has no trace. A freed one waits for the next recycling.
    clean: Mutex<Vec<Slot>>,
}

impl Slots {
    pub fn load(router: &Router) -> Result<Self> {
        router.delete_released_links()?;
        let links = rtnetlink::links(&mut router.routing.lock())?;
        let taken = links
            .iter()
            .filter_map(|link| Some((Slot::of_link_index(link.index)?, None)))
            .collect();
        let slots = Self {
            taken: Mutex::new(taken),
            clean: Mutex::default(),
        };
        *slots.clean.lock() = slots.recycle(router)?;
        Ok(slots)
    }

    pub fn take(
        &self,
        router: &Router,
        create: impl FnOnce(Slot) -> Sandbox,
    ) -> Result<Arc<Sandbox>> {
        let mut clean = self.clean.lock();
        if clean.is_empty() {
            *clean = self.recycle(router)?;
        }
        let slot = clean.pop().ok_or_else(|| {
            let message = format!(
                "all {MAX_SANDBOXES} networks of this home are in use; delete or pause a sandbox"
            );
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let sandbox = Arc::new(create(slot));
        self.taken.lock().insert(slot, Some(sandbox.clone()));
        Ok(sandbox)
    }

    /// `None` unless an earlier server left the sandbox's slot, and nobody has it yet.
    pub fn adopt(&self, sandbox: Sandbox) -> Option<Arc<Sandbox>> {
        let mut taken = self.taken.lock();
        let owner = taken
            .get_mut(&sandbox.slot)
            .filter(|owner| owner.is_none())?;
        Some(owner.insert(Arc::new(sandbox)).clone())
    }

    /// Its link must be gone, or in the released group.
    pub fn free(&self, slot: Slot) {
        self.taken.lock().remove(&slot);
    }

    pub fn unowned(&self) -> Vec<Slot> {
        self.taken
            .lock()
            .iter()
            .filter(|(_, owner)| owner.is_none())
            .map(|(slot, _)| *slot)
            .collect()
    }

    pub fn owners(&self) -> Vec<Arc<Sandbox>> {
        self.taken.lock().values().flatten().cloned().collect()
    }

    /// The sandbox behind a source address in the router.
    pub fn caller(&self, source: IpAddr) -> Option<Arc<Sandbox>> {
        let IpAddr::V4(source) = source else {
            return None;
        };
        self.taken.lock().get(&Slot::of_address(source)?)?.clone()
    }

    /// Cleans every free slot at once, which costs no more than cleaning one.
    fn recycle(&self, router: &Router) -> Result<Vec<Slot>> {
        let taken: HashSet<_> = self.taken.lock().keys().copied().collect();
        router.delete_released_links()?;
        let is_stale = |source| Slot::of_address(source).is_some_and(|slot| !taken.contains(&slot));
        conntrack::forget(&mut router.netfilter.lock(), is_stale).context(
            "cannot clear tracked connections; the kernel needs its nf_conntrack_netlink module",
        )?;
        let mut free: Vec<_> = Slot::all().filter(|slot| !taken.contains(slot)).collect();
        free.reverse();
        Ok(free)
    }
}
