//! From files to a [`Spec`].

mod block;
mod collections;
mod compose;
mod context;
mod datasets;
mod each;
mod evaluate;
mod expand;
mod grade;
mod group;
mod nodes;
mod paths;
mod placeholders;
mod repeats;
mod report;
mod source;
mod upstream;
mod values;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aenv_model::Place;

use self::datasets::Datasets;
pub(crate) use self::placeholders::is_one_placeholder;
use self::repeats::Repeats;
use self::values::Values;
use crate::describe::describe_row;
use crate::diagnostic::{Diagnostic, Diagnostics, Severity};
use crate::names::{code, suggest_or_list};
use crate::spec::{Node, Project, SPEC_VERSION, Spec};
use crate::syntax::{self, Span, Statement};
use crate::text::{SourceFile, display_path};
use crate::{grammar, limits, references};

/// The outcome of a load, whether or not it succeeded.
#[derive(Debug)]
pub struct Loaded {
    /// Absent exactly when a diagnostic is an error.
    pub spec: Option<Spec>,
    pub diagnostics: Diagnostics,
    pub watched: Watched,
    /// What [`Spec::file`] is or would be.
    pub file: PathBuf,
    /// The name in `project`, if that much could be read.
    pub project: Option<String>,
    /// The KDL files, by their index in [`Spec::files`].
    sources: HashMap<u32, SourceFile>,
}

/// What a load read or looked for, and what its steps will read. Some of it may not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Watched {
    pub files: BTreeSet<PathBuf>,
    /// Everything below these matters.
    pub trees: BTreeSet<PathBuf>,
    /// Only the names in these matter: the folders of `dirs=` and of patterns.
    pub listings: BTreeSet<PathBuf>,
}

impl Loaded {
    pub fn into_result(self) -> Result<Spec, Diagnostics> {
        self.spec.ok_or(self.diagnostics)
    }

    /// Whether errors may have kept a `project` from being read.
    pub fn may_hide_project(&self) -> bool {
        let mentions_one = self
            .sources
            .values()
            .any(|source| source.text.contains("project"));
        self.spec.is_none() && self.project.is_none() && mentions_one
    }

    /// An error that points at `place`, in the text as it was when loaded.
    pub fn error_at(&self, place: Place, message: impl Into<String>, label: &str) -> Diagnostic {
        let error = Diagnostic::error(message);
        let (Some(spec), Some(source)) = (&self.spec, self.sources.get(&place.file)) else {
            return error;
        };
        let error = error.label(span_of(place), label).in_file(source);
        match place.row {
            Some(row) => error.help(format!(
                "for {}",
                describe_row(&spec.files, &spec.rows, row)
            )),
            None => error,
        }
    }
}

fn span_of(place: Place) -> Span {
    Span {
        start: place.offset,
        end: place.offset.saturating_add(place.len),
    }
}

/// Loads a file with its includes and datasets. `vars` are the values of `--var`.
pub fn load(path: &Path, vars: &BTreeMap<String, String>) -> Loaded {
    let path = paths::canonical(path);
    Loader::new(vars).run(&path, SourceFile::read(&path, limits::FILE_BYTES))
}

/// As [`load`], for text that stands in for the file at `path`.
pub fn load_text(text: &str, path: &Path, vars: &BTreeMap<String, String>) -> Loaded {
    let path = paths::canonical(path);
    let source = match text.len() as u64 {
        0..=limits::FILE_BYTES => Ok(SourceFile::new(&path, text)),
        _ => Err(format!(
            "the text is larger than the limit of {} MiB",
            limits::FILE_BYTES >> 20
        )),
    };
    Loader::new(vars).run(&path, source)
}

/// A KDL file, parsed and checked against the grammar.
#[derive(Default)]
struct Script {
    /// Its index in [`Spec::files`].
    index: u32,
    path: PathBuf,
    statements: Vec<Statement>,
    /// The offset of every line break.
    line_ends: Vec<u32>,
}

