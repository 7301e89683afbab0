//! Values of each type, expanded and checked.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Loader;
use crate::limits;
use crate::names::{check_name, quote, suggest_or_list};
use crate::spec::Reference;
use crate::syntax::{Statement, Value};
use crate::units::{parse_duration, parse_whole};

impl Loader {
    /// Any text but for a NUL, which no path, command or variable can hold.
    pub(super) fn text(&mut self, value: &Value) -> Option<String> {
        let text = self.expand(value)?.text;
        if text.contains('\0') {
            return self.refuse(value.span, format!("{} holds a NUL character", quote(&text)));
        }
        Some(text)
    }

    pub(super) fn parsed<T>(&mut self, value: &Value, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        match parse(&self.text(value)?) {
            Ok(parsed) => Some(parsed),
            Err(message) => self.refuse(value.span, message),
        }
    }

    /// Text that another program will take as one word, so it may not look like an option.
    pub(super) fn word(&mut self, value: &Value, what: &str, punctuation: &str) -> Option<String> {
        self.parsed(value, |text| {
            let is_word = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
            if is_word { Ok(text.to_owned()) } else { Err(format!("{} is not {what}", quote(text))) }
        })
    }

    pub(super) fn name(&mut self, value: &Value) -> Option<String> {
        self.parsed(value, |name| check_name(name).map(|()| name.to_owned()))
    }

    /// A name, perhaps with one of the tags that the E2B API gives templates.
    pub(super) fn reference(&mut self, value: &Value) -> Option<Reference> {
        let name = self.parsed(value, |name| name.splitn(2, ':').try_for_each(check_name).map(|()| name.to_owned()))?;
        Some(Reference { name, place: self.place(value.span) })
    }

    pub(super) fn number<T>(&mut self, value: &Value, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<u64> + PartialOrd + std::fmt::Display,
    {
        self.parsed(value, |text| {
            let number = parse_whole(text).and_then(|number| T::try_from(number).ok());
            number.filter(|number| range.contains(number)).ok_or_else(|| {
                format!("expected a whole number from {} to {}, not {}", range.start(), range.end(), quote(text))
            })
        })
    }

    pub(super) fn number_at<T>(&mut self, statement: &Statement, key: &str, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<u64> + PartialOrd + std::fmt::Display,
    {
        self.number(statement.property(key)?, range)
    }

    pub(super) fn duration_at(&mut self, statement: &Statement, key: &str) -> Option<u64> {
        self.parsed(statement.property(key)?, parse_duration)
    }

    pub(super) fn flag_at(&mut self, statement: &Statement, key: &str) -> bool {
        let flag = statement.property(key).and_then(|value| {
            self.parsed(value, |text| {
                text.to_lowercase().parse().map_err(|_| format!("expected `#true` or `#false`, not {}", quote(text)))
            })
        });
        flag.unwrap_or(false)
    }

    pub(super) fn choice<T: Copy>(&mut self, value: &Value, what: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text(value)?;
        if let Some((_, choice)) = choices.iter().find(|(name, _)| *name == text) {
            return Some(*choice);
        }
        let help = suggest_or_list(&text, choices.iter().map(|(name, _)| *name), "the choices are");
        self.refuse_with(value.span, format!("`{what}` cannot be {}", quote(&text)), help)
    }

    pub(super) fn user(&mut self, value: &Value) -> Option<String> {
        self.word(value, "a user's name or number", "_-.:@")
    }

    /// Shell text is taken as written, so that no dataset can add to it.
    pub(super) fn shell_text(&mut self, value: &Value) -> Option<String> {
        self.spend(value.span, value.text.len())?;
        if value.text.trim().is_empty() {
            return self.refuse(value.span, "this command is empty");
        }
        if value.text.contains('\0') {
            return self.refuse(value.span, "a command cannot hold a NUL character");
        }
        if value.text.len() > limits::ARGUMENT_BYTES {
            let help = "put it in a script with `write` or `copy`, and run that";
            return self.refuse_with(value.span, "this command is longer than the limit of 128 KiB", help);
        }
        self.warn_of_placeholders(value);
        Some(value.text.clone())
    }

    /// The properties of `env`, `arg` or `label`.
    pub(super) fn pairs(&mut self, statement: &Statement) -> BTreeMap<String, String> {
        let mut pairs = BTreeMap::new();
        for property in &statement.properties {
            let key = self.word(&property.key, "a valid key: use letters, digits and `_`", "_-./:");
            let (Some(key), Some(value)) = (key, self.text(&property.value)) else { continue };
            if key.len() + 1 + value.len() > limits::ARGUMENT_BYTES {
                let message = format!("the value of `{key}` is longer than the limit of 128 KiB");
                self.refuse_with::<()>(property.value.span, message, "put it in a file with `write`");
            }
            pairs.insert(key, value);
        }
        pairs
    }
}
