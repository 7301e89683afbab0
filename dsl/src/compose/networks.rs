//! A service's networks, and the names that it has and knows.

use std::collections::BTreeSet;
use std::net::IpAddr;

use aenv_model::{Place, Service};

use super::keys;
use super::reader::{Placed, Reader};
use super::yaml::Node;
use crate::names::{code, quote};
use crate::spec::{Action, Step};

/// Where a sandbox finds the ports of the host that `host-port` opens.
const HOST_GATEWAY: &str = "192.0.0.1";

#[derive(Default)]
pub(super) struct Attachments {
    pub networks: Vec<Placed<String>>,
    /// `network_mode: none`.
    pub is_cut_off: bool,
    pub aliases: BTreeSet<String>,
    pub links: Vec<Link>,
}

pub(super) struct Link {
    pub service: String,
    pub alias: String,
    pub place: Place,
}

impl Attachments {
    pub fn read(reader: &mut Reader, service: &Node) -> Self {
        let mut attachments = Self::default();
        attachments.join(reader, service.get("networks"));
        match reader.text_at(service, "network_mode") {
            Some(mode) => attachments.set_mode(reader, mode),
            None if attachments.networks.is_empty() => attachments.networks.push(Placed {
                value: Service::DEFAULT_NETWORK.to_owned(),
                place: service.place,
            }),
            None => {}
        }
        let names = ["hostname", "container_name"].map(|key| reader.text_at(service, key));
        // Every service is that to itself.
        let names = names
            .into_iter()
            .flatten()
            .filter(|name| name.value != "localhost");
        attachments.aliases.extend(names.map(|name| name.value));
        for Placed { value: link, place } in reader.texts(service.get("links")) {
            let (service, alias) = link.split_once(':').unwrap_or((&link, &link));
            attachments.links.push(Link {
                service: service.to_owned(),
                alias: alias.to_owned(),
                place,
            });
        }
        attachments
    }

    fn join(&mut self, reader: &mut Reader, networks: Option<&Node>) {
        if networks.is_some_and(Node::is_list) {
            self.networks = reader.texts(networks);
            return;
        }
        for entry in reader.map(networks) {
            reader.check_keys(&entry.node, &keys::ATTACHMENT);
            let aliases = reader.texts(entry.node.get("aliases"));
            self.aliases
                .extend(aliases.into_iter().map(|alias| alias.value));
            self.networks.push(Placed {
                value: entry.key.to_string(),
                place: entry.place,
            });
        }
    }

    fn set_mode(&mut self, reader: &mut Reader, Placed { value: mode, place }: Placed<String>) {
        if !self.networks.is_empty() {
            return reader.error(
                place,
                "a service has `network_mode` or `networks`, not both",
                "remove one",
            );
        }
        let help = match mode.as_str() {
            "none" | "bridge" | "default" => {
                self.is_cut_off = mode == "none";
                return;
            }
            "host" => {
                "remove it. `network { host-port 8001 }` in the group's block opens a port of the host"
            }
            _ => {
                "each service has its own network. Remove it, and reach the other by its name instead of `localhost`"
            }
        };
        let message = format!(
            "{} is not supported",
            code(&format!("network_mode: {mode}"))
        );
        reader.error(place, message, help);
    }
}

/// As in Docker, the file takes the place of the image's.
pub(super) fn extra_hosts(reader: &mut Reader, service: &Node) -> Option<Step> {
    let hosts = service.get("extra_hosts").filter(|hosts| !hosts.is_off())?;
    let mut pairs = Vec::new();
    if hosts.is_list() {
        for Placed { value: pair, place } in reader.texts(Some(hosts)) {
            let (name, address) = pair
                .split_once('=')
                .or(pair.split_once(':'))
                .unwrap_or((&pair, ""));
            pairs.push((name.to_owned(), address.to_owned(), place));
        }
    } else {
        for entry in reader.map(hosts) {
            let addresses = entry
                .node
                .one_or_more()
                .iter()
                .filter_map(|address| reader.text(address));
            pairs.extend(addresses.map(|address| (entry.key.to_string(), address, entry.place)));
        }
    }
    let mut text = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n".to_owned();
    for (name, address, place) in pairs {
        let bare = match address.as_str() {
            "host-gateway" => HOST_GATEWAY,
            address => address.trim_matches(['[', ']']),
        };
        let is_name = !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match bare.parse::<IpAddr>() {
            Ok(address) if is_name => text += &format!("{address}\t{name}\n"),
            _ => {
                let message = format!(
                    "cannot give {} the address {}",
                    quote(&name),
                    quote(&address)
                );
                reader.error(
                    place,
                    message,
                    "write `name=192.0.2.7` or `name=host-gateway`",
                );
            }
        }
    }
    Some(Step {
        action: Action::Write {
            path: "/etc/hosts".into(),
            text,
        },
        place: hosts.place,
    })
}
