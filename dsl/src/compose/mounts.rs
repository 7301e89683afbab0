//! What a service has at paths: volumes, the caller's files, `tmpfs`, configs and secrets.

use std::path::{Path, PathBuf};

use aenv_model::Place;

use super::keys;
use super::paths::Expect;
use super::reader::{Placed, Reader};
use super::yaml::{Entry, Node};
use crate::limits;
use crate::names::{code, quote};
use crate::text::display_path;

/// Every sandbox has a `tmpfs` there.
const SHM: &str = "/dev/shm";

pub(super) struct Mount {
    pub kind: Kind,
    /// In the service: absolute and plain.
    pub path: String,
    pub is_read_only: bool,
    pub place: Place,
}

pub(super) enum Kind {
    /// Without a name, it is this service's alone.
    Volume(Option<String>),
    Tmpfs,
    Folder(PathBuf),
    File(Content),
}

#[derive(Clone, PartialEq)]
pub(super) enum Content {
    Path(PathBuf),
    Text(String),
}

/// An item of a service's `configs` or `secrets`.
pub(super) struct FileUse {
    pub name: String,
    pub path: String,
    pub place: Place,
}

impl Mount {
    /// Where `inner` is below this mount, if it is.
    pub fn holds<'a>(&self, inner: &'a Mount) -> Option<&'a str> {
        inner.path.strip_prefix(&self.path)?.strip_prefix('/')
    }

    /// The caller's file or folder.
    pub fn source(&self) -> Option<&Path> {
        match &self.kind {
            Kind::Folder(path) | Kind::File(Content::Path(path)) => Some(path),
            _ => None,
        }
    }
}

impl Content {
    pub fn read(reader: &mut Reader, entry: &Entry) -> Option<Self> {
        let node = &entry.node;
        let problems = reader.problems.len();
        reader.check_keys(node, &keys::CONFIG);
        match (node.get("file"), node.get("content")) {
            (Some(file), None) => reader.path(file, Expect::File).map(Self::Path),
            (None, Some(content)) => reader.text(content).map(Self::Text),
            _ if reader.problems.len() > problems => None,
            _ => reader.refuse(entry.place, "this needs either a `file` or `content`", ""),
        }
    }
}

impl FileUse {
    /// A relative target is in `folder`.
    pub fn read(reader: &mut Reader, list: Option<&Node>, folder: &str) -> Vec<Self> {
        let items = bounded(reader, list);
        items
            .iter()
            .filter_map(|item| Self::read_one(reader, item, folder))
            .collect()
    }

    fn read_one(reader: &mut Reader, item: &Node, folder: &str) -> Option<Self> {
        let mut named = item;
        if item.is_map() {
            reader.check_keys(item, &keys::CONFIG_MOUNT);
            named = reader.required(item, "source")?;
        }
        let name = reader.text(named)?;
        let path = match reader
            .text_at(item, "target")
            .map_or_else(|| name.clone(), |target| target.value)
        {
            path if path.starts_with('/') => path,
            path => format!("{folder}/{path}"),
        };
        Some(Self {
            name,
            path: reader.sandbox_path(&path, item.place)?,
            place: named.place,
        })
    }
}

pub(super) fn read(reader: &mut Reader, service: &Node) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for item in bounded(reader, service.get("volumes")) {
        mounts.extend(if item.is_map() {
            long(reader, item)
        } else {
            short(reader, item)
        });
    }
    let temporary = match service.get("tmpfs") {
        Some(one) if !one.is_list() => std::slice::from_ref(one),
        list => bounded(reader, list),
    };
    mounts.extend(temporary.iter().filter_map(|item| tmpfs(reader, item)));
    mounts.retain(|mount| !matches!(mount.kind, Kind::Tmpfs) || mount.path != SHM);
    mounts
}

/// Each mount is compared with every other.
fn bounded<'a>(reader: &mut Reader, list: Option<&'a Node>) -> &'a [Node] {
    let items = reader.list(list);
    let Some(extra) = items.get(limits::COMPOSE_MOUNTS) else {
        return items;
    };
    let message = format!(
        "this list has more than the limit of {} items",
        limits::COMPOSE_MOUNTS
    );
    reader.error(extra.place, message, "mount a folder instead");
    &[]
}

