//! A template's `from`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::Loader;
use super::paths::Expect;
use crate::limits;
use crate::names::quote;
use crate::spec::Source;
use crate::syntax::{Statement, Value};

impl Loader {
    /// The first `from` of a template or a service whose `where=` holds.
    pub(super) fn chosen_from<'a>(&mut self, node: &'a Statement) -> Option<&'a Statement> {
        for from in node.children_named("from") {
            if self.values.is_wanted(from)? {
                return Some(from);
            }
        }
        node.children_named("from").next()?;
        self.values.context.refuse_with(
            node.head,
            format!(
                "no `from` of this {} has a `where=` that holds",
                node.keyword()
            ),
            "end with a `from` that has no `where=`",
        )
    }

    pub(super) fn source(&mut self, from: &Statement) -> Option<Source> {
        let mut kinds = ["image", "dockerfile", "debian", "template"].into_iter();
        let (kind, value) = kinds.find_map(|kind| Some((kind, from.property(kind)?)))?;
        for word in from
            .properties
            .iter()
            .map(|property| &property.key)
            .chain(from.children.iter().map(|it| &it.name))
        {
            let owner = match word.text.as_str() {
                "context" | "target" | "arg" | "secret" => "dockerfile",
                "packages" => "debian",
                _ => kind,
            };
            if owner != kind {
                self.values.context.refuse::<()>(
                    word.span,
                    format!("`{}` is only for `from {owner}=`", word.text),
                );
            }
        }
        match kind {
            "image" => self.image(value),
            "dockerfile" => self.dockerfile(from, value),
            "debian" => self.debian(from, value),
            _ => self.values.reference(value).map(Source::Template),
        }
    }

    pub(super) fn image(&mut self, value: &Value) -> Option<Source> {
        let text = self.values.text(value)?;
        let local = text
            .split_once(':')
            .filter(|(scheme, _)| ["oci", "oci-archive", "docker-archive"].contains(scheme));
        let Some((scheme, path)) = local else {
            return self.registry_image(value, &text);
        };
        self.values.path_text(value)?;
        if scheme != "oci" {
            let file = self
                .values
                .require(self.values.resolve(path), value.span, Expect::File)?;
            return Some(if scheme == "oci-archive" {
                Source::OciArchive { file }
            } else {
                Source::DockerArchive { file }
            });
        }
        let (directory, tag) = match path.split_once(':') {
            Some((directory, tag)) if !self.values.resolve(path).is_dir() => {
                (directory, Some(tag.to_owned()))
            }
            _ => (path, None),
        };
        Some(Source::OciLayout {
            directory: self.values.require(
                self.values.resolve(directory),
                value.span,
                Expect::Folder,
            )?,
            tag,
        })
    }

    fn registry_image(&mut self, value: &Value, text: &str) -> Option<Source> {
        let reference = text.strip_prefix("docker://").unwrap_or(text);
        let Err(why) = crate::image_reference::check(reference) else {
            return Some(Source::Image {
                reference: reference.to_owned(),
            });
        };
        let help = "write one like \"python:3.12-slim\" or \"registry.example.com/team/app:v1\". An image on disk is \
                    \"oci:DIR\", \"oci-archive:FILE\" or \"docker-archive:FILE\"";
        self.values.context.refuse_with(
            value.span,
            format!("{} is not an image reference: {why}", quote(text)),
            help,
        )
    }

    fn dockerfile(&mut self, from: &Statement, value: &Value) -> Option<Source> {
        let dockerfile = self.values.existing_path(value, Expect::File);
        let context = match from.property("context") {
            Some(context) => self.values.existing_path(context, Expect::Folder),
            None => {
                let folder = dockerfile.as_deref().and_then(Path::parent);
                folder.and_then(|folder| {
                    self.values
                        .require(folder.to_owned(), value.span, Expect::Folder)
                })
            }
        };
        let mut args = BTreeMap::new();
        for arg in from.children_named("arg") {
            self.values.context.count_statement(arg)?;
            args.extend(self.values.pairs(arg));
        }
        let mut secrets = Vec::new();
        for secret in from.children_named("secret") {
            self.values.context.count_statement(secret)?;
            self.secrets(secret, &mut secrets);
        }
        let target = from
            .property("target")
            .and_then(|target| self.values.word(target, "the name of a stage", "_-."));
        Some(Source::Dockerfile {
            dockerfile: dockerfile?,
            context: context?,
            args,
            target,
            secrets,
        })
    }

    fn debian(&mut self, from: &Statement, value: &Value) -> Option<Source> {
        let mut packages = BTreeSet::new();
        for list in from.children_named("packages") {
            self.values.context.count_statement(list)?;
            let what = "the name of a package: put each in quotes of its own, in lower case and without a version";
            for value in &list.arguments {
                for package in self.values.texts(value).unwrap_or_default() {
                    match debian_name(&package, what, "+-.") {
                        Ok(package) => packages.extend([package]),
                        Err(message) => _ = self.values.context.refuse::<()>(value.span, message),
                    }
                }
            }
        }
        let suite = self.values.parsed(value, |text| {
            debian_name(text, "a Debian release, such as \"bookworm\"", "-")
        })?;
        Some(Source::Debian {
            suite,
            packages: packages.into_iter().collect(),
        })
    }
}

/// To apt, a closing `-` means "remove".
fn debian_name(text: &str, what: &str, punctuation: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = (2..=limits::NAME_LENGTH).contains(&text.len())
        && text.starts_with(is_plain)
        && !text.ends_with('-')
        && text.chars().all(|c| is_plain(c) || punctuation.contains(c));
    if is_name {
        Ok(text.to_owned())
    } else {
        Err(format!("{} is not {what}", quote(text)))
    }
}
