//! Deciding what becomes of each node, parents first.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_control::{DEFAULT_TAG, Entry};
use aenv_dsl::{Kind, Pick};
use petgraph::graph::{DiGraph, NodeIndex};

use super::inherited::Inherited;
use super::{Context, Keys, Observed, Plan, Planned, children_owner, explain, kind_of, owned};
use crate::declaration::{Declaration, Head};
use crate::image_templates::is_of_image;
use crate::recipe::{Image, Origin, Recipe};
use crate::results::Picks;
use crate::volume_reads::version_name;
use crate::wire::{Action, Change, Options};
use crate::{Error, Result};

/// `file` owns the names, unless they are to belong to none.
pub(crate) fn plan(
    recipes: &[Arc<Recipe>],
    file: Option<&str>,
    options: &Options,
    observed: &Observed,
) -> Result<Plan> {
    let options = &super::selection::without_patterns(options, recipes)?;
    let mut planner = Planner::new(recipes, file, options, observed);
    let graph = planner.graph();
    let mut removals = planner.removals();
    let selected = super::selection::select(recipes, &graph, options, &removals)?;
    if !options.targets.is_empty() {
        let targets: HashSet<_> = options.targets.iter().collect();
        removals.retain(|removal| targets.contains(&removal.name));
    }

    let order = petgraph::algo::toposort(&graph, None).map_err(|cycle| {
        let recipe = &recipes[cycle.node_id().index()];
        Error::invalid(format!("{:?} depends on itself", recipe.name)).at(recipe.origin_place)
    })?;
    for index in order
        .into_iter()
        .map(NodeIndex::index)
        .filter(|index| selected[*index])
    {
        let recipe = &recipes[index];
        let planned = if recipe.kind == Kind::Volume {
            planner.volume(recipe)
        } else {
            planner.node(recipe)
        };
        planner.planned[index] = Some(planned.map_err(|error| error.at(recipe.place))?);
    }
    let dag = graph.filter_map(
        |index, ()| planner.planned[index.index()].take(),
        |_, ()| Some(()),
    );
    Ok(Plan { dag, removals })
}

struct Planner<'a> {
    recipes: &'a [Arc<Recipe>],
    file: Option<&'a str>,
    options: &'a Options,
    observed: &'a Observed,
    names: HashMap<&'a str, usize>,
    volumes: HashMap<&'a str, usize>,
    rerun: HashSet<&'a str>,
    /// By the job that they choose from.
    picks: HashMap<&'a str, Vec<(Pick, u32)>>,
    planned: Vec<Option<Planned>>,
}

/// What a node needs to know of the one that it starts from.
struct Parent {
    keys: Keys,
    kind: Kind,
    scored: bool,
    rebuild: bool,
    inherited: Inherited,
}

impl<'a> Planner<'a> {
    fn new(
        recipes: &'a [Arc<Recipe>],
        file: Option<&'a str>,
        options: &'a Options,
        observed: &'a Observed,
    ) -> Self {
        let mut names = HashMap::with_capacity(recipes.len());
        let mut volumes = HashMap::new();
        let mut picks = HashMap::<_, Vec<_>>::new();
        for (index, recipe) in recipes.iter().enumerate() {
            if let Origin::Picked { job, pick, keep } = &recipe.origin {
                picks.entry(job.as_str()).or_default().push((*pick, *keep));
            }
            let of_its_kind = if recipe.kind == Kind::Volume {
                &mut volumes
            } else {
                &mut names
            };
            of_its_kind.insert(recipe.name.as_str(), index);
        }
        let rerun = options.rerun.iter().map(String::as_str).collect();
        Self {
            recipes,
            file,
            options,
            observed,
            names,
            volumes,
            rerun,
            picks,
            planned: vec![None; recipes.len()],
        }
    }

    fn graph(&self) -> DiGraph<(), ()> {
        let mut graph = DiGraph::new();
        let nodes: Vec<_> = self.recipes.iter().map(|_| graph.add_node(())).collect();
        for (recipe, node) in self.recipes.iter().zip(&nodes) {
            let parents = recipe
                .with_services()
                .filter_map(|part| self.names.get(part.parent()?));
            let volumes = recipe
                .settings
                .mounts
                .iter()
                .filter_map(|mount| self.volumes.get(&*mount.volume.name));
            let grader = recipe.grader().and_then(|it| self.names.get(&*it.name));
            for need in parents.chain(volumes).chain(grader) {
                graph.update_edge(nodes[*need], *node, ());
            }
        }
        graph
    }

