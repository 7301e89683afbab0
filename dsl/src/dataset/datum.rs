//! A field's value, whatever format it came from.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::{NoField, fold};
use crate::names::code;

#[derive(Clone, Debug)]
pub(crate) enum Datum {
    Null,
    Flag(bool),
    /// As it was written, so `3.10` and an id of 30 digits keep their spelling.
    Number(Arc<str>),
    Text(Arc<str>),
    List(Arc<[Datum]>),
    Map(Arc<[(String, Datum)]>),
    /// A list or an object as it was written. [`Datum::open`] reads one level of it.
    Json(Arc<str>),
}

impl Datum {
    pub fn from_json(json: &RawValue) -> Result<Self, NoField> {
        Ok(match json.get() {
            "null" => Self::Null,
            "true" => Self::Flag(true),
            "false" => Self::Flag(false),
            json if json.starts_with(['[', '{']) => Self::Json(json.into()),
            json if json.starts_with('"') => {
                let text: String = serde_json::from_str(json).map_err(|_| not_unicode())?;
                Self::Text(text.into())
            }
            json => Self::Number(json.into()),
        })
    }

    pub fn from_toml(value: toml::Value) -> Self {
        match value {
            toml::Value::String(text) => Self::Text(text.into()),
            toml::Value::Boolean(flag) => Self::Flag(flag),
            toml::Value::Datetime(time) => Self::Text(time.to_string().into()),
            toml::Value::Array(list) => Self::List(list.into_iter().map(Self::from_toml).collect()),
            toml::Value::Table(table) => Self::Map(
                table
                    .into_iter()
                    .map(|(key, value)| (key, Self::from_toml(value)))
                    .collect(),
            ),
            number => Self::Number(number.to_string().into()),
        }
    }

    /// Anything but [`Datum::Json`].
    pub fn open(&self) -> Result<Self, NoField> {
        match self {
            Self::Json(json) if json.starts_with('[') => {
                let list: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| not_unicode())?;
                let list = list.into_iter().map(Self::from_json);
                list.collect::<Result<_, _>>().map(Self::List)
            }
            Self::Json(json) => {
                let map: BTreeMap<String, &RawValue> =
                    serde_json::from_str(json).map_err(|_| not_unicode())?;
                let map = map
                    .into_iter()
                    .map(|(key, value)| Ok((key, Self::from_json(value)?)));
                map.collect::<Result<_, _>>().map(Self::Map)
            }
            other => Ok(other.clone()),
        }
    }

    /// What lies at `path` within this value, which is called `name`. An empty path means the value itself.
    pub fn descend(&self, name: &str, path: &str) -> Result<Self, NoField> {
        if path.is_empty() {
            return Ok(self.clone());
        }
        match self.open()? {
            Self::Null => Err(NoField::null(name)),
            Self::Map(map) => {
                let entries = map.iter().map(|(key, value)| (key.as_str(), value));
                let (key, value, rest) = find(entries, path)?;
                value.descend(key, rest)
            }
            Self::List(list) => {
                let (key, rest) = path.split_once('.').unwrap_or((path, ""));
                let message = format!("the list {} has no item {}", code(name), code(key));
                let help = format!("its length is {}, and the first is `0`", list.len());
                match key.parse::<usize>().map(|index| list.get(index)) {
                    Ok(Some(element)) => element.descend(key, rest),
                    Ok(None) => Err(NoField::absent(message, help)),
                    Err(_) => Err(NoField::new(message, help)),
                }
            }
            _ => Err(NoField::new(
                format!("the field {} has no fields of its own", code(name)),
                format!("leave out {}", code(&format!(".{path}"))),
            )),
        }
    }

    /// A list or a map gives its JSON.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Number(text) | Self::Text(text) | Self::Json(text) => Cow::Borrowed(text),
            _ => self.json().into(),
        }
    }

    pub fn json(&self) -> String {
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        match self {
            Self::Null => "null".to_owned(),
            Self::Flag(flag) => flag.to_string(),
            Self::Number(json) | Self::Json(json) => json.to_string(),
            Self::Text(text) => quoted(text),
            Self::List(list) => {
                let elements: Vec<String> = list.iter().map(Self::json).collect();
                format!("[{}]", elements.join(", "))
            }
            Self::Map(map) => {
                let entries: Vec<String> = map
                    .iter()
                    .map(|(key, value)| format!("{}: {}", quoted(key), value.json()))
                    .collect();
                format!("{{{}}}", entries.join(", "))
            }
        }
    }

    /// CSV has no other way to leave a value out than with an empty cell.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Text(text) => text.is_empty(),
            _ => false,
        }
    }

    pub fn is_collection(&self) -> bool {
        matches!(self, Self::List(_) | Self::Map(_) | Self::Json(_))
    }
}

/// The entry that `path` starts with: its key, its value and the rest of the path. A key may hold dots itself.
pub(super) fn find<'k, 'p, T>(
    entries: impl Iterator<Item = (&'k str, T)> + Clone,
    path: &'p str,
) -> Result<(&'p str, T, &'p str), NoField> {
    let spelled = |key: &str| entries.clone().find(|(other, _)| *other == key);
    if let Some((_, value)) = spelled(path) {
        return Ok((path, value, ""));
    }
    let (key, rest) = path.split_once('.').unwrap_or((path, ""));
    // The only one that differs just in case and punctuation.
    let similar = || {
        let folded = fold(key);
        let mut similar = entries.clone().filter(|(other, _)| fold(other) == folded);
        similar
            .next()
            .filter(|_| similar.next().is_none() && !folded.is_empty())
    };
    match spelled(key).or_else(similar) {
        Some((_, value)) => Ok((key, value, rest)),
        None => Err(NoField::missing(key, entries.clone().map(|(key, _)| key))),
    }
}

fn not_unicode() -> NoField {
    NoField::new(
        "this field is not valid Unicode",
        "it holds half of a surrogate pair, such as \\ud800",
    )
}
