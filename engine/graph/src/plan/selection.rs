//! `--target` and `--rerun`.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_dsl::Kind;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};

use super::planner::hint;
use crate::recipe::Recipe;
use crate::wire::{Change, Options};
use crate::{Error, Result, is_pattern, patterns};

const MOST_PATTERNS: usize = 100;

/// With each pattern replaced by the names that it matches.
pub(super) fn without_patterns(options: &Options, recipes: &[Arc<Recipe>]) -> Result<Options> {
    let expand = |flag: &str, given: &[String], is_eligible: fn(Kind) -> bool| {
        let (patterns, mut names): (Vec<_>, Vec<_>) =
            given.iter().cloned().partition(|it| is_pattern(it));
        if patterns.len() > MOST_PATTERNS {
            return Err(Error::invalid(format!(
                "{flag} takes at most {MOST_PATTERNS} patterns"
            )));
        }
        for pattern in patterns {
            let glob = patterns::compile(&pattern)?;
            let before = names.len();
            let matching = recipes
                .iter()
                .filter(|it| is_eligible(it.kind) && glob.is_match(&it.name));
            names.extend(matching.map(|it| it.name.clone()));
            if names.len() == before {
                return Err(Error::invalid(format!(
                    "{flag} {pattern}: it matches no name of the file"
                )));
            }
        }
        Ok(names)
    };
    Ok(Options {
        targets: expand("--target", &options.targets, |_| true)?,
        rerun: expand("--rerun", &options.rerun, |kind| {
            !matches!(kind, Kind::Pool | Kind::Volume)
        })?,
        ..options.clone()
    })
}

/// Whether each recipe is in the plan.
pub(super) fn select(
    recipes: &[Arc<Recipe>],
    graph: &DiGraph<(), ()>,
    options: &Options,
    removals: &[Change],
) -> Result<Vec<bool>> {
    let mut selected = vec![options.targets.is_empty(); recipes.len()];
    if options.targets.is_empty() && options.rerun.is_empty() {
        return Ok(selected);
    }
    // A volume may have the name of another node.
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for (index, recipe) in recipes.iter().enumerate() {
        by_name.entry(recipe.name.as_str()).or_default().push(index);
    }
    let named = |name: &str| by_name.get(name).into_iter().flatten().copied();
    let undeclared = |flag: &str, name: &str| {
        let hint = hint(name, recipes.iter().map(|recipe| recipe.name.as_str()));
        Error::invalid(format!(
            "{flag} {name}: the file declares no such name{hint}"
        ))
    };

    let mut search = Dfs::empty(graph);
    for name in &options.targets {
        if named(name).next().is_none() && !removals.iter().any(|it| it.name == *name) {
            return Err(undeclared("--target", name));
        }
        search.stack.extend(named(name).map(NodeIndex::new));
    }
    while let Some(index) = search.next(Reversed(graph)) {
        selected[index.index()] = true;
    }
    for name in &options.rerun {
        let index = named(name).find(|index| recipes[*index].kind != Kind::Volume);
        let index = index.ok_or_else(|| undeclared("--rerun", name))?;
        if recipes[index].kind == Kind::Pool {
            return Err(Error::invalid(format!(
                "--rerun {name}: a pool runs nothing; name what it is from"
            )));
        }
        if !selected[index] {
            return Err(Error::invalid(format!(
                "--rerun {name}: --target leaves it out"
            )));
        }
    }
    Ok(selected)
}
