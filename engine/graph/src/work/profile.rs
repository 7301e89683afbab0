//! What a node inherits, and what its settings and steps make of that.

use std::borrow::Cow;
use std::collections::BTreeMap;

use aenv_control::{Profile, VolumeMount};
use aenv_dsl::{Isolation, Network};
use aenv_node_api::{NetworkPolicy, NetworkRules};
use aenv_wire::init::{Defaults, Hook};

use crate::recipe::{Op, Recipe, Step};

const ON_FORK_TIMEOUT_SECS: u64 = 60;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) fn settle(mut profile: Profile, recipe: &Recipe) -> Profile {
    let (machine, settings) = (&recipe.machine, &recipe.settings);
    profile.machine.cpus = machine.cpus.unwrap_or(profile.machine.cpus);
    profile.machine.memory_mib = machine.memory_mib.unwrap_or(profile.machine.memory_mib);
    profile.machine.disk_mib = machine.disk_mib.unwrap_or(profile.machine.disk_mib);
    profile.require_vm = machine.isolation.map_or(profile.require_vm, |isolation| isolation == Isolation::Vm);
    if let Some(network) = &settings.network {
        profile.network.declared = rules(network);
        profile.needs = recipe.needs_for(&settings.network);
    }
    let timeouts = &mut profile.timeouts;
    timeouts.default = settings.timeout.default_secs.or(timeouts.default);
    timeouts.max = settings.timeout.max_secs.or(timeouts.max);
    timeouts.idle = settings.timeout.idle_secs.or(timeouts.idle);
    for mount in &settings.mounts {
        profile.mounts.retain(|inherited| inherited.path != mount.path);
        profile.mounts.push(VolumeMount { volume: mount.volume.name.clone(), path: mount.path.clone() });
    }
    profile.labels.extend(settings.labels.clone());
    profile.on_fork.extend(settings.on_fork.iter().map(|hook| Hook {
        command: hook.command.clone(),
        user: hook.user.clone(),
        timeout_ms: hook.timeout_secs.unwrap_or(ON_FORK_TIMEOUT_SECS).saturating_mul(1000),
    }));
    profile
}

/// For the sandbox that a template or a snapshot is built in.
pub(super) fn for_building(profile: &Profile, recipe: &Recipe) -> Profile {
    let declared = recipe.build_network.as_ref().map(rules).unwrap_or_default();
    Profile { network: NetworkPolicy { declared, ..NetworkPolicy::default() }, ..profile.clone() }
}

fn rules(network: &Network) -> NetworkRules {
    NetworkRules { allow: network.allow.clone(), deny: network.deny.clone(), host_ports: network.host_ports.clone() }
}

/// Applies a step to the defaults of later commands. Returns it with its variables expanded and a `workdir` absolute.
pub(super) fn advance<'a>(defaults: &mut Defaults, step: &'a Step) -> Cow<'a, Op> {
    let text = |text: &str| if step.expand { expand(text, defaults) } else { text.to_owned() };
    match &step.op {
        Op::Env(values) => {
            let values: BTreeMap<_, _> = values.iter().map(|(name, value)| (name.clone(), text(value))).collect();
            defaults.env.extend(values);
        }
        Op::User(user) => defaults.user = Some(text(user)),
        Op::Home => defaults.workdir = None,
        Op::Workdir(path) => {
            let path = absolute(&text(path), defaults);
            defaults.workdir = Some(path.clone());
            return Cow::Owned(Op::Workdir(path));
        }
        Op::Copy { blob, pattern, destination, owner, mode } if step.expand => {
            let (destination, owner) = (text(destination), owner.as_deref().map(text));
            return Cow::Owned(Op::Copy { blob: *blob, pattern: pattern.clone(), destination, owner, mode: *mode });
        }
        _ => {}
    }
    Cow::Borrowed(&step.op)
}

fn user_name(defaults: &Defaults) -> &str {
    defaults.user.as_deref().and_then(|user| user.split(':').next()).unwrap_or("root")
}

