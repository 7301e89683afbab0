//! The top of a Compose file and of those that it includes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aenv_model::{MAX_SERVICES, Place};

use super::keys;
use super::mounts::Content;
use super::paths::Expect;
use super::reader::{Placed, Reader};
use super::service::{Draft, MAIN};
use super::variables::Variables;
use super::yaml::{self, Entry, Node};
use crate::limits;
use crate::names::quote;
use crate::text::SourceFile;

#[derive(Default)]
pub(super) struct Project {
    /// Those of the first file come first.
    pub services: Vec<Draft>,
    /// The services whose profiles are off.
    pub inactive: BTreeSet<String>,
    /// Whether each is internal.
    pub networks: BTreeMap<String, bool>,
    pub volumes: BTreeSet<String>,
    /// One without content has been reported.
    pub configs: BTreeMap<String, Option<Content>>,
    pub secrets: BTreeMap<String, Option<Content>>,
    /// Some file could not be read, so its declarations are unknown.
    pub is_incomplete: bool,
}

/// A file to read, and what it is read with.
struct Inclusion {
    path: PathBuf,
    place: Place,
    folder: PathBuf,
    /// Without any, `.env` in `folder` if it is there.
    env_files: Vec<PathBuf>,
    /// They win over those of `env_files`.
    variables: Rc<Variables>,
}

impl Project {
    pub fn read(
        reader: &mut Reader,
        path: &Path,
        place: Place,
        register: &mut dyn FnMut(&SourceFile) -> u32,
    ) -> Self {
        let mut project = Self::default();
        let mut profiles = None;
        let mut seen = BTreeSet::new();
        let mut pending = vec![Inclusion {
            path: path.to_owned(),
            place,
            folder: reader.paths.folder.clone(),
            env_files: Vec::new(),
            variables: reader.variables.clone(),
        }];
        while let Some(inclusion) = pending.pop() {
            if !seen.insert(inclusion.path.clone()) {
                continue;
            }
            if seen.len() > limits::COMPOSE_FILES {
                let message = format!(
                    "at most {} Compose files are read for a group",
                    limits::COMPOSE_FILES
                );
                reader.error(inclusion.place, message, "");
                project.is_incomplete = true;
                break;
            }
            let Some(root) = open(reader, inclusion, register) else {
                project.is_incomplete = true;
                continue;
            };
            let profiles = profiles.get_or_insert_with(|| active_profiles(&reader.variables));
            reader.check_keys(&root, &keys::FILE);
            project.add_services(reader, &root, profiles);
            project.add_resources(reader, &root);
            for item in reader.list(root.get("include")).iter().rev() {
                match include(reader, item) {
                    Some(inclusion) => pending.push(inclusion),
                    None => project.is_incomplete = true,
                }
            }
        }
        if let Some(place) = reader.main.as_ref().map(|main| main.place)
            && project.services.iter().all(|service| service.name != MAIN)
        {
            let value = yaml::Value::Map([].into());
            let entry = Entry {
                key: MAIN.into(),
                place,
                node: Node { value, place },
            };
            project.services.push(Draft::read(reader, &entry));
        }
        project.is_incomplete |= reader.is_over_limit();
        project
    }

    fn add_services(&mut self, reader: &mut Reader, root: &Node, active: &BTreeSet<String>) {
        for entry in reader.map(root.get("services")) {
            let profiles = reader.texts(entry.node.get("profiles"));
            let is_active = profiles.is_empty()
                || active.contains("*")
                || profiles
                    .iter()
                    .any(|profile| active.contains(&profile.value));
            if !is_active {
                self.inactive.insert(entry.key.to_string());
            } else if self.services.len() == MAX_SERVICES {
                let message = format!("a group has at most {MAX_SERVICES} services");
                reader.error(entry.place, message, "");
                self.is_incomplete = true;
                return;
            } else {
                self.services.push(Draft::read(reader, entry));
            }
        }
    }

