//! What a node inherits, and what its settings and steps make of that.

use std::borrow::Cow;
use std::collections::BTreeMap;

use aenv_control::{DeclaredUpstream, Profile};
use aenv_dsl::{Isolation, Phrase};
use aenv_model::{Grants, Mount, NetworkPolicy};
use aenv_wire::init::{Defaults, Hook};

use crate::recipe::{Op, Recipe, Step};

const ON_FORK_TIMEOUT_SECS: u64 = 60;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) fn settle(mut profile: Profile, recipe: &Recipe) -> Profile {
    let machine = &recipe.machine;
    let settings = &recipe.settings;
    profile.machine.cpus = machine.cpus.unwrap_or(profile.machine.cpus);
    profile.machine.memory_mib = machine.memory_mib.unwrap_or(profile.machine.memory_mib);
    profile.machine.disk_mib = machine.disk_mib.unwrap_or(profile.machine.disk_mib);
    profile.require_vm = machine
        .isolation
        .map_or(profile.require_vm, |isolation| isolation == Isolation::Vm);
    if let Some(nesting) = machine.nesting {
        profile.machine.nesting = nesting;
        profile.needs.nesting = nesting && recipe.by_project;
    }
    if let Some(network) = &settings.network {
        profile.network.declared = network.clone();
        profile.needs = Grants {
            nesting: profile.needs.nesting,
            ..recipe.needs_for(&settings.network)
        };
    }
    let timeouts = &mut profile.timeouts;
    timeouts.default = settings.timeout.default_secs.or(timeouts.default);
    timeouts.max = settings.timeout.max_secs.or(timeouts.max);
    timeouts.idle = settings.timeout.idle_secs.or(timeouts.idle);
    for mount in &settings.mounts {
        profile
            .mounts
            .retain(|inherited| inherited.path != mount.path);
        profile.mounts.push(Mount {
            volume: mount.volume.name.clone(),
            path: mount.path.clone(),
        });
    }
    for upstream in &settings.upstreams {
        profile
            .upstreams
            .retain(|inherited| inherited.upstream.name != upstream.name);
        profile.upstreams.push(DeclaredUpstream {
            upstream: upstream.clone(),
            by_project: recipe.by_project,
        });
    }
    profile.labels.extend(settings.labels.clone());
    profile.on_fork.extend(settings.on_fork.iter().map(|hook| {
        Hook {
            command: hook.command.clone(),
            user: hook.user.clone(),
            timeout_ms: hook
                .timeout_secs
                .unwrap_or(ON_FORK_TIMEOUT_SECS)
                .saturating_mul(1000),
        }
    }));
    profile
}

/// The policy of the sandbox that a template or a snapshot is built in. `source` is its parent's.
pub(super) fn build_network(recipe: &Recipe, source: Option<&Profile>) -> NetworkPolicy {
    match (&recipe.build_network, source) {
        (Some(network), _) => NetworkPolicy {
            declared: network.clone(),
            ..NetworkPolicy::default()
        },
        (None, Some(source)) => restrictions(source.network.clone()),
        (None, None) => NetworkPolicy::default(),
    }
}

/// A policy without the rules that only open something.
pub(crate) fn restrictions(mut policy: NetworkPolicy) -> NetworkPolicy {
    for rules in [&mut policy.declared, &mut policy.requested] {
        rules.host_ports.clear();
        if rules.deny.is_empty() {
            rules.allow.clear();
        }
    }
    policy
}

/// Applies a step to the defaults of later commands. Returns it with its variables expanded and a `workdir` absolute.
pub(super) fn advance<'a>(defaults: &mut Defaults, step: &'a Step) -> Cow<'a, Op> {
    let text = |phrase: &Phrase| expand(phrase, defaults);
    match &step.op {
        Op::Env(values) => {
            let values: BTreeMap<_, _> = values
                .iter()
                .map(|(name, value)| (name.clone(), text(value)))
                .collect();
            defaults.env.extend(values);
        }
        Op::User(user) => defaults.user = Some(text(user)),
        Op::Home => defaults.workdir = None,
        Op::Workdir(path) => {
            let path = absolute(&text(path), defaults);
            defaults.workdir = Some(path.clone());
            return Cow::Owned(Op::Workdir(path.into()));
        }
        Op::Copy {
            blob,
            pattern,
            destination,
            owner,
            mode,
        } => {
            let destination = text(destination).into();
            let owner = owner.as_ref().map(|owner| text(owner).into());
            return Cow::Owned(Op::Copy {
                blob: *blob,
                pattern: pattern.clone(),
                destination,
                owner,
                mode: *mode,
            });
        }
        Op::Write {
            path: path @ Phrase::Parts(_),
            text: content,
        } => {
            return Cow::Owned(Op::Write {
                path: text(path).into(),
                text: content.clone(),
            });
        }
        _ => {}
    }
    Cow::Borrowed(&step.op)
}

fn user_name(defaults: &Defaults) -> &str {
    defaults
        .user
        .as_deref()
        .and_then(|user| user.split(':').next())
        .unwrap_or("root")
}

/// Where a home usually is. Keys are made without a sandbox to ask.
fn home(defaults: &Defaults) -> String {
    match user_name(defaults) {
        "root" | "0" => "/root".to_owned(),
        user => format!("/home/{user}"),
    }
}

fn absolute(path: &str, defaults: &Defaults) -> String {
    let whole = match path
        .strip_prefix('~')
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        Some(rest) => home(defaults) + rest,
        None if path.starts_with('/') => path.to_owned(),
        None => format!(
            "{}/{path}",
            defaults.workdir.clone().unwrap_or_else(|| home(defaults))
        ),
    };
    let mut parts = Vec::new();
    for part in whole.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

pub(super) fn expand(phrase: &Phrase, defaults: &Defaults) -> String {
    phrase.expand(&|name| variable(name, defaults))
}

fn variable(name: &str, defaults: &Defaults) -> Option<String> {
    defaults.env.get(name).cloned().or_else(|| match name {
        "PATH" => Some(DEFAULT_PATH.to_owned()),
        "HOME" => Some(home(defaults)),
        "USER" => Some(user_name(defaults).to_owned()),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use aenv_model::Place;

    use super::*;

    #[test]
    fn plain_values_stay_literal_and_working_directories_add_up() {
        let mut defaults = Defaults::default();
        let env = Op::Env(
            [
                ("A".into(), "$PATH".into()),
                ("B".into(), Phrase::parse("/opt/bin:$PATH")),
            ]
            .into(),
        );
        for op in [
            env,
            Op::User("me:staff".into()),
            Op::Workdir("a/b".into()),
            Op::Workdir("../$A".into()),
        ] {
            advance(&mut defaults, &Step::new(op, Place::default()));
        }
        assert_eq!(defaults.env["A"], "$PATH");
        assert_eq!(defaults.env["B"], format!("/opt/bin:{DEFAULT_PATH}"));
        assert_eq!(defaults.workdir.as_deref(), Some("/home/me/a/$A"));
    }
}
