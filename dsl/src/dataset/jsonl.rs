//! JSON Lines: one object a line.

use serde_json::value::RawValue;

use super::{Dataset, Item, JsonFields, NoField, fold, too_many_rows};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::names::code;
use crate::syntax::Span;
use crate::text::SourceFile;

/// More than these are the same mistake again.
const REPORTED_LINES: usize = 5;

pub(crate) fn read(source: &SourceFile) -> Dataset {
    let mut dataset = Dataset::default();
    let mut end = 0;
    for (line, written) in (1..).zip(source.text.split_inclusive('\n')) {
        end += written.len();
        // Files that were joined with `cat` have a byte order mark at the start of each.
        let json = written.trim_start_matches(|c: char| c == '\u{feff}' || c.is_whitespace());
        let start = end - json.len();
        let json = json.trim_end();
        if json.is_empty() {
            continue;
        }
        if dataset.items.len() == limits::ROWS {
            return Dataset {
                errors: vec![too_many_rows()],
                ..Dataset::default()
            };
        }
        let error = match serde_json::from_str(json) {
            Ok(fields) => {
                dataset.items.push(Item::Json { line, fields });
                continue;
            }
            Err(error) => error,
        };
        let at = json.floor_char_boundary(error.column().saturating_sub(1).min(json.len() - 1));
        let reason = error.to_string();
        let reason = if error.is_data() {
            ""
        } else {
            reason.split(" at line ").next().unwrap_or_default()
        };
        let diagnostic = Diagnostic::error(format!("line {line} is not a JSON object"))
            .label(
                Span::new(start + at, start + json.ceil_char_boundary(at + 1)),
                reason,
            )
            .in_file(source);
        let is_whole_document = dataset.items.is_empty() && (json.starts_with('[') || json == "{");
        dataset
            .errors
            .push(diagnostic.help(match json.chars().next() {
                Some('[') => {
                    "JSON Lines has one object a line, not an array: `jq -c '.[]'` converts it"
                }
                _ if is_whole_document => {
                    "JSON Lines has each object on one line: `jq -c .` converts it"
                }
                _ => "JSON Lines has one object a line, such as {\"id\": \"a\"}",
            }));
        if is_whole_document || dataset.errors.len() == REPORTED_LINES {
            break;
        }
    }
    dataset
}

pub(super) fn field(fields: &JsonFields, path: &str) -> Result<String, NoField> {
    if let Some(value) = lookup(fields, path) {
        return text(value, path);
    }
    let missing = |key| NoField::missing(key, fields.keys().map(String::as_str));
    let (key, rest) = path.split_once('.').ok_or_else(|| missing(path))?;
    let value = lookup(fields, key).ok_or_else(|| missing(key))?.get();
    let inner = match serde_json::from_str::<Vec<Box<RawValue>>>(value) {
        Ok(elements) => Ok(elements
            .into_iter()
            .enumerate()
            .map(|(index, it)| (index.to_string(), it))
            .collect()),
        Err(_) => serde_json::from_str(value),
    };
    let inner = inner.map_err(|_| NoField {
        message: format!("the field {} has no fields of its own", code(key)),
        help: format!("leave out {}", code(&format!(".{rest}"))),
    })?;
    field(&inner, rest)
}

/// The key as it is spelled, or else the only one that differs just in case and punctuation.
fn lookup<'a>(fields: &'a JsonFields, key: &str) -> Option<&'a RawValue> {
    let similar = || {
        let folded = fold(key);
        let mut similar = fields
            .iter()
            .filter(|(other, _)| fold(other) == folded && !key.contains('.'));
        similar
            .next()
            .filter(|_| similar.next().is_none() && !folded.is_empty())
            .map(|(_, value)| value)
    };
    fields.get(key).or_else(similar).map(|value| &**value)
}

fn text(value: &RawValue, path: &str) -> Result<String, NoField> {
    let refuse = |what: &str, help: &str| NoField {
        message: format!("the field {} {what}", code(path)),
        help: help.into(),
    };
    match value.get() {
        "null" => Err(refuse(
            "is null",
            "give it a value in the dataset: \"\" is an empty one",
        )),
        json if json.starts_with('"') => serde_json::from_str(json).map_err(|_| {
            refuse(
                "is not valid Unicode",
                "it holds half of a surrogate pair, such as \\ud800",
            )
        }),
        json => Ok(json.to_owned()),
    }
}
