//! What a service runs, when it is healthy, and what it waits for.

use std::collections::HashSet;

use aenv_model::Place;

use super::keys;
use super::networks::Link;
use super::reader::Reader;
use super::words::{self, Words};
use super::yaml::Node;
use crate::spec::{After, Condition, Health, ImageCommand, Probe, Program, Ready, Restart, Start};

/// A day: far above any real check, and safe to multiply.
const LONGEST_MS: u64 = 24 * 3600 * 1000;
const MOST_RETRIES: u32 = 1_000_000;

pub(super) struct Dependency {
    pub after: After,
    /// Otherwise it is dropped if the other service's profile is off.
    pub is_required: bool,
}

pub(super) fn start(reader: &mut Reader, service: &Node, place: Place) -> Start {
    let command = ImageCommand {
        entrypoint: arguments(reader, service, "entrypoint"),
        cmd: arguments(reader, service, "command"),
    };
    let expected = "`no`, `always`, `unless-stopped`, `on-failure` or `on-failure:3`";
    let restart = reader.parsed_at(service, "restart", expected, |policy| match policy {
        "no" | "false" => Some(Restart::Never),
        "always" | "unless-stopped" => Some(Restart::Always),
        "on-failure" => Some(Restart::OnFailure { most: None }),
        _ => {
            let most: u32 = policy.strip_prefix("on-failure:")?.parse().ok()?;
            Some(Restart::OnFailure {
                most: Some(most).filter(|most| *most > 0),
            })
        }
    });
    Start {
        program: Program::Image(command),
        user: None,
        restart: restart.unwrap_or_default(),
        place: service
            .get("command")
            .map_or(place, |command| command.place),
    }
}

fn arguments(reader: &mut Reader, service: &Node, key: &str) -> Option<Vec<String>> {
    let node = service.get(key)?;
    if node.is_list() {
        return Some(
            reader
                .texts(Some(node))
                .into_iter()
                .map(|word| word.value)
                .collect(),
        );
    }
    let help = "no shell runs it. For one, write `[sh, -c, \"…\"]`";
    match words::split(&reader.text(node)?) {
        Ok(Words { words, cut_at }) => {
            if let Some(operator) = cut_at {
                let message = format!("as in Compose, this `{key}` ends before its `{operator}`");
                reader.warn(node.place, message, help);
            }
            Some(words)
        }
        Err(why) => reader.refuse(
            node.place,
            format!("cannot split this `{key}` into words: {why}"),
            help,
        ),
    }
}

pub(super) fn is_health_disabled(reader: &mut Reader, service: &Node) -> bool {
    let Some(check) = service.get("healthcheck") else {
        return false;
    };
    let test = reader.texts(check.get("test").filter(|test| test.is_list()));
    reader.flag_at(check, "disable") == Some(true)
        || test.first().is_some_and(|kind| kind.value == "NONE")
}

pub(super) fn health(reader: &mut Reader, check: &Node) -> Ready {
    reader.check_keys(check, &keys::HEALTHCHECK);
    let retries = reader.parsed_at(
        check,
        "retries",
        "a whole number, up to a million",
        |text| text.parse().ok().filter(|retries| *retries <= MOST_RETRIES),
    );
    let health = Health {
        test: check.get("test").and_then(|test| health_test(reader, test)),
        interval_ms: milliseconds(reader, check, "interval"),
        timeout_ms: milliseconds(reader, check, "timeout"),
        retries: retries.filter(|retries| *retries > 0),
        start_period_ms: milliseconds(reader, check, "start_period"),
    };
    ready(health, check.place)
}

pub(super) fn ready(health: Health, place: Place) -> Ready {
    Ready {
        probe: Probe::Health(health),
        timeout_secs: None,
        place,
    }
}

fn health_test(reader: &mut Reader, test: &Node) -> Option<Vec<String>> {
    let shell = ["/bin/sh", "-c"].map(str::to_owned);
    if !test.is_list() {
        return Some([&shell[..], &[reader.text(test)?]].concat());
    }
    let words: Vec<String> = test
        .one_or_more()
        .iter()
        .map(|word| reader.text(word))
        .collect::<Option<_>>()?;
    match words.split_first()? {
        (kind, rest @ [_, ..]) if kind == "CMD" => Some(rest.to_vec()),
        (kind, rest @ [_, ..]) if kind == "CMD-SHELL" => Some([&shell, rest].concat()),
        _ => {
            let help = "write `[CMD, program, argument]`, `[CMD-SHELL, \"text\"]` or `[NONE]`";
            reader.refuse(test.place, "this `test` names no command", help)
        }
    }
}

/// As to Docker, zero is the default.
fn milliseconds(reader: &mut Reader, check: &Node, key: &str) -> Option<u64> {
    let parsed = reader.parsed_at(
        check,
        key,
        "a duration such as 500ms, 30s or 1m30s, up to a day",
        |text| {
            let milliseconds = humantime::parse_duration(text)
                .ok()?
                .as_micros()
                .div_ceil(1000);
            u64::try_from(milliseconds)
                .ok()
                .filter(|milliseconds| *milliseconds <= LONGEST_MS)
        },
    );
    parsed.filter(|milliseconds| *milliseconds > 0)
}

/// A link is a dependency too.
pub(super) fn dependencies(reader: &mut Reader, service: &Node, links: &[Link]) -> Vec<Dependency> {
    let started = |service, place| Dependency {
        after: After {
            service,
            condition: Condition::Started,
            place,
        },
        is_required: true,
    };
    let listed = service.get("depends_on");
    let mut dependencies = Vec::new();
    if listed.is_some_and(Node::is_list) {
        dependencies.extend(
            reader
                .texts(listed)
                .into_iter()
                .map(|name| started(name.value, name.place)),
        );
    } else {
        for entry in reader.map(listed) {
            reader.check_keys(&entry.node, &keys::DEPENDENCY);
            let expected =
                "`service_started`, `service_healthy` or `service_completed_successfully`";
            let condition =
                reader.parsed_at(&entry.node, "condition", expected, |name| match name {
                    "service_started" => Some(Condition::Started),
                    "service_healthy" => Some(Condition::Ready),
                    "service_completed_successfully" => Some(Condition::Completed),
                    _ => None,
                });
            dependencies.push(Dependency {
                after: After {
                    service: entry.key.to_string(),
                    condition: condition.unwrap_or(Condition::Started),
                    place: entry.place,
                },
                is_required: reader.flag_at(&entry.node, "required").unwrap_or(true),
            });
        }
    }
    dependencies.extend(
        links
            .iter()
            .map(|link| started(link.service.clone(), link.place)),
    );
    let mut seen = HashSet::new();
    dependencies.retain(|dependency| seen.insert(dependency.after.service.clone()));
    dependencies
}
