//! What must be true during a step, and once it has settled.

use super::operations::Verb;
use super::*;

/// The most that may be out during one step. What a lowered limit finds running stays.
pub struct Bounds {
    by_owner: BTreeMap<Project, usize>,
    by_pool: BTreeMap<Project, usize>,
}

impl Bounds {
    pub fn during(server: &Server<'_>, operations: &[Operation]) -> Self {
        let mut bounds = Self {
            by_owner: BTreeMap::new(),
            by_pool: BTreeMap::new(),
        };
        for project in projects() {
            let owner = project.owner();
            let changes = operations
                .iter()
                .filter(|it| it.verb == Verb::Limit && it.project.owner() == owner);
            let limits = changes.map(Operation::limit).chain([server
                .control
                .projects
                .limits(&owner)
                .sandboxes]);
            let highest = limits.map(|limit| limit.map_or(usize::MAX, |limit| limit as usize));
            bounds.by_owner.insert(
                owner.clone(),
                highest.fold(server.node.world.lock().active(&owner), usize::max),
            );

            let is_removed = operations
                .iter()
                .any(|it| it.verb == Verb::RemovePool && it.project == project);
            if server.control.names.named(&project, "pool").is_some() && !is_removed {
                bounds.by_pool.insert(
                    project.clone(),
                    server.out_of_pool(&project).max(POOL_MAX as usize),
                );
            }
        }
        server.node.world.lock().peaks.clear();
        bounds
    }

    pub fn check_pools(&self, server: &Server<'_>, what: &str) {
        for (project, most) in &self.by_pool {
            let out = server.out_of_pool(project);
            assert!(
                out <= *most,
                "in {what}: the pool of {project} has {out} out, over {most}"
            );
        }
    }

    pub fn check_peaks(&self, server: &Server<'_>, what: &str) {
        for (owner, peak) in &server.node.world.lock().peaks {
            assert!(
                *peak <= self.by_owner[owner],
                "in {what}: {owner} had {peak} guests, over {}",
                self.by_owner[owner]
            );
        }
    }
}

impl Server<'_> {
    /// By the node's word on which of them run.
    fn out_of_pool(&self, project: &Project) -> usize {
        claims(
            &self.node.world.lock(),
            &self.control.sandboxes.list(project),
        )
    }

    /// Gives the first difference between control and the node.
    pub fn compare(&self) -> Result<(), String> {
        let Control {
            sandboxes,
            pools,
            names,
            volumes,
            ..
        } = &self.control;
        let world = self.node.world.lock();
        same("open calls", 0, world.open_calls)?;

        let listed: BTreeMap<_, _> = sandboxes
            .all()
            .iter()
            .map(|sandbox| (sandbox.id.clone(), sandbox.state()))
            .collect();
        for (id, state) in &listed {
            same(
                &format!("the state of {id}"),
                Some(*state),
                world.guests.get(id).map(|guest| guest.status.state()),
            )?;
        }
        if let Some(id) = self
            .promises
            .lock()
            .kept()
            .find(|id| !listed.contains_key(id))
        {
            return Err(format!("sandbox {id} is gone, though nobody ended it"));
        }

        let mut spares = BTreeMap::new();
        let mut named = BTreeSet::new();
        let mut volume_ids = BTreeSet::new();
        for project in projects() {
            let statuses = pools.statuses(&project);
            let ready = statuses
                .iter()
                .map(|pool| pool.ready)
                .chain(pools.spares(&project).into_iter().map(|it| it.ready));
            *spares.entry(project.owner()).or_default() += ready.sum::<usize>();
            for pool in statuses {
                same(
                    &format!("claims of {project}"),
                    pool.claimed,
                    claims(&world, &sandboxes.list(&project)),
                )?;
            }
            for entry in names.list(&project) {
                named.extend(
                    entry
                        .versions
                        .iter()
                        .filter_map(|version| Some(version.target.as_ref()?.snapshot.clone())),
                );
            }
            volume_ids.extend(
                volumes
                    .list(&project)
                    .iter()
                    .map(|volume| volume.id.clone()),
            );
        }
        for (owner, ready) in spares {
            let unlisted = world
                .guests
                .values()
                .filter(|guest| guest.owner == owner && !listed.contains_key(&guest.status.id));
            let is_usable: Vec<_> = unlisted
                .map(|guest| guest.status.is_active() && !guest.is_unwanted)
                .collect();
            same(&format!("spares of {owner}"), vec![true; ready], is_usable)?;
        }
        // A deletion that the node refused waits for a collection.
        let snapshots = world
            .snapshots
            .keys()
            .filter(|id| !world.undeleted.contains(id))
            .cloned()
            .collect();
        same("snapshots", named, snapshots)?;
        same("volumes", &volume_ids, &world.volumes)
    }
}

fn claims(world: &fake::World, sandboxes: &[Arc<Sandbox>]) -> usize {
    let guests = sandboxes
        .iter()
        .filter(|sandbox| sandbox.pool.is_some())
        .filter_map(|sandbox| world.guests.get(&sandbox.id));
    guests
        .filter(|guest| guest.status.is_active() && !guest.is_unwanted)
        .count()
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, ours: T, nodes: T) -> Result<(), String> {
    if ours == nodes {
        Ok(())
    } else {
        Err(format!(
            "{what}: control has {ours:?}, and the node {nodes:?}"
        ))
    }
}
