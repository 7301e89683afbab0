//! Turns samples into figures.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::output;

#[derive(Serialize)]
pub struct Row {
    name: String,
    samples: usize,
    median_ms: f64,
    p99_ms: f64,
    baseline: &'static str,
    baseline_ms: f64,
    ratio: f64,
}

impl Row {
    pub fn new(name: &str, mut ours: Vec<Duration>, baseline: &'static str, mut floor: Vec<Duration>) -> Self {
        let median_ms = percentile(&mut ours, 50).unwrap_or_default();
        let baseline_ms = percentile(&mut floor, 50).unwrap_or_default();
        Self {
            name: name.into(),
            samples: ours.len(),
            median_ms,
            p99_ms: percentile(&mut ours, 99).unwrap_or_default(),
            baseline,
            baseline_ms,
            ratio: (100.0 * median_ms / baseline_ms).round() / 100.0,
        }
    }
}

/// In milliseconds, by nearest rank.
fn percentile(samples: &mut [Duration], percent: usize) -> Option<f64> {
    samples.sort();
    let rank = (samples.len() * percent).div_ceil(100);
    Some(samples.get(rank.checked_sub(1)?)?.as_micros() as f64 / 1000.0)
}

pub fn print(rows: &[Row], json: bool) -> Result<()> {
    if json {
        return output::json(&rows);
    }
    let millis = |ms: f64| format!("{ms:.1} ms");
    let cells = |row: &Row| {
        let baseline = format!("{} ({})", millis(row.baseline_ms), row.baseline);
        [row.name.clone(), millis(row.median_ms), millis(row.p99_ms), baseline, format!("{:.2}", row.ratio)]
    };
    output::table(["", "MEDIAN", "P99", "BASELINE", "RATIO"], rows.iter().map(cells));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_medians() {
        let times = |millis: &[u64]| millis.iter().copied().map(Duration::from_millis).collect();
        let row = Row::new("start", times(&[90, 30, 20]), "floor", times(&[20, 10, 1000]));
        assert_eq!((row.median_ms, row.p99_ms, row.ratio), (30.0, 90.0, 1.5));
    }
}
