//! The router's chain for each distinct policy.
//!
//! Sandboxes with one policy share its chain. So a fork runs no `nft`, and can use an address that its parent looked up.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::nft;
use crate::policy::{NAME_SETS, Policy};
use crate::router::Router;
use crate::router_firewall::{RELEASED_GROUP, TABLE};

/// Unused chains that are kept, for paused sandboxes and the next ones from a template.
const MAX_IDLE_CHAINS: usize = 128;
const MAX_ADDRESSES_IN_A_SET: usize = 16_384;

/// A policy that the router can apply. Its chain stays while this exists.
pub struct Installed {
    pub policy: Policy,
    chain: Arc<Chain>,
}

/// An address that DNS gave for a name.
#[derive(Clone)]
pub struct Resolved {
    pub name: String,
    pub address: Ipv4Addr,
    pub lifetime: Duration,
}

/// Its name holds all that a restarted server needs to know of it.
struct Chain {
    group: u32,
    digest: String,
    last_asked_for: Mutex<Instant>,
}

pub struct PolicyChains {
    by_digest: Mutex<HashMap<String, Arc<Chain>>>,
    /// Also held while `nft` runs. Groups are never reused, since connections remember them.
    last_group: Mutex<u32>,
    /// False while a sandbox that is yet to be adopted may be using any chain.
    knows_all_users: AtomicBool,
}

impl PolicyChains {
    pub fn load(router: &Router) -> Result<Self> {
        let chains: Vec<_> = router
            .inside(nft::chains)?
            .iter()
            .filter_map(|chain| Chain::parse(&chain.name))
            .collect();
        Ok(Self {
            last_group: chains
                .iter()
                .map(|chain| chain.group)
                .fold(RELEASED_GROUP, u32::max)
                .into(),
            knows_all_users: chains.is_empty().into(),
            by_digest: Mutex::new(
                chains
                    .into_iter()
                    .map(|chain| (chain.digest.clone(), Arc::new(chain)))
                    .collect(),
            ),
        })
    }

    pub fn adoption_is_over(&self) {
        self.knows_all_users.store(true, Ordering::Release);
    }

    pub fn install(&self, router: &Router, policy: Policy) -> Result<Installed> {
        let digest = hex::encode(&Sha256::digest(policy.fingerprint())[..16]);
        if let Some(chain) = self.find(&digest) {
            return Ok(Installed { policy, chain });
        }
        let mut last_group = self.last_group.lock();
        if let Some(chain) = self.find(&digest) {
            return Ok(Installed { policy, chain });
        }
        *last_group += 1;
        let chain = Arc::new(Chain::new(*last_group, digest));
        let script = chain.creation(&policy)
            + &self
                .take_idle()
                .iter()
                .map(|idle| idle.removal())
                .collect::<String>();
        router
            .inside(|| nft::apply(&script))
            .context("cannot apply the network policy")?;
        self.by_digest
            .lock()
            .insert(chain.digest.clone(), chain.clone());
        Ok(Installed { policy, chain })
    }

    fn find(&self, digest: &str) -> Option<Arc<Chain>> {
        self.by_digest
            .lock()
            .get(digest)
            .cloned()
            .inspect(|chain| *chain.last_asked_for.lock() = Instant::now())
    }

    /// The unused chains beyond the limit.
    fn take_idle(&self) -> Vec<Arc<Chain>> {
        if !self.knows_all_users.load(Ordering::Acquire) {
            return Vec::new();
        }
        let mut chains = self.by_digest.lock();
        let mut idle: Vec<_> = chains
            .values()
            .filter(|chain| Arc::strong_count(chain) == 1)
            .cloned()
            .collect();
        idle.sort_by_key(|chain| *chain.last_asked_for.lock());
        idle.truncate(idle.len().saturating_sub(MAX_IDLE_CHAINS));
        for chain in &idle {
            chains.remove(&chain.digest);
        }
        idle
    }
}

impl Installed {
    /// The device group of the links that have this policy.
    pub fn group(&self) -> u32 {
        self.chain.group
    }

    /// Makes the rules about these names apply to their addresses.
    pub fn learn(&self, router: &Router, answers: &[Resolved]) -> Result<()> {
        for (set, list) in self.policy.name_sets() {
            let named = answers.iter().filter(|answer| list.has_name(&answer.name));
            let addresses: BTreeMap<_, _> = named
                .map(|answer| (answer.address, answer.lifetime))
                .collect();
            let set = format!("{}_{set}", self.chain.name());
            nft::add_addresses(&mut router.netfilter.lock(), TABLE, &set, &addresses)
                .context("cannot add a name's addresses to the network policy")?;
        }
        Ok(())
    }
}

impl Chain {
    fn new(group: u32, digest: String) -> Self {
        Self {
            group,
            digest,
            last_asked_for: Mutex::new(Instant::now()),
        }
    }

    fn name(&self) -> String {
        format!("policy_{}_{}", self.group, self.digest)
    }

    fn parse(name: &str) -> Option<Self> {
        let (group, digest) = name.strip_prefix("policy_")?.split_once('_')?;
        Some(Self::new(group.parse().ok()?, digest.to_owned()))
    }

    fn creation(&self, policy: &Policy) -> String {
        let name = self.name();
        let group = self.group;
        let mut script = format!("add chain ip {TABLE} {name}\n");
        for set in NAME_SETS {
            // Unused sets are made too, so that removal need not know the policy.
            let used = policy.name_sets().any(|(used, _)| used == set);
            let options = if used {
                format!("flags timeout; size {MAX_ADDRESSES_IN_A_SET};")
            } else {
                String::new()
            };
            script += &format!("add set ip {TABLE} {name}_{set} {{ type ipv4_addr; {options} }}\n");
        }
        script.extend(
            policy
                .rules(&name, group)
                .iter()
                .map(|rule| format!("add rule ip {TABLE} {name} {rule}\n")),
        );
        script + &format!("add element ip {TABLE} policies {{ {group} : goto {name} }}\n")
    }

    fn removal(&self) -> String {
        let name = self.name();
        let group = self.group;
        let sets = NAME_SETS
            .map(|set| format!("delete set ip {TABLE} {name}_{set}\n"))
            .concat();
        format!(
            "delete element ip {TABLE} policies {{ {group} }}\ndelete chain ip {TABLE} {name}\n{sets}"
        )
    }
}
