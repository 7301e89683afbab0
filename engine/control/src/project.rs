//! What a project's name says.

use crate::Result;
use crate::projects::check_name;

const DEV_SUFFIX: &str = ".dev";

/// A project, or the part of one where `aenv dev` works. The part has names and sandboxes of its own, and shares
/// its owner's limits, grants and logins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Project<'a> {
    name: &'a str,
    owner: &'a str,
}

impl<'a> Project<'a> {
    /// For a name that a caller gave.
    pub fn parse(name: &'a str) -> Result<Self> {
        check_name("project", name).map(|()| Self::of(name))
    }

    pub fn of(name: &'a str) -> Self {
        Self { name, owner: name.trim_end_matches(DEV_SUFFIX) }
    }

    /// `P`, for `P` and for `P.dev`.
    pub fn owner(self) -> &'a str {
        self.owner
    }

    pub fn is_dev(self) -> bool {
        self.name != self.owner
    }

    /// Whether this project's key may act in `other`: `P` covers `P.dev`, and never the other way round.
    pub fn covers(self, other: Project<'_>) -> bool {
        self.name == other.name || !self.is_dev() && other.name.strip_suffix(DEV_SUFFIX) == Some(self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_covers_its_project_and_what_is_below_it() {
        let names = ["prod", "prod.dev", "prod.dev.dev", "production", "dev"];
        let covered = |key| names.map(|name| Project::of(key).covers(Project::of(name)));
        assert_eq!(covered("prod"), [true, true, false, false, false]);
        assert_eq!(covered("prod.dev"), [false, true, false, false, false]);
        assert_eq!(Project::of("prod.dev.dev").owner(), "prod");
    }
}
