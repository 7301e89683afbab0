//! The settings that a node hands down and that bear on what its descendants build.

use aenv_control::{DEFAULT_TAG, Profile};
use aenv_dsl::Kind;
use aenv_model::{Mount, NetworkPolicy};

use super::Observed;
use crate::Result;
use crate::declaration::Declaration;
use crate::recipe::Recipe;
use crate::work::{restrictions, settle};

/// Names of several files can form a cycle for as long as none of them is built.
const LONGEST_CHAIN: usize = 256;

#[derive(Clone, Debug, Default)]
pub(crate) struct Inherited {
    pub network: NetworkPolicy,
    pub mounts: Vec<Mount<String>>,
    /// A template from it runs `start` or `ready` again.
    pub serves: bool,
}

impl Inherited {
    /// What a node with this recipe makes of it.
    pub fn under(self, recipe: &Recipe) -> Self {
        let profile = Profile {
            network: self.network,
            mounts: self.mounts,
            ..Profile::default()
        };
        let Profile {
            network, mounts, ..
        } = settle(profile, recipe);
        Self {
            network,
            mounts,
            serves: self.serves || recipe.serves(),
        }
    }

    /// What it denies to the commands that build `recipe`, unless they have rules of their own.
    pub fn build_network_of(&self, recipe: &Recipe) -> Option<NetworkPolicy> {
        let follows =
            recipe.kind != Kind::Fork && recipe.runs_commands() && recipe.build_network.is_none();
        follows
            .then(|| restrictions(self.network.clone()))
            .filter(|network| *network != NetworkPolicy::default())
    }

    /// Of a name that the file does not declare. It is the same before and after a lazy one is built.
    pub fn of_existing(observed: &Observed, reference: &str) -> Result<Self> {
        let mut unbuilt = Vec::new();
        let mut next = Some(reference.to_owned());
        let mut found = Self::default();
        while let Some(reference) = next.take().filter(|_| unbuilt.len() < LONGEST_CHAIN) {
            let (name, tag) = reference
                .split_once(':')
                .unwrap_or((reference.as_str(), DEFAULT_TAG));
            let Some(entry) = observed.names.get(name) else {
                break;
            };
            let declaration = Declaration::read(entry)?.filter(|_| tag == DEFAULT_TAG);
            let of_job = declaration
                .as_ref()
                .and_then(|declaration| declaration.profile.as_ref());
            if let Some(Profile {
                network, mounts, ..
            }) = entry.target(tag).map(|target| &target.profile).or(of_job)
            {
                let serves = declaration
                    .as_ref()
                    .is_some_and(|declaration| declaration.recipe.serves());
                found = Self {
                    network: network.clone(),
                    mounts: mounts.clone(),
                    serves,
                };
            } else if let Some(Declaration { recipe, .. }) = declaration {
                next = recipe.settings_parent().map(str::to_owned);
                unbuilt.push(recipe);
            }
        }
        Ok(unbuilt
            .iter()
            .rev()
            .fold(found, |inherited, recipe| inherited.under(recipe)))
    }
}
