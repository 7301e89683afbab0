//! Projects, and who may act in them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const DEV_SUFFIX: &str = ".dev";

/// A project, or the part of one where `aenv dev` works. The part has names and sandboxes of its own, and shares
/// its owner's limits, grants and logins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Project(Arc<str>);

impl Project {
    /// For a name that a caller gave.
    pub fn parse(name: &str) -> Result<Self> {
        check_catalog_name("project", name).map(|()| Self::stored(name))
    }

    /// For a name that was checked before it was stored.
    pub fn stored(name: &str) -> Self {
        Self(name.into())
    }

    /// Holds what the built-in templates are made of. No key can belong to it, as its name is not valid.
    pub fn built_in() -> Self {
        Self::stored("(built in)")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `P`, for `P` and for `P.dev`.
    pub fn owner(&self) -> Self {
        if self.is_dev() {
            Self::stored(self.0.trim_end_matches(DEV_SUFFIX))
        } else {
            self.clone()
        }
    }

    pub fn is_dev(&self) -> bool {
        self.0.ends_with(DEV_SUFFIX)
    }

    /// The part where `aenv dev` works.
    pub fn dev(&self) -> Self {
        Self::stored(&format!("{}{DEV_SUFFIX}", self.owner()))
    }

    /// Whether this project's key may act in `other`: `P` covers `P.dev`, and never the other way round.
    pub fn covers(&self, other: &Self) -> bool {
        self == other || !self.is_dev() && other.0.strip_suffix(DEV_SUFFIX) == Some(self.as_str())
    }
}

/// The administrator's, unless a request names another.
impl Default for Project {
    fn default() -> Self {
        Self::stored("default")
    }
}

impl std::fmt::Display for Project {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::fmt::Debug for Project {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(&self.0, f)
    }
}

/// Whose key a request carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    Admin,
    Project(Project),
}

impl Principal {
    pub fn may_act_in(&self, project: &Project) -> bool {
        match self {
            Self::Admin => true,
            Self::Project(own) => own.covers(project),
        }
    }

    pub fn authority(&self) -> Authority {
        match self {
            Self::Admin => Authority::Admin,
            Self::Project(_) => Authority::Project,
        }
    }
}

/// What a declaration rests on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Authority {
    /// It needs no grant.
    #[default]
    Admin,
    /// It holds only for as long as the project's grants cover it.
    Project,
}

impl Authority {
    pub fn is_admin(&self) -> bool {
        *self == Self::Admin
    }
}

/// Names end up in paths of URLs and in `project/name:tag`.
pub fn check_catalog_name(noun: &str, name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=128).contains(&name.len()) && name.bytes().all(is_allowed) && !name.starts_with('.') {
        return Ok(());
    }
    let shown: String = name.chars().take(140).collect();
    Err(Error::invalid(format!(
        "{shown:?} cannot name a {noun}: use 1 to 128 letters, digits, '.', '_' and '-', and no leading '.'"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_covers_its_project_and_what_is_below_it() {
        let names = ["prod", "prod.dev", "prod.dev.dev", "production", "dev"];
        let covered = |key| names.map(|name| Project::stored(key).covers(&Project::stored(name)));
        assert_eq!(covered("prod"), [true, true, false, false, false]);
        assert_eq!(covered("prod.dev"), [false, true, false, false, false]);
        assert_eq!(Project::stored("prod.dev.dev").owner().as_str(), "prod");
    }

    #[test]
    fn no_caller_can_name_the_built_ins_project() {
        assert!(Project::parse(Project::built_in().as_str()).is_err());
    }
}