    fn removals(&self) -> Vec<Change> {
        let Some(file) = self.file else {
            return Vec::new();
        };
        let Options {
            prune,
            delete_volumes,
            ..
        } = *self.options;
        let mut removals = owned(self.observed, file);
        removals.retain_mut(|removal| {
            let is_volume = removal.kind == Kind::Volume;
            removal.reason = match (prune, is_volume) {
                (_, true) if !(prune && delete_volumes) => {
                    "no longer declared; --prune --delete-volumes removes it"
                }
                (false, _) => "no longer declared; --prune removes it",
                (true, _) => "no longer declared",
            }
            .to_owned();
            !if is_volume {
                &self.volumes
            } else {
                &self.names
            }
            .contains_key(&*removal.name)
        });
        removals
    }

    /// The reason to update a name that is changing hands.
    fn adoption(&self, recipe: &Recipe, owner: Option<&str>) -> Result<Option<String>> {
        let name = &recipe.name;
        let from = owner.unwrap_or("the API");
        let refusal = match owner {
            _ if owner == self.file => return Ok(None),
            _ if self.options.adopt => return Ok(Some(format!("adopted from {from}"))),
            Some(owner) if self.file.is_none() => {
                format!("{name:?} is declared by {owner}: choose another name")
            }
            Some(owner) => {
                format!("{name:?} is declared by {owner}: rename it, or take it over with --adopt")
            }
            None => format!(
                "{name:?} exists and no file declares it: rename it, or take it over with --adopt"
            ),
        };
        Err(Error::conflict(refusal))
    }

    fn volume(&self, recipe: &Arc<Recipe>) -> Result<Planned> {
        let (action, reason) = match self.observed.volumes.get(&recipe.name) {
            None => (Action::Create, "new".to_owned()),
            Some(owner) => match self.adoption(recipe, owner.as_deref())? {
                Some(reason) => (Action::Update, reason),
                None => (Action::Keep, "unchanged".to_owned()),
            },
        };
        let context = Context::default();
        let keys = Keys::opaque(&recipe.name);
        Ok(Planned {
            recipe: recipe.clone(),
            context,
            keys,
            action,
            reason,
            rebuild: false,
            forced: false,
            inherited: Inherited::default(),
            picks: Picks::Any,
        })
    }

    fn node(&self, recipe: &Arc<Recipe>) -> Result<Planned> {
        self.check_mounts(recipe)?;
        let parent = self
            .parent(recipe)
            .map_err(|error| error.at(recipe.origin_place))?;
        let entry = self.observed.names.get(&recipe.name);
        let head = entry.map(|entry| Head::read(entry)).transpose()?.flatten();
        let planned_run = self.options.reruns_planned.get(&recipe.name);
        let was_rerun = head
            .zip(planned_run)
            .is_some_and(|(head, run)| head.run >= *run);
        let forced = self.rerun.contains(&*recipe.name) && !was_rerun;
        let (mut context, mut source) = self.context(recipe, parent.as_ref());
        for (index, service) in recipe.services.iter().enumerate() {
            let template = self
                .parent(service)
                .map_err(|error| error.at(service.origin_place))?;
            let (of_service, inherited) = self.context(service, template.as_ref());
            context.services.push(of_service);
            if index == recipe.main_index() {
                source = inherited;
            }
        }
        if let Some(from) = recipe.grader() {
            context.grader = Some(
                self.grader(&from.name)
                    .map_err(|error| error.at(from.place))?,
            );
        }
        if recipe.kind.is_built_from_files() {
            context.runtime.clone_from(&self.observed.runtime);
        }
        context.run = head.map_or(0, |head| head.run.saturating_add(forced.into()));
        let mut keys = Keys::of(recipe, &context);
        // A volume's files are in no key, since the node itself may write to them. A change makes another run of it.
        while !self.observed.outdated.is_empty()
            && let Some(volumes) = self
                .observed
                .outdated
                .get(&version_name(&recipe.name, keys.build))
            && let Some(next) = context.run.checked_add(1)
        {
            context.run = next;
            context.changed_volumes.extend_from_slice(volumes);
            keys = Keys::of(recipe, &context);
        }
        let unbuilt = recipe.kind != Kind::Fork
            && entry.is_none_or(|entry| entry.declared_target().is_none());
        let is_damaged = self.observed.damaged.contains(&recipe.name);
        let rebuild =
            unbuilt || is_damaged || head.is_none_or(|head| head.keys.build != keys.build);
        let action = Action::Create;
        let reason = "new".to_owned();
        let inherited = source.under(recipe);
        let mut planned = Planned {
            recipe: recipe.clone(),
            context,
            keys,
            action,
            reason,
            rebuild,
            forced,
            inherited,
            picks: self.picks_of(recipe),
        };

        if let Some(entry) = entry {
            let adoption = self.adoption(recipe, entry.definition.file.as_deref())?;
            let change = match head {
                Some(head) => self.change(&planned, entry, head, parent.as_ref())?,
                None => Some("it replaces what the API made".to_owned()),
            };
            (planned.action, planned.reason) = match (adoption, change) {
                (None, None) => (Action::Keep, "unchanged".to_owned()),
                (Some(adoption), Some(change)) => (Action::Update, format!("{adoption}; {change}")),
                (Some(reason), None) | (None, Some(reason)) => (Action::Update, reason),
            };
        }
        if planned.is_deferred() {
            planned.reason += "; built on first use";
        }
        Ok(planned)
    }

