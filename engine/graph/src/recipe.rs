//! One node, as the server keeps it: every path of the caller's has become a blob.
//!
//! Recipes are stored and hashed as JSON. A new field must be left out while it has its default, or every key changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_dsl::{
    Action, After, Body, Build, Collect, Command, Kind, Machine, Node, Phrase, Pick, Program,
    Ready, Settings, Source, Start,
};
use aenv_model::{NetworkRules, Place, Service};
use serde::{Deserialize, Serialize};

use crate::content::Content;
use crate::{Digest, Error, Result};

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

    pub fn from_node(node: Node, contents: &BTreeMap<String, Digest>) -> Result<Self> {
        let contents = Contents(contents);
        let kind = node.kind();
        let mut recipe = Self::new(node.name, kind, node.place);
        let (from, pick, build) = match node.body {
            Body::Volume => return Ok(recipe),
            Body::Template(template) => {
                let place = template.source_place;
                recipe.origin = contents
                    .origin(template.source)
                    .map_err(|error| error.at(place))?;
                recipe.origin_place = place;
                recipe.lazy = template.lazy;
                recipe.machine = template.machine;
                recipe.settings = template.settings;
                (None, None, template.build)
            }
            Body::Group(group) => {
                recipe.lazy = group.lazy;
                recipe.settings = group.settings;
                recipe.build_network = group.build_network;
                for service in group.services {
                    let service = contents.service(service, &recipe)?;
                    recipe.services.push(Arc::new(service));
                }
                return Ok(recipe);
            }
            Body::Snapshot(snapshot) => {
                recipe.lazy = snapshot.lazy;
                recipe.settings = snapshot.settings;
                (
                    Some(snapshot.from),
                    snapshot.pick.map(|pick| (pick, 1)),
                    snapshot.build,
                )
            }
            Body::Pool(pool) => {
                recipe.pool = Some(Pool {
                    warm: pool.warm,
                    max: pool.max,
                });
                recipe.settings = pool.settings;
                (Some(pool.from), None, Build::default())
            }
            Body::Fork(fork) => {
                let is_job = fork.is_job();
                let aenv_dsl::Fork {
                    from,
                    count,
                    seed,
                    pick,
                    keep,
                    parallel,
                    retries,
                    build,
                    score,
                    grading,
                    collect,
                    settings,
                } = *fork;
                let grading = grading
                    .into_iter()
                    .map(|step| contents.step(step))
                    .collect::<Result<_>>()?;
                recipe.fork = Some(Box::new(Fork {
                    is_job,
                    count,
                    seed,
                    parallel,
                    retries,
                    score,
                    grading,
                    collect,
                }));
                recipe.settings = settings;
                (Some(from), pick.map(|pick| (pick, keep)), build)
            }
        };
        if let Some(from) = from {
            recipe.origin_place = from.place;
            recipe.origin = match pick {
                Some((pick, keep)) => Origin::Picked {
                    job: from.name,
                    pick,
                    keep,
                },
                None => Origin::Parent(from.name),
            };
        }
        recipe.steps = build
            .steps
            .into_iter()
            .map(|step| contents.step(step))
            .collect::<Result<_>>()?;
        recipe.starts = build.starts;
        recipe.ready = build.ready;
        recipe.build_network = build.network;
        recipe.check()?;
        Ok(recipe)
    }

    /// The rules that keep secrets out of records and captured memory, whatever client sent the Spec.
    fn check(&self) -> Result<()> {
        let secret = self
            .steps
            .iter()
            .find(|step| matches!(&step.op, Op::Run { secrets, .. } if !secrets.is_empty()));
        let refusal = match secret {
            Some(_) if self.kind != Kind::Template => {
                "captured memory would keep a secret: use it in a template"
            }
            Some(_) if self.lazy => {
                "a secret is never stored, so what is lazy cannot use one: remove `lazy`"
            }
            _ if self.kind != Kind::Template
                && self
                    .starts
                    .iter()
                    .any(|start| matches!(start.program, Program::Image(_))) =>
            {
                "only a template or a service has an image whose command it can start"
            }
            _ if self.fork.is_some() && !self.is_job() && self.serves() => {
                "a fork without steps starts nothing: move `start` and `ready` to a snapshot, and fork that"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(refusal).at(secret.map_or(self.place, |step| step.place)))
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

struct Contents<'a>(&'a BTreeMap<String, Digest>);

impl Contents<'_> {
    fn blob(&self, content: Content) -> Result<Digest> {
        let absent = || {
            Error::invalid(format!(
                "the request has no content for {}",
                content.path().display()
            ))
        };
        self.0.get(&content.key()).copied().ok_or_else(absent)
    }

    fn service(&self, service: aenv_dsl::Service, group: &Recipe) -> Result<Recipe> {
        let place = service.place;
        let blank = Recipe::new(service.member.name.clone(), Kind::Template, place);
        let folders = service
            .folders
            .into_iter()
            .map(|folder| Ok(Step::new(Op::Folder(folder), place)));
        let mut steps = service.build.steps.into_iter().peekable();
        // The folders need to know whose they are.
        let user = steps.next_if(|step| matches!(step.action, Action::User(_)));
        let user = user.into_iter().map(|step| self.step(step));
        let steps = steps.map(|step| self.step(step));
        let recipe = Recipe {
            origin: self
                .origin(service.source)
                .map_err(|error| error.at(service.source_place))?,
            origin_place: service.source_place,
            lazy: group.lazy,
            machine: service.machine,
            steps: user.chain(folders).chain(steps).collect::<Result<_>>()?,
            starts: service.build.starts,
            ready: service.build.ready,
            build_network: group.build_network.clone(),
            member: service.member,
            after: service.after,
            ..blank
        };
        recipe.check()?;
        Ok(recipe)
    }

    fn origin(&self, source: Source) -> Result<Origin> {
        Ok(Origin::Image(match source {
            Source::Template(parent) => return Ok(Origin::Parent(parent.name)),
            Source::Image { reference } => Image::Registry { reference },
            Source::Debian { suite, packages } => Image::Debian { suite, packages },
            Source::OciLayout { directory, tag } => Image::OciLayout {
                blob: self.blob(Content::Layout(&directory))?,
                tag,
            },
            Source::OciArchive { file } => Image::OciArchive {
                blob: self.blob(Content::File(&file))?,
            },
            Source::DockerArchive { file } => Image::DockerArchive {
                blob: self.blob(Content::File(&file))?,
            },
            Source::Dockerfile {
                dockerfile,
                context,
                args,
                target,
            } => Image::Dockerfile {
                context: self.blob(Content::Context {
                    path: &context,
                    dockerfile: &dockerfile,
                })?,
                dockerfile: self.blob(Content::File(&dockerfile))?,
                args,
                target,
            },
        }))
    }

    fn step(&self, aenv_dsl::Step { action, place }: aenv_dsl::Step) -> Result<Step> {
        let op = match action {
            Action::Run {
                command,
                user,
                timeout_secs,
                secrets,
            } => Op::Run {
                command,
                user,
                timeout_secs,
                secrets,
            },
            Action::Write { path, text } => Op::Write { path, text },
            Action::Env(values) => Op::Env(values),
            Action::Workdir(path) => Op::Workdir(path),
            Action::User(user) => Op::User(user.into()),
            Action::Copy {
                source,
                destination,
                exclude,
            } => {
                let content = Content::Copy {
                    path: &source,
                    exclude: &exclude,
                };
                let blob = self.blob(content).map_err(|error| error.at(place))?;
                let op = Op::Copy {
                    blob,
                    pattern: "*".into(),
                    destination,
                    owner: None,
                    mode: None,
                };
                let source_name = source
                    .file_name()
                    .unwrap_or(source.as_os_str())
                    .to_string_lossy()
                    .into_owned();
                return Ok(Step {
                    source_name,
                    ..Step::new(op, place)
                });
            }
        };
        Ok(Step::new(op, place))
    }
}
