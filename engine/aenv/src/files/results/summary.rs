//! `results --summary`. A job's children share a task, so errors are taken across jobs.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use aenv_graph::wire::{ChildResult, ChildStatus, JobResults};
use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::export::{Cells, Column};
use crate::output;

#[derive(Args)]
pub struct Method {
    /// With --summary: a row for each `job`, or for each value of this label
    #[arg(long, value_name = "LABEL", requires = "summary")]
    by: Option<String>,
    /// With --summary: the k of pass@k [default: the size of the smallest job]
    #[arg(long, requires = "summary")]
    k: Option<NonZeroUsize>,
    /// With --summary: the least score that passes
    #[arg(
        long,
        value_name = "SCORE",
        default_value_t = 1.0,
        requires = "summary",
        allow_negative_numbers = true
    )]
    pass: f64,
    /// With --summary: use this number of a JSON score
    #[arg(long, value_name = "NAME", requires = "summary")]
    score: Option<String>,
}

#[derive(Serialize)]
pub struct Group {
    group: String,
    jobs: usize,
    children: usize,
    failed: usize,
    unfinished: usize,
    host_failures: usize,
    mean: Estimate,
    pass_at_1: Estimate,
    k: usize,
    pass_at_k: Estimate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Estimate {
    value: Option<f64>,
    standard_error: Option<f64>,
}

impl Estimate {
    fn mean_of(samples: &[f64]) -> Self {
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|it| (it - mean).powi(2)).sum();
        Self {
            value: (count > 0.0).then_some(mean),
            standard_error: (count > 1.0).then(|| (squares / (count - 1.0) / count).sqrt()),
        }
    }

    /// `jobs` has a number for each child.
    fn across(jobs: &[Vec<f64>]) -> Self {
        match jobs {
            [only] => Self::mean_of(only),
            _ => Self::mean_of(&Vec::from_iter(
                jobs.iter().filter_map(|it| Self::mean_of(it).value),
            )),
        }
    }
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.value.iter().try_for_each(|it| write!(f, "{it:.3}"))?;
        self.standard_error
            .iter()
            .try_for_each(|it| write!(f, " ± {it:.3}"))
    }
}

/// The chance that not all of `k` children, drawn without replacement, are among those that did not pass.
fn pass_at(k: usize, children: usize, passed: usize) -> f64 {
    let misses = children - passed;
    let all_miss =
        (0..k).map(|drawn| misses.saturating_sub(drawn) as f64 / (children - drawn) as f64);
    1.0 - all_miss.product::<f64>()
}

