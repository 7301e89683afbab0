//! One node, as the server keeps it: every path of the caller's has become a blob.
//!
//! Recipes are stored and hashed as JSON. A new field must be left out while it has its default, or every key changes.

mod from_spec;

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_dsl::{After, Collect, Command, Kind, Machine, Phrase, Pick, Ready, Settings, Start};
use aenv_model::{NetworkRules, Place, Service};
use serde::{Deserialize, Serialize};

use crate::Digest;

const _: () = assert!(aenv_dsl::limits::RUNNING_CHILDREN <= aenv_control::MAX_FORKS);

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub name: String,
    pub kind: Kind,
    pub place: Place,
    pub origin: Origin,
    pub origin_place: Place,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lazy: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub machine: Machine,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    #[serde(
        default,
        rename = "start",
        with = "aenv_dsl::one_or_more_starts",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub starts: Vec<Start>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ready: Vec<Ready>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_network: Option<NetworkRules>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<Pool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<Box<Fork>>,
    /// A group's. Each is a template that has the service's name, no settings, and the group's `build_network`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Arc<Recipe>>,
    /// A service's place in its group.
    #[serde(default, skip_serializing_if = "is_default")]
    pub member: Service,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<After>,
    /// A project's key declared it, and not the administrator's. It is part of no key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_project: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// A volume's or a group's.
    Nothing,
    Image(Image),
    Parent(String),
    /// The best children of a job.
    Picked {
        job: String,
        pick: Pick,
        keep: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Image {
    Registry {
        reference: String,
    },
    OciLayout {
        blob: Digest,
        tag: Option<String>,
    },
    OciArchive {
        blob: Digest,
    },
    DockerArchive {
        blob: Digest,
    },
    Dockerfile {
        dockerfile: Digest,
        context: Digest,
        args: BTreeMap<String, String>,
        target: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        secrets: Vec<String>,
    },
    Debian {
        suite: String,
        packages: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pool {
    pub warm: u32,
    pub max: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fork {
    pub is_job: bool,
    pub count: u32,
    pub seed: Option<u64>,
    pub parallel: Option<u32>,
    pub retries: u32,
    pub score: Option<Command>,
    /// Run after the capture, and before `score`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grading: Vec<Step>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grade: Option<aenv_dsl::Grade>,
    pub collect: Vec<Collect>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub op: Op,
    pub place: Place,
    /// What a copy's source was called. Only for people.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_name: String,
    /// This step and the later ones run even if they are cached.
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Op {
    Run {
        command: String,
        user: Option<String>,
        timeout_secs: Option<u64>,
        secrets: Vec<String>,
    },
    /// `pattern` picks from the blob, which is a tar.
    Copy {
        blob: Digest,
        pattern: String,
        destination: Phrase,
        owner: Option<Phrase>,
        mode: Option<u32>,
    },
    Write {
        path: Phrase,
        text: String,
    },
    Env(BTreeMap<String, Phrase>),
    Workdir(Phrase),
    User(Phrase),
    /// From a child, to the sandbox that grades it.
    Take(Vec<Phrase>),
    /// Adds an account if the image lacks it.
    Account(String),
    /// Forgets the working directory, so that commands start in their user's home.
    Home,
    Folder(aenv_dsl::Folder),
}

impl Image {
    /// What its pin is kept under. An image that was uploaded needs none.
    pub fn pin_name(&self) -> Option<String> {
        match self {
            Self::Registry { reference } => Some(reference.clone()),
            Self::Debian { .. } => Some(format!("debian {}", Digest::of(self))),
            Self::Dockerfile {
                dockerfile, args, ..
            } => Some(format!("dockerfile {}", Digest::of(&(dockerfile, args)))),
            Self::OciLayout { .. } | Self::OciArchive { .. } | Self::DockerArchive { .. } => None,
        }
    }
}

impl Op {
    pub fn needs_sandbox(&self) -> bool {
        !matches!(self, Self::Env(_) | Self::User(_) | Self::Home)
    }
}

impl Step {
    pub fn new(op: Op, place: Place) -> Self {
        Self {
            op,
            place,
            source_name: String::new(),
            force: false,
        }
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.op {
            Op::Run { command, .. } => write!(f, "run {}", brief(command)),
            Op::Copy { destination, .. } => write!(
                f,
                "copy {} {}",
                brief(&self.source_name),
                brief(destination)
            ),
            Op::Write { path, .. } => write!(f, "write {}", brief(path)),
            Op::Env(values) => write!(
                f,
                "env {}",
                values
                    .keys()
                    .map(String::as_str)
                    .collect::<Vec<_>>()
                    .join(" ")
            ),
            Op::Workdir(path) => write!(f, "workdir {}", brief(path)),
            Op::User(user) => write!(f, "user {}", brief(user)),
            Op::Account(user) => write!(f, "add the account {}", brief(user)),
            Op::Take(paths) => {
                f.write_str("take")?;
                paths
                    .iter()
                    .try_for_each(|path| write!(f, " {}", brief(path)))
            }
            Op::Home => f.write_str("workdir at home"),
            Op::Folder(folder) => write!(f, "make the folder {}", brief(&folder.path)),
        }
    }
}

impl std::fmt::Display for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Registry { reference } => write!(f, "image {reference:?}"),
            Self::OciLayout { .. } => f.write_str("an OCI layout"),
            Self::OciArchive { .. } => f.write_str("an OCI archive"),
            Self::DockerArchive { .. } => f.write_str("a Docker archive"),
            Self::Dockerfile { .. } => f.write_str("a Dockerfile"),
            Self::Debian { suite, .. } => write!(f, "Debian {suite}"),
        }
    }
}

/// Text on one short line, in quotes.
pub(crate) fn brief(text: &impl ToString) -> String {
    const LONGEST: usize = 72;
    let line = text
        .to_string()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    match line.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}", format!("{}…", &line[..end])),
        None => format!("{line:?}"),
    }
}