    /// A dataset's jobs would fill the disk with snapshots that nobody will ever want.
    fn picks_of(&self, recipe: &Recipe) -> Picks {
        let is_graded = recipe.fork.as_ref().is_some_and(|it| it.grade.is_some());
        match is_graded || recipe.is_of_dataset() {
            true => Picks::Only(self.picks.get(&*recipe.name).cloned().unwrap_or_default()),
            false => Picks::Any,
        }
    }

    fn grader(&self, name: &str) -> Result<Keys> {
        let planned = self
            .names
            .get(name)
            .and_then(|index| self.planned[*index].as_ref());
        let (kind, keys) = match planned {
            Some(planned) => (planned.recipe.kind, planned.keys),
            None => self.existing(name).map(|it| (it.kind, it.keys))?,
        };
        match kind {
            Kind::Fork => Err(Error::invalid(format!(
                "{name:?} is a fork, in which nothing can be graded"
            ))),
            _ => Ok(keys),
        }
    }

    /// What its source gives a node or a service.
    fn context(&self, recipe: &Recipe, parent: Option<&Parent>) -> (Context, Inherited) {
        let source = parent
            .map(|parent| parent.inherited.clone())
            .unwrap_or_default();
        let context = Context {
            parent: parent.map(|parent| parent.keys),
            moved_to: self.moved_to(recipe),
            source_network: source.build_network_of(recipe),
            ..Context::default()
        };
        (context, source)
    }

    fn moved_to(&self, recipe: &Recipe) -> Option<String> {
        let moved = &self.observed.moved;
        moved
            .get(
                &recipe
                    .image()
                    .filter(|_| !moved.is_empty())
                    .and_then(Image::pin_name)?,
            )
            .cloned()
    }

    /// Why a declared name is out of date, if it is.
    fn change(
        &self,
        planned: &Planned,
        entry: &Entry,
        head: Head,
        parent: Option<&Parent>,
    ) -> Result<Option<String>> {
        let recipe = &*planned.recipe;
        if head.keys != planned.keys {
            let old = Declaration::read(entry)?
                .ok_or_else(|| Error::internal("a declaration has no recipe"))?;
            let reason = explain::explain((&old.recipe, &old.context), (recipe, &planned.context));
            let cheap = !planned.rebuild
                && matches!(recipe.kind, Kind::Template | Kind::Group | Kind::Snapshot);
            return Ok(Some(if cheap {
                format!("{reason} (nothing is rebuilt)")
            } else {
                reason
            }));
        }
        if self.observed.damaged.contains(&recipe.name) {
            return Ok(Some("what was stored of it is damaged".to_owned()));
        }
        if head.unfinished {
            return Ok(Some(
                "its run was interrupted; finished children are kept".to_owned(),
            ));
        }
        if recipe.kind == Kind::Fork && !recipe.is_job() {
            let running = self
                .observed
                .children
                .get(&children_owner(&recipe.name, planned.keys.build))
                .copied()
                .unwrap_or(0);
            let wanted = head.children;
            return Ok((running < wanted)
                .then(|| format!("{} of its {wanted} children are gone", wanted - running)));
        }
        if let (Some(_), Some(name), Some(parent)) = (recipe.pool, recipe.parent(), parent) {
            // The same recipe, built a second time, is another snapshot, and only that one is asked for by name.
            let snapshot = |entry: &Entry| {
                entry
                    .target(DEFAULT_TAG)
                    .map(|target| target.snapshot.clone())
            };
            let stale = self
                .observed
                .names
                .get(name)
                .is_some_and(|parent| snapshot(parent) != snapshot(entry));
            return Ok(
                (parent.rebuild || stale).then(|| format!("its parent {name:?} was built anew"))
            );
        }
        Ok(None)
    }

