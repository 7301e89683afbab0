//! Values of each type, expanded and checked.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::rc::Rc;

use aenv_model::Place;

use super::Watched;
use super::context::Context;
use super::placeholders::{Binding, Text};
use crate::dataset::NoField;
use crate::expression::Expression;
use crate::names::{check_name, quote, suggest_or_list};
use crate::spec::Reference;
use crate::syntax::{Span, Statement, Value};
use crate::units::{check_points, parse_duration, parse_whole};
use crate::{Phrase, limits};

/// Set in each sandbox as it starts, and so unknown when a node's values and paths are fixed.
const SANDBOX_VARIABLES: [&str; 6] = [
    "AENV_SANDBOX_ID",
    "AENV_FORK_INDEX",
    "AENV_FORK_COUNT",
    "AENV_FORK_SEED",
    "E2B_SANDBOX_ID",
    "E2B_TEMPLATE_ID",
];

/// Reads values with the variables that are in scope. Methods that give an `Option` have reported why they gave `None`.
#[derive(Default)]
pub(super) struct Values {
    pub context: Context,
    /// With where each was declared. One without a value has been reported.
    pub vars: BTreeMap<String, (Place, Option<Rc<Text>>)>,
    /// The items of the enclosing `each` statements, innermost last.
    pub bindings: Vec<(String, Binding)>,
    /// Whether each path that was seen to exist is a folder.
    pub is_folder: HashMap<PathBuf, bool>,
    pub watched: Watched,
    /// Those with filters, by their text.
    pub placeholders: HashMap<String, Rc<Expression>>,
    /// Each `where=`, by its file and its place there.
    pub conditions: HashMap<(u32, Span), Result<Rc<Expression>, NoField>>,
}

impl Values {
    /// Any text but for a NUL, which no path, command or variable can hold.
    pub(super) fn text(&mut self, value: &Value) -> Option<String> {
        Some(self.checked_text(value)?.text)
    }

    fn checked_text(&mut self, value: &Value) -> Option<Text> {
        let text = self.expand(value)?;
        self.without_nul(value, text)
    }

    pub(super) fn without_nul(&mut self, value: &Value, text: Text) -> Option<Text> {
        if text.text.contains('\0') {
            return self.context.refuse(
                value.span,
                format!("{} holds a NUL character", quote(&text.text)),
            );
        }
        Some(text)
    }

    /// Only a `$` that the file itself has there names a variable.
    pub(super) fn phrase(&mut self, value: &Value, text: &Text) -> Option<Phrase> {
        let (phrase, understood) = Phrase::parse_around(&text.text, &text.filled);
        if !understood {
            let help = "write `$NAME`, `${NAME}`, `${NAME:-default}` or `${NAME:+other}`. A `\\` before a `$` keeps it";
            return self.context.refuse_with(
                value.span,
                format!("cannot expand the `${{` in {}", quote(&value.text)),
                help,
            );
        }
        if let Some(name) = phrase
            .variables()
            .into_iter()
            .find(|name| SANDBOX_VARIABLES.contains(name))
        {
            let message = format!(
                "`${name}` differs from sandbox to sandbox, and this value is the same in all"
            );
            return self
                .context
                .refuse_with(value.span, message, "read it in a command instead");
        }
        Some(phrase)
    }

    /// A number, a size or a duration.
    pub(super) fn quantity<T>(
        &mut self,
        value: &Value,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let Text {
            text,
            has_doubtful_points,
            ..
        } = self.checked_text(value)?;
        let checked = if has_doubtful_points {
            check_points(&text)
        } else {
            Ok(())
        };
        match checked.and_then(|()| parse(&text)) {
            Ok(parsed) => Some(parsed),
            Err(message) => self.context.refuse(value.span, message),
        }
    }

    pub(super) fn parsed<T>(
        &mut self,
        value: &Value,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        match parse(&self.text(value)?) {
            Ok(parsed) => Some(parsed),
            Err(message) => self.context.refuse(value.span, message),
        }
    }

    /// Text that another program will take as one word, so it may not look like an option.
    pub(super) fn word(&mut self, value: &Value, what: &str, punctuation: &str) -> Option<String> {
        self.parsed(value, |text| check_word(text, what, punctuation))
    }

    pub(super) fn name(&mut self, value: &Value) -> Option<String> {
        self.parsed(value, |name| check_name(name).map(|()| name.to_owned()))
    }

    /// A name, perhaps with one of the tags that the E2B API gives templates.
    pub(super) fn reference(&mut self, value: &Value) -> Option<Reference> {
        let name = self.parsed(value, |name| {
            name.splitn(2, ':')
                .try_for_each(check_name)
                .map(|()| name.to_owned())
        })?;
        Some(Reference {
            name,
            place: self.context.place(value.span),
        })
    }

    /// Whether `name:tag` is an image is left to the server, which knows the names.
    pub(super) fn name_or_image(&mut self, value: &Value) -> Option<Reference> {
        let name = self.parsed(value, |text| {
            let Err(why) = text.splitn(2, ':').try_for_each(check_name) else {
                return Ok(text.to_owned());
            };
            crate::image_instead_of_name(text, &aenv_model::Project::built_in(), |_| false)?
                .ok_or(why)
        })?;
        Some(Reference {
            name,
            place: self.context.place(value.span),
        })
    }

