//! A name belongs to a file's path. When the same file is applied from another path, all that it owns moves there.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use aenv_control::{Definition, Entry};
use aenv_dsl::Kind;
use aenv_model::Project;
use aenv_node_api::Lock;

use crate::declaration::Declaration;
use crate::graph::Intent;
use crate::pins::{Pin, Pins};
use crate::plan::{Keys, Observed, owned};
use crate::recipe::{Image, Recipe};
use crate::records::Space;
use crate::wire::Checkout;
use crate::{Graph, Result};

/// A file, as a request presents it.
#[derive(Clone, Copy)]
pub(crate) struct Applicant<'a> {
    pub file: &'a str,
    pub checkout: Option<&'a Checkout>,
    pub recipes: &'a [Arc<Recipe>],
    pub adopt: bool,
}

impl Applicant<'_> {
    fn former_path(
        self,
        observed: &Observed,
        checkouts: &HashMap<String, Checkout>,
    ) -> Result<Option<String>> {
        let of_names = observed
            .names
            .values()
            .filter_map(|entry| entry.definition.file.as_deref());
        let mut owners: BTreeSet<&str> = of_names
            .chain(observed.volumes.values().flatten().map(String::as_str))
            .collect();
        let is_new = !owners.remove(self.file);
        for owner in owners {
            let is_same = match (self.checkout, checkouts.get(owner)) {
                (Some(ours), Some(theirs)) if ours.repository == theirs.repository => {
                    ours.path == theirs.path
                }
                _ => is_new && self.resembles(owner, observed)?,
            };
            if is_same {
                return Ok(Some(owner.to_owned()));
            }
        }
        Ok(None)
    }

    /// Where version control cannot tell: it has the same file name and mostly the same names, one of them unchanged.
    fn resembles(self, owner: &str, observed: &Observed) -> Result<bool> {
        if Path::new(owner).file_name() != Path::new(self.file).file_name() {
            return Ok(false);
        }
        let shared: Vec<_> = self
            .recipes
            .iter()
            .filter(|recipe| owner_of(recipe, observed) == Some(owner))
            .collect();
        let is_mostly_shared =
            shared.len() == self.recipes.len() || 2 * shared.len() > owned(observed, owner).len();
        if shared.is_empty() || !is_mostly_shared {
            return Ok(false);
        }
        if self.adopt
            || self
                .recipes
                .iter()
                .all(|recipe| recipe.kind == Kind::Volume)
        {
            return Ok(true);
        }
        for recipe in shared
            .into_iter()
            .filter(|recipe| recipe.kind != Kind::Volume)
        {
            if let Some(old) = Declaration::read(&observed.names[&recipe.name])?
                && Keys::of(&old.recipe, &old.context) == Keys::of(recipe, &old.context)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn owner_of<'a>(recipe: &Recipe, observed: &'a Observed) -> Option<&'a str> {
    match recipe.kind {
        Kind::Volume => observed.volumes.get(&recipe.name)?.as_deref(),
        _ => observed.names.get(&recipe.name)?.definition.file.as_deref(),
    }
}

impl Observed {
    /// As it will be once the file has moved.
    pub(crate) fn rename_file(&mut self, former: &str, file: &str) {
        for entry in self
            .names
            .values_mut()
            .filter(|entry| entry.definition.file.as_deref() == Some(former))
        {
            Arc::<Entry>::make_mut(entry).definition.file = Some(file.to_owned());
        }
        for owner in self
            .volumes
            .values_mut()
            .flatten()
            .filter(|owner| *owner == former)
        {
            file.clone_into(owner);
        }
    }
}

impl Pins<'_> {
    /// The pins that the file lacks and that come with the names that it takes over.
    pub async fn brought_along(
        self,
        own: &BTreeMap<String, Pin>,
        recipes: &[Arc<Recipe>],
        observed: &Observed,
        former: Option<&str>,
    ) -> Result<Vec<(String, Pin)>> {
        let mut wanted = BTreeMap::<Option<&str>, HashSet<String>>::new();
        for recipe in recipes {
            let owner = observed
                .names
                .get(&recipe.name)
                .map(|entry| entry.definition.file.as_deref());
            if let Some(owner) = owner.filter(|owner| *owner != self.file) {
                wanted.entry(owner).or_default().extend(
                    recipe
                        .with_services()
                        .filter_map(Recipe::image)
                        .filter_map(Image::pin_name),
                );
            }
        }
        let mut brought = BTreeMap::new();
        for (file, names) in wanted {
            brought.extend(
                Pins { file, ..self }
                    .all()
                    .await?
                    .into_iter()
                    .filter(|(name, _)| names.contains(name)),
            );
        }
        if former.is_some() {
            brought.extend(
                Pins {
                    file: former,
                    ..self
                }
                .all()
                .await?,
            );
        }
        Ok(brought
            .into_iter()
            .filter(|(name, _)| !own.contains_key(name))
            .collect())
    }
}

impl Graph {
    /// The other path from which the same file was last applied. To change anything, lock it too.
    pub(crate) async fn former_path(
        &self,
        project: &Project,
        applicant: Applicant<'_>,
        to_change: bool,
    ) -> Result<(Option<String>, Option<Lock>)> {
        let mut waited_for: Option<String> = None;
        let mut lock: Option<Lock> = None;
        loop {
            let checkouts: HashMap<String, Checkout> = self
                .records(project, Space::Checkout)
                .list("")
                .await?
                .into_iter()
                .collect();
            let former = applicant.former_path(&self.observe(project), &checkouts)?;
            match &former {
                // Whoever had the lock may have moved the file on.
                Some(path) if to_change && former != waited_for => {
                    drop(lock.take());
                    lock = Some(self.lock_file(project, path).await?);
                    waited_for = former;
                }
                _ => return Ok((former, lock)),
            }
        }
    }

    /// Its pins have been saved already. The names go last, so that a move that is cut short is made again.
    pub(crate) async fn move_file(&self, project: &Project, intent: &Intent) -> Result<()> {
        let control = self.control();
        let checkouts = self.records(project, Space::Checkout);
        let Some(file) = &intent.file else {
            return Ok(());
        };
        if let Some(checkout) = &intent.checkout
            && checkouts.get::<Checkout>(file).await?.as_ref() != Some(checkout)
        {
            checkouts.put(file, checkout).await?;
        }
        let Some(former) = &intent.former else {
            return Ok(());
        };
        for volume in control.volumes.list(project) {
            if volume.file == intent.former {
                control
                    .volumes
                    .declare(project, &volume.name, file, true)
                    .await?;
            }
        }
        let entries = control
            .names
            .list(project)
            .into_iter()
            .filter(|entry| entry.definition.file == intent.former);
        let moved = entries.map(|entry| {
            (
                Definition {
                    file: Some(file.clone()),
                    ..entry.definition.clone()
                },
                entry.declared_target().cloned(),
            )
        });
        control.pools.define(project, moved.collect(), true).await?;
        self.forget_file(project, former).await
    }

    pub(crate) async fn forget_file(&self, project: &Project, file: &str) -> Result<()> {
        Pins {
            graph: self,
            project,
            file: Some(file),
        }
        .forget()
        .await?;
        self.records(project, Space::Checkout)
            .delete(&[file.to_owned()])
            .await
    }
}
