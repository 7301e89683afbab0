//! Folding what one statement of an `each` declares into one row, and putting the rows in the order of a tree.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::listing::Item;
use super::view::{Counts, NameState, NameView, Scores};

pub(super) struct Dataset {
    pub pattern: String,
    /// Indexes of items, in order.
    pub members: Vec<usize>,
    counts: Counts,
    scores: Option<Scores>,
    pub updated_at: DateTime<Utc>,
}

/// A row of the folded list.
pub(super) struct Top {
    /// A dataset is here by its first member.
    pub item: usize,
    /// The row that it is from, by its item.
    pub parent: Option<usize>,
    pub depth: u32,
}

/// What some names begin and end with, cut back to whole words.
fn affixes<'a>(mut names: impl Iterator<Item = &'a str>) -> (&'a str, &'a str) {
    let first = names.next().unwrap_or_default();
    let mut front = first.len();
    let mut back = first.len();
    for name in names {
        let is_same = |(a, b): &(u8, u8)| a == b;
        let forwards = first.bytes().zip(name.bytes());
        let backwards = first.bytes().rev().zip(name.bytes().rev());
        front = forwards.take(front).take_while(is_same).count();
        back = backwards.take(back).take_while(is_same).count();
    }
    let prefix = first[..first.floor_char_boundary(front)].trim_end_matches(char::is_alphanumeric);
    let start = first.ceil_char_boundary((first.len() - back).max(prefix.len()));
    (
        prefix,
        first[start..].trim_start_matches(char::is_alphanumeric),
    )
}

/// Also tells each item which dataset it is of.
pub(super) fn gather(items: &mut [Item]) -> Vec<Dataset> {
    let mut by_statement = HashMap::<_, Vec<usize>>::new();
    for (index, item) in items.iter().enumerate() {
        if let Some(statement) = &item.facts.statement {
            let key = (statement, item.kind as u8);
            by_statement.entry(key).or_default().push(index);
        }
    }
    let mut groups: Vec<_> = by_statement.into_iter().collect();
    groups.sort_by_key(|(_, members)| (usize::MAX - members.len(), members[0]));

    // An edit above a statement moves it, and only the names that then change are declared from its new place.
    let mut merged = Vec::<(_, (&str, &str), Vec<usize>)>::new();
    for ((statement, kind), members) in groups {
        let is_root = items[members[0]].facts.from.is_none();
        let shape = (&statement.file, statement.len, kind, is_root);
        let names = || members.iter().map(|member| items[*member].name());
        let same = merged.iter_mut().find(|(other, (prefix, suffix), _)| {
            let is_telling = !prefix.is_empty() || !suffix.is_empty();
            *other == shape
                && is_telling
                && names().all(|it| it.starts_with(prefix) && it.ends_with(suffix))
        });
        match same {
            Some((.., all)) => all.extend(members),
            None => merged.push((shape, affixes(names()), members)),
        }
    }
    // A dataset is asked for by its pattern, so those that look alike are numbered.
    let mut seen = HashMap::<_, usize>::new();
    let mut by_pattern = Vec::new();
    for (_, (prefix, suffix), members) in merged.into_iter().filter(|it| it.2.len() > 1) {
        let alike = seen.entry((prefix, suffix)).or_default();
        *alike += 1;
        let pattern = match *alike {
            1 => format!("{prefix}*{suffix}"),
            number => format!("{prefix}*{suffix} ({number})"),
        };
        by_pattern.push((pattern, members));
    }

    let mut datasets = Vec::new();
    for (pattern, mut members) in by_pattern {
        members.sort_unstable();
        let mut dataset = Dataset {
            pattern,
            members: Vec::new(),
            counts: Counts::new(),
            scores: None,
            updated_at: DateTime::default(),
        };
        for member in &members {
            let item = &mut items[*member];
            item.dataset = Some(datasets.len());
            *dataset.counts.entry(item.state).or_default() += 1;
            dataset.updated_at = dataset.updated_at.max(item.updated_at);
            if let Some((_, scores)) = item.attempt.as_ref().and_then(|it| it.run) {
                dataset.scores.get_or_insert_default().add(scores);
            }
        }
        datasets.push(Dataset { members, ..dataset });
    }
    datasets
}

impl Dataset {
    /// `first` is the view of its first member.
    pub fn view(&self, first: NameView) -> NameView {
        NameView {
            name: self.pattern.clone(),
            state: self
                .counts
                .keys()
                .next()
                .copied()
                .unwrap_or(NameState::Lazy),
            note: None,
            updated_at: self.updated_at,
            started_at: None,
            finished_at: None,
            scores: self.scores,
            members: Some(self.counts.clone()),
            ..first
        }
    }
}

/// Parents come before their children, and otherwise names are in order.
pub(super) fn fold(items: &[Item], datasets: &[Dataset]) -> Vec<Top> {
    let row_of = |index: usize| {
        items[index]
            .dataset
            .map_or(index, |at| datasets[at].members[0])
    };
    let parent_of = |row: usize| {
        let from = items[row].facts.from.as_deref()?;
        let parent = items.binary_search_by(|item| item.name().cmp(from)).ok()?;
        Some(row_of(parent)).filter(|parent| *parent != row)
    };
    let rows: Vec<_> = (0..items.len()).filter(|it| row_of(*it) == *it).collect();
    let mut children = HashMap::<_, Vec<usize>>::new();
    for row in &rows {
        children.entry(parent_of(*row)).or_default().push(*row);
    }
    let roots = children.remove(&None).unwrap_or_default();
    let mut is_placed = vec![false; items.len()];
    let mut top = Vec::new();
    // Names that were applied at different times can be from each other, and then none of them is a root.
    for root in roots.into_iter().chain(rows) {
        let mut pending = vec![(root, None, 0)];
        while let Some((item, parent, depth)) = pending.pop() {
            if std::mem::replace(&mut is_placed[item], true) {
                continue;
            }
            top.push(Top {
                item,
                parent,
                depth,
            });
            let below = children.get(&Some(item)).into_iter().flatten().rev();
            pending.extend(below.map(|child| (*child, Some(item), depth + 1)));
        }
    }
    top
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_has_a_star_for_whole_words() {
        let of = |names: &[&'static str]| affixes(names.iter().copied());
        assert_eq!(of(&["task-10", "task-11"]), ("task-", ""));
        assert_eq!(of(&["try-a1-x", "try-b1-x"]), ("try-", "-x"));
        assert_eq!(of(&["a-b", "a-b-b"]), ("a-", ""));
        assert_eq!(of(&["é-è", "é-é"]), ("é-", ""));
    }
}
