//! The handles that a node holds: [`Networks`] for its home and a [`Net`] for each sandbox.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{Error, ErrorKind, NetworkPolicy, Result, is_private};
use aenv_node_api::SandboxId;
use aenv_wire::init::Interface;
use anyhow::Context;
use ipnet::Ipv4Net;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::addresses::{GATEWAY, GUEST_ADDRESS, GUEST_PREFIX, Slot};
use crate::gateway::GatewayListener;
use crate::group::Membership;
use crate::netlink::Socket;
use crate::policy::Policy;
use crate::policy_chains::{Installed, PolicyChains};
use crate::router::Router;
use crate::router_firewall::RELEASED_GROUP;
use crate::sandbox::{LinkState, Sandbox};
use crate::slots::Slots;
use crate::{bandwidth, blocking, dns, guest_link, host_firewall, nft, rtnetlink};

const RECORD_VERSION: u32 = 1;
/// How long released links gather, to be deleted together.
const DELETION_DELAY: Duration = Duration::from_millis(100);
const HOST_FIREWALL_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Config {
    /// A folder of this home's own.
    pub dir: PathBuf,
    /// Private ranges that the operator opens to every sandbox, as if they were the internet.
    pub open_ranges: Vec<Ipv4Net>,
    /// Where DNS queries go. When empty, to the servers in the host's `/etc/resolv.conf`.
    pub resolvers: Vec<SocketAddr>,
    /// When absent, that of the host's default route, up to 1500.
    pub mtu: Option<u32>,
    /// For each sandbox, in each direction.
    pub bytes_a_second: Option<u64>,
}

impl Config {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            open_ranges: Vec::new(),
            resolvers: Vec::new(),
            mtu: None,
            bytes_a_second: None,
        }
    }

    fn validate(&self) -> Result<()> {
        let message = if let Some(range) = self.open_ranges.iter().find(|range| !is_private(range))
        {
            format!(
                "cannot open {range} to sandboxes: give a block inside one private range, such as 10.1.0.0/16"
            )
        } else if let Some(mtu) = self.mtu.filter(|mtu| !(576..=9000).contains(mtu)) {
            format!("an MTU of {mtu} is not usable: give 576 to 9000")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Invalid, message))
    }
}

/// What a restarted server needs, to adopt a sandbox's network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetRecord {
    version: u32,
    sandbox: SandboxId,
    slot: u32,
}

#[derive(Clone, Debug)]
pub struct Tap {
    /// For the jailer's `--netns`.
    pub netns: PathBuf,
    /// It differs for each sandbox, so loading a snapshot must override it.
    pub name: String,
    pub interface: Interface,
}

pub(crate) struct Home {
    pub router: Router,
    pub slots: Slots,
    chains: PolicyChains,
    open_ranges: Vec<Ipv4Net>,
    links_released: Notify,
    /// Read for the whole of any change, so that shutting down comes after all of them.
    is_open: RwLock<bool>,
}

