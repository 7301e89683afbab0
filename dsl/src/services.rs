//! The rules that hold between a group's services: unique host names, and an order to start in.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use aenv_model::MAX_SERVICES;

use crate::names::{check_name, quote, suggest_or_list};
use crate::references::Problem;
use crate::spec::{After, Service};

/// Of a service's name, and of each part of an alias between dots.
const LONGEST_LABEL: usize = 63;
const LONGEST_ALIAS: usize = 253;

pub(crate) fn check(services: &[Service]) -> Vec<Problem> {
    if let Some(extra) = services.get(MAX_SERVICES) {
        let message = format!("a group has at most {MAX_SERVICES} services");
        return vec![Problem::new(extra.place, message)];
    }
    let mut problems = check_names(services);
    for service in services {
        problems.extend(check_folders(service));
        problems.extend(
            service
                .after
                .iter()
                .filter_map(|after| check_after(after, services)),
        );
    }
    problems.extend(find_cycle(services));
    problems
}

fn check_names(services: &[Service]) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut seen = HashMap::new();
    for service in services {
        for name in service.member.names() {
            let longest = if *name == service.member.name {
                LONGEST_LABEL
            } else {
                LONGEST_ALIAS
            };
            if let Err(why) = check_host_name(name, longest) {
                let message = format!("{} is not a host name: {why}", quote(name));
                problems.push(Problem::new(service.place, message));
            }
            // Host names have no case.
            let first = seen.insert(name.to_ascii_lowercase(), service.place);
            if let Some(first) = first {
                let message = format!("the name {} is used twice in this group", quote(name));
                let mut problem = Problem::new(service.place, message)
                    .help("each name and alias leads to one service");
                problem.related.push((first, "first used".to_owned()));
                problems.push(problem);
            }
        }
    }
    problems
}

/// `_` is allowed, as Compose allows it and resolvers accept it.
fn check_host_name(name: &str, longest: usize) -> Result<(), String> {
    let is_label = |label: &str| {
        label.starts_with(|c: char| c.is_ascii_alphanumeric())
            && !label.ends_with('-')
            && label
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
    };
    if !name.split('.').all(is_label) {
        Err("write letters and digits, with `-`, `_` or `.` between them".to_owned())
    } else if name.len() > longest {
        Err(format!("it is longer than {longest} characters"))
    } else if name.split('.').any(|label| label.len() > LONGEST_LABEL) {
        Err(format!(
            "a part of it is longer than {LONGEST_LABEL} characters"
        ))
    } else if name.parse::<Ipv4Addr>().is_ok() || name.parse::<u32>().is_ok() {
        Err("programs would read it as an address".to_owned())
    } else if name.eq_ignore_ascii_case("localhost") {
        Err("every service calls itself that".to_owned())
    } else {
        Ok(())
    }
}

fn check_folders(service: &Service) -> Option<Problem> {
    let shares = &service.member.shares;
    let is_below_root = |path: &str| {
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
        let rest = path.trim_end_matches('/').strip_prefix('/');
        rest.is_some_and(|rest| rest.split('/').all(is_plain))
    };
    let mut paths = shares
        .iter()
        .map(|share| &share.path)
        .chain(service.folders.iter().map(|folder| &folder.path));
    let message = match paths.find(|path| !is_below_root(path)) {
        Some(path) => format!(
            "{} is not an absolute path below `/`, such as \"/data\"",
            quote(path)
        ),
        None => shares
            .iter()
            .find_map(|share| check_name(&share.name).err())?,
    };
    Some(Problem::new(service.place, message))
}

fn check_after(after: &After, services: &[Service]) -> Option<Problem> {
    let names = services.iter().map(|service| service.member.name.as_str());
    if names.clone().any(|name| name == after.service) {
        return None;
    }
    let message = format!("the group has no service {}", quote(&after.service));
    Some(Problem::new(after.place, message).help(suggest_or_list(
        &after.service,
        names,
        "its services are",
    )))
}

fn find_cycle(services: &[Service]) -> Option<Problem> {
    // Those that can start are taken away, until each that is left waits for another that is left.
    let mut left: Vec<&Service> = services.iter().collect();
    while let Some(free) = left
        .iter()
        .position(|service| awaited(service, &left).is_none())
    {
        left.remove(free);
    }
    let mut path: Vec<(&str, &After)> = Vec::new();
    let mut service = *left.first()?;
    let first = loop {
        let name = service.member.name.as_str();
        if let Some(first) = path.iter().position(|(seen, _)| *seen == name) {
            break first;
        }
        let (after, next) = awaited(service, &left)?;
        path.push((name, after));
        service = next;
    };
    let cycle = &path[first..];
    let names: Vec<_> = cycle
        .iter()
        .chain(&cycle[..1])
        .map(|(name, _)| *name)
        .collect();
    let message = format!("these services wait for each other: {}", names.join(" → "));
    let mut problem = Problem::new(cycle[0].1.place, message).help("one of them must start first");
    problem.related.extend(cycle.iter().map(|(name, after)| {
        (
            after.place,
            format!("{} waits for {}", quote(name), quote(&after.service)),
        )
    }));
    Some(problem)
}

/// The first of `among` that `service` waits for.
fn awaited<'a>(service: &'a Service, among: &[&'a Service]) -> Option<(&'a After, &'a Service)> {
    service.after.iter().find_map(|after| {
        let other = among
            .iter()
            .find(|other| other.member.name == after.service)?;
        Some((after, *other))
    })
}
