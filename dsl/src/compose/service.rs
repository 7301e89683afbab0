//! One service, as far as it can be read without the others.

use std::path::Path;

use aenv_model::Place;

use super::keys;
use super::mounts::{self, FileUse, Mount};
use super::networks::Attachments;
use super::paths::Expect;
use super::process::{self, Dependency};
use super::reader::{Placed, Reader};
use super::variables::Variables;
use super::yaml::{Entry, Node};
use crate::names::quote;
use crate::spec::{Action, Machine, Ready, Reference, Source, Start, Step};
use crate::{Phrase, image_reference};

pub(super) const MAIN: &str = "main";

pub(super) struct Draft {
    pub name: String,
    pub place: Place,
    /// Inspect's `x-default`: it is the sandbox that callers see.
    pub is_default: bool,
    /// With `build`, the name of what is built.
    pub image: Option<Placed<String>>,
    pub built: Option<Placed<Source>>,
    pub machine: Machine,
    pub steps: Vec<Step>,
    pub start: Start,
    pub health: Option<Ready>,
    pub is_health_disabled: bool,
    pub dependencies: Vec<Dependency>,
    pub attachments: Attachments,
    pub mounts: Vec<Mount>,
    pub configs: Vec<FileUse>,
    pub secrets: Vec<FileUse>,
}

impl Draft {
    pub fn read(reader: &mut Reader, entry: &Entry) -> Self {
        let Entry { key, place, node } = entry;
        reader.check_keys(node, &keys::SERVICE);
        reader.allow_only(
            node,
            "runtime",
            &["runc"],
            "remove it: the server chooses what runs a sandbox",
        );
        reader.allow_only(
            node,
            "platform",
            PLATFORMS,
            "remove it, or use an image for this processor: no other is emulated",
        );
        let has_source = !node.get("image").is_none_or(Node::is_off) || node.get("build").is_some();
        let given = reader
            .main
            .clone()
            .filter(|_| &**key == MAIN && !has_source);
        if !has_source && given.is_none() {
            let message = format!("the service {} has neither `image` nor `build`", quote(key));
            let help = match &**key {
                MAIN => "add one, or give the group `main=` with a template's name",
                _ => "",
            };
            reader.error(*place, message, help);
        }
        let attachments = Attachments::read(reader, node);
        let mut steps = settings(reader, node);
        steps.extend(super::networks::extra_hosts(reader, node));
        let is_health_disabled = process::is_health_disabled(reader, node);
        Self {
            name: key.to_string(),
            place: *place,
            is_default: reader.flag_at(node, "x-default").unwrap_or(false),
            image: match given {
                Some(Reference { name, place }) => Some(Placed { value: name, place }),
                None => node
                    .get("image")
                    .and_then(|image| read_image(reader, image)),
            },
            built: node
                .get("build")
                .and_then(|build| read_build(reader, build)),
            machine: super::machine::read(reader, node),
            steps,
            start: process::start(reader, node, *place),
            health: node
                .get("healthcheck")
                .filter(|_| !is_health_disabled)
                .map(|check| process::health(reader, check)),
            is_health_disabled,
            dependencies: process::dependencies(reader, node, &attachments.links),
            attachments,
            mounts: mounts::read(reader, node),
            configs: FileUse::read(reader, node.get("configs"), ""),
            secrets: FileUse::read(reader, node.get("secrets"), "/run/secrets"),
        }
    }
}

const PLATFORMS: &[&str] = if cfg!(target_arch = "aarch64") {
    &["linux", "linux/arm64", "linux/arm64/v8", "linux/aarch64"]
} else {
    &["linux", "linux/amd64", "linux/amd64/v1", "linux/x86_64"]
};

fn read_image(reader: &mut Reader, node: &Node) -> Option<Placed<String>> {
    let image = reader.placed(node)?;
    if let Err(why) = image_reference::check(&image.value) {
        let message = format!("{} is not an image reference: {why}", quote(&image.value));
        return reader.refuse(image.place, message, "write one like python:3.12-slim");
    }
    Some(image)
}

fn read_build(reader: &mut Reader, build: &Node) -> Option<Placed<Source>> {
    let mut named = Some(build);
    if build.is_map() {
        reader.check_keys(build, &keys::BUILD);
        named = build.get("context");
    }
    let args = reader.pairs(build.get("args"));
    let target = reader.parsed_at(build, "target", "the name of a stage", |name| {
        word(name, "_-.")
    });
    let context = match named {
        Some(named) => reader.placed(named)?,
        None => Placed {
            value: ".".to_owned(),
            place: build.place,
        },
    };
    if context.value.contains("://") || context.value.starts_with("git@") {
        return reader.refuse(
            context.place,
            "a remote `context` is not supported",
            "fetch it, and name its folder",
        );
    }
    let place = context.place;
    let context = reader.require(
        &reader.paths.folder.join(context.value),
        place,
        Expect::Folder,
    )?;
    if build
        .get("dockerfile_inline")
        .is_some_and(|text| !text.is_off())
    {
        return None;
    }
    let dockerfile = match reader.text_at(build, "dockerfile") {
        Some(name) => reader.require(&context.join(name.value), name.place, Expect::File)?,
        None => reader.require(&context.join("Dockerfile"), place, Expect::File)?,
    };
    let value = Source::Dockerfile {
        secrets: Vec::new(),
        dockerfile,
        context,
        args,
        target,
    };
    Some(Placed { value, place })
}

/// Another program takes it as one word, so it may not look like an option.
fn word(text: &str, punctuation: &str) -> Option<String> {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    is_word.then(|| text.to_owned())
}

/// The steps that set the service's user, folder and variables.
fn settings(reader: &mut Reader, service: &Node) -> Vec<Step> {
    let user = reader.parsed_at(service, "user", "a user's name or number", |name| {
        word(name, "_-.:@")
    });
    let folder = reader.parsed_at(service, "working_dir", "an absolute path", |path| {
        Path::new(path)
            .is_absolute()
            .then(|| Phrase::Plain(path.to_owned()))
    });
    let mut variables = env_files(reader, service.get("env_file"));
    variables.extend(reader.pairs(service.get("environment")));
    let variables = variables
        .into_iter()
        .map(|(name, value)| (name, Phrase::Plain(value)));
    let variables = (variables.len() > 0).then(|| Action::Env(variables.collect()));
    let actions = [
        ("user", user.map(Action::User)),
        ("working_dir", folder.map(Action::Workdir)),
        ("environment", variables),
    ];
    let steps = actions.into_iter().filter_map(|(key, action)| {
        let place = service.get(key).unwrap_or(service).place;
        Some(Step {
            action: action?,
            place,
        })
    });
    steps.collect()
}

fn env_files(reader: &mut Reader, files: Option<&Node>) -> Variables {
    let mut variables = Variables::new();
    for file in files.map_or(&[][..], Node::one_or_more) {
        let more = env_file(reader, file, &variables);
        variables.extend(more.unwrap_or_default());
    }
    variables
}

fn env_file(reader: &mut Reader, file: &Node, earlier: &Variables) -> Option<Variables> {
    let mut named = file;
    if file.is_map() {
        reader.check_keys(file, &keys::ENV_FILE);
        named = reader.required(file, "path")?;
    }
    let is_required = reader.flag_at(file, "required").unwrap_or(true);
    let Placed { value, place } = reader.placed(named)?;
    reader.env_file(
        &reader.paths.folder.join(value),
        place,
        is_required,
        earlier,
    )
}
