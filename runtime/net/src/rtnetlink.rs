//! Requests about links, addresses, routes and neighbours.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::Ipv4Net;
use netlink_packet_core::{Emitable, NlasIterator, ParseableParametrized};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use crate::netlink::{CREATE_NEW, CREATE_OR_REPLACE, DUMP, Message, Socket};

pub const LOOPBACK_INDEX: u32 = 1;

#[derive(Default)]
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

fn request(message: RouteNetlinkMessage, flags: u16) -> Message {
    let mut payload = vec![0; message.buffer_len()];
    message.emit(&mut payload);
    Message::new(message.message_type(), flags, &payload)
}

fn link_message(index: u32, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes = attributes.into();
    message
}

/// The peer is made in `peer_namespace`, as moving it there would wait for an RCU grace period. The kernel heeds the
/// peer's index only if the first end has one.
pub fn add_veth(end: VethEnd, peer: VethEnd, peer_namespace: BorrowedFd, mtu: u32) -> Message {
    let describe = |end: VethEnd, more: LinkAttribute| {
        let attributes = [
            LinkAttribute::IfName(end.name.into()),
            LinkAttribute::Address(end.mac.into()),
            LinkAttribute::Mtu(mtu),
            // The default is a queue for each CPU.
            LinkAttribute::NumTxQueues(1),
            LinkAttribute::NumRxQueues(1),
            more,
        ];
        link_message(end.index, attributes)
    };
    let peer = describe(peer, LinkAttribute::NetNsFd(peer_namespace.as_raw_fd()));
    let info = vec![
        LinkInfo::Kind(InfoKind::Veth),
        LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
    ];
    request(
        RouteNetlinkMessage::NewLink(describe(end, LinkAttribute::LinkInfo(info))),
        CREATE_NEW,
    )
}

pub fn change_link(index: u32, changes: impl Into<Vec<LinkAttribute>>) -> Message {
    request(
        RouteNetlinkMessage::SetLink(link_message(index, changes)),
        0,
    )
}

pub fn raise_link(index: u32, changes: impl Into<Vec<LinkAttribute>>) -> Message {
    let mut message = link_message(index, changes);
    message.header.flags = LinkFlags::Up;
    message.header.change_mask = LinkFlags::Up;
    request(RouteNetlinkMessage::SetLink(message), 0)
}

pub fn get_link(index: u32) -> Message {
    request(RouteNetlinkMessage::GetLink(link_message(index, [])), 0)
}

pub fn delete_link(index: u32) -> Message {
    request(RouteNetlinkMessage::DelLink(link_message(index, [])), 0)
}

/// All of a group's links go in the time that one takes.
pub fn delete_link_group(group: u32) -> Message {
    request(
        RouteNetlinkMessage::DelLink(link_message(0, [LinkAttribute::Group(group)])),
        0,
    )
}

pub fn add_address(index: u32, address: Ipv4Addr, prefix: u8) -> Message {
    let mut message = AddressMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.prefix_len = prefix;
    message.header.index = index;
    message.attributes = vec![
        AddressAttribute::Local(address.into()),
        AddressAttribute::Address(address.into()),
    ];
    request(RouteNetlinkMessage::NewAddress(message), CREATE_OR_REPLACE)
}

pub fn add_route(destination: Ipv4Net, via: Ipv4Addr, index: u32) -> Message {
    let message = route(destination, via, index);
    request(RouteNetlinkMessage::NewRoute(message), CREATE_OR_REPLACE)
}

pub fn add_route_from(
    source: Ipv4Addr,
    destination: Ipv4Net,
    via: Ipv4Addr,
    index: u32,
) -> Message {
    let mut message = route(destination, via, index);
    let source = RouteAttribute::PrefSource(RouteAddress::Inet(source));
    message.attributes.push(source);
    request(RouteNetlinkMessage::NewRoute(message), CREATE_OR_REPLACE)
}

fn route(destination: Ipv4Net, via: Ipv4Addr, index: u32) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = AddressFamily::Inet;
    message.header.destination_prefix_length = destination.prefix_len();
    message.header.table = RouteHeader::RT_TABLE_MAIN;
    message.header.protocol = RouteProtocol::Static;
    message.header.kind = RouteType::Unicast;
    message.header.flags = RouteFlags::Onlink;
    message.attributes = vec![
        RouteAttribute::Destination(RouteAddress::Inet(destination.network())),
        RouteAttribute::Gateway(RouteAddress::Inet(via)),
        RouteAttribute::Oif(index),
    ];
    message
}

/// Permanent entries do not count against the ARP table's limit, which is 1,024 for all namespaces together.
pub fn add_neighbour(index: u32, address: Ipv4Addr, mac: [u8; 6]) -> Message {
    let mut message = NeighbourMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.ifindex = index;
    message.header.state = NeighbourState::Permanent;
    message.attributes = vec![
        NeighbourAttribute::Destination(NeighbourAddress::Inet(address)),
        NeighbourAttribute::LinkLayerAddress(mac.into()),
    ];
    request(
        RouteNetlinkMessage::NewNeighbour(message),
        CREATE_OR_REPLACE,
    )
}

pub fn links(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let replies = socket.call([request(
        RouteNetlinkMessage::GetLink(LinkMessage::default()),
        DUMP,
    )])?;
    Ok(replies
        .iter()
        .filter_map(|reply| parse_link(reply))
        .collect())
}

pub fn link(socket: &mut Socket, index: u32) -> io::Result<Option<Link>> {
    match socket.call([get_link(index)]) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        replies => Ok(replies?.first().and_then(|reply| parse_link(reply))),
    }
}

/// Only the attributes that we use are parsed, so that no link is missed for one that a newer kernel has changed.
fn parse_link(reply: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(reply).ok()?;
    let mut link = Link {
        index: header.index,
        ..Link::default()
    };
    let attributes = NlasIterator::new(reply.get(header.buffer_len()..)?).map_while(Result::ok);
    for raw in attributes.filter(|raw| {
        matches!(
            raw.kind(),
            libc::IFLA_IFNAME | libc::IFLA_IFALIAS | libc::IFLA_MTU
        )
    }) {
        match LinkAttribute::parse_with_param(&raw, header.interface_family) {
            Ok(LinkAttribute::IfName(name)) => link.name = name,
            Ok(LinkAttribute::IfAlias(alias)) => link.alias = alias,
            Ok(LinkAttribute::Mtu(mtu)) => link.mtu = mtu,
            _ => {}
        }
    }
    Some(link)
}
