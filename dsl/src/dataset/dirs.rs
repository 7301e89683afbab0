//! A folder of task folders, each perhaps with a `task.toml`.

use std::path::Path;

use super::{Dataset, Datum, Item, too_many_rows};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::syntax::Span;
use crate::text::{SourceFile, describe_io_error, display_path};

/// What archivers and Python leave beside the tasks.
const LITTER: [&str; 2] = ["__MACOSX", "__pycache__"];

pub(crate) fn read(folder: &Path) -> Dataset {
    let mut dataset = Dataset::default();
    let entries = folder.read_dir().and_then(|entries| {
        entries
            .take(limits::ROWS + 1)
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()
    });
    let mut paths = match entries {
        Ok(paths) if paths.len() > limits::ROWS => {
            return Dataset {
                errors: vec![too_many_rows()],
                ..dataset
            };
        }
        Ok(paths) => paths,
        Err(error) => {
            let message = format!(
                "cannot list {}: {}",
                display_path(folder),
                describe_io_error(&error)
            );
            return Dataset {
                errors: vec![Diagnostic::error(message)],
                ..dataset
            };
        }
    };
    paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    for path in paths {
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        if name.starts_with('.') || LITTER.contains(&name.as_str()) || !path.is_dir() {
            continue;
        }
        let manifest = path.join("task.toml");
        let fields = if manifest.exists() {
            read_manifest(&manifest)
        } else {
            Ok(toml::Table::new())
        };
        dataset.other_files.push(manifest);
        let item = fields.and_then(|fields| match path.to_str() {
            Some(path) => Ok(item(name, path, fields)),
            None => Err(Diagnostic::error(format!(
                "the name of {} is not UTF-8",
                display_path(&path)
            ))
            .help("rename it")),
        });
        match item {
            Ok(item) => dataset.items.push(item),
            Err(error) if dataset.errors.len() < limits::DIAGNOSTICS => dataset.errors.push(error),
            Err(_) => {}
        }
    }
    dataset
}

fn item(name: String, path: &str, mut fields: toml::Table) -> Item {
    // So that they are among the fields that an error lists.
    fields.entry("name").or_insert(name.as_str().into());
    fields.entry("path").or_insert(path.into());
    Item::Folder {
        name,
        path: path.to_owned(),
        fields: fields
            .into_iter()
            .map(|(key, value)| (key, Datum::from_toml(value)))
            .collect(),
    }
}

fn read_manifest(path: &Path) -> Result<toml::Table, Diagnostic> {
    let source = SourceFile::read(path, limits::FILE_BYTES).map_err(Diagnostic::error)?;
    source.text.parse().map_err(|error: toml::de::Error| {
        let range = error.span().unwrap_or_default();
        let span = Span::new(
            source.text.floor_char_boundary(range.start),
            source.text.ceil_char_boundary(range.end),
        );
        Diagnostic::error("this task.toml is not valid TOML")
            .label(span, error.message())
            .in_file(&source)
    })
}
