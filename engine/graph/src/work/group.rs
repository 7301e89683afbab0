//! A group: each service's files as a template's, then all booted together, brought up in order and captured as one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_control::{Held, Profile, Target, WorkOptions, WorkSandbox};
use aenv_dsl::Condition;
use aenv_model::{NetworkPolicy, NetworkRules};
use aenv_node_api::{CaptureKind, ServiceFiles};
use aenv_wire::init::Defaults;
use futures::future::try_join_all;
use tokio::sync::{Barrier, watch};

use super::guest::Guest;
use super::shares::Hidden;
use super::start::with_output_of;
use super::template::Files;
use super::{Lineage, Parent, Reporter, Work, discard, profile};
use crate::recipe::Recipe;
use crate::records::Space;
use crate::wire::Event;
use crate::{Error, Result};

/// For a service that another waits to see end.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(3600);

/// A service, and the template that it is from.
pub(super) struct Service {
    work: Work,
    parent: Option<Parent>,
}

struct Built<'a> {
    work: &'a Work,
    files: Files,
    hidden: Vec<Hidden>,
}

/// The conditions that each service has met, by its name.
type Met<'a> = HashMap<&'a str, watch::Sender<Vec<Condition>>>;

impl Work {
    pub(super) async fn group(&self) -> Result<Held> {
        let services = self.services().await?;
        let mut profile = self.group_profile(&services)?;
        let network = self.group_build_network(&services)?;
        let _permits = self.build_permits().await?;
        let mut filled = HashSet::new();
        let mut built = Vec::new();
        for service in &services {
            let one = service.build(&mut filled).await;
            built.push(one.map_err(|error| service.work.blame(error))?);
        }

        let main = self.recipe.main_index();
        profile.defaults = built[main].files.profile.defaults.clone();
        let mut others: Vec<_> = built.iter().map(Built::to_assemble).collect();
        let of_main = others.remove(main);
        let control = self.graph.control();
        let files = control.snapshots.assemble(of_main, others).await?;
        self.step("booting".to_owned(), false);
        let at_boot = Profile {
            network,
            defaults: Defaults::default(),
            ..profile.clone()
        };
        let options = WorkOptions {
            boot: true,
            ..WorkOptions::default()
        };
        let sandbox = self.launch(&files, at_boot, options).await?;
        let captured = async {
            bring_up(&sandbox, &built).await?;
            self.step("capturing".to_owned(), false);
            self.capture(&sandbox, CaptureKind::Memory).await
        };
        let captured = captured.await;
        discard(Some(sandbox)).await;
        let reference = captured?;

        let snapshot = reference.id().clone();
        let lineage = Lineage::of_group(built.into_iter().map(|service| service.files.lineage));
        self.graph
            .records(&self.project, Space::Lineage)
            .put(snapshot.as_str(), &lineage)
            .await?;
        Ok(Held {
            target: Target { snapshot, profile },
            reference,
        })
    }

    /// A lazy template that one is from is built now.
    pub(super) async fn services(&self) -> Result<Vec<Service>> {
        let mut services = Vec::new();
        for recipe in &self.recipe.services {
            let work = self.of_service(recipe);
            let parents = work.parents().await.map_err(|error| work.blame(error))?;
            services.push(Service {
                parent: parents.into_iter().next(),
                work,
            });
        }
        Ok(services)
    }

    /// What it reports comes under the group's name, after its own.
    fn of_service(&self, recipe: &Arc<Recipe>) -> Self {
        let group = self.recipe.name.clone();
        let to_group = self.report.clone();
        let report: Reporter = Arc::new(move |mut event| {
            if let Event::Step { name, text, .. } | Event::Output { name, line: text } = &mut event
            {
                *text = format!("{name}: {text}");
                name.clone_from(&group);
            }
            to_group(event);
        });
        Self {
            file: self.file.clone(),
            secrets: self.secrets.clone(),
            forced: self.forced,
            ..Self::new(
                &self.graph,
                &self.project,
                recipe.clone(),
                report,
                self.cancel.clone(),
            )
        }
    }

    fn blame(&self, error: Error) -> Error {
        let service = &self.recipe;
        error
            .during(format_args!("service {:?}", service.name))
            .at(service.place)
    }

    /// The main service's profile under the group's settings. The steps are still to change the defaults.
    pub(super) fn group_profile(&self, services: &[Service]) -> Result<Profile> {
        let main = self.recipe.main_index();
        let mut profile = profile::settle(services[main].profile(), &self.recipe);
        for (index, service) in services.iter().enumerate() {
            let own = service.profile();
            profile.require_vm |= own.require_vm;
            profile.needs.nesting |= own.needs.nesting;
            if let Some(refusal) = self.left_out(&own, &profile).filter(|_| index != main) {
                let recipe = &service.work.recipe;
                let template = recipe.parent().unwrap_or_default();
                let error = Error::invalid(format!("its template {template:?} {refusal}"));
                return Err(service.work.blame(error.at(recipe.origin_place)));
            }
        }
        profile.check_isolation(&self.graph.control().info)?;
        Ok(profile)
    }

