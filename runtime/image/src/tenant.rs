//! Fetching for a tenant: the server reaches no further than the tenant's sandboxes could, and shares no layer.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use aenv_model::{Error, ErrorKind, Result};
use aenv_node_api::Tenant;
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{ClientBuilder, Url};

use crate::RegistryConfig;
use crate::oci::Digest;

const MOST_REDIRECTS: usize = 10;

/// A handle: clones share one state.
#[derive(Clone, Debug)]
pub struct Confinement(Arc<State>);

#[derive(Debug)]
struct State {
    tenant: Tenant,
    /// The operator chose them, so they may be anywhere.
    mirrors: Vec<Url>,
    /// The ports that each name was asked for with. The resolver is told only the name.
    ports: Mutex<HashMap<String, BTreeSet<u16>>>,
}

impl RegistryConfig {
    pub(crate) fn for_tenant(&self, tenant: &Tenant) -> Self {
        let mirrors = self
            .mirrors
            .values()
            .flatten()
            .filter_map(|mirror| mirror.parse().ok())
            .collect();
        let state = State {
            tenant: tenant.clone(),
            mirrors,
            ports: Mutex::default(),
        };
        Self {
            docker_config: self.docker_config.clone().filter(|_| tenant.host_logins),
            confinement: Some(Confinement(Arc::new(state))),
            ..self.clone()
        }
    }

    /// What the ids of layers are chained on. A layer that is stored already is not fetched again, so without this
    /// whoever knew a private layer's digest could have it.
    pub(crate) fn chain_root(&self) -> Option<Digest> {
        self.confinement
            .as_ref()
            .map(|confinement| Digest::of(format!("tenant {}", confinement.0.tenant.name)))
    }

    /// Comes before the first request to any URL that a reference or a registry names.
    pub(crate) fn check_reach(&self, url: &Url) -> Result<()> {
        self.confinement
            .as_ref()
            .map_or(Ok(()), |confinement| confinement.check_url(url))
    }

    /// Makes a client check where names and redirects lead.
    pub(crate) fn confine(&self, builder: ClientBuilder) -> ClientBuilder {
        let Some(confinement) = self.confinement.clone() else {
            return builder;
        };
        let builder = builder.dns_resolver(Arc::new(confinement.clone()));
        builder.redirect(Policy::custom(move |redirect| {
            match confinement.check_url(redirect.url()) {
                Err(refusal) => redirect.error(refusal),
                Ok(()) if redirect.previous().len() > MOST_REDIRECTS => {
                    redirect.error("too many redirects")
                }
                Ok(()) => redirect.follow(),
            }
        }))
    }

    pub(crate) fn login_command(&self) -> &'static str {
        if self.confinement.is_some() {
            "aenv project login"
        } else {
            "docker login"
        }
    }
}

impl Confinement {
    fn check_url(&self, url: &Url) -> Result<()> {
        if self
            .0
            .mirrors
            .iter()
            .any(|mirror| mirror.origin() == url.origin())
        {
            return Ok(());
        }
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let literal = if host == "localhost" {
            "127.0.0.1"
        } else {
            host.trim_matches(['[', ']'])
        };
        if let Ok(address) = literal.parse() {
            return self.check_address(address, port);
        }
        self.0
            .ports
            .lock()
            .entry(host.to_owned())
            .or_default()
            .insert(port);
        Ok(())
    }

    fn check_address(&self, address: IpAddr, port: u16) -> Result<()> {
        let Tenant {
            name,
            host_ports,
            private_ranges,
            ..
        } = &self.0.tenant;
        let (place, grant) = match address.to_canonical() {
            own if is_this_host(own) && host_ports.contains(&port) => return Ok(()),
            own if is_this_host(own) => ("on the server's own host", format!("--host-port {port}")),
            IpAddr::V4(address) if private_ranges.iter().any(|range| range.contains(&address)) => {
                return Ok(());
            }
            IpAddr::V4(address) if aenv_model::is_private(&address.into()) => {
                ("in a private range", format!("--private-range {address}"))
            }
            IpAddr::V6(address) if address.is_unique_local() || address.is_unicast_link_local() => {
                let message = format!(
                    "{address} is a private IPv6 address: only the administrator's key reaches it"
                );
                return Err(Error::new(ErrorKind::Forbidden, message));
            }
            _ => return Ok(()),
        };
        let message = format!(
            "{} is {place}: the administrator can allow it with `aenv project grant --project {name} {grant}`",
            SocketAddr::new(address, port)
        );
        Err(Error::new(ErrorKind::Forbidden, message))
    }

    /// The addresses that are checked are the ones that are used, so a name cannot change its answer in between.
    /// A name that was never asked for is a proxy's or a mirror's.
    async fn look_up(
        self,
        name: String,
    ) -> Result<Addrs, Box<dyn std::error::Error + Send + Sync>> {
        let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
        let ports = self.0.ports.lock().get(&name).cloned().unwrap_or_default();
        let check = |address: &SocketAddr| {
            ports
                .iter()
                .try_for_each(|port| self.check_address(address.ip(), *port))
        };
        let (open, closed): (Vec<_>, Vec<_>) = found
            .into_iter()
            .partition(|address| check(address).is_ok());
        if open.is_empty() {
            closed.iter().try_for_each(check)?;
        }
        Ok(Box::new(open.into_iter()))
    }
}

impl Resolve for Confinement {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(self.clone().look_up(name.as_str().to_owned()))
    }
}

/// The host reaches an address of its own from that same address. Connecting a UDP socket sends nothing.
fn is_this_host(address: IpAddr) -> bool {
    let source = || {
        let socket = UdpSocket::bind(if address.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        })?;
        socket.connect((address, 1))?;
        socket.local_addr()
    };
    address.is_loopback()
        || address.is_unspecified()
        || source().is_ok_and(|source| source.ip() == address)
}
