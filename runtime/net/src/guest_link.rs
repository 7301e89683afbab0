//! The link between a guest and the router: a veth pair for a container, a tap for a microVM.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use netlink_packet_route::link::LinkAttribute::{self, Address, Group, IfAlias, Mtu};
use nix::errno::Errno;

use crate::addresses::{
    GATEWAY, GATEWAY_MAC_BYTES, GROUP_RANGE, GUEST_ADDRESS, GUEST_MAC_BYTES, GUEST_PREFIX, Slot,
};
use crate::namespace::{self, sysctl};
use crate::netlink::{Message, Socket, ignore_missing};
use crate::router::Router;
use crate::rtnetlink::{self, LOOPBACK_INDEX, VethEnd};

/// The same in every container, for restored programs that remember it, and above the kernel's fallback tunnels.
const ETH0_INDEX: u32 = 64;

pub struct GuestLink<'a> {
    pub router: &'a Router,
    pub slot: Slot,
    pub owner: &'a SandboxId,
    /// The device group, which selects the policy.
    pub group: u32,
    /// That of a service, in its group of sandboxes.
    pub group_address: Option<Ipv4Addr>,
}

impl GuestLink<'_> {
    pub fn add_veth(&self, container: BorrowedFd) -> Result<()> {
        let mut guest = namespace::inside(container, || {
            namespace::disable_ipv6("default")?;
            sysctl("ipv4/ip_unprivileged_port_start", "0")?;
            sysctl("ipv4/ping_group_range", "0 2147483647")?;
            Ok(Socket::routing()?)
        })?;
        let name = self.slot.link_name();
        let index = self.slot.link_index();
        let end = VethEnd {
            name: &name,
            index,
            mac: GATEWAY_MAC_BYTES,
        };
        let eth0 = VethEnd {
            name: "eth0",
            index: ETH0_INDEX,
            mac: GUEST_MAC_BYTES,
        };
        self.call([rtnetlink::add_veth(end, eth0, container, self.router.mtu)])?;
        self.connect(Vec::new())?;
        guest.call([
            rtnetlink::raise_link(LOOPBACK_INDEX, []),
            rtnetlink::raise_link(ETH0_INDEX, []),
            rtnetlink::add_address(ETH0_INDEX, GUEST_ADDRESS, GUEST_PREFIX),
            rtnetlink::add_neighbour(ETH0_INDEX, GATEWAY, GATEWAY_MAC_BYTES),
            rtnetlink::add_route(Ipv4Net::default(), GATEWAY, ETH0_INDEX),
        ])?;
        if let Some(address) = self.group_address {
            guest.call([
                rtnetlink::add_address(ETH0_INDEX, address, 32),
                rtnetlink::add_route_from(address, GROUP_RANGE, GATEWAY, ETH0_INDEX),
            ])?;
        }
        // Our end drops packets until the kernel notices its carrier, and asking about the link makes it look.
        self.call([rtnetlink::get_link(index)])
    }

    pub fn add_tap(&self, uid: u32, gid: u32) -> Result<()> {
        self.router.inside(|| create_tap(self.slot, uid, gid))?;
        self.connect(vec![
            Address(GATEWAY_MAC_BYTES.into()),
            Mtu(self.router.mtu),
        ])
    }

    fn connect(&self, mut changes: Vec<LinkAttribute>) -> Result<()> {
        let index = self.slot.link_index();
        changes.extend([Group(self.group), IfAlias(self.owner.as_str().into())]);
        self.call([
            rtnetlink::raise_link(index, changes),
            rtnetlink::add_neighbour(index, GUEST_ADDRESS, GUEST_MAC_BYTES),
            rtnetlink::add_route(self.slot.address().into(), GUEST_ADDRESS, index),
        ])
    }

    fn call(&self, requests: impl IntoIterator<Item = Message>) -> Result<()> {
        self.router.routing.lock().call(requests)?;
        Ok(())
    }
}

/// A container's link goes with its namespace, so it may be missing.
pub fn set_group(router: &Router, slot: Slot, group: u32) -> Result<()> {
    let request = rtnetlink::change_link(slot.link_index(), [Group(group)]);
    ignore_missing(router.routing.lock().call([request])).context("cannot change a sandbox's link")
}

fn create_tap(slot: Slot, uid: u32, gid: u32) -> Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    let tun = tun.context("cannot open /dev/net/tun; the kernel needs its tun module")?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    let name = slot.link_name();
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&(flags as u16).to_ne_bytes());
    let fd = tun.as_raw_fd();
    let index = slot.link_index();
    // SAFETY: the first two calls get pointers to a live integer and to a buffer the size of `ifreq`, as they expect.
    // The others take their argument by value.
    unsafe {
        Errno::result(libc::ioctl(fd, libc::TUNSETIFINDEX, &raw const index))?;
        Errno::result(libc::ioctl(fd, libc::TUNSETIFF, request.as_mut_ptr()))?;
        Errno::result(libc::ioctl(fd, libc::TUNSETOWNER, libc::c_ulong::from(uid)))?;
        Errno::result(libc::ioctl(fd, libc::TUNSETGROUP, libc::c_ulong::from(gid)))?;
        Errno::result(libc::ioctl(fd, libc::TUNSETPERSIST, 1 as libc::c_ulong))?;
    }
    Ok(())
}
