//! Why a node's keys changed, in words.

use super::inputs::{Context, Input, Keys, Part, Tier, inputs};
use crate::recipe::{Image, Op, Origin, Recipe};

const MOST_REASONS: usize = 3;

pub(super) fn explain(old: (&Recipe, &Context), new: (&Recipe, &Context)) -> String {
    let before = inputs(old.0, old.1);
    let after = inputs(new.0, new.1);
    let changed_volume = new.1.changed_volumes.first();
    let groups = (old, new);
    let old = old.0;
    let new = new.0;
    let mut parts: Vec<Part> = Vec::new();
    let differing = after.iter().filter(|input| !before.contains(input));
    for Input { part, .. } in differing.chain(before.iter().filter(|input| !after.contains(input)))
    {
        // Later steps follow from the first that differs, and a parent from the `from` line.
        let implied = |earlier: &Part| {
            earlier == part
                || matches!(
                    (earlier, part),
                    (Part::Step(_), Part::Step(_))
                        | (Part::Parent(_) | Part::Source, Part::Parent(_))
                        | (Part::Source, Part::Pin)
                        | (Part::Named("kind"), _)
                )
        };
        if !parts.iter().any(implied) {
            parts.push(*part);
        }
    }

    let parent = new.parent().unwrap_or_default();
    let mut reasons: Vec<_> = (parts.iter().take(MOST_REASONS))
        .map(|part| match *part {
            Part::Source => source(old, new),
            Part::Pin => match new.image() {
                Some(Image::Debian { .. }) => "its packages are refreshed".to_owned(),
                Some(Image::Dockerfile { .. }) => {
                    "the images that its Dockerfile names are refreshed".to_owned()
                }
                _ => format!(
                    "{:?} has moved to another digest",
                    new.registry_reference().unwrap_or_default()
                ),
            },
            Part::SourceNetwork => {
                format!("the network that its steps get from {parent:?} changed")
            }
            Part::Parent(Tier::Build) => format!("its parent {parent:?} changed"),
            Part::Parent(_) => format!("the settings of its parent {parent:?} changed"),
            Part::Runtime => "the backend, guest kernel or envd changed".to_owned(),
            Part::Run => match changed_volume {
                Some(volume) => format!("the files of the volume {volume:?} changed"),
                None => "asked to run again".to_owned(),
            },
            Part::Step(index) => step(old, new, index),
            Part::Services => services(groups.0, groups.1),
            Part::Named("kind") => format!("it was a {}", old.kind),
            Part::Named(name) => {
                let has = |inputs: &[Input]| inputs.iter().any(|input| input.part == *part);
                match (has(&before), has(&after)) {
                    (false, _) => format!("`{name}` was added"),
                    (_, false) => format!("`{name}` was removed"),
                    _ => format!("`{name}` changed"),
                }
            }
        })
        .collect();
    if parts.len() > MOST_REASONS {
        reasons.push(format!("and {} more", parts.len() - MOST_REASONS));
    }
    if reasons.is_empty() && names(old).ne(names(new)) {
        "the order of its services changed".to_owned()
    } else if reasons.is_empty() {
        "it was declared by another version of aenv".to_owned()
    } else {
        reasons.join("; ")
    }
}

fn names(group: &Recipe) -> impl Iterator<Item = &String> {
    group.services.iter().map(|service| &service.name)
}

fn services(old: (&Recipe, &Context), new: (&Recipe, &Context)) -> String {
    let mut reasons = Vec::new();
    for (service, context) in new.0.services.iter().zip(&new.1.services) {
        let name = &service.name;
        let mut earlier = old.0.services.iter().zip(&old.1.services);
        match earlier.find(|(was, _)| was.name == *name) {
            None => reasons.push(format!("service {name:?} was added")),
            Some((was, then)) if Keys::of(was, then) != Keys::of(service, context) => {
                reasons.push(format!(
                    "service {name:?}: {}",
                    explain((was, then), (service, context))
                ));
            }
            Some(_) => {}
        }
    }
    let gone = names(old.0).filter(|was| names(new.0).all(|name| name != *was));
    reasons.extend(gone.map(|name| format!("service {name:?} was removed")));
    if reasons.len() > MOST_REASONS {
        let more = reasons.len() - MOST_REASONS;
        reasons.truncate(MOST_REASONS);
        reasons.push(format!("and {more} more"));
    }
    reasons.join("; ")
}

fn source(old: &Recipe, new: &Recipe) -> String {
    use Image::{Debian, Dockerfile};
    match (&old.origin, &new.origin) {
        (
            Origin::Image(Dockerfile {
                dockerfile: old_file,
                context: old_context,
                ..
            }),
            Origin::Image(Dockerfile {
                dockerfile,
                context,
                ..
            }),
        ) => match (old_file == dockerfile, old_context == context) {
            (false, _) => "the Dockerfile changed",
            (_, false) => "the files of the Dockerfile's context changed",
            _ => "the Dockerfile's arguments or target changed",
        }
        .to_owned(),
        (Origin::Image(Debian { suite: old, .. }), Origin::Image(Debian { suite, .. }))
            if old == suite =>
        {
            "`packages` changed".to_owned()
        }
        (Origin::Image(old), Origin::Image(new)) if old.to_string() == new.to_string() => {
            "the image's files changed".to_owned()
        }
        (Origin::Picked { job: old, .. }, Origin::Picked { job, .. }) if old == job => {
            "`pick` or `keep` changed".to_owned()
        }
        (_, Origin::Image(image)) => format!("it is now from {image}"),
        _ => format!("it is now from {:?}", new.parent().unwrap_or_default()),
    }
}

fn step(old: &Recipe, new: &Recipe, index: usize) -> String {
    let number = index + 1;
    let same = |old_index: usize, new_index: usize| match (
        old.steps.get(old_index),
        new.steps.get(new_index),
    ) {
        (Some(old), Some(new)) => old.op == new.op,
        _ => false,
    };
    let shorter = new.steps.len() < old.steps.len();
    let longer = new.steps.len() > old.steps.len();
    match (old.steps.get(index), new.steps.get(index)) {
        (Some(gone), None) => format!("step {number} was removed: {gone}"),
        (Some(gone), Some(_)) if shorter && same(index + 1, index) => {
            format!("step {number} was removed: {gone}")
        }
        (None, Some(step)) => format!("step {number} was added: {step}"),
        (Some(_), Some(step)) if longer && same(index, index + 1) => {
            format!("step {number} was added: {step}")
        }
        (Some(was), Some(step))
            if matches!(step.op, Op::Copy { .. }) && was.to_string() == step.to_string() =>
        {
            format!("the files of step {number} changed: {step}")
        }
        (Some(_), Some(step)) => format!("step {number} changed: {step}"),
        (None, None) => format!("step {number} changed"),
    }
}
