//! What lies between services: the names that they use, their order, and the files that they share.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;

use aenv_model::{Place, Share};

use super::mounts::{Content, FileUse, Kind, Mount};
use super::process;
use super::project::Project;
use super::reader::{Placed, Reader};
use super::service::Draft;
use crate::Phrase;
use crate::names::{quote, suggest_or_list};
use crate::spec::{
    Action, After, Build, Condition, Folder, Health, Ready, Restart, Service, Source, Step,
    main_service,
};
use crate::text::display_path;

pub(super) fn assemble(reader: &mut Reader, mut project: Project, place: Place) -> Vec<Service> {
    if project.is_incomplete {
        return Vec::new();
    }
    if project.services.is_empty() {
        let help = if project.inactive.is_empty() {
            "declare them under `services:`"
        } else {
            "turn a profile on with `arg COMPOSE_PROFILES=\"name\"` in the group's block"
        };
        reader.error(place, "this Compose file has no services", help);
    }
    put_default_first(reader, &mut project.services);
    for draft in &mut project.services {
        for (uses, declared, kind) in [
            (&draft.configs, &project.configs, "config"),
            (&draft.secrets, &project.secrets, "secret"),
        ] {
            draft.mounts.extend(
                uses.iter()
                    .filter_map(|used| mounted_file(reader, used, declared, kind)),
            );
        }
        // What is mounted inside something else comes after it.
        draft.mounts.sort_by(|a, b| a.path.cmp(&b.path));
    }
    check_shared_files(reader, &project.services);
    let shared = shared_volumes(&project.services);
    let services = project.services.iter().map(|draft| {
        let Placed {
            value: source,
            place: source_place,
        } = source(draft, &project.services);
        let mut service = Service {
            member: member(reader, draft, &project),
            place: draft.place,
            source,
            source_place,
            machine: draft.machine,
            build: Build {
                steps: draft.steps.clone(),
                starts: vec![draft.start.clone()],
                ready: ready(reader, draft, &project.services)
                    .into_iter()
                    .collect(),
                network: None,
            },
            after: after(reader, draft, &project),
            folders: Vec::new(),
        };
        check_mounts(reader, &draft.mounts, &project.volumes, &shared);
        for mount in &draft.mounts {
            add_mount(&mut service, mount, &draft.mounts, &shared);
        }
        service
    });
    services.collect()
}

fn put_default_first(reader: &mut Reader, drafts: &mut [Draft]) {
    drafts.sort_by_key(|draft| !draft.is_default);
    let main = main_service(drafts.iter().map(|draft| draft.name.as_str()));
    if let [first, ..] = &drafts[..]
        && first.is_default
        && !drafts[main].is_default
    {
        let message = format!(
            "{} has `x-default`, but callers see {}",
            quote(&first.name),
            quote(&drafts[main].name)
        );
        reader.error(
            first.place,
            message,
            "remove `x-default`, or rename the other service",
        );
    }
}

/// An `image` that another service builds is built for this one too.
fn source(draft: &Draft, drafts: &[Draft]) -> Placed<Source> {
    fn name(draft: &Draft) -> Option<&str> {
        let name = &draft.image.as_ref()?.value;
        Some(name.strip_suffix(":latest").unwrap_or(name))
    }
    let namesakes = drafts
        .iter()
        .filter(|other| name(other).is_some() && name(other) == name(draft));
    let built = std::iter::once(draft)
        .chain(namesakes)
        .find_map(|draft| draft.built.clone());
    built.unwrap_or_else(|| {
        let image = draft.image.as_ref();
        Placed {
            value: Source::Image {
                reference: image.map(|image| image.value.clone()).unwrap_or_default(),
            },
            place: image.map_or(draft.place, |image| image.place),
        }
    })
}

fn undeclared<'a>(
    reader: &mut Reader,
    kind: &str,
    name: &str,
    place: Place,
    declared: impl Iterator<Item = &'a String> + Clone,
) {
    // Enough to find a typo in, however long the file.
    let declared = declared.take(1000).map(String::as_str);
    let help = suggest_or_list(
        name,
        declared,
        &format!("declare it under `{kind}s:`, which has"),
    );
    reader.error(
        place,
        format!("the file declares no {kind} {}", quote(name)),
        help,
    );
}