fn tmpfs(reader: &mut Reader, item: &Node) -> Option<Mount> {
    let text = reader.text(item)?;
    let path = text.split_once(':').map_or(&*text, |(path, _options)| path);
    mount(reader, Some(Kind::Tmpfs), path, false, item.place)
}

/// `[SOURCE:]TARGET[:OPTIONS]`
fn short(reader: &mut Reader, item: &Node) -> Option<Mount> {
    let Placed { value: text, place } = reader.placed(item)?;
    let (source, path, options) = match text.split(':').collect::<Vec<_>>()[..] {
        [path] => return mount(reader, Some(Kind::Volume(None)), path, false, place),
        [source, path] => (source, path, "rw"),
        [source, path, options] => (source, path, options),
        _ => {
            let help = "write `SOURCE:TARGET` or `SOURCE:TARGET:ro`";
            return reader.refuse(place, format!("{} has too many colons", quote(&text)), help);
        }
    };
    let harmless = [
        "ro",
        "rw",
        "z",
        "Z",
        "cached",
        "delegated",
        "consistent",
        "private",
        "rprivate",
    ];
    for option in options
        .split(',')
        .filter(|option| !harmless.contains(option))
    {
        reader.error(
            place,
            format!("the option {} of a mount is not supported", code(option)),
            "remove it",
        );
    }
    let kind = if source.starts_with(['.', '/', '~']) {
        bind(reader, source, place)
    } else {
        Some(Kind::Volume(Some(source.to_owned())))
    };
    mount(
        reader,
        kind,
        path,
        options.split(',').any(|option| option == "ro"),
        place,
    )
}

fn long(reader: &mut Reader, item: &Node) -> Option<Mount> {
    reader.check_keys(item, &keys::MOUNT);
    if let Some(options) = item.get("volume") {
        reader.check_keys(options, &keys::MOUNT_VOLUME);
    }
    let is_read_only = reader.flag_at(item, "read_only").unwrap_or(false);
    let path = reader
        .required(item, "target")
        .and_then(|path| reader.text(path));
    let name = reader
        .required(item, "type")
        .and_then(|name| reader.placed(name))?;
    let kind = match name.value.as_str() {
        "volume" => Some(Kind::Volume(
            reader.text_at(item, "source").map(|name| name.value),
        )),
        "tmpfs" => Some(Kind::Tmpfs),
        "bind" => {
            let source = reader
                .required(item, "source")
                .and_then(|source| reader.placed(source))?;
            bind(reader, &source.value, source.place)
        }
        other => {
            let message = format!("a mount of the type {} is not supported", code(other));
            reader.refuse(
                name.place,
                message,
                "the types are `volume`, `bind` and `tmpfs`",
            )
        }
    };
    mount(reader, kind, &path?, is_read_only, item.place)
}

fn mount(
    reader: &mut Reader,
    kind: Option<Kind>,
    path: &str,
    is_read_only: bool,
    place: Place,
) -> Option<Mount> {
    Some(Mount {
        path: reader.sandbox_path(path, place)?,
        kind: kind?,
        is_read_only,
        place,
    })
}

fn bind(reader: &mut Reader, source: &str, place: Place) -> Option<Kind> {
    // Such a mount means the host's live state, which a snapshot should not take in unasked.
    let is_hosts = source.starts_with('~')
        || source.starts_with('/') && !reader.paths.is_within_roots(Path::new(source));
    if is_hosts {
        let message = format!(
            "a mount of the host's {} is not supported",
            display_path(Path::new(source))
        );
        let help = "a sandbox sees nothing of the host. To have a copy in the snapshot, write a relative path";
        return reader.refuse(place, message, help);
    }
    let source = reader.require(&reader.paths.folder.join(source), place, Expect::Either)?;
    Some(if source.is_dir() {
        Kind::Folder(source)
    } else {
        Kind::File(Content::Path(source))
    })
}