impl Recipe {
    pub fn new(name: String, kind: Kind, place: Place) -> Self {
        Self {
            name,
            kind,
            place,
            origin: Origin::Nothing,
            origin_place: place,
            lazy: false,
            machine: Machine::default(),
            steps: Vec::new(),
            starts: Vec::new(),
            ready: Vec::new(),
            build_network: None,
            settings: Settings::default(),
            pool: None,
            fork: None,
            services: Vec::new(),
            member: Service::default(),
            after: Vec::new(),
            by_project: false,
        }
    }

    pub fn parent(&self) -> Option<&str> {
        match &self.origin {
            Origin::Parent(name) | Origin::Picked { job: name, .. } => Some(name),
            Origin::Nothing | Origin::Image(_) => None,
        }
    }

    /// Itself, and a group's services: each has its own source and steps.
    pub fn with_services(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.services.iter().map(Arc::as_ref))
    }

    pub fn main_index(&self) -> usize {
        aenv_dsl::main_service(self.services.iter().map(|service| service.name.as_str()))
    }

    /// The name whose settings it inherits.
    pub fn settings_parent(&self) -> Option<&str> {
        let main = self.services.get(self.main_index());
        main.map_or(self, Arc::as_ref).parent()
    }

    pub fn is_service(&self) -> bool {
        !self.member.name.is_empty()
    }

    pub fn registry_reference(&self) -> Option<&str> {
        match &self.origin {
            Origin::Image(Image::Registry { reference }) => Some(reference),
            _ => None,
        }
    }

    pub fn image(&self) -> Option<&Image> {
        if let Origin::Image(image) = &self.origin {
            Some(image)
        } else {
            None
        }
    }

    /// It starts a process, or waits for one.
    pub fn serves(&self) -> bool {
        !self.starts.is_empty() || !self.ready.is_empty()
    }

    /// A service is taken to, as it may have inherited a `start`.
    pub fn runs_commands(&self) -> bool {
        self.serves()
            || self.is_service()
            || self
                .steps
                .iter()
                .any(|step| matches!(step.op, Op::Run { .. }))
    }

    /// Whether what it makes can depend on the files of its volumes. A template's steps run without them.
    pub fn reads_volumes(&self) -> bool {
        match self.kind {
            Kind::Template => self.serves(),
            Kind::Group => true,
            Kind::Snapshot => self.runs_commands(),
            Kind::Fork => self.is_job(),
            Kind::Pool | Kind::Volume | Kind::Project => false,
        }
    }

    pub fn is_job(&self) -> bool {
        self.fork.as_ref().is_some_and(|fork| fork.is_job)
    }

    /// What `grade from=` names.
    pub fn grader(&self) -> Option<&aenv_dsl::Reference> {
        self.fork.as_ref()?.grade.as_ref()?.from.as_ref()
    }

    /// An `each` declares it.
    pub fn is_of_dataset(&self) -> bool {
        self.place.row.is_some()
    }

    pub fn is_scored(&self) -> bool {
        self.fork.as_ref().is_some_and(|fork| fork.score.is_some())
    }

    pub fn blobs(&self) -> impl Iterator<Item = Digest> {
        self.with_services().flat_map(Self::own_blobs)
    }

    fn own_blobs(&self) -> impl Iterator<Item = Digest> {
        let source = match &self.origin {
            Origin::Image(Image::Dockerfile {
                dockerfile,
                context,
                ..
            }) => [Some(*dockerfile), Some(*context)],
            Origin::Image(
                Image::OciLayout { blob, .. }
                | Image::OciArchive { blob }
                | Image::DockerArchive { blob },
            ) => [Some(*blob), None],
            _ => [None, None],
        };
        let grading = self.fork.iter().flat_map(|fork| &fork.grading);
        let copied = self.steps.iter().chain(grading).map(|step| match step.op {
            Op::Copy { blob, .. } => Some(blob),
            _ => None,
        });
        source.into_iter().chain(copied).flatten()
    }
}
