//! Flat files of `name value` lines, such as `config.kdl`, with the same encodings and diagnostics as the language.

use std::collections::BTreeMap;
use std::path::Path;

use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::names::{code, suggest_or_list};
use crate::text::SourceFile;
use crate::{limits, syntax};

/// Reads one value for each of the `known` names that the file sets. `check` says what is wrong with a value.
pub fn load_settings(
    path: &Path,
    known: &[&str],
    check: impl Fn(&str, &str) -> Result<(), String>,
) -> Result<BTreeMap<String, String>, Diagnostics> {
    let source = SourceFile::read(path, limits::FILE_BYTES).map_err(Diagnostic::error)?;
    let document = syntax::parse(&source.text);
    let mut errors = document.errors;
    let mut settings = BTreeMap::new();
    for statement in document
        .statements
        .iter()
        .filter(|statement| !document.garbled.contains(&statement.head))
    {
        let name = statement.keyword();
        let problem = match &statement.arguments[..] {
            _ if !known.contains(&name) => Some(
                Diagnostic::error(format!("{} is not a setting", code(name)))
                    .at(statement.name.span)
                    .help(suggest_or_list(
                        name,
                        known.iter().copied(),
                        "the settings are",
                    )),
            ),
            [value] if statement.properties.is_empty() && statement.children.is_empty() => {
                match settings.insert(name.to_owned(), value.text.clone()) {
                    Some(_) => {
                        Some(Diagnostic::error(format!("`{name}` is set twice")).at(statement.head))
                    }
                    None => check(name, &value.text)
                        .err()
                        .map(|why| Diagnostic::error(why).at(value.span)),
                }
            }
            _ => Some(Diagnostic::error(format!("`{name}` takes one value")).at(statement.head)),
        };
        errors.extend(problem.filter(|_| errors.len() < limits::DIAGNOSTICS));
    }
    if errors.is_empty() {
        return Ok(settings);
    }
    Err(Diagnostics(
        errors
            .into_iter()
            .map(|error| error.in_file(&source))
            .collect(),
    ))
}