    /// What a service other than the main one has inherited, and the group would not honour.
    fn left_out(&self, service: &Profile, group: &Profile) -> Option<&'static str> {
        let differs = |own: &NetworkRules, of_group: &NetworkRules| {
            own != of_group && *own != NetworkRules::default()
        };
        let is_declared = self.recipe.settings.network.is_some();
        if !is_declared && differs(&service.network.declared, &group.network.declared) {
            Some(
                "has a `network` that the main service lacks, and a group has one policy: give the group a `network`",
            )
        } else if differs(&service.network.requested, &group.network.requested) {
            Some(
                "has network rules from the sandbox that it was made of: start the service from a template without them",
            )
        } else if !service.mounts.is_empty() {
            Some(
                "mounts a volume, which only the main service can: name this one \"main\", or move the `mount` to the group",
            )
        } else if !service.on_fork.is_empty() {
            Some(
                "has an `on-fork`, which only the main service runs: name this one \"main\", or start it from a template without one",
            )
        } else {
            None
        }
    }

    /// The policy under which the services start. Nothing that one of their templates denies is opened unasked.
    fn group_build_network(&self, services: &[Service]) -> Result<NetworkPolicy> {
        let mut policies: Vec<_> = services
            .iter()
            .map(|service| profile::build_network(&self.recipe, service.inherited()))
            .filter(|policy| *policy != NetworkPolicy::default())
            .collect();
        policies.dedup();
        if policies.len() > 1 {
            return Err(Error::invalid(
                "its services' templates deny different things, and they start under one policy: give the group a `build-network`",
            ));
        }
        Ok(policies.pop().unwrap_or_default())
    }
}

impl Service {
    fn inherited(&self) -> Option<&Profile> {
        self.parent
            .as_ref()
            .map(|parent| &parent.held.target.profile)
    }

    fn profile(&self) -> Profile {
        profile::settle(
            self.inherited().cloned().unwrap_or_default(),
            &self.work.recipe,
        )
    }

    /// `filled` are the shares that an earlier service has files for.
    async fn build(&self, filled: &mut HashSet<String>) -> Result<Built<'_>> {
        let work = &self.work;
        let mut builder = work.builder(self.parent.as_ref(), self.profile()).await?;
        let shares = &work.recipe.member.shares;
        let hidden = async {
            builder.run_steps().await?;
            if shares.iter().all(|share| filled.contains(&share.name)) {
                return Ok(Vec::new());
            }
            let disk_mib = builder.files.profile.machine.disk_mib;
            let sandbox = builder.sandbox().await?;
            Guest::new(work, sandbox)
                .save_hidden(shares, filled, disk_mib)
                .await
        };
        let hidden = hidden.await;
        let files = builder.into_files().await;
        Ok(Built {
            work,
            files,
            hidden: hidden?,
        })
    }
}

async fn bring_up(sandbox: &WorkSandbox, services: &[Built<'_>]) -> Result<()> {
    for service in services {
        let prepared = service.prepare(sandbox).await;
        prepared.map_err(|error| service.work.blame(error))?;
    }
    let met: Met = services
        .iter()
        .map(|service| (service.name(), watch::Sender::default()))
        .collect();
    let all_up = &Barrier::new(services.len());
    let met = &met;
    let each = services.iter().map(|service| async move {
        let is_awaited = |condition| {
            let mut waits = services.iter().flat_map(|other| &other.work.recipe.after);
            waits.any(|after| after.service == service.name() && after.condition == condition)
        };
        let mut conditions = vec![Condition::Started];
        let is_one_shot = is_awaited(Condition::Completed);
        conditions
            .extend((!is_one_shot || is_awaited(Condition::Ready)).then_some(Condition::Ready));
        conditions.extend(is_one_shot.then_some(Condition::Completed));
        let up = service.bring_up(sandbox, &conditions, met, all_up).await;
        up.map_err(|error| service.work.blame(error))
    });
    try_join_all(each).await.map(drop)
}

impl Built<'_> {
    fn name(&self) -> &str {
        &self.work.recipe.name
    }

    fn to_assemble(&self) -> ServiceFiles {
        ServiceFiles {
            service: self.work.recipe.member.clone(),
            files: self.files.reference.id().clone(),
            machine: self.files.profile.machine,
            defaults: self.files.profile.defaults.clone(),
        }
    }

    async fn prepare(&self, sandbox: &WorkSandbox) -> Result<()> {
        let guest = Guest::of_service(self.work, sandbox);
        guest.fill_shares(&self.hidden).await?;
        self.files.make_workdir(&guest).await
    }

    /// Meets `conditions` in order. It is then watched until all are up, so that none is captured dead.
    async fn bring_up(
        &self,
        sandbox: &WorkSandbox,
        conditions: &[Condition],
        met: &Met<'_>,
        all_up: &Barrier,
    ) -> Result<()> {
        let work = self.work;
        for after in &work.recipe.after {
            let mut of_other = met[after.service.as_str()].subscribe();
            let waiting = of_other.wait_for(|met| met.contains(&after.condition));
            work.or_cancel(waiting)
                .await?
                .map_err(|_| Error::internal("a service was dropped"))?;
        }
        let guest = Guest::of_service(work, sandbox);
        let startup = &self.files.lineage.startup;
        let defaults = &self.files.profile.defaults;
        let mut started = guest.launch(startup, defaults).await?;
        for condition in conditions {
            match condition {
                Condition::Started => {}
                Condition::Ready => guest.until_up(&mut started, startup, defaults).await?,
                Condition::Completed => {
                    guest.announce("waiting for it to end");
                    let ending =
                        tokio::time::timeout(COMPLETION_TIMEOUT, guest.until_ended(&mut started));
                    let ended = work.or_cancel(ending).await?;
                    let late = Error::guest(
                        "another service waits for it to end, and it still runs after an hour",
                    );
                    ended.map_err(|_| with_output_of(&started, late))??;
                }
            }
            met[self.name()].send_modify(|met| met.push(*condition));
        }
        let others = async { work.or_cancel(all_up.wait()).await.map(drop) };
        guest.watch(&mut started, others).await
    }
}