    fn check_mounts(&self, recipe: &Recipe) -> Result<()> {
        for volume in recipe.settings.mounts.iter().map(|mount| &mount.volume) {
            let name = &volume.name;
            let elsewhere = self
                .observed
                .volumes
                .get(name)
                .is_some_and(|owner| !self.owns(owner.as_deref()));
            if !self.volumes.contains_key(&**name) && !elsewhere {
                let message =
                    format!("there is no volume {name:?}: declare it with `volume {name:?}`");
                return Err(Error::invalid(message).at(volume.place));
            }
        }
        Ok(())
    }

    fn owns(&self, owner: Option<&str>) -> bool {
        owner.is_some() && owner == self.file
    }

    fn parent(&self, recipe: &Recipe) -> Result<Option<Parent>> {
        let Some(name) = recipe.parent() else {
            return Ok(None);
        };
        let parent = match self
            .names
            .get(name)
            .and_then(|index| self.planned[*index].as_ref())
        {
            Some(Planned {
                recipe,
                keys,
                rebuild,
                inherited,
                ..
            }) => Parent {
                keys: *keys,
                kind: recipe.kind,
                scored: recipe.is_scored(),
                rebuild: *rebuild,
                inherited: inherited.clone(),
            },
            None => self.existing(name).map_err(|mut error| {
                if recipe.is_service() && !self.observed.names.contains_key(name) {
                    error.message += &format!(" (an image needs its tag, as in \"{name}:latest\")");
                }
                error
            })?,
        };
        let refusal = match (&recipe.origin, parent.kind) {
            (Origin::Picked { .. }, _) if !parent.scored => {
                "is not a fork with a `score`, so there is nothing to pick"
            }
            (_, Kind::Group) if recipe.kind == Kind::Template => {
                "is a group, and a template or a service is one machine: name a template"
            }
            (Origin::Parent(_), Kind::Fork) => {
                "is a fork: choose among its children with pick=\"highest\""
            }
            (_, Kind::Pool) if recipe.kind == Kind::Pool => {
                "is a pool itself: name the snapshot that it is from"
            }
            _ => return Ok(Some(parent)),
        };
        Err(Error::invalid(format!("{name:?} {refusal}")))
    }

    /// A parent that the file does not declare.
    fn existing(&self, reference: &str) -> Result<Parent> {
        let (name, tag) = reference
            .split_once(':')
            .unwrap_or((reference, DEFAULT_TAG));
        let inherited = Inherited::of_existing(self.observed, reference)?;
        let plain = |keys, kind| Parent {
            keys,
            kind,
            scored: false,
            rebuild: false,
            inherited: inherited.clone(),
        };
        if is_of_image(reference) {
            let keys = Keys::opaque(&(reference, &self.observed.runtime));
            return Ok(plain(keys, Kind::Template));
        }
        let Some(entry) = self.observed.names.get(name) else {
            let known = (self.names.keys().copied()).chain(
                self.observed
                    .names
                    .keys()
                    .chain(self.observed.builtins.keys())
                    .map(String::as_str),
            );
            let unknown =
                || Error::invalid(format!("nothing is named {name:?}{}", hint(name, known)));
            return self
                .observed
                .builtins
                .get(name)
                .map(|keys| plain(*keys, Kind::Template))
                .ok_or_else(unknown);
        };
        if self.owns(entry.definition.file.as_deref()) {
            return Err(Error::invalid(format!(
                "the file no longer declares {name:?}"
            )));
        }
        let kind = kind_of(entry);
        match (
            Head::read(entry)?.filter(|_| tag == DEFAULT_TAG),
            entry.target(tag),
        ) {
            (Some(head), _) if head.unfinished => Err(Error::conflict(format!(
                "the job {name:?} has not finished"
            ))),
            (Some(head), _) => Ok(Parent {
                scored: head.scored,
                ..plain(head.keys, kind)
            }),
            (None, Some(target)) => Ok(plain(Keys::opaque(&target.snapshot), kind)),
            (None, None) => Err(Error::invalid(format!(
                "{reference:?} has no finished build"
            ))),
        }
    }
}

pub(super) fn hint<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    aenv_dsl::suggest(name, known)
        .map(|close| format!("; did you mean {close:?}?"))
        .unwrap_or_default()
}
