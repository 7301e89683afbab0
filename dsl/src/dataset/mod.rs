//! The items of an `each`: JSON Lines, CSV and folders.

mod csv;
mod dirs;
mod jsonl;
mod totals;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::value::RawValue;

pub(crate) use self::csv::read as read_csv;
pub(crate) use self::dirs::read as read_dirs;
pub(crate) use self::jsonl::read as read_jsonl;
use crate::diagnostic::Diagnostic;
use crate::names::{code, suggest_or_list};

#[derive(Default)]
pub(crate) struct Dataset {
    pub items: Vec<Item>,
    pub errors: Vec<Diagnostic>,
    /// The files that were looked for, besides the dataset itself.
    pub other_files: Vec<PathBuf>,
    /// Spreadsheets separate cells by semicolons where `1,5` is a fraction and `1.500` a whole number.
    pub has_decimal_commas: bool,
}

pub(crate) enum Item {
    Json {
        line: u32,
        fields: JsonFields,
    },
    Csv {
        line: u32,
        header: Rc<self::csv::Header>,
        cells: ::csv::StringRecord,
    },
    Folder {
        name: String,
        path: String,
        fields: toml::Table,
    },
}

/// Values stay as they were written until they are used, so `3.10` and an id of 30 digits keep their spelling.
type JsonFields = BTreeMap<String, Box<RawValue>>;

pub(crate) struct Field<'a> {
    pub text: Cow<'a, str>,
    /// False for what the dataset's author chose, which may not steer a path.
    pub trusted: bool,
}

/// Why a field gave no text.
pub(crate) struct NoField {
    pub message: String,
    pub help: String,
}

impl NoField {
    fn missing<'a>(field: &str, present: impl IntoIterator<Item = &'a str> + Clone) -> Self {
        let message = match field {
            "" => "this item has fields: say which one".to_owned(),
            _ => format!("this item has no field {}", code(field)),
        };
        Self {
            message,
            help: suggest_or_list(field, present, "its fields are"),
        }
    }
}

impl Item {
    /// `field` may go deeper with dots. An empty one means the item itself.
    pub fn field(&self, field: &str) -> Result<Field<'_>, NoField> {
        let text = match self {
            Self::Folder { path, .. } if field == "path" => {
                return Ok(Field {
                    text: path.into(),
                    trusted: true,
                });
            }
            Self::Folder { name, .. } if field == "name" || field.is_empty() => name.into(),
            Self::Folder { fields, .. } => dirs::field(fields, field)?.into(),
            Self::Json { fields, .. } => jsonl::field(fields, field)?.into(),
            Self::Csv { header, cells, .. } => header.cell(cells, field)?.into(),
        };
        Ok(Field {
            text,
            trusted: false,
        })
    }
}

/// One spelling for `Task ID`, `task-id`, `taskId` and `task_id`.
fn fold(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

fn too_many_rows() -> Diagnostic {
    Diagnostic::error(format!(
        "there are more items than the limit of {}",
        crate::limits::ROWS
    ))
}
