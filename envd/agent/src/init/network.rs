//! A microVM's interfaces, set up with ioctls since the image may have no tools.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use aenv_wire::init::{GROUP_PREFIX, Interface};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::error::{Context, Result};

pub fn bring_up(name: &str) -> Result<()> {
    let flags = (libc::IFF_UP | libc::IFF_MULTICAST) as libc::c_short;
    set(name, libc::SIOCSIFFLAGS, |request| {
        request.ifr_ifru.ifru_flags = flags
    })
    .doing(&format!("bring {name} up"))
}

pub fn configure(interface: &Interface) -> Result<()> {
    set_address("eth0", interface.address, interface.prefix)
        .and_then(|()| {
            set("eth0", libc::SIOCSIFMTU, |request| {
                request.ifr_ifru.ifru_mtu = interface.mtu as i32
            })
        })
        .doing("configure eth0")?;
    bring_up("eth0")?;
    add_route(Ipv4Addr::UNSPECIFIED, 0, interface.gateway, "eth0")
        .doing("add the default route")?;
    match interface.group_address {
        Some(address) => join_group(address, interface.gateway).doing("join the group's network"),
        None => Ok(()),
    }
}

fn join_group(own: Ipv4Addr, gateway: Ipv4Addr) -> io::Result<()> {
    // The router takes ARP requests only from the first address.
    std::fs::write("/proc/sys/net/ipv4/conf/eth0/arp_announce", "2")?;
    set_address("eth0:group", own, 32)?;
    // A route that names a label has that label's address as its source.
    add_route(own, GROUP_PREFIX, gateway, "eth0:group")
}

fn mask(prefix: u8) -> Ipv4Addr {
    Ipv4Addr::from(!u32::MAX.checked_shr(prefix.into()).unwrap_or(0))
}

fn set_address(label: &str, own: Ipv4Addr, prefix: u8) -> io::Result<()> {
    set(label, libc::SIOCSIFADDR, |request| {
        request.ifr_ifru.ifru_addr = address(own)
    })?;
    set(label, libc::SIOCSIFNETMASK, |request| {
        request.ifr_ifru.ifru_netmask = address(mask(prefix))
    })
}

fn add_route(to: Ipv4Addr, prefix: u8, gateway: Ipv4Addr, label: &str) -> io::Result<()> {
    // SAFETY: all zeroes are a valid rtentry.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = address(to & mask(prefix));
    route.rt_genmask = address(mask(prefix));
    route.rt_gateway = address(gateway);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // The kernel reads a whole name's length.
    let mut name = [0_u8; libc::IFNAMSIZ];
    name[..label.len()].copy_from_slice(label.as_bytes());
    route.rt_dev = name.as_mut_ptr().cast();
    // SAFETY: SIOCADDRT takes an rtentry, and `name` outlives the call.
    match unsafe { ioctl(libc::SIOCADDRT, &mut route) } {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

fn address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The port comes first.
    sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
    libc::sockaddr {
        sa_family: libc::AF_INET as libc::sa_family_t,
        sa_data,
    }
}

fn set(name: &str, call: libc::Ioctl, fill: impl FnOnce(&mut libc::ifreq)) -> io::Result<()> {
    // SAFETY: all zeroes are a valid ifreq.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request
        .ifr_name
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(slot, byte)| *slot = byte as libc::c_char);
    fill(&mut request);
    // SAFETY: this file passes only calls that take an ifreq.
    unsafe { ioctl(call, &mut request) }
}

/// # Safety
/// `T` must be the type that `call` takes.
unsafe fn ioctl<T>(call: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    let socket = socket(
        AddressFamily::Inet,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    // SAFETY: the caller vouches for the type, and the reference for its lifetime.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), call, std::ptr::from_mut(argument)) };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