/// Where a home usually is. Keys are made without a sandbox to ask.
fn home(defaults: &Defaults) -> String {
    match user_name(defaults) {
        "root" | "0" => "/root".to_owned(),
        user => format!("/home/{user}"),
    }
}

fn absolute(path: &str, defaults: &Defaults) -> String {
    let whole = match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
        Some(rest) => home(defaults) + rest,
        None if path.starts_with('/') => path.to_owned(),
        None => format!("{}/{path}", defaults.workdir.clone().unwrap_or_else(|| home(defaults))),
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

/// `$NAME`, `${NAME}`, `${NAME:-default}` and `${NAME:+alternative}`, as in a Dockerfile. Nothing is run.
fn expand(text: &str, defaults: &Defaults) -> String {
    /// Variables can double a value at every step.
    const LONGEST: usize = 1 << 20;
    const DEEPEST: usize = 16;

    fn at_depth(mut text: &str, defaults: &Defaults, depth: usize) -> String {
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let mut out = String::new();
        while let Some((before, rest)) = text.split_once('$').filter(|_| out.len() < LONGEST) {
            text = rest;
            if let Some(before) = before.strip_suffix('\\') {
                out.extend([before, "$"]);
                continue;
            }
            out += before;
            let braced = rest.strip_prefix('{').filter(|_| depth < DEEPEST).and_then(until_closing_brace);
            let (inner, after) =
                braced.unwrap_or_else(|| rest.split_at(rest.find(|c| !is_name(c)).unwrap_or(rest.len())));
            let (name, modifier) = inner.split_at(inner.find(|c| !is_name(c)).unwrap_or(inner.len()));
            let value = variable(name, defaults);
            let (operator, is_set) = match modifier.strip_prefix(':') {
                Some(operator) => (operator, value.as_ref().is_some_and(|value| !value.is_empty())),
                None => (modifier, value.is_some()),
            };
            match (operator.split_at_checked(1), is_set) {
                _ if name.is_empty() || name.starts_with(|c: char| c.is_ascii_digit()) => {
                    out.push('$');
                    continue;
                }
                (Some(("-", word)), false) | (Some(("+", word)), true) => out += &at_depth(word, defaults, depth + 1),
                (Some(("+", _)), false) => {}
                (Some(("-", _)), true) => out += &value.unwrap_or_default(),
                _ if modifier.is_empty() => out += &value.unwrap_or_default(),
                _ => out.extend(["${", inner, "}"]),
            }
            text = after;
        }
        out + text
    }
    at_depth(text, defaults, 0)
}

fn until_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let end = text.find(|c| {
        open += i32::from(c == '{') - i32::from(c == '}');
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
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
    use aenv_dsl::Place;

    use super::*;

    #[test]
    fn variables_expand_as_in_a_dockerfile() {
        let defaults =
            Defaults { env: [("A".into(), "x".into()), ("E".into(), "".into())].into(), ..Default::default() };
        for (text, expected) in [
            ("/opt/bin:$PATH", &*format!("/opt/bin:{DEFAULT_PATH}")),
            ("$A/${A}y$Ay", "x/xy"),
            ("${E:-d}${E-d}${N:-${A}}${A:+p}${N:+q}", "dxp"),
            (r"\$A $ $1 $(id) `id` ${A ${A%x} é$é", "$A $ $1 $(id) `id` ${A ${A%x} é$é"),
        ] {
            assert_eq!(expand(text, &defaults), expected);
        }
    }

    #[test]
    fn a_files_values_stay_literal_and_working_directories_add_up() {
        let mut defaults = Defaults::default();
        let env = Op::Env([("A".into(), "$PATH".into())].into());
        for op in [env, Op::User("me:staff".into()), Op::Workdir("a/b".into()), Op::Workdir("../$A".into())] {
            advance(&mut defaults, &Step::new(op, Place::default()));
        }
        assert_eq!(defaults.env["A"], "$PATH");
        assert_eq!(defaults.workdir.as_deref(), Some("/home/me/a/$A"));
    }
}