    fn add_resources(&mut self, reader: &mut Reader, root: &Node) {
        for entry in reader.map(root.get("networks")) {
            reader.check_keys(&entry.node, &keys::NETWORK);
            reader.allow_only(
                &entry.node,
                "driver",
                &["bridge"],
                "remove it: a group's networks are bridges",
            );
            let is_internal = reader.flag_at(&entry.node, "internal").unwrap_or(false);
            declare(reader, &mut self.networks, entry, is_internal);
        }
        for entry in reader.map(root.get("volumes")) {
            reader.check_keys(&entry.node, &keys::VOLUME);
            reader.allow_only(
                &entry.node,
                "driver",
                &["local"],
                "remove it: a volume is part of the snapshot",
            );
            self.volumes.insert(entry.key.to_string());
        }
        for (key, declared) in [
            ("configs", &mut self.configs),
            ("secrets", &mut self.secrets),
        ] {
            for entry in reader.map(root.get(key)) {
                let content = Content::read(reader, entry);
                declare(reader, declared, entry, content);
            }
        }
    }
}

/// Several files may declare a name, if they agree.
fn declare<T: PartialEq>(
    reader: &mut Reader,
    declared: &mut BTreeMap<String, T>,
    entry: &Entry,
    value: T,
) {
    if declared
        .get(&*entry.key)
        .is_some_and(|first| *first != value)
    {
        let message = format!("another file declares {} differently", quote(&entry.key));
        return reader.error(entry.place, message, "make the two alike, or rename one");
    }
    declared.insert(entry.key.to_string(), value);
}

fn active_profiles(variables: &Variables) -> BTreeSet<String> {
    let listed = variables
        .get("COMPOSE_PROFILES")
        .into_iter()
        .flat_map(|list| list.split(','));
    listed.map(|profile| profile.trim().to_owned()).collect()
}

/// Parses a file, and gives `reader` its folder and its variables.
fn open(
    reader: &mut Reader,
    inclusion: Inclusion,
    register: &mut dyn FnMut(&SourceFile) -> u32,
) -> Option<Node> {
    let Inclusion {
        path,
        place,
        folder,
        env_files,
        variables: given,
    } = inclusion;
    let source = reader.source_file(&path, place)?;
    reader.variables = given.clone();
    let mut variables = Variables::new();
    if env_files.is_empty() {
        variables = reader.env_file(&folder.join(".env"), place, false, &variables)?;
    }
    for path in env_files {
        let more = reader.env_file(&path, place, true, &variables)?;
        variables.extend(more);
    }
    variables.extend(Rc::unwrap_or_clone(given));
    reader.variables = Rc::new(variables);
    reader.paths.folder = folder;

    let origin = Place {
        file: register(&source),
        offset: 0,
        len: 0,
        line: 1,
        row: place.row,
    };
    match yaml::parse(&source.text, origin) {
        Ok(root) if root.is_map() || root.is_null() => Some(root),
        Ok(root) => reader.refuse(
            root.place,
            "this is not a Compose file",
            "one begins with `services:`",
        ),
        Err(mistake) => reader.refuse(mistake.place, mistake.message, mistake.help),
    }
}

fn include(reader: &mut Reader, item: &Node) -> Option<Inclusion> {
    let mut named = item;
    if item.is_map() {
        reader.check_keys(item, &keys::INCLUDE);
        named = reader.required(item, "path")?;
    }
    let [named] = named.one_or_more() else {
        let message = "a `path` of several files, which override each other, is not supported";
        return reader.refuse(
            named.place,
            message,
            "merge them with `docker compose config`",
        );
    };
    let path = reader.path(named, Expect::File)?;
    let folder = match reader.text_at(item, "project_directory") {
        Some(Placed { value, .. }) => reader.paths.folder.join(value),
        None => path.parent()?.to_owned(),
    };
    let env_files = item.get("env_file").map_or(&[][..], Node::one_or_more);
    let env_files = env_files.iter().map(|file| reader.path(file, Expect::File));
    Some(Inclusion {
        env_files: env_files.collect::<Option<_>>()?,
        path,
        place: named.place,
        folder,
        variables: reader.variables.clone(),
    })
}
