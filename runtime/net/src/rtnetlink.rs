//! Requests about links, addresses, routes and neighbours.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::Ipv4Net;

use crate::netlink::{CREATE_NEW, CREATE_OR_REPLACE, DUMP, Message, Socket, find_attribute, read_u32};

pub const LOOPBACK_INDEX: u32 = 1;

const INET: u8 = libc::AF_INET as u8;
const UP: u32 = libc::IFF_UP as u32;
const VETH_INFO_PEER: u16 = 1;
const RTNH_F_ONLINK: u32 = 4;

pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mtu: u32,
}

pub struct VethEnd<'a> {
    pub name: &'a str,
    /// Zero lets the kernel choose.
    pub index: u32,
    pub mac: [u8; 6],
}

/// `struct ifinfomsg`, which raises `flags` and leaves the others alone.
fn link_head(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// The peer is made in `peer_namespace`, as moving it there would wait for an RCU grace period. The kernel heeds the
/// peer's index only if the first end has one.
pub fn add_veth(end: VethEnd, peer: VethEnd, peer_namespace: BorrowedFd, mtu: u32) -> Message {
    let describe = |message: Message, end: VethEnd| {
        message
            .text(libc::IFLA_IFNAME, end.name)
            .bytes(libc::IFLA_ADDRESS, &end.mac)
            .u32(libc::IFLA_MTU, mtu)
            // The default is a queue for each CPU.
            .u32(libc::IFLA_NUM_TX_QUEUES, 1)
            .u32(libc::IFLA_NUM_RX_QUEUES, 1)
    };
    let describe_peer = |message: Message| {
        describe(message.raw(&link_head(peer.index, 0)), peer)
            .u32(libc::IFLA_NET_NS_FD, peer_namespace.as_raw_fd().cast_unsigned())
    };
    let message = Message::new(libc::RTM_NEWLINK, CREATE_NEW, &link_head(end.index, 0));
    describe(message, end).nested(libc::IFLA_LINKINFO, |info| {
        info.text(libc::IFLA_INFO_KIND, "veth")
            .nested(libc::IFLA_INFO_DATA, |data| data.nested(VETH_INFO_PEER, describe_peer))
    })
}

/// The changes are attributes that the caller adds.
pub fn change_link(index: u32) -> Message {
    Message::new(libc::RTM_SETLINK, 0, &link_head(index, 0))
}

pub fn raise_link(index: u32) -> Message {
    Message::new(libc::RTM_SETLINK, 0, &link_head(index, UP))
}

pub fn get_link(index: u32) -> Message {
    Message::new(libc::RTM_GETLINK, 0, &link_head(index, 0))
}

pub fn delete_link(index: u32) -> Message {
    Message::new(libc::RTM_DELLINK, 0, &link_head(index, 0))
}

/// All of a group's links go in the time that one takes.
pub fn delete_link_group(group: u32) -> Message {
    delete_link(0).u32(libc::IFLA_GROUP, group)
}

pub fn add_address(index: u32, address: Ipv4Addr, prefix: u8) -> Message {
    Message::new(libc::RTM_NEWADDR, CREATE_OR_REPLACE, &[INET, prefix, 0, libc::RT_SCOPE_UNIVERSE])
        .raw(&index.to_ne_bytes())
        .bytes(libc::IFA_LOCAL, &address.octets())
        .bytes(libc::IFA_ADDRESS, &address.octets())
}

pub fn add_route(destination: Ipv4Net, via: Ipv4Addr, index: u32) -> Message {
    let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_UNIVERSE);
    let head = [INET, destination.prefix_len(), 0, 0, table, libc::RTPROT_STATIC, scope, libc::RTN_UNICAST];
    Message::new(libc::RTM_NEWROUTE, CREATE_OR_REPLACE, &head)
        .raw(&RTNH_F_ONLINK.to_ne_bytes())
        .bytes(libc::RTA_DST, &destination.network().octets())
        .bytes(libc::RTA_GATEWAY, &via.octets())
        .u32(libc::RTA_OIF, index)
}

/// Permanent entries do not count against the ARP table's limit, which is 1,024 for all namespaces together.
pub fn add_neighbour(index: u32, address: Ipv4Addr, mac: [u8; 6]) -> Message {
    Message::new(libc::RTM_NEWNEIGH, CREATE_OR_REPLACE, &[INET, 0, 0, 0])
        .raw(&index.to_ne_bytes())
        .raw(&libc::NUD_PERMANENT.to_ne_bytes())
        .raw(&[0, 0])
        .bytes(libc::NDA_DST, &address.octets())
        .bytes(libc::NDA_LLADDR, &mac)
}

pub fn links(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let replies = socket.call([Message::new(libc::RTM_GETLINK, DUMP, &link_head(0, 0))])?;
    Ok(replies.iter().filter_map(|reply| parse_link(reply)).collect())
}

pub fn link(socket: &mut Socket, index: u32) -> io::Result<Option<Link>> {
    match socket.call([get_link(index)]) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        replies => Ok(replies?.first().and_then(|reply| parse_link(reply))),
    }
}

fn parse_link(reply: &[u8]) -> Option<Link> {
    let attributes = reply.get(size_of::<libc::ifinfomsg>()..)?;
    let text = |kind| {
        String::from_utf8_lossy(find_attribute(attributes, kind).unwrap_or_default()).trim_end_matches('\0').to_owned()
    };
    Some(Link {
        index: read_u32(reply, 4)?,
        name: text(libc::IFLA_IFNAME),
        alias: text(libc::IFLA_IFALIAS),
        mtu: read_u32(find_attribute(attributes, libc::IFLA_MTU)?, 0)?,
    })
}
