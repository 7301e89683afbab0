//! The private network of one copy of a group.
//!
//! Each service has a second address, which is the same in every copy. The router lets a packet from that address pass
//! only if its link and both its addresses are a pair that it has been given. It then routes the packet by the receiver's
//! slot, and puts the address back.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result, Service};
use anyhow::Context;
use parking_lot::Mutex;

use crate::addresses::{GROUP_RANGE, Slot};
use crate::networks::{Home, Net};
use crate::nft::{self, Change, Entries};
use crate::router::Router;
use crate::router_firewall::{GROUP_ADDRESSES, GROUP_PAIRS, TABLE};

/// What one service knows of its group's network.
#[derive(Clone, Debug)]
pub struct Membership {
    pub address: Ipv4Addr,
    /// In lower case: its own, and those of the services that it reaches.
    names: HashMap<String, Ipv4Addr>,
}

impl Membership {
    /// That of one of `services`, whose order must never change.
    pub fn of(index: usize, services: &[&Service]) -> Self {
        let known = services
            .iter()
            .enumerate()
            .filter(|(other, service)| *other == index || services[index].reaches(service));
        let names = known.flat_map(|(other, service)| {
            service
                .names()
                .map(move |name| (name.to_ascii_lowercase(), address_of(other)))
        });
        Self {
            address: address_of(index),
            names: names.collect(),
        }
    }

    pub fn is_other_service(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(it) if GROUP_RANGE.contains(&it) && it != self.address)
    }

    pub(crate) fn look_up(&self, name: &str) -> Option<Ipv4Addr> {
        self.names.get(name).copied()
    }
}

fn address_of(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(GROUP_RANGE.network().to_bits() + 2 + index as u32)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Passage {
    Open,
    Cut,
    /// One of the slots may be another sandbox's by now.
    Ended,
}

/// The router's entries for one copy of a group.
pub(crate) struct Pairs {
    entries: [Entries; 2],
    passage: Mutex<Passage>,
}

impl Pairs {
    fn new(members: &[(Slot, &Service)]) -> Self {
        let mut pairs = Entries::new(GROUP_PAIRS);
        let mut addresses = Entries::new(GROUP_ADDRESSES);
        for (from, (slot, sender)) in members.iter().enumerate() {
            let source = address_of(from).octets();
            addresses.add(slot.address().octets().into(), source);
            for (to, (other_slot, receiver)) in members.iter().enumerate() {
                if to != from && sender.reaches(receiver) {
                    let link = slot.link_index().to_ne_bytes();
                    let key = [link, source, address_of(to).octets()].concat();
                    pairs.add(key, other_slot.address().octets());
                }
            }
        }
        Self {
            entries: [pairs, addresses],
            passage: Mutex::new(Passage::Cut),
        }
    }

    pub fn set(&self, router: &Router, wanted: Passage) -> anyhow::Result<()> {
        let mut passage = self.passage.lock();
        let change = match (*passage, wanted) {
            (Passage::Ended, Passage::Open) => {
                let message = "a service of the group has no network any more";
                return Err(Error::new(ErrorKind::NotRunning, message).into());
            }
            (Passage::Ended, _) | (Passage::Open, Passage::Open) => return Ok(()),
            (Passage::Cut, Passage::Open) => Some(Change::Add),
            (Passage::Open, _) => Some(Change::Delete),
            (Passage::Cut, _) => None,
        };
        if let Some(change) = change {
            nft::change_maps(&mut router.netfilter.lock(), TABLE, change, &self.entries)
                .context("cannot change the group's network")?;
        }
        *passage = wanted;
        Ok(())
    }
}

/// It starts cut, and ends when any of its services' networks is released.
pub struct GroupNetwork {
    home: Arc<Home>,
    pairs: Arc<Pairs>,
}

impl GroupNetwork {
    /// In the order that each [`Membership`] was made from.
    pub fn new(main: (&Net, &Service), others: &[(&Net, &Service)]) -> Self {
        let members = || std::iter::once(&main).chain(others);
        let slots: Vec<_> = members()
            .map(|(net, service)| (net.sandbox.slot, *service))
            .collect();
        let pairs = Arc::new(Pairs::new(&slots));
        members().for_each(|(net, _)| net.sandbox.set_pairs(pairs.clone()));
        Self {
            home: main.0.home.clone(),
            pairs,
        }
    }

    pub async fn open(&self) -> Result<()> {
        self.set(Passage::Open).await
    }

    /// Packets between the services are dropped in silence, so that TCP sends them again later.
    pub async fn cut(&self) -> Result<()> {
        self.set(Passage::Cut).await
    }

    async fn set(&self, passage: Passage) -> Result<()> {
        let pairs = self.pairs.clone();
        self.home
            .change(move |home| pairs.set(&home.router, passage))
            .await
    }
}
