//! The fork contract: making a new or warm sandbox into the one that was asked for.

use aenv_node_api::{Configure, Mount, NetworkPolicy, SandboxId, SnapshotId, Start};
use aenv_wire::init::{Defaults, Hook, Identity, Init};

use super::{Position, Purpose, child_seed};
use crate::{Control, Error, ErrorKind, Profile, Result, Target, random_hex, stopping};

/// A sandbox as it is to be, before its `on-fork` commands.
#[derive(Clone)]
pub(crate) struct Launch {
    pub id: SandboxId,
    pub machine_id: String,
    pub position: Position,
    pub defaults: Defaults,
    pub network: NetworkPolicy,
    pub mounts: Vec<Mount>,
}

impl Launch {
    /// Takes over the identity of `spare`, and with no position asked for its seed, so that nothing need change.
    pub(crate) fn new(
        profile: &Profile,
        mounts: Vec<Mount>,
        template_id: &str,
        position: Option<Position>,
        spare: Option<&Launch>,
    ) -> Self {
        let (id, machine_id) = match spare {
            Some(spare) => (spare.id.clone(), spare.machine_id.clone()),
            None => (SandboxId::random(), random_hex::<16>()),
        };
        let alone = || Position { index: 0, count: 1, seed: child_seed(rand::random(), 0) };
        let position = position.or(spare.map(|spare| spare.position)).unwrap_or_else(alone);
        let defaults = defaults(profile, &id, template_id, position);
        Self { id, machine_id, position, defaults, network: profile.network.clone(), mounts }
    }

    pub(crate) fn request(&self, project: &str, snapshot: &SnapshotId, profile: &Profile) -> Start {
        let identity = Identity { hostname: self.id.to_string(), machine_id: self.machine_id.clone() };
        Start {
            sandbox: self.id.clone(),
            snapshot: snapshot.clone(),
            boot: false,
            machine: profile.machine,
            network: self.network.clone(),
            mounts: self.mounts.clone(),
            init: Init { identity: Some(identity), defaults: Some(self.defaults.clone()), ..Init::default() },
            owner: crate::Project::of(project).owner().to_owned(),
            is_spare: false,
        }
    }

    /// What turns `current` into this and runs the hooks, if there is anything to do.
    fn changes(&self, current: &Launch, hooks: &[Hook]) -> Option<Configure> {
        let defaults = (self.defaults != current.defaults).then(|| self.defaults.clone());
        let init =
            Some(Init { defaults, run: hooks.to_vec(), ..Init::default() }).filter(|init| *init != Init::default());
        let network = (self.network != current.network).then(|| self.network.clone());
        let mounts = (self.mounts != current.mounts).then(|| self.mounts.clone());
        let needed = init.is_some() || network.is_some() || mounts.is_some();
        needed.then(|| Configure { sandbox: self.id.clone(), network, mounts, init })
    }
}

/// A profile's `on-fork` commands, in their order.
#[derive(Clone, Copy, Default)]
pub(super) struct Hooks<'a> {
    pub optional: &'a [Hook],
    pub required: &'a [Hook],
}

impl<'a> Hooks<'a> {
    pub(super) fn of(profile: &'a Profile) -> Self {
        let (optional, required) = profile.on_fork.split_at(profile.optional_on_fork.min(profile.on_fork.len()));
        Self { optional, required }
    }
}

pub(super) fn defaults(profile: &Profile, id: &SandboxId, template_id: &str, position: Position) -> Defaults {
    let own = [
        ("AENV_SANDBOX_ID", id.to_string()),
        ("AENV_FORK_INDEX", position.index.to_string()),
        ("AENV_FORK_COUNT", position.count.to_string()),
        ("AENV_FORK_SEED", position.seed.to_string()),
        ("E2B_SANDBOX", "true".to_owned()),
        ("E2B_SANDBOX_ID", id.to_string()),
        ("E2B_TEMPLATE_ID", template_id.to_owned()),
    ];
    let mut defaults = profile.defaults.clone();
    defaults.env.extend(own.map(|(name, value)| (name.to_owned(), value)));
    defaults
}

#[derive(Clone, Debug, Default)]
pub struct Internal {
    /// Start from the files, even if the snapshot has memory.
    pub boot: bool,
    /// Run the profile's `on-fork` commands, and take a warm sandbox if there is one.
    pub on_fork: bool,
    /// Child 0 of 1 with a random seed when absent.
    pub position: Option<Position>,
    /// Accounts to add if the image lacks them.
    pub accounts: Vec<String>,
}

/// A sandbox for a build or a job. It is killed when dropped.
pub struct InternalSandbox {
    control: Control,
    id: SandboxId,
    killed: bool,
}

impl InternalSandbox {
    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    pub async fn kill(mut self) -> Result<()> {
        self.control.inner.unlisted.dismiss(&self.id, Purpose::Work);
        self.control.remove_from_node(&self.id).await?;
        self.killed = true;
        Ok(())
    }
}

impl Drop for InternalSandbox {
    fn drop(&mut self) {
        if !self.killed {
            self.control.inner.unlisted.dismiss(&self.id, Purpose::Work);
            self.control.discard_later(self.id.clone());
        }
    }
}

