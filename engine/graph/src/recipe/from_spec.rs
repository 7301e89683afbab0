//! A node of a file as a recipe.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_dsl::{Action, Body, Build, Kind, Node, Program, Source};

use super::{Fork, Image, Op, Origin, Pool, Recipe, Step};
use crate::content::Content;
use crate::{Digest, Error, Result};

impl Recipe {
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
                    grade,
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
                    grade,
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
        let builds_with_secret =
            matches!(self.image(), Some(Image::Dockerfile { secrets, .. }) if !secrets.is_empty());
        let refusal = match secret {
            Some(_) if self.kind != Kind::Template => {
                "captured memory would keep a secret: use it in a template"
            }
            _ if self.lazy && (secret.is_some() || builds_with_secret) => {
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
                secrets,
            } => Image::Dockerfile {
                context: self.blob(Content::Context {
                    path: &context,
                    dockerfile: &dockerfile,
                })?,
                dockerfile: self.blob(Content::File(&dockerfile))?,
                args,
                target,
                secrets,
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
            Action::Take(paths) => Op::Take(paths),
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
