//! One bar for all the children of an apply's jobs, with their mean so far.

use std::collections::HashMap;
use std::time::Duration;

use aenv_dsl::{Body, Spec};
use aenv_graph::wire::{Action, Change, ChildResult};
use indicatif::{MultiProgress, ProgressBar};

use super::progress::style;

/// With more jobs than this, a line for each would fill the screen.
const MOST_JOBS_SHOWN: usize = 8;

pub struct Overall {
    bar: ProgressBar,
    /// Of each job, how many children the bar has yet to count.
    left: HashMap<String, u64>,
    sum: f64,
    children: u64,
    failed: u64,
    has_scores: bool,
}

impl Overall {
    /// Absent if the plan runs no job.
    pub fn new(spec: &Spec, changes: &[Change], live: &MultiProgress) -> Option<Self> {
        let sizes = spec.nodes.iter().filter_map(|node| match &node.body {
            Body::Fork(fork) if fork.is_job() => {
                Some((&node.name, u64::from(fork.count) * u64::from(fork.keep)))
            }
            _ => None,
        });
        let sizes: HashMap<_, _> = sizes.collect();
        let to_run = changes
            .iter()
            .filter(|it| it.kind == aenv_dsl::Kind::Fork && it.action != Action::Keep);
        let left: HashMap<_, _> = to_run
            .filter_map(|it| Some((it.name.clone(), *sizes.get(&it.name)?)))
            .collect();
        if left.is_empty() {
            return None;
        }
        let bar = ProgressBar::new(left.values().sum())
            .with_style(style("{bar:30} {pos} of {len} children  {msg}"));
        let bar = live.add(bar);
        bar.enable_steady_tick(Duration::from_millis(500));
        Some(Self {
            bar,
            left,
            sum: 0.0,
            children: 0,
            failed: 0,
            has_scores: false,
        })
    }

    /// Whether the bar is all that is shown of a job, unless it fails.
    pub fn stands_for(&self, name: &str) -> bool {
        self.left.len() > MOST_JOBS_SHOWN && self.left.contains_key(name)
    }

    /// `unfinished` is how many children the job still has, now that this one has ended.
    pub fn count(&mut self, job: &str, child: &ChildResult, unfinished: u32) {
        self.sum += child.score.unwrap_or(0.0);
        self.children += 1;
        self.failed += u64::from(child.status != aenv_graph::wire::ChildStatus::Ok);
        self.has_scores |= child.score.is_some();
        self.set_left(job, unfinished.into());

        let mut parts = Vec::new();
        parts.extend(
            self.has_scores
                .then(|| format!("mean {:.3}", self.sum / self.children as f64)),
        );
        parts.extend((self.failed > 0).then(|| format!("{} failed", self.failed)));
        // Children that an earlier run finished say nothing of the pace.
        let left = self
            .bar
            .length()
            .unwrap_or(0)
            .saturating_sub(self.bar.position());
        let millis = self.bar.elapsed().as_millis() as u64 * left / self.children;
        parts.push(format!("{} left", crate::output::duration(millis)));
        self.bar.set_message(parts.join(", "));
    }

    pub fn set_left(&mut self, job: &str, now: u64) {
        if let Some(left) = self.left.get_mut(job) {
            self.bar.inc(left.saturating_sub(now));
            *left = now.min(*left);
        }
    }
}

impl Drop for Overall {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
