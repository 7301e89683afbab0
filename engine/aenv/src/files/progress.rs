//! The events of an apply: a live line for each working node on a terminal, and plain lines in a log.

use std::collections::HashMap;
use std::time::Duration;

use aenv_dsl::{Diagnostic, Kind, Loaded};
use aenv_graph::wire::{Action, Change, ChildResult, Event};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};
use serde::Serialize;

use super::overall::Overall;
use crate::output::{self, Colour, note, plain};

/// A line of the plan, and what became of it.
#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    change: Change,
    /// `ok`, `failed`, `skipped`, or `pending` for what was not done.
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
}

pub struct Progress<'a> {
    loaded: Option<&'a Loaded>,
    quiet: bool,
    has_colour: bool,
    /// Only on a terminal.
    live: Option<MultiProgress>,
    /// The line of each working node, and its current step.
    bars: HashMap<String, (ProgressBar, String)>,
    overall: Option<Overall>,
    outcomes: Vec<Outcome>,
    /// By whether it is a volume, since those have names of their own.
    positions: HashMap<(bool, String), usize>,
}

pub(super) fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

impl<'a> Progress<'a> {
    pub fn new(loaded: Option<&'a Loaded>, quiet: bool) -> Self {
        Self {
            loaded,
            quiet,
            has_colour: output::has_colour(&std::io::stderr()),
            live: (!quiet && output::is_lively(&std::io::stderr())).then(MultiProgress::new),
            bars: HashMap::new(),
            overall: None,
            outcomes: Vec::new(),
            positions: HashMap::new(),
        }
    }

    pub fn finish(mut self) -> Vec<Outcome> {
        std::mem::take(&mut self.outcomes)
    }

    /// Forgets an apply that was cut short, since the next one plans afresh.
    pub fn start_again(&mut self) {
        if self.outcomes.is_empty() {
            return;
        }
        self.always_say("The apply was cut short. Carrying on from what is finished.".into());
        *self = Self::new(self.loaded, self.quiet);
    }

    pub fn uploading(&self, inputs: usize, bytes: u64) -> ProgressBar {
        if inputs == 0 {
            return ProgressBar::hidden();
        }
        let Some(live) = &self.live else {
            self.say(format!(
                "Uploading {} ({})",
                output::count(inputs, "input"),
                HumanBytes(bytes)
            ));
            return ProgressBar::hidden();
        };
        live.add(
            ProgressBar::new(bytes)
                .with_style(style("Uploading {bar:30} {bytes} of {total_bytes}")),
        )
    }

    pub fn show(&mut self, event: Event) {
        match event {
            Event::Plan { changes } => {
                let spec = self.loaded.and_then(|it| it.spec.as_ref());
                let live = spec.zip(self.live.as_ref());
                self.overall = live.and_then(|(spec, live)| Overall::new(spec, &changes, live));
                changes.into_iter().for_each(|change| self.expect(change));
            }
            Event::Started { name, .. } | Event::Step { name, .. } | Event::Output { name, .. }
                if self.is_folded(&name) => {}
            Event::Declared { count } if count > 0 => self.declared(count),
            Event::Started { kind, name } => self.started(kind, name),
            Event::Step { name, text, cached } => {
                self.step(
                    &name,
                    format!("{}{}", plain(&text), if cached { " (cached)" } else { "" }),
                );
            }
            Event::Output { name, line } => match self.bars.get(&name) {
                Some(_) if line.trim().is_empty() => {}
                Some((bar, step)) => {
                    bar.set_message(format!(
                        "{step}  {}",
                        Colour::Dim.paint(&plain(&line), self.has_colour)
                    ));
                }
                None => self.say(format!("[{name}] | {}", plain(&line))),
            },
            Event::Child {
                name,
                result,
                finished,
                total,
            } => {
                if let Some(overall) = &mut self.overall {
                    overall.count(&name, &result, total.saturating_sub(finished));
                }
                if self.is_folded(&name) {
                    return;
                }
                self.step(
                    &name,
                    format!(
                        "{finished} of {total} children done; {}",
                        describe_child(&result)
                    ),
                );
            }
            Event::Finished {
                kind,
                name,
                action,
                millis,
            } => {
                let done = match action {
                    Action::Create => "created",
                    Action::Update => "updated",
                    Action::Keep => "kept",
                    Action::Remove => "removed",
                };
                self.ended(kind, &name, "ok");
                if self.is_folded(&name) {
                    return;
                }
                let done = Colour::Green.paint(done, self.has_colour);
                self.say(format!(
                    "[{name}] {kind} {done} in {}",
                    output::duration(millis)
                ));
            }
            Event::Failed {
                kind,
                name,
                failure,
            } => self.failed(kind, &name, failure),
            Event::Skipped { kind, name, reason } => {
                self.ended(kind, &name, "skipped");
                let skipped = Colour::Yellow.paint("skipped", self.has_colour);
                self.say(format!("[{name}] {kind} {skipped}: {}", plain(&reason)));
            }
            _ => {}
        }
    }

