//! The rounds of a search: the jobs that pick from each other, their scores, and who was picked.

use std::collections::VecDeque;

use aenv_dsl::Pick;
use aenv_model::Project;

use super::listing::{Item, Listing};
use super::view::{Bin, ChildView, NameKind, Round};
use crate::{Graph, Result};

/// Before the job that was asked for, and after it.
const ROUNDS_EACH_WAY: usize = 24;
const CHILDREN_A_ROUND: usize = 16;
/// How far apart two rounds may be.
const MOST_LINKS: usize = 16;
const MOST_BINS: usize = 20;

impl Listing {
    /// Each name from `item` upwards, with its parent.
    fn links<'a>(&'a self, item: &'a Item) -> impl Iterator<Item = (&'a Item, &'a Item)> {
        let link = |item: &'a Item| Some((item, self.find(item.facts.from.as_deref()?)?));
        std::iter::successors(link(item), move |(_, parent)| link(parent)).take(MOST_LINKS)
    }

    /// The job that it picks from, and the name that picks: itself, or a snapshot between the two.
    fn round_before<'a>(&'a self, job: &'a Item) -> Option<(&'a Item, &'a Item)> {
        let mut current = self
            .links(job)
            .take_while(|(it, parent)| it.follows(parent));
        let (picker, before) = current.find(|(_, parent)| parent.kind == NameKind::Job)?;
        picker.facts.pick.map(|_| (before, picker))
    }

    /// The nearest, and of those the first by name.
    fn round_after<'a>(&'a self, job: &'a Item) -> Option<&'a Item> {
        let mut level = vec![job];
        for _ in 0..MOST_LINKS {
            let followers = |parent: &'a Item| {
                let all = self.followers_of(parent.name());
                all.filter(move |it| it.follows(parent))
            };
            level = level.into_iter().flat_map(followers).collect();
            if let Some(next) = level.iter().find(|it| it.kind == NameKind::Job) {
                return Some(next);
            }
        }
        None
    }

    fn is_outdated(&self, job: &Item) -> bool {
        let mut declared = self
            .links(job)
            .filter(|(_, parent)| parent.facts.file.is_some());
        job.attempt.is_some()
            && declared.any(|(it, parent)| !it.follows(parent) && it.entry.is_some())
    }

    fn rounds_around<'a>(&'a self, job: &'a Item) -> VecDeque<&'a Item> {
        let mut rounds = VecDeque::from([job]);
        for _ in 0..ROUNDS_EACH_WAY {
            let is_new = |rounds: &VecDeque<&Item>, item: &Item| {
                rounds.iter().all(|it| it.name() != item.name())
            };
            let before = self.round_before(rounds[0]).map(|(job, _)| job);
            if let Some(before) = before.filter(|it| is_new(&rounds, it)) {
                rounds.push_front(before);
            }
            let after = self.round_after(rounds[rounds.len() - 1]);
            if let Some(after) = after.filter(|it| is_new(&rounds, it)) {
                rounds.push_back(after);
            }
        }
        rounds
    }
}

impl Graph {
    /// In their order. A job that picks from none, and that none picks from, is one round.
    pub async fn rounds(&self, project: &Project, job: &str) -> Result<Vec<Round>> {
        let (listing, board) = self.listing(project).await?;
        let mut rounds = Vec::<Round>::new();
        for item in listing.rounds_around(listing.job(job)?) {
            let mut children = self
                .children_of(project, &listing, &board, item)
                .await?
                .views;
            // A child that starts from a snapshot does not know which child that was.
            if let Some((before, (_, picker))) = rounds.last().zip(listing.round_before(item)) {
                let is_parent = |it: &&ChildView| it.picked_by.iter().any(|by| by == picker.name());
                let parent = before.children.iter().find(is_parent).map(|it| it.index);
                for child in &mut children {
                    child.parent = child.parent.or(parent);
                }
            }
            let picks = listing.followers_of(item.name());
            let mut ends = picks.filter_map(|it| it.facts.pick).map(|(end, _)| end);
            let own = item.facts.pick.map(|(end, _)| end);
            let best = ends
                .next()
                .or(own)
                .filter(|first| ends.all(|end| end == *first));
            let mut scores: Vec<_> = children.iter().filter_map(|it| it.score).collect();
            scores.sort_by(f64::total_cmp);
            rounds.push(Round {
                job: item.name().to_owned(),
                state: item.state,
                scores: listing.view(item, &board).scores.unwrap_or_default(),
                is_outdated: listing.is_outdated(item),
                best,
                median: median(&scores),
                histogram: histogram(&scores),
                children: notable(children, best),
            });
        }
        Ok(rounds)
    }
}

fn notable(mut children: Vec<ChildView>, best: Option<Pick>) -> Vec<ChildView> {
    let rank = |child: &ChildView| match (child.score, best) {
        _ if !child.picked_by.is_empty() => f64::NEG_INFINITY,
        (None, _) => f64::INFINITY,
        (Some(score), Some(Pick::Lowest)) => score,
        (Some(score), _) => -score,
    };
    children.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
    let picked = children
        .iter()
        .filter(|it| !it.picked_by.is_empty())
        .count();
    children.truncate(picked.clamp(CHILDREN_A_ROUND, 4 * CHILDREN_A_ROUND));
    children.sort_by_key(|child| child.index);
    children
}

fn median(sorted: &[f64]) -> Option<f64> {
    let upper = sorted.get(sorted.len() / 2)?;
    Some(sorted[(sorted.len() - 1) / 2].midpoint(*upper))
}

/// Bins of one width, the last of which has the highest score.
fn histogram(sorted: &[f64]) -> Vec<Bin> {
    let Some((lowest, highest)) = sorted.first().zip(sorted.last()) else {
        return Vec::new();
    };
    let count = match lowest == highest {
        true => 1,
        false => (2 * sorted.len().isqrt()).clamp(5, MOST_BINS),
    };
    let width = highest / count as f64 - lowest / count as f64;
    let bin = |index: usize| Bin {
        from: lowest + width * index as f64,
        to: lowest + width * (index + 1) as f64,
        count: 0,
    };
    let mut bins: Vec<_> = (0..count).map(bin).collect();
    for score in sorted {
        bins[(((score - lowest) / width) as usize).min(count - 1)].count += 1;
    }
    bins
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_score_is_in_one_bin() {
        let counts = |scores: &[f64]| Vec::from_iter(histogram(scores).iter().map(|it| it.count));
        assert_eq!(counts(&[0.0, 0.0, 0.5, 1.0]), [2, 0, 1, 0, 1]);
        assert_eq!(counts(&[7.0, 7.0]), [2]);
        assert_eq!(counts(&[f64::MIN, f64::MAX]), [1, 0, 0, 0, 1]);
        assert_eq!(
            (median(&[1.0, 2.0, 4.0, 9.0]), median(&[])),
            (Some(3.0), None)
        );
    }
}
