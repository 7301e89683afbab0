//! Asking for names: a page of them, all of them, or one with its last build.

use std::cmp::Reverse;
use std::sync::Arc;

use aenv_control::{Entry, Sandbox};
use aenv_model::Project;

use super::listing::{Item, Listing};
use super::view::{Build, Counts, NameDetail, NameKind, NamePage, NameQuery, NameState, NameView};
use super::{Board, Stage};
use crate::plan::children_owner;
use crate::records::Space;
use crate::work::living_owner;
use crate::{Error, Graph, Result};

const MOST_ANCESTORS: usize = 16;
const STATES: [NameState; 8] = [
    NameState::Running,
    NameState::Building,
    NameState::Failed,
    NameState::Waiting,
    NameState::Cancelled,
    NameState::Skipped,
    NameState::Ready,
    NameState::Lazy,
];

impl Listing {
    /// The items whose names have all the words, in order.
    fn with_words(&self, words: &[&str]) -> Vec<usize> {
        let Some(longest) = words.iter().max_by_key(|word| word.len()) else {
            return (0..self.items.len()).collect();
        };
        let finder = memchr::memmem::Finder::new(longest);
        let end_of = |index: usize| {
            self.starts
                .get(index + 1)
                .copied()
                .unwrap_or(self.text.len())
        };
        let mut found = Vec::new();
        let mut from = 0;
        let mut index = 0;
        while let Some(offset) = finder.find(&self.text.as_bytes()[from..]) {
            if from + offset >= end_of(index) {
                index = self.starts.partition_point(|start| *start <= from + offset) - 1;
            }
            let name = &self.text[self.starts[index]..end_of(index)];
            if words.len() == 1 || words.iter().all(|word| name.contains(word)) {
                found.push(index);
            }
            from = end_of(index);
            index += 1;
        }
        found
    }

    fn matching(&self, query: &NameQuery, words: &[&str]) -> Vec<usize> {
        let mut found = self.with_words(words);
        if let Some(pattern) = &query.dataset {
            let dataset = self.datasets.iter().position(|it| it.pattern == *pattern);
            found.retain(|at| dataset.is_some() && self.items[*at].dataset == dataset);
        }
        if let Some(kind) = query.kind {
            found.retain(|at| self.items[*at].kind == kind);
        }
        if query.from.is_some() {
            found.retain(|at| self.items[*at].facts.from == query.from);
        }
        found
    }

    fn count(&self, items: &[usize]) -> Counts {
        let mut counts = [0; STATES.len()];
        for at in items {
            counts[self.items[*at].state as usize] += 1;
        }
        let counts = STATES
            .into_iter()
            .map(|state| (state, counts[state as usize]));
        counts.filter(|(_, count)| *count > 0).collect()
    }
}

/// Cuts a page out of `rows`, which are first ordered by `age` if that is asked for.
fn page<T, K: Ord>(mut rows: Vec<T>, query: &NameQuery, age: impl Fn(&T) -> K) -> Vec<T> {
    let end = query.offset.saturating_add(query.limit);
    if query.newest_first {
        if end < rows.len() {
            rows.select_nth_unstable_by_key(end, &age);
        }
        rows.truncate(end);
        rows.sort_by_key(age);
    }
    rows.into_iter().take(end).skip(query.offset).collect()
}

impl Graph {
    /// A fork's children come and go without a new listing.
    fn view(&self, project: &Project, listing: &Listing, item: &Item, board: &Board) -> NameView {
        let mut view = listing.view(item, board);
        let is_kept_fork = item.kind == NameKind::Fork && item.state == NameState::Ready;
        if let Some(key) = item.facts.key.filter(|_| is_kept_fork) {
            let owner = Some(children_owner(item.name(), key));
            let sandboxes = self.control().sandboxes.list(project);
            let is_child = |it: &&Arc<Sandbox>| it.owner == owner && living_owner(it).is_some();
            let wanted = item.facts.children as usize;
            let gone = wanted.saturating_sub(sandboxes.iter().filter(is_child).count());
            view.note = (gone > 0).then(|| {
                format!("{gone} of its {wanted} children are gone, and the next apply starts them")
            });
        }
        view
    }

