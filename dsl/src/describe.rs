//! A [`Spec`] in words.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::path::PathBuf;

use aenv_model::Place;

use crate::names::quote;
use crate::spec::{Action, Kind, Row, Spec};

impl Spec {
    /// Such as `envs.aenv.kdl:12, for line 3 of tasks.jsonl`. Files are named from the folder of [`Spec::file`].
    pub fn describe(&self, place: Place) -> String {
        let position = format!("{}:{}", file_name(&self.files, place.file), place.line);
        match place.row {
            Some(row) => format!(
                "{position}, for {}",
                describe_row(&self.files, &self.rows, row)
            ),
            None => position,
        }
    }

    /// The names of the caller's variables that steps and upstreams ask for.
    pub fn secrets(&self) -> BTreeSet<&str> {
        let steps = self.nodes.iter().flat_map(|node| node.all_steps());
        let lists = steps.filter_map(|step| match &step.action {
            Action::Run { secrets, .. } => Some(secrets),
            _ => None,
        });
        let sources = self.nodes.iter().flat_map(|node| node.sources());
        let of_dockerfiles = sources.filter_map(|(source, _)| match source {
            crate::Source::Dockerfile { secrets, .. } => Some(secrets),
            _ => None,
        });
        let settings = self.nodes.iter().filter_map(|node| node.settings());
        let of_upstreams = settings
            .flat_map(|it| &it.upstreams)
            .flat_map(|it| it.secrets());
        lists
            .chain(of_dockerfiles)
            .flatten()
            .chain(of_upstreams)
            .map(String::as_str)
            .collect()
    }

    /// The names that nodes use but this file does not declare, built-in templates aside.
    pub fn undeclared(&self) -> BTreeSet<&str> {
        let declared: HashSet<(bool, &str)> = self
            .nodes
            .iter()
            .map(|node| (node.kind() == Kind::Volume, node.name.as_str()))
            .collect();
        let uses = self.nodes.iter().flat_map(|node| {
            let parents = node
                .parents()
                .filter(|parent| !crate::BUILT_IN_TEMPLATES.contains(&parent.name.as_str()));
            let volumes = node
                .mounts()
                .iter()
                .map(|mount| (true, mount.volume.name.as_str()));
            volumes.chain(parents.map(|parent| (false, parent.name.as_str())))
        });
        uses.filter(|used| !declared.contains(used))
            .map(|(_, name)| name)
            .collect()
    }
}

pub(crate) fn file_name(files: &[PathBuf], index: u32) -> String {
    let Some(path) = files.get(index as usize) else {
        return "an unknown file".to_owned();
    };
    let short = files[0]
        .parent()
        .and_then(|folder| path.strip_prefix(folder).ok());
    let short = short.filter(|short| !short.as_os_str().is_empty());
    short
        .unwrap_or(path)
        .to_string_lossy()
        .replace(char::is_control, "�")
}

/// The item, and those of every enclosing `each`.
pub(crate) fn describe_row(files: &[PathBuf], rows: &[Row], index: u32) -> String {
    let mut parts = Vec::new();
    let mut next = Some(index);
    while let Some(index) = next
        && let Some(row) = rows.get(index as usize)
    {
        let file = file_name(files, row.file);
        parts.push(match &row.name {
            Some(name) => format!("{} in {file}", quote(name)),
            None if row.number > 0 => format!("item {} of {file}", row.number),
            None => format!("line {} of {file}", row.line),
        });
        next = row.parent.filter(|parent| *parent < index);
    }
    parts.join(", within ")
}

/// One short line, in the spelling of the language. The values of `env` and the text of `write` are left out.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run { command, .. } => write!(f, "run {}", quote(command)),
            Self::Copy {
                source,
                destination,
                ..
            } => {
                let source = source
                    .file_name()
                    .unwrap_or(source.as_os_str())
                    .to_string_lossy();
                write!(
                    f,
                    "copy {} {}",
                    quote(&source),
                    quote(&destination.to_string())
                )
            }
            Self::Write { path, .. } => write!(f, "write {}", quote(&path.to_string())),
            Self::Take(paths) => {
                f.write_str("take")?;
                paths
                    .iter()
                    .try_for_each(|path| write!(f, " {}", quote(&path.to_string())))
            }
            Self::Env(variables) => {
                write!(
                    f,
                    "env {}",
                    variables
                        .keys()
                        .map(String::as_str)
                        .collect::<Vec<_>>()
                        .join(" ")
                )
            }
            Self::Workdir(path) => write!(f, "workdir {}", quote(&path.to_string())),
            Self::User(user) => write!(f, "user {}", quote(user)),
        }
    }
}
