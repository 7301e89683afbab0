//! Forgetting tracked connections, so that a slot's next sandbox receives nothing meant for its last.

use std::io;
use std::net::Ipv4Addr;

use crate::netlink::{DUMP, Message, Socket, find_attribute, ignore_missing};

const GET: i32 = 1;
const DELETE: i32 = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_IP: u16 = 1;
const CTA_IP_V4_SRC: u16 = 1;

/// Forgets every connection whose source `is_stale`. It walks the whole host's table, so call it rarely.
pub fn forget(socket: &mut Socket, is_stale: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    let request = |command, flags| Message::netfilter(libc::NFNL_SUBSYS_CTNETLINK, command, flags);
    for connection in socket.call([request(GET, DUMP)])? {
        if let Some(tuple) = connection
            .get(4..)
            .and_then(|attributes| find_attribute(attributes, CTA_TUPLE_ORIG))
            && source(tuple).is_some_and(&is_stale)
        {
            ignore_missing(
                socket.call([
                    request(DELETE, 0).nested(CTA_TUPLE_ORIG, |message| message.raw(tuple))
                ]),
            )?;
        }
    }
    Ok(())
}

fn source(tuple: &[u8]) -> Option<Ipv4Addr> {
    let octets = find_attribute(find_attribute(tuple, CTA_TUPLE_IP)?, CTA_IP_V4_SRC)?;
    Some(Ipv4Addr::from(*octets.first_chunk::<4>()?))
}
