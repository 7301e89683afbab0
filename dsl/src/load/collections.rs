//! A field that is a list or a map, in place of several values.

use super::placeholders::{Text, is_one_placeholder};
use super::values::{Values, check_key};
use crate::dataset::{Datum, NoField};
use crate::expression::Outcome;
use crate::names::code;
use crate::syntax::Value;

/// Bash runs what these hold.
const SHELL_HOOKS: [&str; 6] = ["BASH_ENV", "PROMPT_COMMAND", "PS0", "PS1", "PS2", "PS4"];

impl Values {
    fn opened(&mut self, value: &Value) -> Option<Outcome> {
        let whole = self.whole(value)?;
        let datum = self.reported(whole.datum.open().map_err(Some), value.span)?;
        Some(whole.with(datum))
    }

    fn expected<T>(&mut self, kind: &str, found: &Datum, value: &Value) -> Option<T> {
        self.reported(Err(Some(NoField::not_a(kind, found))), value.span)
    }

    fn part(&mut self, value: &Value, part: &Outcome) -> Option<Text> {
        let mut text = Text::default();
        text.push(part);
        text.filled.push(0..text.text.len());
        self.context
            .spend(value.span, size_of::<Text>() + text.text.len())?;
        self.without_nul(value, text)
    }

    /// The items of a `list=`. Those of a map have a `key` and a `value`.
    pub(super) fn elements(&mut self, value: &Value) -> Option<Vec<Outcome>> {
        let whole = self.opened(value)?;
        let entry = |(key, value): &(String, Datum)| {
            let key = ("key".to_owned(), Datum::Text(key.as_str().into()));
            whole.with(Datum::Map(
                [key, ("value".to_owned(), value.clone())].into(),
            ))
        };
        match &whole.datum {
            Datum::List(list) => Some(list.iter().map(|it| whole.with(it.clone())).collect()),
            Datum::Map(map) => Some(present(map).map(entry).collect()),
            other => self.expected("list", other, value),
        }
    }

    /// The value's text, or that of each element if it is one placeholder for a list.
    pub(super) fn texts(&mut self, value: &Value) -> Option<Vec<String>> {
        if !is_one_placeholder(&value.text) {
            return Some(vec![self.text(value)?]);
        }
        let whole = self.opened(value)?;
        let elements = match &whole.datum {
            Datum::List(list) => list,
            other => std::slice::from_ref(other),
        };
        let elements = elements.iter().filter(|it| !matches!(it, Datum::Null));
        elements
            .map(|element| Some(self.part(value, &whole.with(element.clone()))?.text))
            .collect()
    }

    /// The keys and values of a map.
    pub(super) fn entries(&mut self, value: &Value) -> Option<Vec<(String, Text)>> {
        let whole = self.opened(value)?;
        let map = match &whole.datum {
            Datum::Map(map) => map,
            Datum::List(list) if list.is_empty() => return Some(Vec::new()),
            other => return self.expected("map", other, value),
        };
        let mut entries = Vec::new();
        for (key, datum) in present(map) {
            if let Err(message) = check_key(key) {
                return self.context.refuse(value.span, message);
            }
            if SHELL_HOOKS.contains(&key.as_str()) {
                return self.context.refuse_with(
                    value.span,
                    format!("a map may not set {}, which a shell would run", code(key)),
                    "remove it from the dataset, or set the variables by name",
                );
            }
            self.context.spend(value.span, key.len())?;
            entries.push((key.clone(), self.part(value, &whole.with(datum.clone()))?));
        }
        Some(entries)
    }
}

/// In Parquet, a struct has every key that any row has, with nulls for those that this row lacks.
fn present(map: &[(String, Datum)]) -> impl Iterator<Item = &(String, Datum)> {
    map.iter()
        .filter(|(_, value)| !matches!(value, Datum::Null))
}
