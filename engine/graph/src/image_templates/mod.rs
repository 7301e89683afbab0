//! Templates made of an image reference that was given in place of a name.
//!
//! Each is named by its reference in full. No other name holds a `/`. It gets that name only once it is built, so a
//! pull that fails leaves nothing.

mod uses;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_control::{Entry, split_reference};
use aenv_dsl::{Kind, full_image_reference, image_instead_of_name};
use aenv_model::{Authority, Place, Project};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

pub(crate) use self::uses::Uses;
use crate::declaration::{Declaration, Outcome, definition};
use crate::pins::Pins;
use crate::plan::{self, Observed};
use crate::recipe::{Image, Origin, Recipe};
use crate::wire::Options;
use crate::work::Work;
use crate::{Error, Graph, Result, lazy};

type Build = Shared<BoxFuture<'static, Result<Arc<Entry>>>>;

pub(crate) struct State {
    /// How long one is kept after its last use.
    pub retention: Duration,
    pub uses: Uses,
    /// By project, name and whether the administrator asked: a refusal is shared only by callers with equal rights.
    builds: Mutex<HashMap<(Project, String, bool), Build>>,
}

impl State {
    pub fn new(retention: Duration) -> Self {
        Self {
            retention,
            uses: Uses::default(),
            builds: Mutex::default(),
        }
    }
}

/// What to ask control for. If that is an image's template, it is not collected while this lives.
pub struct Source {
    reference: String,
    _using: Option<uses::Using>,
}

impl Source {
    pub fn reference(&self) -> &str {
        &self.reference
    }
}

pub struct ImageTemplates(pub(crate) Graph);

impl ImageTemplates {
    /// Makes the template of an image if need be. A name is passed on as it is.
    pub async fn source(
        &self,
        project: &Project,
        authority: Authority,
        text: &str,
    ) -> Result<Source> {
        if let Some(name) = self.image(project, text)? {
            return self.template(project, authority, name).await;
        }
        let names = &self.0.control().names;
        let entry = names.get(project, split_reference(project, text).0);
        let using = match entry.filter(|entry| is_of_image(entry.name())) {
            Some(entry) => Some(self.state().uses.begin(project, entry.name()).await),
            None => None,
        };
        Ok(Source {
            reference: text.to_owned(),
            _using: using,
        })
    }

    /// As `source`, for text that can only be an image.
    pub async fn source_of_image(
        &self,
        project: &Project,
        authority: Authority,
        image: &str,
    ) -> Result<Source> {
        let name = full_image_reference(image).map_err(Error::invalid)?;
        self.template(project, authority, name).await
    }

    /// The id of the template that has been made of an image. Any other text is passed on as it is.
    pub fn existing(&self, project: &Project, text: &str) -> String {
        let name = self.image(project, text).ok().flatten();
        let entry = name.and_then(|name| self.0.control().names.named(project, &name));
        entry.map_or_else(|| text.to_owned(), |entry| entry.id.clone())
    }

    /// Spells in full each image that a file's node is from. The file's names win, even before they exist.
    pub(crate) fn spell_parent(
        &self,
        project: &Project,
        declared: &HashSet<String>,
        mut recipe: Recipe,
    ) -> Result<Recipe> {
        let parent = match &mut recipe.origin {
            Origin::Parent(parent) => Some(parent),
            _ => None,
        };
        let grader = recipe
            .fork
            .as_mut()
            .and_then(|it| it.grade.as_mut()?.from.as_mut());
        for parent in parent.into_iter().chain(grader.map(|it| &mut it.name)) {
            let is_name = |name: &str| declared.contains(name) || self.is_name(project, name);
            let image = image_instead_of_name(parent, project, is_name)
                .map_err(|why| Error::invalid(why).at(recipe.origin_place))?;
            if let Some(image) = image {
                *parent = image;
            }
        }
        Ok(recipe)
    }

    /// Drops the digest that the tag stood for.
    pub(crate) async fn forget_pin(&self, project: &Project, name: &str) -> Result<()> {
        let pins = Pins {
            graph: &self.0,
            project,
            file: Some(&pins_file(name)),
        };
        pins.forget().await
    }

    fn state(&self) -> &State {
        &self.0.0.image_templates
    }

    fn is_name(&self, project: &Project, name: &str) -> bool {
        let names = &self.0.control().names;
        names.get(project, name).is_some() || names.is_built_in(name)
    }