    fn is_folded(&self, name: &str) -> bool {
        self.overall.as_ref().is_some_and(|it| it.stands_for(name))
    }

    fn expect(&mut self, change: Change) {
        self.positions.insert(
            (change.kind == Kind::Volume, change.name.clone()),
            self.outcomes.len(),
        );
        let status = if change.action == Action::Keep {
            "ok"
        } else {
            "pending"
        };
        self.outcomes.push(Outcome {
            change,
            status,
            error: None,
            exit_code: None,
        });
    }

    fn outcome(&mut self, kind: Kind, name: &str) -> Option<&mut Outcome> {
        self.outcomes.get_mut(
            *self
                .positions
                .get(&(kind == Kind::Volume, name.to_owned()))?,
        )
    }

    fn declared(&mut self, count: usize) {
        let nodes = self
            .loaded
            .and_then(|loaded| loaded.spec.as_ref())
            .map_or(&[][..], |spec| &spec.nodes);
        for node in nodes.iter().filter(|node| node.is_lazy()) {
            self.outcome(node.kind(), &node.name)
                .into_iter()
                .for_each(|outcome| outcome.status = "ok");
        }
        self.say(format!(
            "Declared {}, to be built on first use",
            output::count(count, "lazy node")
        ));
    }

    fn started(&mut self, kind: Kind, name: String) {
        let reason = self
            .outcome(kind, &name)
            .map(|outcome| plain(&outcome.change.reason).into_owned());
        let reason = reason.unwrap_or_default();
        let Some(live) = &self.live else {
            return self.say(format!("[{name}] {kind}: {reason}"));
        };
        let bar = ProgressBar::new_spinner().with_style(style(
            "{spinner} {prefix:.bold} {elapsed:>3.dim} {wide_msg}",
        ));
        let bar = live.add(bar.with_prefix(name.clone()).with_message(reason.clone()));
        bar.enable_steady_tick(Duration::from_millis(120));
        self.bars.insert(name, (bar, reason));
    }

    fn step(&mut self, name: &str, text: String) {
        match self.bars.get_mut(name) {
            Some((bar, step)) => {
                bar.set_message(text.clone());
                *step = text;
            }
            None => self.say(format!("[{name}] {text}")),
        }
    }

    fn ended(&mut self, kind: Kind, name: &str, status: &'static str) -> Option<&mut Outcome> {
        if let Some(overall) = self.overall.as_mut().filter(|_| kind == Kind::Fork) {
            overall.set_left(name, 0);
        }
        let removed = self.bars.remove(name);
        if let Some(((bar, _), live)) = removed.zip(self.live.as_ref()) {
            bar.finish_and_clear();
            live.remove(&bar);
        }
        let outcome = self.outcome(kind, name)?;
        outcome.status = status;
        Some(outcome)
    }

    fn failed(&mut self, kind: Kind, name: &str, failure: aenv_model::Error) {
        let lines: Vec<_> = failure.message.lines().map(plain).collect();
        let message = format!("the {kind} {name} failed: {}", lines.join("\n"));
        let label = failure
            .exit_code
            .map(|code| format!("exit code {code}"))
            .unwrap_or_default();
        let diagnostic = match (self.loaded, failure.place) {
            (Some(loaded), Some(place)) => loaded.error_at(place, message, &label),
            _ => Diagnostic::error(message),
        };
        let mut text = diagnostic.render(self.has_colour);
        if !failure.output.trim().is_empty() {
            text += "  The end of its output:\n";
            text.extend(
                failure
                    .output
                    .lines()
                    .map(|line| format!("  | {}\n", plain(line))),
            );
        }
        if let Some(outcome) = self.ended(kind, name, "failed") {
            outcome.error = Some(failure.message);
            outcome.exit_code = failure.exit_code;
        }
        self.always_say(text);
    }

    fn say(&self, line: String) {
        if !self.quiet {
            self.always_say(line);
        }
    }

    fn always_say(&self, text: String) {
        match &self.live {
            Some(live) => live.suspend(|| note!("{text}")),
            None => note!("{text}"),
        }
    }
}

/// An interrupted apply leaves no spinner on the screen.
impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.bars
            .values()
            .for_each(|(bar, _)| bar.finish_and_clear());
    }
}

fn describe_child(child: &ChildResult) -> String {
    match (child.score, &child.error) {
        (Some(score), _) => format!("child {} scored {score}", child.index),
        (None, Some(error)) => format!("child {} {}: {}", child.index, child.status, plain(error)),
        (None, None) => format!("child {} {}", child.index, child.status),
    }
}
