//! Where a load has got to, how much of its limits it has used, and the reporting of mistakes there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aenv_model::Place;

use super::report::Findings;
use super::{Script, span_of};
use crate::describe::{describe_row, file_name};
use crate::diagnostic::{Diagnostic, Severity};
use crate::limits;
use crate::references::Problem;
use crate::spec::Row;
use crate::syntax::{Span, Statement, Value};
use crate::text::SourceFile;

#[derive(Default)]
pub(super) struct Context {
    /// The file being expanded.
    pub script: Rc<Script>,
    pub row: Option<u32>,

    pub files: Vec<PathBuf>,
    file_indexes: HashMap<PathBuf, u32>,
    pub sources: HashMap<u32, SourceFile>,
    pub rows: Vec<Row>,
    pub findings: Findings,

    statements_expanded: usize,
    bytes_expanded: usize,
    /// A limit was passed, so nothing more is expanded.
    pub stopped: bool,
}

impl Context {
    pub(super) fn file_index(&mut self, path: &Path) -> u32 {
        *self.file_indexes.entry(path.to_owned()).or_insert_with(|| {
            self.files.push(path.to_owned());
            self.files.len() as u32 - 1
        })
    }

    pub(super) fn place(&self, span: Span) -> Place {
        let line = self
            .script
            .line_ends
            .partition_point(|end| *end < span.start) as u32
            + 1;
        Place {
            file: self.script.index,
            offset: span.start,
            len: span.end - span.start,
            line,
            row: self.row,
        }
    }

    /// Where `part` is written within the value, or failing that the whole value.
    pub(super) fn span_within(&self, value: &Value, part: &str) -> Span {
        let written = &self.sources[&self.script.index].text[value.span.range()];
        let start = written
            .find(part)
            .map(|offset| value.span.start as usize + offset);
        start.map_or(value.span, |start| Span::new(start, start + part.len()))
    }

    pub(super) fn count_statement(&mut self, statement: &Statement) -> Option<()> {
        let entries = statement.arguments.len() + statement.properties.len();
        // A long list of values is as much work as several statements.
        self.count_statements(statement.head, 1 + entries / 4)
    }

    pub(super) fn count_statements(&mut self, span: Span, count: usize) -> Option<()> {
        self.statements_expanded += count;
        if self.statements_expanded > limits::STATEMENTS {
            return self.over_limit(span, "statements", limits::STATEMENTS);
        }
        (!self.stopped).then_some(())
    }

    pub(super) fn spend(&mut self, span: Span, bytes: usize) -> Option<()> {
        self.bytes_expanded += bytes;
        if self.bytes_expanded > limits::EXPANDED_BYTES {
            return self.over_limit(span, "MiB of text", limits::EXPANDED_BYTES >> 20);
        }
        Some(())
    }

    /// Ends the expansion.
    pub(super) fn over_limit<T>(&mut self, span: Span, what: &str, limit: usize) -> Option<T> {
        if !self.stopped {
            let message = format!("the file expands to more than the limit of {limit} {what}");
            self.report_unplaced(
                Diagnostic::error(message)
                    .at(span)
                    .in_file(&self.sources[&self.script.index]),
            );
            self.stopped = true;
        }
        None
    }

    /// Reports something in the file and the item that are being expanded.
    pub(super) fn report(&mut self, diagnostic: Diagnostic) {
        self.report_in(self.script.index, self.row, diagnostic);
    }

    pub(super) fn refuse<T>(&mut self, span: Span, message: impl Into<String>) -> Option<T> {
        self.report(Diagnostic::error(message).at(span));
        None
    }

    pub(super) fn refuse_with<T>(
        &mut self,
        span: Span,
        message: impl Into<String>,
        help: impl Into<String>,
    ) -> Option<T> {
        self.report(Diagnostic::error(message).at(span).help(help));
        None
    }

    pub(super) fn warn(&mut self, span: Span, message: impl Into<String>, help: impl Into<String>) {
        self.report(
            Diagnostic::error(message)
                .with_severity(Severity::Warning)
                .at(span)
                .help(help),
        );
    }

    pub(super) fn report_in(&mut self, file: u32, row: Option<u32>, diagnostic: Diagnostic) {
        self.findings
            .add(file, row, diagnostic.in_file(&self.sources[&file]));
    }

    /// Reports what is about no KDL file, or must not be merged with anything else.
    pub(super) fn report_unplaced(&mut self, diagnostic: Diagnostic) {
        self.findings.push((u32::MAX, 0), diagnostic);
    }

    pub(super) fn report_problem(&mut self, problem: Problem) {
        let Problem {
            severity,
            message,
            place,
            mut related,
            help,
        } = problem;
        let own_label = related
            .iter()
            .position(|(other, _)| *other == place)
            .map(|index| related.remove(index).1);
        let mut diagnostic = Diagnostic::error(message)
            .with_severity(severity)
            .label(span_of(place), own_label.unwrap_or_default());
        help.into_iter().for_each(|help| diagnostic.add_help(help));
        for (other, label) in related {
            let is_drawn = other.file == place.file && other.offset != place.offset;
            if is_drawn {
                diagnostic = diagnostic.label(span_of(other), &label);
            }
            if let Some(row) = other.row {
                diagnostic.add_help(format!(
                    "{label} for {}",
                    describe_row(&self.files, &self.rows, row)
                ));
            } else if !is_drawn {
                diagnostic.add_help(format!(
                    "{label} at {}:{}",
                    file_name(&self.files, other.file),
                    other.line
                ));
            }
        }
        self.report_in(place.file, place.row, diagnostic);
    }
}