fn member(reader: &mut Reader, draft: &Draft, project: &Project) -> aenv_model::Service {
    let attachments = &draft.attachments;
    for Placed { value: name, place } in &attachments.networks {
        if name != aenv_model::Service::DEFAULT_NETWORK && !project.networks.contains_key(name) {
            undeclared(reader, "network", name, *place, project.networks.keys());
        }
    }
    let networks: BTreeSet<String> = attachments
        .networks
        .iter()
        .map(|name| name.value.clone())
        .collect();
    let has_way_out = networks.is_empty()
        || networks
            .iter()
            .any(|name| project.networks.get(name) != Some(&true));
    let links = project
        .services
        .iter()
        .flat_map(|other| &other.attachments.links);
    let linked_as = links
        .filter(|link| link.service == draft.name)
        .map(|link| &link.alias);
    let aliases = attachments.aliases.iter().chain(linked_as);
    aenv_model::Service {
        name: draft.name.clone(),
        aliases: aliases
            .map(|alias| alias.to_lowercase())
            .filter(|alias| !alias.eq_ignore_ascii_case(&draft.name))
            .collect(),
        networks,
        read_only: aenv_model::ReadOnly::new(),
        is_internal: attachments.is_cut_off || !has_way_out,
        ..Default::default()
    }
}

fn after(reader: &mut Reader, draft: &Draft, project: &Project) -> Vec<After> {
    let mut after = Vec::new();
    for dependency in &draft.dependencies {
        let name = &dependency.after.service;
        if !project.inactive.contains(name) {
            after.push(dependency.after.clone());
        } else if dependency.is_required {
            let message = format!("the service {} is in a profile that is off", quote(name));
            let help = "turn it on with `arg COMPOSE_PROFILES=\"name\"` in the group's block, or add `required: false`";
            reader.error(dependency.after.place, message, help);
        }
    }
    after
}

fn ready(reader: &mut Reader, draft: &Draft, drafts: &[Draft]) -> Option<Ready> {
    let awaited = |condition| {
        let all = drafts.iter().flat_map(|other| &other.dependencies);
        all.map(|dependency| &dependency.after)
            .find(|after| after.service == draft.name && after.condition == condition)
    };
    if let Some(after) = awaited(Condition::Completed) {
        if draft.start.restart == Restart::Always {
            let message = format!(
                "{} never completes, as it always restarts",
                quote(&draft.name)
            );
            reader.error(after.place, message, "remove its `restart`");
        }
        return None;
    }
    match awaited(Condition::Ready) {
        Some(after) if draft.is_health_disabled => {
            let message = format!(
                "{} is never healthy, as its health check is off",
                quote(&draft.name)
            );
            reader.refuse(
                after.place,
                message,
                "wait for `service_started`, or turn the check on",
            )
        }
        Some(after) if draft.health.is_none() => {
            Some(process::ready(Health::default(), after.place))
        }
        _ => draft.health.clone(),
    }
}

fn mounted_file(
    reader: &mut Reader,
    used: &FileUse,
    declared: &BTreeMap<String, Option<Content>>,
    kind: &str,
) -> Option<Mount> {
    let Some(content) = declared.get(&used.name) else {
        undeclared(reader, kind, &used.name, used.place, declared.keys());
        return None;
    };
    if let Some(Content::Text(text)) = content {
        reader.spend(used.place, text.len())?;
    }
    Some(Mount {
        kind: Kind::File(content.clone()?),
        path: used.path.clone(),
        is_read_only: true,
        place: used.place,
    })
}

/// The named volumes that are mounted more than once.
fn shared_volumes(drafts: &[Draft]) -> BTreeSet<&str> {
    let mut seen = BTreeSet::new();
    let names = drafts
        .iter()
        .flat_map(|draft| &draft.mounts)
        .filter_map(|mount| match &mount.kind {
            Kind::Volume(name) => name.as_deref(),
            _ => None,
        });
    names.filter(|name| !seen.insert(*name)).collect()
}

/// Each service has its own copy of the caller's files, so they cannot carry anything from one to another.
fn check_shared_files(reader: &mut Reader, drafts: &[Draft]) {
    let mut users: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    let mut writers: BTreeMap<_, Vec<(&str, Place)>> = BTreeMap::new();
    let sources = drafts.iter().flat_map(|draft| {
        let mounts = draft.mounts.iter();
        mounts.filter_map(|mount| Some((draft.name.as_str(), mount, mount.source()?)))
    });
    for (name, mount, source) in sources {
        users.entry(source).or_default().push(name);
        if !mount.is_read_only {
            writers.entry(source).or_default().push((name, mount.place));
        }
    }
    for (source, writers) in writers {
        let within = users
            .range(source..)
            .take_while(|(other, _)| other.starts_with(source));
        let around = source.ancestors().filter_map(|folder| users.get(folder));
        let users: BTreeSet<_> = within
            .map(|(_, names)| names)
            .chain(around)
            .flatten()
            .collect();
        for (writer, place) in writers {
            if let Some(other) = users.iter().find(|name| ***name != writer) {
                let message = format!(
                    "{} would not see what {} writes in {}, as each has a copy",
                    quote(other),
                    quote(writer),
                    display_path(source)
                );
                reader.error(
                    place,
                    message,
                    "add `:ro` if it only reads there, or else use a named volume",
                );
            }
        }
    }
}