/// Turns statements into nodes. Methods that give an `Option` have reported why they gave `None`.
#[derive(Default)]
struct Loader {
    given_vars: BTreeMap<String, String>,
    values: Values,
    /// The file being expanded, and those that led to it.
    including: Vec<Rc<Script>>,
    included: HashSet<(u32, Option<u32>)>,

    scripts: HashMap<PathBuf, Rc<Script>>,
    /// By the place of the `each` and the dataset's path.
    datasets: HashMap<(u32, u32, PathBuf), Datasets>,
    /// Some file could not be read, so its declarations are unknown.
    incomplete: bool,

    project: Option<Project>,
    nodes: Vec<Node>,
    repeats: Repeats,
    outputs: BTreeSet<String>,
    /// The groups with `compose=`, by their index in `nodes`.
    composed: Vec<usize>,
}

impl Loader {
    fn new(vars: &BTreeMap<String, String>) -> Self {
        Self {
            given_vars: vars.clone(),
            ..Self::default()
        }
    }

    fn run(mut self, path: &Path, source: Result<SourceFile, String>) -> Loaded {
        self.values.watched.files.insert(path.to_owned());
        match source {
            Ok(_) if path.to_str().is_none() => {
                self.values
                    .context
                    .report_unplaced(Diagnostic::error(format!(
                        "the path {} is not UTF-8",
                        display_path(path)
                    )));
            }
            Ok(source) => {
                let script = self.parse(source);
                self.expand_script(script);
                self.check_given_vars();
                self.settle_compose_images();
                if !self.values.context.stopped {
                    references::check(&self.nodes)
                        .into_iter()
                        .for_each(|problem| self.values.context.report_problem(problem));
                }
            }
            Err(message) => self
                .values
                .context
                .report_unplaced(Diagnostic::error(message)),
        }
        let diagnostics = self
            .values
            .context
            .findings
            .finish(&self.values.context.files, &self.values.context.rows);
        let project = self.project.as_ref().map(|project| project.name.clone());
        let spec = (diagnostics.count(Severity::Error) == 0).then(|| Spec {
            version: SPEC_VERSION,
            file: path.to_owned(),
            files: self.values.context.files,
            rows: self.values.context.rows,
            project: self.project,
            nodes: self.nodes,
            outputs: self.outputs,
        });
        Loaded {
            spec,
            diagnostics,
            watched: self.values.watched,
            file: path.to_owned(),
            project,
            sources: self.values.context.sources,
        }
    }

    fn parse(&mut self, source: SourceFile) -> Rc<Script> {
        let index = self.values.context.file_index(&source.path);
        let syntax::Document {
            mut statements,
            errors,
            garbled,
            ..
        } = syntax::parse(&source.text);
        let line_ends = source
            .text
            .match_indices('\n')
            .map(|(offset, _)| offset as u32)
            .collect();
        let path = source.path.clone();
        self.values.context.sources.insert(index, source);
        self.incomplete |= !errors.is_empty();
        errors
            .into_iter()
            .for_each(|error| self.values.context.report_in(index, None, error));
        self.values.context.findings.mute(index, garbled);
        let errors = grammar::check(&mut statements);
        self.incomplete |= !errors.is_empty();
        errors
            .into_iter()
            .for_each(|error| self.values.context.report_in(index, None, error));
        let script = Rc::new(Script {
            index,
            path: path.clone(),
            statements,
            line_ends,
        });
        self.scripts.insert(path, script.clone());
        script
    }

    fn check_given_vars(&mut self) {
        if self.incomplete || self.values.context.stopped {
            return;
        }
        for name in std::mem::take(&mut self.given_vars).into_keys() {
            if !self.values.vars.contains_key(&name) {
                let help = suggest_or_list(
                    &name,
                    self.values.vars.keys().map(String::as_str),
                    "the file's variables are",
                );
                let message = format!(
                    "--var sets {}, which the file does not declare",
                    code(&name)
                );
                self.values
                    .context
                    .report_unplaced(Diagnostic::error(message).help(help));
            }
        }
    }
}
