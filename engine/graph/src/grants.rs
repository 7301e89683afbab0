//! What of a recipe rests on its project's grants. Nothing does if the administrator's key declared it.

use std::sync::Arc;

use aenv_control::Profile;
use aenv_model::{Authority, Grants, NetworkRules, Project};

use crate::recipe::{Image, Origin, Recipe};
use crate::{Graph, Result};

impl Graph {
    /// Notes whose key declares a recipe, and refuses what that key may not declare.
    pub(crate) fn authorise(
        &self,
        project: &Project,
        authority: Authority,
        mut recipe: Recipe,
    ) -> Result<Recipe> {
        recipe.by_project = !authority.is_admin();
        for service in &mut recipe.services {
            *service = Arc::new(self.authorise(project, authority, (**service).clone())?);
        }
        let dockerfiles =
            recipe.by_project && matches!(recipe.origin, Origin::Image(Image::Dockerfile { .. }));
        let mut own = recipe
            .needs_for(&recipe.settings.network)
            .with(&recipe.needs_for(&recipe.build_network));
        own.nesting = recipe.by_project && recipe.machine.nesting == Some(true);
        let source = Grants {
            dockerfiles,
            ..Grants::default()
        };
        for (needs, place) in [(source, recipe.origin_place), (own, recipe.place)] {
            self.control()
                .projects
                .check_grants(project, &needs)
                .map_err(|error| error.at(place))?;
        }
        Ok(recipe)
    }
}

impl Recipe {
    pub fn authority(&self) -> Authority {
        if self.by_project {
            Authority::Project
        } else {
            Authority::Admin
        }
    }

    pub fn needs_for(&self, network: &Option<NetworkRules>) -> Grants {
        let network = network.as_ref().filter(|_| self.by_project);
        network.map(Grants::for_network).unwrap_or_default()
    }

    /// For a sandbox that runs the recipe's steps.
    pub fn with_build_needs(&self, profile: Profile) -> Profile {
        Profile {
            needs: self.needs_for(&self.build_network).with(&profile.needs),
            ..profile
        }
    }
}