fn share<'a>(mount: &'a Mount, shared: &BTreeSet<&str>) -> Option<&'a str> {
    match &mount.kind {
        Kind::Volume(name) => name.as_deref().filter(|name| shared.contains(name)),
        _ => None,
    }
}

fn check_mounts(
    reader: &mut Reader,
    mounts: &[Mount],
    volumes: &BTreeSet<String>,
    shared: &BTreeSet<&str>,
) {
    for (index, mount) in mounts.iter().enumerate() {
        if let Kind::Volume(Some(name)) = &mount.kind
            && !volumes.contains(name)
        {
            undeclared(reader, "volume", name, mount.place, volumes.iter());
        }
        let is_share = share(mount, shared).is_some();
        if is_share && mount.is_read_only {
            let help = "remove `ro`: every service may write a volume that it shares";
            reader.error(
                mount.place,
                "a shared volume that is read-only is not supported",
                help,
            );
        }
        let earlier = &mounts[..index];
        if earlier.last().is_some_and(|other| other.path == mount.path) {
            reader.error(
                mount.place,
                format!("two things are mounted at {}", quote(&mount.path)),
                "keep one",
            );
        }
        let Some(outer) = earlier.iter().rfind(|outer| outer.holds(mount).is_some()) else {
            continue;
        };
        let (inner, within) = match (&mount.kind, &outer.kind) {
            _ if share(outer, shared).is_some() => ("a mount", "a shared volume"),
            (_, Kind::File(_)) => ("a mount", "a file"),
            // The image's files, which the volume would begin with, are gone once the folder is emptied.
            (Kind::Volume(_), Kind::Folder(_) | Kind::Tmpfs) => ("a volume", "a mounted folder"),
            _ => continue,
        };
        let help = format!(
            "mount it outside {}, or put the files in the image",
            quote(&outer.path)
        );
        reader.error(
            mount.place,
            format!("{inner} inside {within} is not supported"),
            help,
        );
    }
}

fn add_mount(service: &mut Service, mount: &Mount, mounts: &[Mount], shared: &BTreeSet<&str>) {
    let path = mount.path.clone();
    if let Some(name) = share(mount, shared) {
        return service.member.shares.push(Share {
            name: name.to_owned(),
            path,
        });
    }
    let is_inside_read_only = |outer: &Mount| outer.is_read_only && outer.holds(mount).is_some();
    let needs_bind = mount.is_read_only || mounts.iter().any(is_inside_read_only);
    if needs_bind && !is_the_sandboxs_own(&path) {
        service
            .member
            .read_only
            .insert(path.clone(), mount.is_read_only);
    }
    let folder = |is_emptied, mode| Folder {
        path: path.clone(),
        is_emptied,
        mode,
        is_users: matches!(mount.kind, Kind::Folder(_)),
    };
    let copy = |source: &std::path::Path, exclude| Action::Copy {
        source: source.to_owned(),
        destination: Phrase::Plain(path.clone()),
        exclude,
    };
    let action = match &mount.kind {
        Kind::Volume(_) => return service.folders.push(folder(false, 0o755)),
        Kind::Tmpfs => return service.folders.push(folder(true, 0o1777)),
        Kind::File(Content::Text(text)) => Action::Write {
            path: Phrase::Plain(path.clone()),
            text: text.clone(),
        },
        Kind::File(Content::Path(source)) => copy(source, Vec::new()),
        Kind::Folder(source) => {
            let mode = source
                .metadata()
                .map_or(0o755, |found| found.permissions().mode() & 0o1777);
            service.folders.push(folder(true, mode));
            // A mount knows no `.dockerignore`, and what is mounted inside it hides its files.
            let hidden = mounts
                .iter()
                .filter_map(|inner| mount.holds(inner))
                .map(literal_pattern);
            copy(
                source,
                std::iter::once("!**".to_owned()).chain(hidden).collect(),
            )
        }
    };
    service.build.steps.push(Step {
        action,
        place: mount.place,
    });
}

/// A sandbox writes these as it starts, or has filesystems of its own there.
fn is_the_sandboxs_own(path: &str) -> bool {
    let path = std::path::Path::new(path);
    let written = [
        "/etc/hosts",
        "/etc/hostname",
        "/etc/machine-id",
        "/etc/resolv.conf",
    ];
    written
        .iter()
        .any(|file| std::path::Path::new(file).starts_with(path))
        || ["/dev", "/proc", "/sys"]
            .iter()
            .any(|folder| path.starts_with(folder))
}

fn literal_pattern(path: &str) -> String {
    let escaped = path.chars().flat_map(|c| {
        "\\*?[]!#"
            .contains(c)
            .then_some('\\')
            .into_iter()
            .chain([c])
    });
    escaped.collect()
}
