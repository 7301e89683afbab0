//! Turns samples into figures.

use std::time::Duration;

use serde::Serialize;

use crate::timing::Sample;

#[derive(Serialize)]
pub struct Row {
    name: String,
    samples: usize,
    median_ms: f64,
    p99_ms: f64,
    /// The median of each phase.
    start_ms: f64,
    command_ms: f64,
    baseline: String,
    baseline_ms: f64,
    ratio: f64,
}

impl Row {
    pub const HEADER: [&str; 7] = ["", "MEDIAN", "P99", "START", "COMMAND", "BASELINE", "RATIO"];

    pub(crate) fn new(name: &str, ours: &[Sample], baseline: &str, theirs: &[Sample]) -> Self {
        let total = |sample: &Sample| sample.start + sample.command;
        let median_ms = percentile(ours, total, 50);
        let baseline_ms = percentile(theirs, total, 50);
        Self {
            name: name.into(),
            samples: ours.len(),
            median_ms,
            p99_ms: percentile(ours, total, 99),
            start_ms: percentile(ours, |sample| sample.start, 50),
            command_ms: percentile(ours, |sample| sample.command, 50),
            baseline: baseline.into(),
            baseline_ms,
            ratio: (100.0 * median_ms / baseline_ms).round() / 100.0,
        }
    }

    /// What goes under [`Self::HEADER`].
    pub fn cells(&self) -> [String; 7] {
        let millis = |ms: f64| format!("{ms:.1} ms");
        [
            self.name.clone(),
            millis(self.median_ms),
            millis(self.p99_ms),
            millis(self.start_ms),
            millis(self.command_ms),
            format!("{} ({})", millis(self.baseline_ms), self.baseline),
            format!("{:.2}", self.ratio),
        ]
    }
}

/// In milliseconds, by nearest rank.
fn percentile(samples: &[Sample], part: impl Fn(&Sample) -> Duration, percent: usize) -> f64 {
    let mut times: Vec<_> = samples.iter().map(part).collect();
    times.sort();
    let rank = (times.len() * percent).div_ceil(100);
    times
        .get(rank.saturating_sub(1))
        .map_or(0.0, |time| time.as_micros() as f64 / 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_medians() {
        let sample = |millis| Sample {
            start: Duration::from_millis(millis),
            command: Duration::from_millis(1),
        };
        let row = Row::new(
            "start",
            &[89, 29, 19].map(sample),
            "floor",
            &[19, 9, 999].map(sample),
        );
        assert_eq!(
            (row.median_ms, row.p99_ms, row.start_ms, row.ratio),
            (30.0, 90.0, 29.0, 1.5)
        );
    }
}
