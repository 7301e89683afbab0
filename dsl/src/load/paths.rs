//! Paths on the caller's machine and in sandboxes. A dataset may fill in part of a path, but not lead out of it.

use std::path::{Component, Path, PathBuf};

use super::placeholders::Text;
use super::values::Values;
use crate::Phrase;
use crate::names::{quote, suggest};
use crate::syntax::{Span, Value};
use crate::text::{describe_io_error, display_path};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expect {
    File,
    Folder,
    Either,
}

/// The real path, or for something missing the nearest thing to it.
pub(super) fn canonical(path: &Path) -> PathBuf {
    path.canonicalize()
        .or_else(|_| std::path::absolute(path))
        .unwrap_or_else(|_| path.to_owned())
}

/// Whether a dataset had a hand in a `..`: in its dots, or in what sets them apart. A colon does so in `oci:..:tag`.
fn data_makes_parent_component(path: &Text) -> bool {
    let mut start = 0;
    !path.data.is_empty()
        && path.text.split(['/', ':']).any(|component| {
            let first = start;
            let last = start + component.len();
            start = last + 1;
            component == ".."
                && path
                    .data
                    .iter()
                    .any(|data| data.start <= last && data.end >= first)
        })
}

impl Values {
    pub(super) fn path_text(&mut self, value: &Value) -> Option<Text> {
        let path = self.expand(value)?;
        if path.text.is_empty() || path.text.contains('\0') {
            return self
                .context
                .refuse(value.span, format!("{} is not a path", quote(&path.text)));
        }
        if data_makes_parent_component(&path) {
            let message = format!(
                "a dataset's field may not lead out of a folder, as it does in {}",
                quote(&path.text)
            );
            return self.context.refuse_with(
                value.span,
                message,
                "only this file can put `..` in a path",
            );
        }
        Some(path)
    }

    pub(super) fn sandbox_path(&mut self, value: &Value) -> Option<Phrase> {
        let path = self.path_text(value)?;
        self.phrase(value, &path)
    }

    /// An absolute path on the caller's machine, which need not exist.
    pub(super) fn host_path(&mut self, value: &Value) -> Option<PathBuf> {
        let path = self.path_text(value)?;
        if path.text.starts_with('/') && path.data.first().is_some_and(|data| data.start == 0) {
            let message = format!(
                "a dataset's field may not name an absolute path, as it does in {}",
                quote(&path.text)
            );
            return self.context.refuse_with(
                value.span,
                message,
                "write the folder in this file, and the rest in the dataset",
            );
        }
        Some(self.resolve(&path.text))
    }

    /// Paths are relative to the file that holds them.
    pub(super) fn resolve(&self, path: &str) -> PathBuf {
        let mut resolved = self
            .context
            .script
            .path
            .parent()
            .unwrap_or(Path::new("/"))
            .to_owned();
        for component in Path::new(path).components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => {
                    // Above a link is the folder of what it points at.
                    resolved = canonical(&resolved);
                    resolved.pop();
                }
                other => resolved.push(other),
            }
        }
        resolved
    }

    pub(super) fn existing_path(&mut self, value: &Value, expect: Expect) -> Option<PathBuf> {
        let path = self.host_path(value)?;
        self.require(path, value.span, expect)
    }

    /// Checks that a step will find `path`, and notes it as something to watch.
    pub(super) fn require(&mut self, path: PathBuf, span: Span, expect: Expect) -> Option<PathBuf> {
        let is_folder = match self.is_folder.get(&path) {
            Some(is_folder) => *is_folder,
            None => {
                let found = path.metadata().map(|metadata| metadata.is_dir());
                let is_tree = matches!(found, Ok(true));
                let watched = if is_tree {
                    &mut self.watched.trees
                } else {
                    &mut self.watched.files
                };
                watched.insert(path.clone());
                if let Err(error) = found {
                    let message = format!(
                        "cannot read {}: {}",
                        display_path(&path),
                        describe_io_error(&error)
                    );
                    return self
                        .context
                        .refuse_with(span, message, self.advice_for_missing(&path));
                }
                self.is_folder.insert(path.clone(), is_tree);
                is_tree
            }
        };
        match (expect, is_folder) {
            (Expect::File, true) => self.context.refuse(
                span,
                format!("{} is a folder, not a file", display_path(&path)),
            ),
            (Expect::Folder, false) => self.context.refuse(
                span,
                format!("{} is a file, not a folder", display_path(&path)),
            ),
            _ => Some(path),
        }
    }

    pub(super) fn advice_for_missing(&self, path: &Path) -> String {
        // Not for the items of a dataset, where one folder would be listed for each.
        let entries = path
            .parent()
            .filter(|_| self.context.row.is_none())
            .and_then(|folder| folder.read_dir().ok());
        let entries = entries.into_iter().flatten().flatten().take(1000);
        let names: Vec<String> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match suggest(&name, names.iter().map(String::as_str)) {
            Some(meant) if meant != name => format!("did you mean {}?", quote(meant)),
            _ => "a path is relative to the file that holds it, and has no `~` or `*`".to_owned(),
        }
    }
}