    pub(super) fn number<T>(&mut self, value: &Value, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<u64> + PartialOrd + std::fmt::Display,
    {
        self.quantity(value, |text| {
            let number = parse_whole(text)?.and_then(|number| T::try_from(number).ok());
            number
                .filter(|number| range.contains(number))
                .ok_or_else(|| {
                    format!(
                        "expected a whole number from {} to {}, not {}",
                        range.start(),
                        range.end(),
                        quote(text)
                    )
                })
        })
    }

    pub(super) fn number_at<T>(
        &mut self,
        statement: &Statement,
        key: &str,
        range: RangeInclusive<T>,
    ) -> Option<T>
    where
        T: TryFrom<u64> + PartialOrd + std::fmt::Display,
    {
        self.number(statement.property(key)?, range)
    }

    pub(super) fn duration_at(&mut self, statement: &Statement, key: &str) -> Option<u64> {
        self.quantity(statement.property(key)?, parse_duration)
    }

    pub(super) fn flag_at(&mut self, statement: &Statement, key: &str) -> bool {
        let flag = statement.property(key).and_then(|value| self.flag(value));
        flag.unwrap_or(false)
    }

    pub(super) fn flag(&mut self, value: &Value) -> Option<bool> {
        self.parsed(value, |text| {
            text.to_lowercase()
                .parse()
                .map_err(|_| format!("expected `#true` or `#false`, not {}", quote(text)))
        })
    }

    pub(super) fn choice<T: Copy>(
        &mut self,
        value: &Value,
        what: &str,
        choices: &[(&str, T)],
    ) -> Option<T> {
        let text = self.text(value)?;
        if let Some((_, choice)) = choices.iter().find(|(name, _)| *name == text) {
            return Some(*choice);
        }
        let help = suggest_or_list(
            &text,
            choices.iter().map(|(name, _)| *name),
            "the choices are",
        );
        self.context.refuse_with(
            value.span,
            format!("`{what}` cannot be {}", quote(&text)),
            help,
        )
    }

    pub(super) fn user(&mut self, value: &Value) -> Option<String> {
        self.word(value, "a user's name or number", "_-.:@")
    }

    /// Shell text is taken as written, so that no dataset can add to it.
    pub(super) fn shell_text(&mut self, value: &Value) -> Option<String> {
        self.check_command(value, &value.text)?;
        self.refuse_placeholders(value);
        Some(value.text.clone())
    }

    /// A statement's command, or the field that its `script=` names.
    pub(super) fn command_text(&mut self, statement: &Statement) -> Option<String> {
        let Some(value) = statement.property("script") else {
            return self.shell_text(statement.arguments.first()?);
        };
        let script = self.script_text(value)?;
        self.check_command(value, &script).map(|()| script)
    }

    fn check_command(&mut self, value: &Value, command: &str) -> Option<()> {
        self.context.spend(value.span, command.len())?;
        if command.trim().is_empty() {
            return self.context.refuse(value.span, "this command is empty");
        }
        if command.contains('\0') {
            return self
                .context
                .refuse(value.span, "a command cannot hold a NUL character");
        }
        if command.len() > limits::ARGUMENT_BYTES {
            let help = "put it in a script with `write` or `copy`, and run that";
            return self.context.refuse_with(
                value.span,
                "this command is longer than the limit of 128 KiB",
                help,
            );
        }
        Some(())
    }

    /// The properties of `arg` or `label`.
    pub(super) fn pairs(&mut self, statement: &Statement) -> BTreeMap<String, String> {
        self.pairs_of(statement, |_, _, text| Some(text.text))
    }

    /// The properties of `env`.
    pub(super) fn variables(&mut self, statement: &Statement) -> BTreeMap<String, Phrase> {
        self.pairs_of(statement, |values, value, text| values.phrase(value, &text))
    }

    fn pairs_of<T>(
        &mut self,
        statement: &Statement,
        read: impl Fn(&mut Self, &Value, Text) -> Option<T>,
    ) -> BTreeMap<String, T> {
        let mut entries = Vec::new();
        for map in &statement.arguments {
            let found = self.entries(map).unwrap_or_default().into_iter();
            entries.extend(found.map(|(key, text)| (key, map, text)));
        }
        for property in &statement.properties {
            let key = self.parsed(&property.key, check_key);
            if let (Some(key), Some(text)) = (key, self.checked_text(&property.value)) {
                entries.push((key, &property.value, text));
            }
        }
        let mut pairs = BTreeMap::new();
        for (key, written, value) in entries {
            if key.len() + 1 + value.text.len() > limits::ARGUMENT_BYTES {
                let message = format!("the value of `{key}` is longer than the limit of 128 KiB");
                self.context.refuse_with::<()>(
                    written.span,
                    message,
                    "put it in a file with `write`",
                );
            }
            pairs.extend(read(self, written, value).map(|value| (key, value)));
        }
        pairs
    }
}

fn check_word(text: &str, what: &str, punctuation: &str) -> Result<String, String> {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    if is_word {
        Ok(text.to_owned())
    } else {
        Err(format!("{} is not {what}", quote(text)))
    }
}

pub(super) fn check_key(key: &str) -> Result<String, String> {
    check_word(key, "a valid key: use letters, digits and `_`", "_-./:")
}
