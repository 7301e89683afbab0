//! The items of an `each`: JSON, JSON Lines, CSV, Parquet and folders.

mod csv;
mod datum;
mod dirs;
mod json;
mod jsonl;
mod parquet;
pub(crate) mod pattern;
mod totals;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::value::RawValue;

pub(crate) use self::csv::read as read_csv;
pub(crate) use self::datum::Datum;
pub(crate) use self::dirs::read as read_dirs;
pub(crate) use self::json::read as read_json;
pub(crate) use self::jsonl::read as read_jsonl;
pub(crate) use self::parquet::{Budget, read as read_parquet};
use crate::diagnostic::Diagnostic;
use crate::names::{code, quote, suggest_or_list};

#[derive(Default)]
pub(crate) struct Dataset {
    pub items: Vec<Item>,
    pub errors: Vec<Diagnostic>,
    /// The files that were looked for, besides the dataset itself.
    pub other_files: Vec<PathBuf>,
    /// Spreadsheets separate cells by semicolons where `1,5` is a fraction and `1.500` a whole number.
    pub has_decimal_commas: bool,
}

impl Dataset {
    pub fn refused(error: Diagnostic) -> Self {
        Self {
            errors: vec![error],
            ..Self::default()
        }
    }
}

pub(crate) enum Item {
    Line {
        line: u32,
        fields: JsonFields,
    },
    /// An object in a JSON array.
    Object(JsonFields),
    /// Anything else in a JSON array.
    Element(Datum),
    Csv {
        line: u32,
        header: Rc<self::csv::Header>,
        cells: ::csv::StringRecord,
    },
    Parquet {
        table: Rc<self::parquet::Table>,
        group: usize,
        row: usize,
    },
    Folder {
        name: String,
        path: String,
        fields: Vec<(String, Datum)>,
    },
}

/// Values stay as they were written until they are used.
type JsonFields = BTreeMap<String, Box<RawValue>>;

/// Why a field gave no value.
#[derive(Clone)]
pub(crate) struct NoField {
    pub message: String,
    pub help: String,
    /// Nothing is wrong but that the item lacks it, so `default` may stand in.
    pub is_absent: bool,
}

impl NoField {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            help: help.into(),
            is_absent: false,
        }
    }

    pub fn absent(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self {
            is_absent: true,
            ..Self::new(message, help)
        }
    }

    pub fn null(field: &str) -> Self {
        Self::absent(
            format!("the field {} is null", code(field)),
            "give it a value in the dataset, where \"\" is an empty one",
        )
    }

    pub fn not_a(kind: &str, found: &Datum) -> Self {
        Self::new(
            format!("expected a {kind}, not {}", quote(&found.text())),
            "`| fromjson` reads text that holds JSON, and `| split(',')` makes a list of other text",
        )
    }

    fn missing<'a>(field: &str, present: impl IntoIterator<Item = &'a str> + Clone) -> Self {
        let help = suggest_or_list(field, present, "its fields are");
        match field {
            "" => Self::new("this item has fields: say which one", help),
            _ => Self::absent(format!("this item has no field {}", code(field)), help),
        }
    }
}

impl Item {
    /// `field` may go deeper with dots. An empty one means the item itself.
    pub fn field(&self, field: &str) -> Result<Datum, NoField> {
        match self {
            Self::Folder { path, .. } if field == "path" => Ok(Datum::Text(path.as_str().into())),
            Self::Folder { name, .. } if field == "name" || field.is_empty() => {
                Ok(Datum::Text(name.as_str().into()))
            }
            Self::Folder { fields, .. } => {
                let entries = fields.iter().map(|(key, value)| (key.as_str(), value));
                let (key, value, rest) = datum::find(entries, field)?;
                value.descend(key, rest)
            }
            Self::Line { fields, .. } | Self::Object(fields) => {
                let entries = fields.iter().map(|(key, value)| (key.as_str(), value));
                let (key, value, rest) = datum::find(entries, field)?;
                Datum::from_json(value)?.descend(key, rest)
            }
            Self::Element(element) => element.descend("item", field),
            Self::Csv { header, cells, .. } => Ok(Datum::Text(header.cell(cells, field)?.into())),
            Self::Parquet { table, group, row } => table.field(*group, *row, field),
        }
    }
}

/// One spelling for `Task ID`, `task-id`, `taskId` and `task_id`.
fn fold(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

pub(crate) fn too_many_rows() -> Diagnostic {
    Diagnostic::error(format!(
        "there are more items than the limit of {}",
        crate::limits::ROWS
    ))
}