impl Method {
    pub fn summarise(&self, jobs: &[JobResults]) -> Result<Vec<Group>> {
        if let Some(name) = &self.score {
            let mut children = jobs.iter().flat_map(|it| &it.children);
            ensure!(
                children.any(|it| it.scores.contains_key(name)),
                "no child's score has a number {name:?}"
            );
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for job in jobs {
            let name = match self.by.as_deref() {
                None => Some("all"),
                Some("job") => Some(job.job.as_str()),
                Some(label) => job.labels.get(label).map(String::as_str),
            };
            groups.entry(name).or_default().push(job);
        }
        let label = self.by.as_deref().unwrap_or_default();
        ensure!(
            groups.keys().any(Option::is_some),
            "no job has the label {label:?}: `--by` takes a label, or `job`"
        );
        let sizes = jobs
            .iter()
            .map(|it| it.children.len() + it.unfinished as usize);
        let k = self
            .k
            .map(NonZeroUsize::get)
            .or(sizes.min())
            .unwrap_or(1)
            .max(1);
        let groups = groups.into_iter();
        Ok(groups
            .map(|(name, jobs)| self.group(name.unwrap_or("(none)"), &jobs, k))
            .collect())
    }

    fn score_of(&self, child: &ChildResult) -> Option<f64> {
        match &self.score {
            Some(name) => child.scores.get(name).copied(),
            None => child.score,
        }
    }

    fn group(&self, name: &str, jobs: &[&JobResults], k: usize) -> Group {
        let children = || jobs.iter().flat_map(|it| &it.children);
        let of_each = |number: &dyn Fn(Option<f64>) -> f64| -> Vec<Vec<f64>> {
            let finished = jobs.iter().filter(|it| !it.children.is_empty());
            finished
                .map(|job| {
                    job.children
                        .iter()
                        .map(|it| number(self.score_of(it)))
                        .collect()
                })
                .collect()
        };
        let passes = of_each(&|score| f64::from(score.is_some_and(|it| it >= self.pass)));
        let large_enough = passes.iter().filter(|job| job.len() >= k);
        let chances =
            large_enough.map(|job| pass_at(k, job.len(), job.iter().sum::<f64>() as usize));
        Group {
            group: name.to_owned(),
            jobs: jobs.len(),
            children: children().count(),
            failed: children().filter(|it| it.status != ChildStatus::Ok).count(),
            unfinished: jobs.iter().map(|it| it.unfinished as usize).sum(),
            host_failures: children().map(|it| it.host_failures as usize).sum(),
            mean: Estimate::across(&of_each(&|score| score.unwrap_or(0.0))),
            pass_at_1: Estimate::across(&passes),
            k,
            pass_at_k: Estimate::mean_of(&Vec::from_iter(chances)),
        }
    }
}

pub fn print(groups: &[Group]) {
    let k = groups.first().map_or(1, |it| it.k);
    let at_k = format!("PASS@{k}");
    let header = [
        "GROUP",
        "JOBS",
        "CHILDREN",
        "FAILED",
        "UNFINISHED",
        "RETRIED",
        "MEAN",
        "PASS@1",
        &at_k,
    ];
    let row = |it: &Group| {
        let cells: [&dyn ToString; 9] = [
            &it.group,
            &it.jobs,
            &it.children,
            &it.failed,
            &it.unfinished,
            &it.host_failures,
            &it.mean,
            &it.pass_at_1,
            &it.pass_at_k,
        ];
        cells.map(ToString::to_string)
    };
    if k > 1 {
        return output::table(header, groups.iter().map(row));
    }
    let [header @ .., _] = header;
    output::table(header, groups.iter().map(row).map(|[rest @ .., _]| rest));
}

pub fn columns(groups: &[Group]) -> Vec<Column> {
    let count = |name, of: fn(&Group) -> usize| {
        Column::of(name, groups, Cells::Whole, |it| of(it).try_into().ok())
    };
    let estimate = |name: &str, of: fn(&Group) -> Estimate| {
        let error = format!("{name}_standard_error");
        [
            Column::of(name, groups, Cells::Real, |it| of(it).value),
            Column::of(&error, groups, Cells::Real, |it| of(it).standard_error),
        ]
    };
    let mut columns = vec![
        Column::of("group", groups, Cells::Text, |it| Some(it.group.clone())),
        count("jobs", |it| it.jobs),
        count("children", |it| it.children),
        count("failed", |it| it.failed),
        count("unfinished", |it| it.unfinished),
        count("host_failures", |it| it.host_failures),
        count("k", |it| it.k),
    ];
    columns.extend(estimate("mean", |it| it.mean));
    columns.extend(estimate("pass_at_1", |it| it.pass_at_1));
    columns.extend(estimate("pass_at_k", |it| it.pass_at_k));
    columns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pass_at_k_is_the_share_of_draws_that_have_a_pass() {
        // Of the 10 pairs among 5 children, 3 have neither of the 2 that passed.
        assert!((pass_at(2, 5, 2) - 0.7).abs() < 1e-12);
        assert_eq!([pass_at(4, 5, 2), pass_at(5, 5, 0)], [1.0, 0.0]);
    }

    #[test]
    fn a_large_job_weighs_no_more_than_a_small_one() {
        let estimate = Estimate::across(&[vec![1.0; 9], vec![0.0]]);
        assert_eq!(estimate.to_string(), "0.500 ± 0.500");
    }
}
