//! The address plan. What a guest sees of it lives on in snapshots, so it can never change.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// Every guest's address. 192.0.0.0/29 is reserved for links within one host, so it hides no real network.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// The guest's router, where it also finds the host's open ports and [`crate::Networks::listen`].
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const NAMESERVER: Ipv4Addr = GATEWAY;
/// A microVM's interface must be given this address.
pub const GUEST_MAC: &str = "02:61:65:00:00:02";
/// How many networks one home can hold.
pub const MAX_SANDBOXES: u16 = 4000;

pub(crate) const GUEST_PREFIX: u8 = 30;
pub(crate) const GUEST_MAC_BYTES: [u8; 6] = [0x02, 0x61, 0x65, 0, 0, 2];
pub(crate) const GATEWAY_MAC_BYTES: [u8; 6] = [0x02, 0x61, 0x65, 0, 0, 1];

/// The services of a group have the addresses from the second of this range up, in every copy of it.
pub(crate) const GROUP_RANGE: Ipv4Net = block([10, 213, 213, 0], aenv_wire::init::GROUP_PREFIX);
pub(crate) const SLOT_RANGE: Ipv4Net = block([240, 0, 0, 0], 4);
pub(crate) const UPLINK_RANGE: Ipv4Net = block([169, 254, 213, 0], 24);

pub(crate) const fn block([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// The address with this high half whose halves have the same ones' complement sum as `model`'s.
fn with_checksum_of(model: Ipv4Addr, high: u32) -> Ipv4Addr {
    let low = (model.to_bits() % 0xffff + 0xffff - high) % 0xffff;
    Ipv4Addr::from_bits(high << 16 | low)
}

/// A sandbox's place in the router. It fixes the link's name and index, and the address that stands for the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot(u16);

impl Slot {
    const FIRST_LINK_INDEX: u32 = 1000;
    const FIRST_HIGH_HALF: u32 = 0xf000;

    pub fn new(number: u32) -> Option<Self> {
        u16::try_from(number)
            .ok()
            .filter(|number| *number < MAX_SANDBOXES)
            .map(Self)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..MAX_SANDBOXES).map(Self)
    }

    pub fn number(self) -> u32 {
        self.0.into()
    }

    pub fn link_name(self) -> String {
        format!("sb{}", self.0)
    }

    pub fn link_index(self) -> u32 {
        Self::FIRST_LINK_INDEX + self.number()
    }

    pub fn of_link_index(index: u32) -> Option<Self> {
        Self::new(index.checked_sub(Self::FIRST_LINK_INDEX)?)
    }

    /// Its halves have the same ones' complement sum as the guest address's, so swapping one for the other keeps
    /// every checksum right, even in fragments and in the packet that an ICMP error quotes.
    pub fn address(self) -> Ipv4Addr {
        with_checksum_of(GUEST_ADDRESS, Self::FIRST_HIGH_HALF + self.number())
    }

    pub fn of_address(address: Ipv4Addr) -> Option<Self> {
        Self::new((address.to_bits() >> 16).checked_sub(Self::FIRST_HIGH_HALF)?)
            .filter(|slot| slot.address() == address)
    }
}

/// The link between one home's router and the host. Its number is unique on the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Uplink(u8);

impl Uplink {
    pub const PREFIX: u8 = 31;

    pub fn all() -> impl Iterator<Item = Self> {
        (0..128).map(Self)
    }

    /// The name of the host's end, and of the host's nftables table for it.
    pub fn name(self) -> String {
        format!("aenv{}", self.0)
    }

    pub fn host_mac(self) -> [u8; 6] {
        [0x02, 0x61, 0x65, 0, 1, self.0]
    }

    pub fn host_address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(UPLINK_RANGE.network().to_bits() + 2 * u32::from(self.0))
    }

    pub fn router_address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.host_address().to_bits() + 1)
    }

    /// The source that the router's packets have on the uplink, until the host's table puts the router's back.
    ///
    /// Linux drops any packet from a multicast address, so nothing gets in while that table is missing. Like a slot's
    /// address, it leaves every checksum right.
    pub fn masked_address(self) -> Ipv4Addr {
        with_checksum_of(self.router_address(), 0xef00)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_its_own_address_with_the_guests_checksum() {
        let checksum = |address: Ipv4Addr| address.to_bits() % 0xffff;
        for slot in Slot::all() {
            assert!(SLOT_RANGE.contains(&slot.address()));
            assert_eq!(checksum(slot.address()), checksum(GUEST_ADDRESS));
            assert_eq!(Slot::of_address(slot.address()), Some(slot));
            assert_eq!(Slot::of_link_index(slot.link_index()), Some(slot));
        }
        assert_eq!(Slot::of_address(Ipv4Addr::new(240, 0, 0, 1)), None);
    }

    #[test]
    fn every_masked_address_is_multicast_with_the_routers_checksum() {
        for uplink in Uplink::all() {
            assert!(uplink.masked_address().is_multicast());
            assert_eq!(
                uplink.masked_address().to_bits() % 0xffff,
                uplink.router_address().to_bits() % 0xffff
            );
        }
    }

    #[test]
    fn both_spellings_of_the_guests_mac_agree() {
        assert_eq!(GUEST_MAC.replace(':', ""), hex::encode(GUEST_MAC_BYTES));
    }
}