impl Home {
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let router = Router::open(&config.dir, config.mtu)?;
        router.inside(|| bandwidth::install(config.bytes_a_second))?;
        let slots = Slots::load(&router)?;
        let chains = PolicyChains::load(&router)?;
        let open_ranges = config.open_ranges.clone();
        let home = Self {
            router,
            slots,
            chains,
            open_ranges,
            links_released: Notify::new(),
            is_open: true.into(),
        };
        home.install(&NetworkPolicy::default())?;
        Ok(home)
    }

    pub fn acquire(&self, id: SandboxId, policy: &NetworkPolicy) -> anyhow::Result<Arc<Sandbox>> {
        let policy = self.install(policy)?;
        self.slots.take(&self.router, |slot| {
            Sandbox::new(id, slot, LinkState::Absent, policy)
        })
    }

    fn adopt(&self, record: NetRecord, policy: &NetworkPolicy) -> anyhow::Result<Arc<Sandbox>> {
        let NetRecord {
            version,
            sandbox: id,
            slot,
        } = record;
        if version > RECORD_VERSION {
            let message =
                format!("a newer aenv made the network of sandbox {id}; upgrade this one");
            return Err(Error::new(ErrorKind::Invalid, message).into());
        }
        let gone = || {
            Error::new(
                ErrorKind::NotFound,
                format!("sandbox {id} has no network to adopt"),
            )
        };
        let slot = Slot::new(slot).ok_or_else(gone)?;
        let link = rtnetlink::link(&mut self.router.routing.lock(), slot.link_index())?;
        link.filter(|link| link.alias == id.as_str())
            .ok_or_else(gone)?;
        let sandbox = Sandbox::new(id.clone(), slot, LinkState::Attached, self.install(policy)?);
        let sandbox = self.slots.adopt(sandbox).ok_or_else(gone)?;
        guest_link::set_group(&self.router, slot, sandbox.policy().group())?;
        Ok(sandbox)
    }

    fn install(&self, policy: &NetworkPolicy) -> anyhow::Result<Installed> {
        self.chains
            .install(&self.router, Policy::new(policy, &self.open_ranges)?)
    }

    fn release(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        if sandbox.release(&self.router)? {
            self.slots.free(sandbox.slot);
            self.links_released.notify_one();
        }
        Ok(())
    }

    fn sweep(&self) -> anyhow::Result<usize> {
        let unowned = self.slots.unowned();
        for slot in &unowned {
            guest_link::set_group(&self.router, *slot, RELEASED_GROUP)?;
            self.slots.free(*slot);
        }
        self.router.delete_released_links()?;
        self.chains.adoption_is_over();
        Ok(unowned.len())
    }

    fn shutdown(&self) -> anyhow::Result<()> {
        let mut is_open = self.is_open.write();
        if *is_open {
            self.slots
                .owners()
                .iter()
                .try_for_each(|sandbox| self.release(sandbox))?;
            self.sweep()?;
            self.router.remove()?;
            *is_open = false;
        }
        Ok(())
    }

    fn hold_open(&self) -> Result<RwLockReadGuard<'_, bool>> {
        Some(self.is_open.read())
            .filter(|is_open| **is_open)
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Conflict,
                    "the sandboxes' network has been shut down",
                )
            })
    }

    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let home = self.clone();
        blocking(move || {
            let _open = home.hold_open()?;
            work(&home)
        })
        .await
    }
}

/// The networks of one home. Dropping the last clone stops DNS, and leaves all else for a later server to adopt.
#[derive(Clone)]
pub struct Networks {
    home: Arc<Home>,
    tasks: Arc<Mutex<JoinSet<()>>>,
}

impl Networks {
    /// Builds the home's router, or finds the one that an earlier server left.
    pub async fn open(config: Config) -> Result<Self> {
        config.validate()?;
        let resolvers = config.resolvers.clone();
        let (home, dns) = blocking(move || {
            let home = Arc::new(Home::open(&config)?);
            Ok((home.clone(), dns::Server::bind(home, resolvers)?))
        })
        .await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(dns.serve());
        tasks.spawn(delete_released_links(home.clone()));
        tasks.spawn(keep_host_firewall(home.clone()));
        Ok(Self {
            home,
            tasks: Arc::new(tasks.into()),
        })
    }

    pub async fn acquire(&self, sandbox: &SandboxId, policy: &NetworkPolicy) -> Result<Net> {
        let id = sandbox.clone();
        let policy = policy.clone();
        let sandbox = self
            .home
            .change(move |home| home.acquire(id, &policy))
            .await?;
        Ok(Net {
            home: self.home.clone(),
            sandbox,
        })
    }

    /// Takes over the network of a running sandbox after a restart. `NotFound` if its link is gone.
    pub async fn adopt(&self, record: &NetRecord, policy: &NetworkPolicy) -> Result<Net> {
        let record = record.clone();
        let policy = policy.clone();
        let sandbox = self
            .home
            .change(move |home| home.adopt(record, &policy))
            .await?;
        Ok(Net {
            home: self.home.clone(),
            sandbox,
        })
    }

    /// Removes the links that an earlier server left and nobody adopted, and returns how many there were.
    pub async fn sweep(&self) -> Result<usize> {
        self.home.change(Home::sweep).await
    }

