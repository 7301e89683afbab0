//! Turns samples into figures.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::output;

#[derive(Serialize)]
pub struct Row {
    name: &'static str,
    samples: usize,
    median_ms: f64,
    p99_ms: f64,
    /// These three are absent where the backend has no floor to compare with.
    baseline: Option<&'static str>,
    baseline_ms: Option<f64>,
    ratio: Option<f64>,
}

impl Row {
    pub fn new(name: &'static str, mut ours: Vec<Duration>, baseline: &'static str, mut floor: Vec<Duration>) -> Self {
        let median_ms = percentile(&mut ours, 50).unwrap_or_default();
        let baseline_ms = percentile(&mut floor, 50);
        Self {
            name,
            samples: ours.len(),
            median_ms,
            p99_ms: percentile(&mut ours, 99).unwrap_or_default(),
            baseline: baseline_ms.map(|_| baseline),
            baseline_ms,
            ratio: baseline_ms.map(|floor| (100.0 * median_ms / floor).round() / 100.0),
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
        let baseline = row.baseline.zip(row.baseline_ms).map(|(name, ms)| format!("{} ({name})", millis(ms)));
        let ratio = row.ratio.map(|ratio| format!("{ratio:.2}"));
        [
            row.name.into(),
            millis(row.median_ms),
            millis(row.p99_ms),
            baseline.unwrap_or_default(),
            ratio.unwrap_or_default(),
        ]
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
        assert_eq!((row.median_ms, row.p99_ms, row.ratio), (30.0, 90.0, Some(1.5)));
        assert_eq!(Row::new("start", times(&[1]), "floor", Vec::new()).ratio, None);
    }
}