    fn image(&self, project: &Project, text: &str) -> Result<Option<String>> {
        image_instead_of_name(text, project, |name| self.is_name(project, name))
            .map_err(Error::invalid)
    }

    async fn template(
        &self,
        project: &Project,
        authority: Authority,
        name: String,
    ) -> Result<Source> {
        let using = self.state().uses.begin(project, &name).await;
        let entry = match self.usable(project, &name)? {
            Some(entry) => entry,
            None => self.shared_build(project, authority, name).await?,
        };
        Ok(Source {
            reference: entry.id.clone(),
            _using: Some(using),
        })
    }

    /// Absent too if it is damaged or was built for another runtime, since no apply will ever build it again.
    fn usable(&self, project: &Project, name: &str) -> Result<Option<Arc<Entry>>> {
        let control = self.0.control();
        let Some(entry) = control.names.named(project, name) else {
            return Ok(None);
        };
        let is_whole = entry
            .declared_target()
            .is_some_and(|target| !control.snapshots.is_damaged(&target.snapshot));
        let is_current = Declaration::read(&entry)?
            .is_some_and(|declared| declared.context.runtime == control.info.runtime);
        Ok((is_whole && is_current).then_some(entry))
    }

    /// One for however many ask. It finishes even if they all hang up.
    fn shared_build(&self, project: &Project, authority: Authority, name: String) -> Build {
        let key = (project.clone(), name, authority.is_admin());
        let start = || {
            let this = self.0.image_templates();
            let key = key.clone();
            let task = tokio::spawn(async move {
                let (project, name, _) = &key;
                let built = this.build_once(project, authority, name).await;
                this.state().builds.lock().remove(&key);
                built
            });
            async move { task.await? }.boxed().shared()
        };
        let mut builds = self.state().builds.lock();
        builds.entry(key.clone()).or_insert_with(start).clone()
    }

    async fn build_once(
        &self,
        project: &Project,
        authority: Authority,
        name: &str,
    ) -> Result<Arc<Entry>> {
        let _using = self.state().uses.begin(project, name).await;
        let lock_name = format!("image template/{project}/{name}");
        let _lock = self.0.0.locks.lock(&lock_name).await;
        if let Some(entry) = self.usable(project, name)? {
            return Ok(entry);
        }
        let names = &self.0.control().names;
        let is_new = names.named(project, name).is_none();
        if let Err(error) = self.build(project, authority, name, is_new).await {
            tracing::warn!(%project, name, "an image could not be made a template: {error}");
            if is_new {
                self.forget_pin(project, name).await?;
            }
            // Its place is in no file.
            let error = Error {
                place: None,
                ..error
            };
            return Err(error.during("no template has this name, so it was taken for an image"));
        }
        tracing::info!(%project, name, "made a template of an image");
        names
            .named(project, name)
            .ok_or_else(|| Error::conflict(format!("{name:?} was removed as it was built")))
    }

    async fn build(
        &self,
        project: &Project,
        authority: Authority,
        name: &str,
        is_new: bool,
    ) -> Result<()> {
        let graph = &self.0;
        let recipe = Recipe {
            origin: Origin::Image(Image::Registry {
                reference: name.to_owned(),
            }),
            lazy: true,
            ..Recipe::new(name.to_owned(), Kind::Template, Place::default())
        };
        let recipe = Arc::new(graph.authorise(project, authority, recipe)?);
        let observed = Observed {
            runtime: graph.control().info.runtime.clone(),
            ..Observed::default()
        };
        let recipes = std::slice::from_ref(&recipe);
        let plan = plan::plan(recipes, None, &Options::default(), &observed)?;
        let work = Work {
            file: Some(pins_file(name)),
            refresh: is_new,
            ..lazy::work(graph, project, &recipe)
        };
        let work = work.traced(None, String::new(), false);
        let built = work.build().await;
        work.finish_trace(built.as_ref().err(), |_| None).await;
        let held = built?;
        let definitions = plan.dag.node_weights().map(|planned| {
            let definition = definition(planned, None, pins_file(name), Outcome::default());
            (definition, Some(held.target.clone()))
        });
        let pools = &graph.control().pools;
        pools.define(project, definitions.collect(), false).await
    }
}

/// Whether this is the name of such a template.
pub(crate) fn is_of_image(name: &str) -> bool {
    name.contains('/')
}

/// Each has a pin of its own, which no `aenv pull` or SDK's build moves.
fn pins_file(name: &str) -> String {
    format!("<image {name}>")
}
