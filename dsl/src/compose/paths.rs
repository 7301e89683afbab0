//! The caller's files that a Compose file names.

use std::path::{Path, PathBuf};

use aenv_model::Place;

use super::env_file;
use super::reader::{Placed, Reader};
use super::variables::Variables;
use super::yaml::Node;
use crate::Watched;
use crate::limits;
use crate::names::quote;
use crate::text::{SourceFile, describe_io_error, display_path};

pub(super) struct Paths {
    /// What paths are relative to, in the file being read.
    pub folder: PathBuf,
    /// The folders of the `.aenv.kdl` file and of the Compose file that it names.
    pub roots: Vec<PathBuf>,
    /// A dataset chose the file, so nothing outside `roots` is read.
    pub is_confined: bool,
    pub watched: Watched,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expect {
    File,
    Folder,
    Either,
}

impl Paths {
    pub fn is_within_roots(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }
}

impl Reader {
    pub fn path(&mut self, node: &Node, expect: Expect) -> Option<PathBuf> {
        let Placed { value, place } = self.placed(node)?;
        self.require(&self.paths.folder.join(value), place, expect)
    }

    /// The real path of something that must exist, which is then watched.
    pub fn require(&mut self, path: &Path, place: Place, expect: Expect) -> Option<PathBuf> {
        let real = match path.canonicalize() {
            Ok(real) => real,
            Err(error) => {
                let path: PathBuf = path.components().collect();
                let message = format!(
                    "cannot read {}: {}",
                    display_path(&path),
                    describe_io_error(&error)
                );
                self.paths.watched.files.insert(path);
                return self.refuse(
                    place,
                    message,
                    "a path is relative to the Compose file, and has no `~`",
                );
            }
        };
        let shown = display_path(&real);
        if self.paths.is_confined && !self.paths.is_within_roots(&real) {
            let message = format!("inside an `each`, a Compose file may not read {shown}");
            let help = "it may read its own folder, and that of the .aenv.kdl file";
            return self.refuse(place, message, help);
        }
        let (watched, problem) = if real.is_dir() {
            (
                &mut self.paths.watched.trees,
                (expect == Expect::File).then_some("a folder, not a file"),
            )
        } else if real.is_file() {
            (
                &mut self.paths.watched.files,
                (expect == Expect::Folder).then_some("a file, not a folder"),
            )
        } else {
            (
                &mut self.paths.watched.files,
                Some("neither a file nor a folder"),
            )
        };
        if let Some(problem) = problem.or(real.to_str().is_none().then_some("not UTF-8")) {
            return self.refuse(place, format!("{shown} is {problem}"), "");
        }
        watched.insert(real.clone());
        Some(real)
    }

    pub fn source_file(&mut self, path: &Path, place: Place) -> Option<SourceFile> {
        let path = self.require(path, place, Expect::File)?;
        self.spend(place, 0)?;
        match SourceFile::read(&path, limits::COMPOSE_BYTES) {
            Ok(source) => self.spend(place, source.text.len()).map(|()| source),
            Err(message) => self.refuse(place, message, ""),
        }
    }

    /// Its values may use the file's variables, and `earlier`.
    pub fn env_file(
        &mut self,
        path: &Path,
        place: Place,
        is_required: bool,
        earlier: &Variables,
    ) -> Option<Variables> {
        // `.env` is also a common name for a Python environment's folder.
        if !is_required && !path.is_file() {
            self.paths.watched.files.insert(path.to_owned());
            return Some(Variables::new());
        }
        let source = self.source_file(path, place)?;
        let shown = display_path(&source.path);
        if source.text.contains('\0') {
            return self.refuse(
                place,
                format!("{shown} holds a NUL character"),
                "save it as UTF-8",
            );
        }
        match env_file::parse(&source.text, &[&self.variables, earlier]) {
            Ok(parsed) => self
                .spend(place, parsed.values().map(String::len).sum())
                .map(|()| parsed),
            Err(env_file::Mistake {
                line,
                message,
                help,
            }) => self.refuse(place, format!("{shown}:{line}: {message}"), help),
        }
    }

    /// Absolute, and without `.`, `..` or a last `/`.
    pub fn sandbox_path(&mut self, path: &str, place: Place) -> Option<String> {
        let parts: Vec<_> = path
            .split('/')
            .filter(|part| !matches!(*part, "" | "."))
            .collect();
        if !path.starts_with('/') || parts.is_empty() || parts.contains(&"..") {
            let help = "write an absolute path below `/`, such as /data";
            return self.refuse(
                place,
                format!("cannot mount anything at {}", quote(path)),
                help,
            );
        }
        Some(format!("/{}", parts.join("/")))
    }
}
