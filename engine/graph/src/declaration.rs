//! What the catalog keeps with a declared name: two lines of JSON.
//!
//! The first is short, and is all that a plan reads of a node that has not changed.

use std::sync::Arc;

use aenv_control::{Definition, Entry, Kind, PoolSpec, Profile};
use serde::{Deserialize, Serialize};

use crate::digest::json;
use crate::plan::{Context, Keys, Planned};
use crate::recipe::Recipe;
use crate::{Error, Result};

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    version: u32,
    pub keys: Keys,
    /// How often it has been rerun on request.
    pub run: u32,
    /// A job with a `score`.
    pub scored: bool,
    /// A job whose first run has not ended.
    pub unfinished: bool,
    /// How many children a fork keeps running.
    pub children: u32,
    /// The catalog has a group as a template.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_group: bool,
}

/// What applying a node came to, apart from its snapshot.
#[derive(Default)]
pub(crate) struct Outcome {
    pub unfinished: bool,
    pub children: u32,
    pub profile: Option<Profile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Declaration {
    pub recipe: Arc<Recipe>,
    pub context: Context,
    /// The file that the recipe's places are in, which may be an included one.
    pub written_in: String,
    /// How the children of a job were left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

impl Head {
    pub fn read(entry: &Entry) -> Result<Option<Self>> {
        let Some((head, _)) = lines(entry) else {
            return Ok(None);
        };
        let head: Self = serde_json::from_str(head)?;
        if head.version > VERSION {
            return Err(Error::conflict(format!(
                "{:?} was declared by a newer aenv: upgrade",
                entry.name()
            )));
        }
        Ok(Some(head))
    }
}

impl Declaration {
    pub fn read(entry: &Entry) -> Result<Option<Self>> {
        Ok(lines(entry)
            .map(|(_, body)| serde_json::from_str(body))
            .transpose()?)
    }
}

/// The name that a declared one is from.
pub(crate) fn parent_of(entry: &Entry) -> Option<String> {
    Declaration::read(entry)
        .ok()??
        .recipe
        .parent()
        .map(str::to_owned)
}

/// What the catalog is to say of a node that has been applied.
pub(crate) fn definition(
    planned: &Planned,
    file: Option<&str>,
    written_in: String,
    Outcome {
        unfinished,
        children,
        profile,
    }: Outcome,
) -> Definition {
    let Planned {
        recipe,
        context,
        keys,
        ..
    } = planned;
    let head = Head {
        version: VERSION,
        keys: *keys,
        run: context.run,
        scored: recipe.is_scored(),
        unfinished,
        children,
        is_group: recipe.kind == aenv_dsl::Kind::Group,
    };
    let body = Declaration {
        recipe: recipe.clone(),
        context: context.clone(),
        written_in,
        profile,
    };
    let from = || recipe.parent().unwrap_or_default().to_owned();
    Definition {
        name: recipe.name.clone(),
        kind: match recipe.kind {
            aenv_dsl::Kind::Snapshot => Kind::Snapshot,
            aenv_dsl::Kind::Pool => Kind::Pool,
            aenv_dsl::Kind::Fork => Kind::Fork,
            aenv_dsl::Kind::Template
            | aenv_dsl::Kind::Group
            | aenv_dsl::Kind::Volume
            | aenv_dsl::Kind::Project => Kind::Template,
        },
        file: file.map(str::to_owned),
        declaration: Some(format!("{}\n{}", json(&head), json(&body)).into()),
        pool: recipe.pool.map(|pool| PoolSpec {
            from: from(),
            warm: pool.warm,
            max: pool.max,
        }),
    }
}

fn lines(entry: &Entry) -> Option<(&str, &str)> {
    entry.definition.declaration.as_deref()?.split_once('\n')
}
