//! A home's router: the namespace that holds every guest's link, and its uplink to the host.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ipnet::Ipv4Net;
use netlink_packet_route::link::LinkAttribute::{IfAlias, IfName, Mtu};
use parking_lot::Mutex;

use crate::addresses::{GATEWAY, GATEWAY_MAC_BYTES, Uplink};
use crate::host_firewall;
use crate::namespace::{self, sysctl};
use crate::netlink::{Socket, ignore_missing};
use crate::router_firewall::{self, RELEASED_GROUP, UPLINK};
use crate::rtnetlink::{self, LOOPBACK_INDEX, VethEnd};

const ETHERNET_MTU: u32 = 1500;

/// A new namespace copies the host's values, which may be anything.
const SYSCTLS: [(&str, &str); 11] = [
    ("ipv4/ip_forward", "1"),
    ("ipv4/conf/default/forwarding", "1"),
    // The guest address has no route, and the gateway address is on no guest's link.
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/all/arp_ignore", "0"),
    ("ipv4/conf/default/arp_ignore", "0"),
    ("ipv4/conf/all/arp_filter", "0"),
    ("ipv4/conf/default/arp_filter", "0"),
    ("ipv4/conf/all/accept_source_route", "0"),
    // A refusal should never turn into a timeout.
    ("ipv4/icmp_ratemask", "0"),
    // Firecracker runs in this namespace, and must not take a service's port while the server is down.
    ("ipv4/ip_local_port_range", "65535 65535"),
];

pub struct Router {
    pub path: PathBuf,
    pub uplink: Uplink,
    pub mtu: u32,
    pub routing: Mutex<Socket>,
    pub netfilter: Mutex<Socket>,
    /// Deleting is slow, so it has a socket of its own.
    deleting: Mutex<Socket>,
    namespace: File,
}

impl Router {
    /// Every step can be repeated, so this also finishes what a crash interrupted.
    pub fn open(dir: &Path, mtu: Option<u32>) -> Result<Self> {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let path = dir.canonicalize()?.join("router");
        let namespace = namespace::open_pinned(&path)?;
        let (mut routing, deleting, netfilter) = namespace::inside(&namespace, || {
            SYSCTLS
                .iter()
                .try_for_each(|(name, value)| sysctl(name, value))?;
            sysctl("ipv4/ip_unprivileged_port_start", "65535")?;
            namespace::disable_ipv6("default")?;
            Ok((
                Socket::routing()?,
                Socket::routing()?,
                Socket::netfilter().context("the kernel has no netfilter")?,
            ))
        })?;
        let mut host = Socket::routing()?;
        let mtu = mtu.map_or_else(|| default_route_mtu(&mut host), Ok)?;
        let uplink = match find_uplink(&mut host, &namespace)? {
            Some((uplink, _)) => uplink,
            None => create_uplink(&mut host, &mut routing, &namespace, mtu)?,
        };
        let routing = routing.into();
        let deleting = deleting.into();
        let netfilter = netfilter.into();
        let router = Self {
            path,
            uplink,
            mtu,
            routing,
            netfilter,
            deleting,
            namespace,
        };
        // The host's rules first: they also take the packets of a router that an earlier version left.
        host_firewall::install(uplink)?;
        router.inside(|| router_firewall::install(uplink))?;
        router
            .connect(&mut host)
            .context("cannot connect the sandboxes' router to the host")?;
        Ok(router)
    }

