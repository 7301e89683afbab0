//! The little of a declaration that lists need, so that they never read one twice.

use aenv_control::{Entry, Kind};
use aenv_dsl::Pick;
use serde::{Deserialize, Serialize};

use super::view::NameKind;
use crate::Digest;
use crate::declaration::{Declaration, Head};
use crate::recipe::{Origin, Recipe};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Facts {
    pub name: String,
    pub kind: NameKind,
    pub file: Option<String>,
    pub from: Option<String>,
    /// How it chooses among the children of `from`, and how many.
    pub pick: Option<(Pick, u32)>,
    /// Present if an `each` declares it.
    pub statement: Option<Statement>,
    /// A defined job's.
    pub run: Option<Digest>,
    /// A job whose first run has not ended.
    pub is_unfinished: bool,
    /// Once it is defined, its build key, and the one that `from` had then.
    #[serde(skip)]
    pub key: Option<Digest>,
    #[serde(skip)]
    pub parents_key: Option<Digest>,
    /// How many children a defined fork keeps running.
    #[serde(skip)]
    pub children: u32,
}

/// Where a statement was when it was last applied.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Statement {
    pub file: String,
    pub offset: u32,
    pub len: u32,
}

impl Facts {
    pub fn of(recipe: &Recipe, file: Option<String>, written_in: String) -> Self {
        Self {
            name: recipe.name.clone(),
            kind: match recipe.kind {
                aenv_dsl::Kind::Group => NameKind::Group,
                aenv_dsl::Kind::Snapshot => NameKind::Snapshot,
                aenv_dsl::Kind::Pool => NameKind::Pool,
                aenv_dsl::Kind::Fork if recipe.is_job() => NameKind::Job,
                aenv_dsl::Kind::Fork => NameKind::Fork,
                _ => NameKind::Template,
            },
            file,
            from: recipe.parent().map(str::to_owned),
            pick: match recipe.origin {
                Origin::Picked { pick, keep, .. } => Some((pick, keep)),
                _ => None,
            },
            statement: recipe.is_of_dataset().then_some(Statement {
                file: written_in,
                offset: recipe.place.offset,
                len: recipe.place.len,
            }),
            run: None,
            is_unfinished: false,
            key: None,
            parents_key: None,
            children: 0,
        }
    }

    /// A declaration that cannot be read is passed over, so that its name is still listed.
    pub fn read(entry: &Entry) -> Self {
        let file = entry.definition.file.clone();
        let Ok(Some(declaration)) = Declaration::read(entry) else {
            return Self {
                name: entry.name().to_owned(),
                kind: match entry.definition.kind {
                    Kind::Template => NameKind::Template,
                    Kind::Snapshot => NameKind::Snapshot,
                    Kind::Pool => NameKind::Pool,
                    Kind::Fork => NameKind::Fork,
                },
                file,
                from: None,
                pick: None,
                statement: None,
                run: None,
                is_unfinished: false,
                key: None,
                parents_key: None,
                children: 0,
            };
        };
        let head = Head::read(entry).ok().flatten();
        let of_job = head.filter(|_| declaration.recipe.is_job());
        Self {
            name: entry.name().to_owned(),
            run: of_job.map(|head| head.keys.build),
            is_unfinished: of_job.is_some_and(|head| head.unfinished),
            key: head.map(|head| head.keys.build),
            parents_key: declaration.context.parent.map(|keys| keys.build),
            children: head.map_or(0, |head| head.children),
            ..Self::of(&declaration.recipe, file, declaration.written_in)
        }
    }
}