impl Control {
    /// Starts a sandbox that is in no list and has no timeout. At the project's limit it waits for other builds and
    /// jobs, and is refused if there are none.
    pub async fn start_internal(&self, project: &str, target: &Target, options: Internal) -> Result<InternalSandbox> {
        let lease = self.lease(&target.snapshot);
        let mut changed = self.inner.pools.changes();
        let (launch, spare) = loop {
            if let Some(entered) = self.enter_internal(project, target, &options)? {
                break entered;
            }
            let _ = self.stopping().run_until_cancelled(changed.changed()).await.ok_or_else(stopping)?;
        };
        // From here on, dropping it gives its place back.
        let sandbox = InternalSandbox { control: self.clone(), id: launch.id.clone(), killed: false };
        let (this, project, target) = (self.clone(), project.to_owned(), target.clone());
        self.detach(async move {
            let _lease = lease;
            let mut request = launch.request(&project, &target.snapshot, &target.profile);
            request.boot = options.boot;
            request.init.accounts = options.accounts;
            let hooks = if options.on_fork { Hooks::of(&target.profile) } else { Hooks::default() };
            this.displace_spares(&project).await?;
            this.launch(&project, &launch, request, spare, hooks).await?;
            Ok(sandbox)
        })
        .await
    }

    /// Takes a place within the project's limit, and a spare if one will do. Absent while there is no place.
    fn enter_internal(
        &self,
        project: &str,
        target: &Target,
        options: &Internal,
    ) -> Result<Option<(Launch, Option<Launch>)>> {
        let slots = self.inner.sandboxes.0.write();
        self.check_profile(project, &target.profile)?;
        let mounts = self.mounts(project, &target.profile.mounts)?;
        if !self.has_room_for_work(&slots, project)? {
            return Ok(None);
        }
        let warm_will_do = options.on_fork && !options.boot && options.accounts.is_empty();
        let spare = warm_will_do.then(|| self.take_spare(project, target, None)).flatten();
        let launch = Launch::new(&target.profile, mounts, "", options.position, spare.as_ref());
        self.inner.unlisted.add(launch.id.clone(), project, Purpose::Work, &target.profile);
        Ok(Some((launch, spare)))
    }

    /// Makes the fork contract true of a spare, or else of a new sandbox. On failure nothing is left.
    pub(super) async fn launch(
        &self,
        project: &str,
        launch: &Launch,
        request: Start,
        spare: Option<Launch>,
        hooks: Hooks<'_>,
    ) -> Result<()> {
        if let Some(spare) = spare {
            match self.adjust(launch, &spare, hooks).await {
                Err(error) if error.kind != ErrorKind::Invalid => {
                    tracing::warn!(sandbox = %launch.id, %error, "a warm sandbox was unusable; starting another");
                }
                outcome => return outcome,
            }
        }
        let started = self.admit(project, || self.node().start(request.clone())).await;
        started.map_err(|error| self.explain_damage(project, &request.snapshot, error))?;
        // Hooks run after the start's turn, so that a slow one holds up nobody else's start.
        self.adjust(launch, launch, hooks).await
    }

    async fn adjust(&self, launch: &Launch, current: &Launch, hooks: Hooks<'_>) -> Result<()> {
        let outcome = self.configure(launch, current, hooks).await;
        if outcome.is_err() {
            self.discard(&launch.id).await;
        }
        outcome
    }

    /// Turns `current` into `launch`, and runs the hooks. With no optional ones that is one call at most.
    pub(super) async fn configure(&self, launch: &Launch, current: &Launch, hooks: Hooks<'_>) -> Result<()> {
        if hooks.optional.is_empty() {
            return self.change(launch.changes(current, hooks.required)).await;
        }
        self.change(launch.changes(current, &[])).await?;
        for hook in hooks.optional {
            match self.change(launch.changes(launch, std::slice::from_ref(hook))).await {
                Err(error) if error.kind == ErrorKind::Invalid => {
                    tracing::info!(sandbox = %launch.id, %error, "going on, as the sandbox has lost its processes");
                }
                outcome => outcome?,
            }
        }
        self.change(launch.changes(launch, hooks.required)).await
    }

    async fn change(&self, changes: Option<Configure>) -> Result<()> {
        let Some(changes) = changes else { return Ok(()) };
        Ok(self.node().configure(changes).await?)
    }

    pub(super) async fn remove_from_node(&self, id: &SandboxId) -> Result<()> {
        self.inner.unlisted.dismiss(id, Purpose::Spare);
        let killed = self.node().kill(id.clone()).await;
        self.inner.unlisted.remove(id, Purpose::Leaving);
        self.inner.pools.notify();
        match killed {
            Err(error) if error.kind != ErrorKind::NotFound => Err(Error::from(error)),
            _ => Ok(()),
        }
    }

    /// Kills a sandbox that has no record. If that fails, the next stop or start of the server tries again.
    pub(crate) async fn discard(&self, id: &SandboxId) {
        if let Err(error) = self.remove_from_node(id).await {
            tracing::warn!(sandbox = %id, %error, "cannot kill a sandbox");
        }
    }

    pub(crate) fn discard_later(&self, id: SandboxId) {
        self.inner.unlisted.dismiss(&id, Purpose::Spare);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let this = self.clone();
            self.inner.operations.spawn_on(async move { this.discard(&id).await }, &runtime);
        }
    }
}