    /// Listens on a TCP port of [`GATEWAY`], which every sandbox can reach whatever its policy.
    pub async fn listen(&self, port: u16) -> Result<GatewayListener> {
        let home = self.home.clone();
        self.home
            .change(move |_| GatewayListener::bind(home, port))
            .await
    }

    /// Leaves no link, mount or rule. The namespace goes when the last handle is dropped.
    pub async fn shutdown(&self) -> Result<()> {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        let home = self.home.clone();
        blocking(move || home.shutdown()).await
    }
}

/// One sandbox's network. Dropping it leaves the network up.
#[derive(Clone)]
pub struct Net {
    pub(crate) home: Arc<Home>,
    pub(crate) sandbox: Arc<Sandbox>,
}

impl Net {
    /// It never changes.
    pub fn record(&self) -> NetRecord {
        NetRecord {
            version: RECORD_VERSION,
            sandbox: self.sandbox.id.clone(),
            slot: self.sandbox.slot.number(),
        }
    }

    /// Makes it a service's, once and before it is attached.
    pub fn with_membership(self, membership: Option<Membership>) -> Self {
        if let Some(membership) = membership {
            self.sandbox.membership.get_or_init(|| membership);
        }
        self
    }

    pub fn membership(&self) -> Option<&Membership> {
        self.sandbox.membership.get()
    }

    /// How a microVM must configure its `eth0`.
    pub fn interface(&self) -> Interface {
        Interface {
            address: GUEST_ADDRESS,
            prefix: GUEST_PREFIX,
            gateway: GATEWAY,
            mtu: self.home.router.mtu,
            group_address: self.membership().map(|it| it.address),
        }
    }

    /// It applies to open connections too. After an error the old policy stands.
    pub async fn set_policy(&self, policy: &NetworkPolicy) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let policy = policy.clone();
        self.home
            .change(move |home| sandbox.set_policy(&home.router, home.install(&policy)?))
            .await
    }

    /// Gives an empty network namespace its loopback, `eth0` and default route. It replaces any earlier link.
    pub async fn attach_container(&self, netns: BorrowedFd<'_>) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let netns = netns.try_clone_to_owned();
        self.home
            .change(move |home| {
                let netns = netns.context("cannot hold the container's network namespace")?;
                sandbox.attach(&home.router, |link| link.add_veth(netns.as_fd()))
            })
            .await
    }

    /// Makes a tap that a process with this user and group may open. It replaces any earlier link.
    pub async fn attach_vm(&self, uid: u32, gid: u32) -> Result<Tap> {
        let sandbox = self.sandbox.clone();
        self.home
            .change(move |home| sandbox.attach(&home.router, |link| link.add_tap(uid, gid)))
            .await?;
        let netns = self.home.router.path.clone();
        Ok(Tap {
            netns,
            name: self.sandbox.slot.link_name(),
            interface: self.interface(),
        })
    }

    /// Stops all traffic at once; the link is deleted moments later. It may be called again, and after a shutdown.
    pub async fn release(&self) -> Result<()> {
        let Self { home, sandbox } = self.clone();
        blocking(move || home.release(&sandbox)).await
    }
}

async fn delete_released_links(home: Arc<Home>) {
    loop {
        home.links_released.notified().await;
        tokio::time::sleep(DELETION_DELAY).await;
        if let Err(error) = home
            .change(|home| home.router.delete_released_links())
            .await
        {
            tracing::warn!("{error}");
        }
    }
}

/// Reloading the host's firewall usually begins by flushing everybody's rules.
async fn keep_host_firewall(home: Arc<Home>) {
    let mut seen = None;
    loop {
        tokio::time::sleep(HOST_FIREWALL_CHECK_INTERVAL).await;
        let checked = home.change(move |home| {
            let generation = nft::generation(&mut Socket::netfilter()?)?;
            if generation != seen {
                host_firewall::repair(home.router.uplink)?;
            }
            Ok(generation)
        });
        match checked.await {
            Ok(generation) => seen = generation,
            Err(error) => tracing::warn!("cannot check the host's rules for sandboxes: {error}"),
        }
    }
}
