//! `score`: its steps, its command, and what the command's last line says.

use std::collections::BTreeMap;

use aenv_wire::init::Defaults;
use serde_json::Value;

use super::Job;
use crate::recipe::brief;
use crate::wire::{ChildResult, ChildStatus};
use crate::work::guest::{Guest, command};
use crate::work::take::Taken;
use crate::{Error, Result};

/// Of several numbers, the first of these is the score.
const MAIN_NAMES: [&str; 2] = ["score", "reward"];

impl Job<'_> {
    /// Gives the defaults that its steps left.
    pub(super) async fn score(
        &self,
        guest: &Guest<'_>,
        mut defaults: Defaults,
        taken: &[Taken],
        result: &mut ChildResult,
    ) -> Result<Defaults> {
        let score = self.fork.score.as_ref();
        let score = score.ok_or_else(|| Error::invalid("a `grade` needs a `score`"))?;
        let grading = async {
            guest
                .steps(&self.fork.grading, &mut defaults, taken)
                .await?;
            let command = command(&score.command, score.user.as_deref(), &defaults);
            guest.run(command, score.timeout_secs).await
        };
        let graded = grading.await;
        let line = graded
            .map_err(|error| error.during(format_args!("score {}", brief(&score.command))))?
            .last_line;
        (result.score, result.scores) = read(&line);
        if result.score.is_none() {
            result.status = ChildStatus::Unscored;
            result.error = Some(match result.scores.len() {
                0 => format!("the last line of `score` is not a number: {}", brief(&line)),
                _ => format!(
                    "of the numbers that `score` gave, none is `score` or `reward`: {}",
                    brief(&line)
                ),
            });
        }
        Ok(defaults)
    }
}

/// The score, and the numbers of a JSON object.
fn read(line: &str) -> (Option<f64>, BTreeMap<String, f64>) {
    if let Ok(number) = line.trim().parse::<f64>() {
        return (number.is_finite().then_some(number), BTreeMap::new());
    }
    let object: BTreeMap<String, Value> = serde_json::from_str(line).unwrap_or_default();
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    let numbers = object
        .iter()
        .filter_map(|(name, it)| Some((name.clone(), number(it)?)));
    let numbers: BTreeMap<_, _> = numbers.collect();
    let main = match MAIN_NAMES.iter().find_map(|name| object.get(*name)) {
        Some(value) => number(value),
        None => numbers
            .values()
            .copied()
            .next()
            .filter(|_| numbers.len() == 1),
    };
    (main, numbers)
}

#[cfg(test)]
mod tests {
    use super::read;

    #[test]
    fn a_score_is_a_number_or_the_main_one_of_an_object() {
        for (line, score, count) in [
            (" 0.5 ", Some(0.5), 0),
            ("nan", None, 0),
            ("[1]", None, 0),
            (
                r#"{"tests": 7, "reward": true, "log": "text"}"#,
                Some(1.0),
                2,
            ),
            (r#"{"passed": 3}"#, Some(3.0), 1),
            (r#"{"passed": 3, "failed": 1}"#, None, 2),
            (r#"{"score": null, "seconds": 9}"#, None, 1),
        ] {
            let (main, all) = read(line);
            assert_eq!((main, all.len()), (score, count), "{line}");
        }
    }
}
