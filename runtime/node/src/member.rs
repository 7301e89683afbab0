//! One container or microVM of a sandbox: its only one, or one service of a group.

use std::sync::Arc;

use aenv_backend::{Instance, Launch, Manifest, VolumeMount};
use aenv_guest::Link;
use aenv_model::{Machine, NetworkPolicy, NetworkRules, Rule, Service};
use aenv_net::{Membership, NetRecord};
use aenv_node_api::SandboxId;
use aenv_wire::init::{Defaults, Identity, Init, Wake};
use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::error::suggest_without_memory;
use crate::guests::Guests;
use crate::sandbox::LockedSandbox;
use crate::shares::{self, SharedFolder};

pub struct Member {
    /// Absent outside a group.
    pub service: Option<Service>,
    pub link: Link,
    pub instance: Box<dyn Instance>,
    pub launch: Launch,
}

#[derive(Serialize, Deserialize)]
pub struct MemberRecord {
    pub network: NetRecord,
    pub guest: serde_json::Value,
}

/// What a member is started or adopted from.
pub struct Blueprint {
    id: SandboxId,
    service: Option<Service>,
    membership: Option<Membership>,
    link: Link,
    manifest: Arc<Manifest>,
    machine: Machine,
    policy: NetworkPolicy,
    mounts: Vec<VolumeMount>,
}

/// What the host calls a sandbox's member. The first has the sandbox's own id.
pub fn member_id(sandbox: &SandboxId, index: usize) -> Result<SandboxId> {
    match index {
        0 => Ok(sandbox.clone()),
        _ => Ok(format!("{sandbox}s{index}").parse()?),
    }
}

/// The sandbox's policy, as it applies to a member.
pub fn policy_for(service: Option<&Service>, policy: &NetworkPolicy) -> NetworkPolicy {
    if !service.is_some_and(|service| service.is_internal) {
        return policy.clone();
    }
    NetworkPolicy {
        declared: NetworkRules {
            deny: vec![Rule::everything()],
            ..NetworkRules::default()
        },
        ..NetworkPolicy::default()
    }
}

/// The error, with the service that it is about.
pub fn name_service(service: Option<&Service>, error: impl Into<anyhow::Error>) -> anyhow::Error {
    match service {
        Some(service) => error.into().context(format!("service {}", service.name)),
        None => error.into(),
    }
}

impl Blueprint {
    /// The main one first. Only it has the sandbox's `volumes`.
    pub fn all(
        locked: &LockedSandbox,
        manifest: &Arc<Manifest>,
        volumes: Vec<VolumeMount>,
        folders: &[SharedFolder],
    ) -> Result<Vec<Self>> {
        let setup = &locked.state.setup;
        let services: Vec<_> = manifest.group.iter().flat_map(|it| it.services()).collect();
        let links = locked.sandbox.links.set_services(&services);
        let blueprint = |index: usize, manifest: &Arc<Manifest>, machine| {
            let service = services.get(index).copied();
            let link = links.get(index).unwrap_or(&locked.sandbox.links.main);
            anyhow::Ok(Self {
                id: member_id(&locked.sandbox.id, index)?,
                service: service.cloned(),
                membership: service.map(|_| Membership::of(index, &services)),
                link: link.clone(),
                manifest: manifest.clone(),
                machine,
                policy: policy_for(service, &setup.network),
                mounts: service.map_or_else(Vec::new, |it| shares::mounts_of(it, folders)),
            })
        };
        let mut main = blueprint(0, manifest, setup.machine)?;
        main.mounts.extend(volumes);
        let mut all = vec![main];
        for other in manifest.other_services() {
            all.push(blueprint(all.len(), &other.manifest, other.machine)?);
        }
        Ok(all)
    }

    /// envd need not answer yet. On failure nothing is left.
    pub async fn start(self, guests: &Guests, boot: bool) -> Result<Member> {
        let net = guests.host.networks.acquire(&self.id, &self.policy).await?;
        let backend = &guests.backend;
        let start = async |launch| match boot {
            true => backend.boot(launch).await,
            false => backend
                .restore(launch)
                .await
                .map_err(suggest_without_memory),
        };
        self.finish(net, start).await
    }