    /// Datasets are folded, unless the query looks for some of their names.
    pub async fn search_names(&self, project: &Project, query: &NameQuery) -> Result<NamePage> {
        let (listing, board) = self.listing(project).await?;
        let search = query.search.to_lowercase();
        let words = search.split(|c: char| c.is_whitespace() || c == '*');
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let mut found = listing.matching(query, &words);
        let counts = listing.count(&found);
        let view = |at: usize| self.view(project, &listing, &listing.items[at], &board);

        if !words.is_empty() || !query.states.is_empty() || query.dataset.is_some() {
            if !query.states.is_empty() {
                found.retain(|at| query.states.contains(&listing.items[*at].state));
            }
            let age = |at: &usize| (Reverse(listing.items[*at].updated_at), *at);
            return Ok(NamePage {
                total: found.len(),
                counts,
                rows: page(found, query, age).into_iter().map(view).collect(),
            });
        }

        let dataset_of = |at: usize| Some(&listing.datasets[listing.items[at].dataset?]);
        let is_filtered = query.kind.is_some() || query.from.is_some();
        let mut is_found = vec![false; if is_filtered { listing.items.len() } else { 0 }];
        for at in found.into_iter().filter(|_| is_filtered) {
            is_found[dataset_of(at).map_or(at, |it| it.members[0])] = true;
        }
        let rows = listing.top.iter();
        let rows: Vec<_> = rows
            .filter(|top| !is_filtered || is_found[top.item])
            .collect();
        let total = rows.len();
        let rows = page(rows, query, |top| {
            let own = listing.items[top.item].updated_at;
            (
                Reverse(dataset_of(top.item).map_or(own, |it| it.updated_at)),
                top.item,
            )
        });
        let rows = rows.into_iter().map(|top| {
            let is_tree = !is_filtered && !query.newest_first;
            let own = NameView {
                depth: if is_tree { top.depth } else { 0 },
                ..view(top.item)
            };
            let Some(dataset) = dataset_of(top.item) else {
                return own;
            };
            let parents = top.parent.and_then(dataset_of).map(|it| it.pattern.clone());
            let from = parents.or(own.from.clone());
            dataset.view(NameView { from, ..own })
        });
        Ok(NamePage {
            total,
            counts,
            rows: rows.collect(),
        })
    }

    /// By name, each with its definition if it has one.
    pub async fn all_names(
        &self,
        project: &Project,
    ) -> Result<Vec<(NameView, Option<Arc<Entry>>)>> {
        let (listing, board) = self.listing(project).await?;
        let both = |item: &Item| {
            let entry = item.entry.as_ref().map(|(entry, _)| entry.clone());
            (listing.view(item, &board), entry)
        };
        Ok(listing.items.iter().map(both).collect())
    }

    /// With its log from the line numbered `first_line` on.
    pub async fn describe_name(
        &self,
        project: &Project,
        name: &str,
        first_line: usize,
    ) -> Result<NameDetail> {
        let (listing, board) = self.listing(project).await?;
        let item = listing.find(name).ok_or_else(|| no_name(name))?;
        let live = board
            .state
            .lock()
            .live
            .get(name)
            .map(|live| live.build.clone());
        // One that was only counted afterwards has no end, and no log.
        let attempt = item.attempt.as_ref();
        let has_log =
            attempt.is_some_and(|it| it.finished_at.is_some() || it.stage == Stage::Working);
        let mut build: Option<Build> = match live {
            _ if !has_log => None,
            Some(build) => Some(build),
            None => self.records(project, Space::Build).get(name).await?,
        };
        if let Some(build) = &mut build {
            let unwanted = first_line
                .saturating_sub(build.first_line)
                .min(build.lines.len());
            build.lines.drain(..unwanted);
            build.first_line += unwanted;
        }
        let parent = |name: &String| listing.find(name)?.facts.from.clone();
        let ancestors = std::iter::successors(item.facts.from.clone(), parent);
        let mut ancestors: Vec<_> = ancestors.take(MOST_ANCESTORS).collect();
        ancestors.reverse();
        Ok(NameDetail {
            view: self.view(project, &listing, item, &board),
            ancestors,
            build,
        })
    }
}

pub(super) fn no_name(name: &str) -> Error {
    Error::not_found(format!("nothing is named {name:?}: has it been applied?"))
}
