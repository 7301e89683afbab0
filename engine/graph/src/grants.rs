//! What of a recipe rests on its project's grants. Nothing does if the administrator's key declared it.

use aenv_model::{Grants, NetworkRules};
use aenv_control::{Profile};

use crate::recipe::{Image, Origin, Recipe};
use crate::{Error, Graph, Result};

impl Graph {
    /// Notes whose key declares a recipe, and refuses what that key may not declare.
    pub(crate) fn authorise(&self, project: &str, admin: bool, mut recipe: Recipe) -> Result<Recipe> {
        recipe.by_project = !admin;
        let dockerfiles = recipe.by_project && matches!(recipe.origin, Origin::Image(Image::Dockerfile { .. }));
        let network = recipe.needs_for(&recipe.settings.network).with(&recipe.needs_for(&recipe.build_network));
        let source = Grants { dockerfiles, ..Grants::default() };
        for (needs, place) in [(source, recipe.origin_place), (network, recipe.place)] {
            self.control().check_grants(project, &needs).map_err(|error| Error::from(error).at(place))?;
        }
        Ok(recipe)
    }
}

impl Recipe {
    pub fn needs_for(&self, network: &Option<NetworkRules>) -> Grants {
        let network = network.as_ref().filter(|_| self.by_project);
        network.map(|network| Grants::for_network(&network.allow, &network.host_ports)).unwrap_or_default()
    }

    /// For a sandbox that runs the recipe's steps.
    pub fn with_build_needs(&self, profile: Profile) -> Profile {
        Profile { needs: self.needs_for(&self.build_network).with(&profile.needs), ..profile }
    }
}