    pub async fn adopt(self, guests: &Guests, record: MemberRecord) -> Result<Member> {
        let networks = &guests.host.networks;
        let net = networks.adopt(&record.network, &self.policy).await?;
        let cgroup = guests.host.cgroups.get(self.id.as_str());
        let cpus = self.machine.cpus;
        let adopted = self
            .finish(net, |launch| guests.backend.adopt(launch, record.guest))
            .await;
        // The last server may have died while memory was short.
        let _ = cgroup.thaw().and_then(|()| cgroup.speed_up(cpus));
        adopted
    }

    async fn finish<F>(self, net: aenv_net::Net, make: impl FnOnce(Launch) -> F) -> Result<Member>
    where
        F: Future<Output = Result<Box<dyn Instance>>>,
    {
        let launch = Launch {
            sandbox: self.id,
            manifest: self.manifest,
            machine: self.machine,
            net: Arc::new(net.with_membership(self.membership)),
            mounts: self.mounts,
            read_only: self
                .service
                .as_ref()
                .map(|it| it.read_only.clone())
                .unwrap_or_default(),
        };
        match make(launch.clone()).await {
            Ok(instance) => Ok(Member {
                service: self.service,
                link: self.link,
                instance,
                launch,
            }),
            Err(error) => {
                let _ = launch.net.release().await;
                Err(name_service(self.service.as_ref(), error))
            }
        }
    }
}

impl Member {
    pub fn record(&self) -> MemberRecord {
        MemberRecord {
            network: self.launch.net.record(),
            guest: self.instance.record(),
        }
    }

    pub fn blame(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        name_service(self.service.as_ref(), error)
    }

    /// For a guest that has been stopped for a moment, or whose volumes have changed.
    pub fn wake(&self) -> Init {
        Init {
            wake: Some(Wake {
                entropy: rand::random(),
                ..self.instance.wake()
            }),
            ..Init::default()
        }
    }

    /// Lets requests reach a guest that has been stopped for a moment.
    pub async fn reattach(&self) -> Result<()> {
        let attached = self.link.attach(self.instance.dialer(), &self.wake()).await;
        attached.map_err(|error| self.blame(error))
    }

    /// What a service other than the main one is told when its group takes this identity. It keeps its hostname, which
    /// the others may have learnt.
    pub fn init_beside(&self, index: usize, group: &Identity, defaults: &Defaults) -> Init {
        let shared_digits: String = group.machine_id.chars().take(30).collect();
        let identity = self.service.as_ref().map(|service| Identity {
            hostname: service.name.clone(),
            machine_id: format!("{shared_digits}{index:02x}"),
            address: None,
        });
        Init {
            identity,
            defaults: Some(defaults.clone()),
            ..Init::default()
        }
    }

    /// Does the host's part of an identity, and adds what only the host knows of it.
    pub async fn prepare(&self, init: &mut Init) -> Result<()> {
        let Some(identity) = &mut init.identity else {
            return Ok(());
        };
        identity.address = self.launch.net.membership().map(|it| it.address);
        self.instance.set_hostname(&identity.hostname).await
    }

    /// For a guest that runs.
    pub async fn introduce(&self, mut init: Init) -> Result<()> {
        self.prepare(&mut init).await?;
        let introduced = self.link.init(&init).await;
        introduced.map_err(|error| self.blame(error))
    }

    /// For a guest that has just been booted or restored.
    pub async fn initialize(&self, mut init: Init) -> Result<()> {
        let initialized = async {
            self.prepare(&mut init).await?;
            init.wake = self.wake().wake.map(|wake| Wake {
                nameservers: vec![aenv_net::NAMESERVER],
                ..wake
            });
            tokio::select! {
                biased;
                cause = self.instance.exited() => {
                    let message = format!("the sandbox stopped as it started: {cause}");
                    Err(aenv_backend::program_error(message, &cause))
                }
                attached = self.link.attach(self.instance.dialer(), &init) => Ok(attached?),
            }
        };
        initialized.await.map_err(|error| self.blame(error))
    }
}