    pub fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        namespace::inside(&self.namespace, work)
    }

    pub fn delete_released_links(&self) -> Result<()> {
        ignore_missing(
            self.deleting
                .lock()
                .call([rtnetlink::delete_link_group(RELEASED_GROUP)]),
        )
        .context("cannot delete the links of released networks")
    }

    pub fn delete_link(&self, index: u32) -> Result<()> {
        ignore_missing(self.deleting.lock().call([rtnetlink::delete_link(index)]))
            .context("cannot delete a link")
    }

    /// The rules go before the uplink does, since another home may then take its name.
    pub fn remove(&self) -> Result<()> {
        let mut host = Socket::routing()?;
        if let Some((uplink, index)) = find_uplink(&mut host, &self.namespace)? {
            host_firewall::remove(uplink)?;
            ignore_missing(host.call([rtnetlink::delete_link(index)]))?;
        }
        namespace::unpin(&self.path)
    }

    fn connect(&self, host: &mut Socket) -> Result<()> {
        let name = self.uplink.name();
        let uplink = self.uplink;
        namespace::disable_ipv6(&name)?;
        // Writing it resets other settings, so only when it must change.
        if fs::read_to_string("/proc/sys/net/ipv4/ip_forward")?.trim() == "0" {
            sysctl("ipv4/ip_forward", "1")?;
        }
        sysctl(&format!("ipv4/conf/{name}/forwarding"), "1")?;
        sysctl(&format!("ipv4/conf/{name}/route_localnet"), "1")?;
        let index = index_of(host, &name)?.context("the uplink has gone")?;
        host.call([
            rtnetlink::raise_link(index, [Mtu(self.mtu)]),
            rtnetlink::add_address(index, uplink.host_address(), Uplink::PREFIX),
        ])?;
        let mut routing = self.routing.lock();
        let peer = index_of(&mut routing, UPLINK)?.context("the uplink has gone")?;
        routing.call([
            rtnetlink::raise_link(LOOPBACK_INDEX, []),
            rtnetlink::add_address(LOOPBACK_INDEX, GATEWAY, 32),
            rtnetlink::raise_link(peer, [Mtu(self.mtu)]),
            rtnetlink::add_address(peer, uplink.router_address(), Uplink::PREFIX),
            rtnetlink::add_route(Ipv4Net::default(), uplink.host_address(), peer),
        ])?;
        Ok(())
    }
}

/// Marks the host's end of an uplink with its router, and with the version of the router's layout.
fn uplink_alias(namespace: &File) -> Result<String> {
    Ok(format!(
        "aenv router v1 net:[{}]",
        namespace.metadata()?.ino()
    ))
}

fn find_uplink(host: &mut Socket, namespace: &File) -> Result<Option<(Uplink, u32)>> {
    let alias = uplink_alias(namespace)?;
    let link = rtnetlink::links(host)?
        .into_iter()
        .find(|link| link.alias == alias);
    Ok(link.and_then(|link| {
        Some((
            Uplink::all().find(|uplink| uplink.name() == link.name)?,
            link.index,
        ))
    }))
}

/// Homes agree on numbers through the kernel, which gives a name to only one link.
fn create_uplink(
    host: &mut Socket,
    routing: &mut Socket,
    namespace: &File,
    mtu: u32,
) -> Result<Uplink> {
    if let Some(unfinished) = index_of(routing, UPLINK)? {
        ignore_missing(routing.call([rtnetlink::delete_link(unfinished)]))?;
    }
    for uplink in Uplink::all() {
        let name = uplink.name();
        let end = VethEnd {
            name: &name,
            index: 0,
            mac: uplink.host_mac(),
        };
        let peer = VethEnd {
            name: UPLINK,
            index: 0,
            mac: GATEWAY_MAC_BYTES,
        };
        match host.call([rtnetlink::add_veth(end, peer, namespace.as_fd(), mtu)]) {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => continue,
            result => {
                result.context("cannot make a veth link; the kernel needs its veth module")?
            }
        };
        let alias = uplink_alias(namespace)?;
        host.call([rtnetlink::change_link(0, [IfName(name), IfAlias(alias)])])?;
        return Ok(uplink);
    }
    bail!(
        "{} homes have networks on this host already; run `aenv shutdown` in one",
        Uplink::all().count()
    )
}

fn index_of(socket: &mut Socket, name: &str) -> Result<Option<u32>> {
    Ok(rtnetlink::links(socket)?
        .iter()
        .find(|link| link.name == name)
        .map(|link| link.index))
}

/// At most Ethernet's, which every host can carry.
fn default_route_mtu(host: &mut Socket) -> Result<u32> {
    let routes = fs::read_to_string("/proc/thread-self/net/route")?;
    let rows = routes
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let exits: Vec<_> = rows
        .filter(|row| row.get(7) == Some(&"00000000"))
        .map(|row| row[0])
        .collect();
    let links = rtnetlink::links(host)?;
    Ok(links
        .iter()
        .filter(|link| exits.contains(&link.name.as_str()))
        .map(|link| link.mtu)
        .fold(ETHERNET_MTU, u32::min))
}
