//! Values of each type, with their variables expanded, and the reporting of mistakes in them.

use std::rc::Rc;

use aenv_model::Place;

use super::keys::Keys;
use super::paths::Paths;
use super::variables::{self, Variables};
use super::yaml::{Entry, Node, Value};
use crate::diagnostic::Severity;
use crate::limits;
use crate::names::{code, quote, suggest};
use crate::references::Problem;

/// Methods that give an `Option` have reported why they gave `None`.
pub(super) struct Reader {
    /// Those of the file being read.
    pub variables: Rc<Variables>,
    pub paths: Paths,
    pub problems: Vec<Problem>,
    pub bytes_expanded: usize,
    /// The group's `main=`.
    pub main: Option<crate::Reference>,
}

/// A value, and where it was written.
#[derive(Clone)]
pub(super) struct Placed<T> {
    pub value: T,
    pub place: Place,
}

impl Reader {
    pub fn refuse<T>(
        &mut self,
        place: Place,
        message: impl Into<String>,
        help: impl Into<String>,
    ) -> Option<T> {
        self.error(place, message, help);
        None
    }

    pub fn error(&mut self, place: Place, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Error, place, message.into(), help.into());
    }

    pub fn warn(&mut self, place: Place, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Warning, place, message.into(), help.into());
    }

    fn report(&mut self, severity: Severity, place: Place, message: String, help: String) {
        self.problems.push(Problem {
            severity,
            message,
            place,
            related: Vec::new(),
            help: Some(help).filter(|help| !help.is_empty()),
        });
    }

    /// Counts text against the limit for all the files together.
    pub fn spend(&mut self, place: Place, bytes: usize) -> Option<()> {
        if self.is_over_limit() {
            return None;
        }
        self.bytes_expanded += bytes;
        if self.is_over_limit() {
            let message = format!(
                "the file expands to more than the limit of {} MiB",
                limits::COMPOSE_EXPANDED_BYTES >> 20
            );
            return self.refuse(place, message, "put long text in a file, and mount that");
        }
        Some(())
    }

    pub fn is_over_limit(&self) -> bool {
        self.bytes_expanded > limits::COMPOSE_EXPANDED_BYTES
    }

    /// Reports the keys of a map that are neither read nor ignored.
    pub fn check_keys(&mut self, node: &Node, keys: &Keys) {
        for entry in self.map(node) {
            let key = &*entry.key;
            if key.starts_with("x-") || keys.read.contains(&key) || keys.ignored.contains(&key) {
                continue;
            }
            match keys.refused.iter().find(|(names, _)| names.contains(&key)) {
                Some(_) if entry.node.is_off() => {}
                Some((_, help)) => {
                    self.error(
                        entry.place,
                        format!("{} is not supported", code(key)),
                        *help,
                    );
                }
                None => {
                    let help = match suggest(key, keys.read.iter().chain(keys.ignored).copied()) {
                        Some(meant) => format!("did you mean {}?", code(meant)),
                        None => "check its indentation, or remove it. A key of your own begins with `x-`".to_owned(),
                    };
                    self.error(
                        entry.place,
                        format!("{} has no key {}", keys.of, code(key)),
                        help,
                    );
                }
            }
        }
    }

    /// What is absent is empty.
    pub fn map<'a>(&mut self, node: impl Into<Option<&'a Node>>) -> &'a [Entry] {
        match node.into() {
            Some(Node {
                value: Value::Map(entries),
                ..
            }) => entries,
            Some(node) if !node.is_off() => {
                self.error(
                    node.place,
                    "expected a map here",
                    "write `key: value` on each line",
                );
                &[]
            }
            _ => &[],
        }
    }

    /// What is absent is empty.
    pub fn list<'a>(&mut self, node: Option<&'a Node>) -> &'a [Node] {
        match node {
            Some(Node {
                value: Value::List(items),
                ..
            }) => items,
            Some(node) if !node.is_off() => {
                self.error(
                    node.place,
                    "expected a list here",
                    "begin each line with `- `",
                );
                &[]
            }
            _ => &[],
        }
    }

    pub fn text(&mut self, node: &Node) -> Option<String> {
        let Value::Text(written) = &node.value else {
            let help = "write a value, in quotes if it holds `: ` or begins with a bracket";
            return self.refuse(node.place, "expected text here", help);
        };
        self.spend(node.place, written.len())?;
        let text = match variables::expand(written, &[&self.variables]) {
            Ok(text) => text,
            Err(failure) => return self.refuse(node.place, failure.message(), failure.help()),
        };
        self.spend(node.place, text.len().saturating_sub(written.len()))?;
        if text.contains('\0') {
            return self.refuse(node.place, "this holds a NUL character", "remove it");
        }
        Some(text)
    }

    pub fn placed(&mut self, node: &Node) -> Option<Placed<String>> {
        Some(Placed {
            value: self.text(node)?,
            place: node.place,
        })
    }

    /// As to Compose, a value that is empty is absent.
    pub fn text_at(&mut self, map: &Node, key: &str) -> Option<Placed<String>> {
        self.placed(map.get(key)?)
            .filter(|text| !text.value.is_empty())
    }

    pub fn texts(&mut self, list: Option<&Node>) -> Vec<Placed<String>> {
        let items = self.list(list);
        items.iter().filter_map(|item| self.placed(item)).collect()
    }

    pub fn required<'a>(&mut self, map: &'a Node, key: &str) -> Option<&'a Node> {
        map.get(key)
            .or_else(|| self.refuse(map.place, format!("this needs a `{key}`"), ""))
    }

    /// `expected` describes what `parse` takes.
    pub fn parsed_at<T>(
        &mut self,
        map: &Node,
        key: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let Placed { value, place } = self.text_at(map, key)?;
        parse(&value).or_else(|| {
            let message = format!("`{key}` cannot be {}", quote(&value));
            self.refuse(place, message, format!("write {expected}"))
        })
    }

    pub fn flag_at(&mut self, map: &Node, key: &str) -> Option<bool> {
        self.parsed_at(map, key, "`true` or `false`", |text| {
            match text.to_lowercase().as_str() {
                "true" | "yes" | "y" | "on" => Some(true),
                "false" | "no" | "n" | "off" => Some(false),
                _ => None,
            }
        })
    }

    /// Refuses every value of a key but those that change nothing.
    pub fn allow_only(&mut self, map: &Node, key: &str, allowed: &[&str], help: &str) {
        let other = self
            .text_at(map, key)
            .filter(|text| !allowed.contains(&text.value.as_str()));
        if let Some(Placed { value, place }) = other {
            self.error(
                place,
                format!("{} is not supported", code(&format!("{key}: {value}"))),
                help,
            );
        }
    }

    /// `environment` or `args`: a map, or a list of `NAME=value`. A name alone takes the variable of that name.
    pub fn pairs(&mut self, node: Option<&Node>) -> Variables {
        let mut written = Vec::new();
        if node.is_some_and(Node::is_list) {
            for Placed { value: item, place } in self.texts(node) {
                written.push(match item.split_once('=') {
                    Some((name, value)) => (name.to_owned(), Some(value.to_owned()), place),
                    None => (item, None, place),
                });
            }
        } else {
            for Entry { key, place, node } in self.map(node) {
                if node.is_null() {
                    written.push((key.to_string(), None, *place));
                } else if let Some(value) = self.text(node) {
                    written.push((key.to_string(), Some(value), *place));
                }
            }
        }
        let mut pairs = Variables::new();
        for (name, value, place) in written {
            if name.is_empty() || name.contains(['=', '\0']) {
                self.error(
                    place,
                    format!("{} is not the name of a variable", quote(&name)),
                    "write `NAME=value`",
                );
            } else if let Some(value) = value.or_else(|| self.variables.get(&name).cloned()) {
                pairs.insert(name, value);
            } else {
                let message = format!("{} has no value, so it is left out", code(&name));
                let help = "your environment is not read. Give it one with `arg` in the group's block, or in `.env`";
                self.warn(place, message, help);
            }
        }
        pairs
    }
}
