//! Containers as Docker describes them.

use std::collections::HashMap;

use axum::response::Response;
use bollard_stubs::models::{
    ContainerConfig, ContainerInspectResponse, ContainerState, ContainerSummary, NetworkSettings,
    PortBinding, PortMap, PortSummary, PortSummaryTypeEnum,
};
use chrono::{DateTime, SecondsFormat, Utc};
use regex::bytes::RegexBuilder;

use crate::Front;
use crate::container::{Container, Record, Status};
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::request::{Query, json};

const STATUSES: [&str; 7] = [
    "created",
    "running",
    "paused",
    "exited",
    "restarting",
    "removing",
    "dead",
];

/// Go's zero time stands for never.
pub(crate) fn timestamp(time: Option<DateTime<Utc>>) -> Option<String> {
    let text = time.map(|time| time.to_rfc3339_opts(SecondsFormat::Nanos, true));
    text.or(Some("0001-01-01T00:00:00Z".into()))
}

pub(crate) fn inspect(container: &Container) -> Response {
    let record = container.record();
    let mut argv = record.argv().into_iter();
    let mut ports = PortMap::new();
    for port in &record.bound_ports {
        let bindings = ports.entry(format!("{}/tcp", port.inner)).or_default();
        bindings.get_or_insert_default().push(PortBinding {
            host_ip: Some(port.address.to_string()),
            host_port: Some(port.outer.to_string()),
        });
    }
    let mut body = serde_json::json!(ContainerInspectResponse {
        id: Some(container.id.clone()),
        name: Some(format!("/{}", record.name)),
        created: timestamp(Some(record.created_at)),
        path: argv.next(),
        args: Some(argv.collect()),
        state: Some(ContainerState {
            status: record.status.as_str().parse().ok(),
            running: Some(record.status.has_process()),
            paused: Some(record.status == Status::Paused),
            restarting: Some(false),
            dead: Some(false),
            oom_killed: Some(record.out_of_memory),
            // Callers signal this one on the host, where a sandbox's pid would be a stranger's.
            pid: Some(0),
            exit_code: Some(record.exit_code.into()),
            error: Some(record.error),
            started_at: timestamp(record.started_at),
            finished_at: timestamp(record.finished_at),
            health: None,
        }),
        image: Some(record.image.id),
        restart_count: Some(0),
        driver: Some("aenv".into()),
        platform: Some("linux".into()),
        host_config: Some(record.host),
        mounts: Some(Vec::new()),
        config: Some(ContainerConfig {
            hostname: Some(record.sandbox.clone().unwrap_or_default()),
            ..record.config
        }),
        network_settings: Some(NetworkSettings {
            sandbox_id: Some(record.sandbox.unwrap_or_default()),
            ports: Some(ports),
            networks: Some(HashMap::new()),
            ..Default::default()
        }),
        ..Default::default()
    });
    keep_nulls(&mut body);
    json(body)
}

/// Python's clients index these, which Docker sends even when null.
pub(crate) fn keep_nulls(inspected: &mut serde_json::Value) {
    for field in ["Cmd", "Entrypoint", "Labels", "Env"] {
        inspected["Config"][field] = inspected["Config"][field].take();
    }
}

pub(crate) fn list(front: &Front, query: &Query) -> Result<Response> {
    let filters = Filters::of(
        query,
        &["ancestor", "exited", "id", "label", "name", "status"],
    )?;
    let statuses = filters.values("status");
    if let Some(odd) = statuses.iter().find(|it| !STATUSES.contains(&it.as_str())) {
        return Err(Error::invalid(format!("Invalid filter 'status={odd}'")));
    }
    // As in Docker, a pattern that is not valid matches nothing.
    let patterns = filters.values("name").iter();
    let patterns = patterns.filter_map(|it| RegexBuilder::new(it).unicode(false).build().ok());
    let patterns: Vec<_> = patterns.collect();
    let is_named = |name: &str| {
        let matches = |name: &str| patterns.iter().any(|it| it.is_match(name.as_bytes()));
        filters.values("name").is_empty() || matches(name) || matches(&format!("/{name}"))
    };
    let limit = query.number::<i64>("limit")?.filter(|limit| *limit > 0);
    let shows_all = query.flag("all") || limit.is_some() || !statuses.is_empty();
    let listed = front.listed();
    let mut records: Vec<_> = listed.iter().map(|it| (&it.id, it.record())).collect();
    records.retain(|(id, record)| {
        let has_exited_with =
            |code: &str| record.status == Status::Exited && code == record.exit_code.to_string();
        (shows_all || record.status.has_process())
            && is_named(&record.name)
            && filters.admits_labels(&record.config.labels)
            && filters.admits("id", |start| id.starts_with(start))
            && filters.admits("status", |status| status == record.status.as_str())
            && filters.admits("exited", has_exited_with)
            && filters.admits("ancestor", |image| is_of(record, image))
    });
    records.sort_by_key(|(_, record)| std::cmp::Reverse(record.created_at));
    records.truncate(limit.map_or(usize::MAX, |limit| limit as usize));
    let summaries = records.into_iter().map(|(id, record)| summary(id, record));
    Ok(json(summaries.collect::<Vec<_>>()))
}

fn is_of(record: &Record, image: &str) -> bool {
    let in_full = |text: &str| aenv_dsl::full_image_reference(text).unwrap_or(text.to_owned());
    record.image.has_id(image)
        || record.config.image.as_deref().map(in_full) == Some(in_full(image))
}

fn summary(id: &str, record: Record) -> ContainerSummary {
    let ports = record.bound_ports.iter().map(|port| PortSummary {
        ip: Some(port.address.to_string()),
        private_port: port.inner,
        public_port: Some(port.outer),
        typ: Some(PortSummaryTypeEnum::TCP),
    });
    ContainerSummary {
        id: Some(id.to_owned()),
        names: Some(vec![format!("/{}", record.name)]),
        command: Some(record.argv().join(" ")),
        created: Some(record.created_at.timestamp()),
        ports: Some(ports.collect()),
        state: record.status.as_str().parse().ok(),
        status: Some(match record.status {
            Status::Running => format!("Up {}", age(record.started_at)),
            Status::Paused => format!("Up {} (Paused)", age(record.started_at)),
            Status::Exited => {
                format!(
                    "Exited ({}) {} ago",
                    record.exit_code,
                    age(record.finished_at)
                )
            }
            Status::Created | Status::Removed => "Created".into(),
        }),
        image: record.config.image,
        image_id: Some(record.image.id),
        labels: record.config.labels,
        mounts: Some(Vec::new()),
        ..Default::default()
    }
}

fn age(since: Option<DateTime<Utc>>) -> String {
    match since.map_or(0, |since| (Utc::now() - since).num_seconds()) {
        ..1 => "Less than a second".into(),
        1 => "1 second".into(),
        seconds @ ..120 => format!("{seconds} seconds"),
        seconds @ ..7200 => format!("{} minutes", seconds / 60),
        seconds @ ..172_800 => format!("{} hours", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
