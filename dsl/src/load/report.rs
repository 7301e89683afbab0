//! Collects diagnostics. A mistake inside an `each` is told once, with the items that it affects.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::describe::describe_row;
use crate::diagnostic::{Diagnostic, Diagnostics, Severity};
use crate::limits;
use crate::spec::Row;
use crate::syntax::Span;

/// How many of the items that share a mistake are named.
const NAMED_ROWS: usize = 4;

struct Finding {
    diagnostic: Diagnostic,
    /// The file and the offset.
    order: (u32, u32),
    first_rows: Vec<u32>,
    last_row: Option<u32>,
    row_count: usize,
}

#[derive(Default)]
pub(super) struct Findings {
    list: Vec<Finding>,
    /// By file, span and whether it is an error. Outside an `each`, by the message too.
    seen: HashMap<(u32, Span, bool, String), usize>,
    /// By file, in the order of the text.
    muted: HashMap<u32, Vec<Span>>,
    errors: usize,
}

impl Findings {
    pub fn mute(&mut self, file: u32, spans: Vec<Span>) {
        self.muted.insert(file, spans);
    }

    pub fn add(&mut self, file: u32, row: Option<u32>, diagnostic: Diagnostic) {
        let span = diagnostic.span().unwrap_or_default();
        let mut muted = self.muted.get(&file).into_iter().flatten();
        if muted.any(|muted| (muted.start..muted.end).contains(&span.start)) {
            return;
        }
        let is_error = diagnostic.severity() == Severity::Error;
        let key = (
            file,
            span,
            is_error,
            if row.is_some() {
                String::new()
            } else {
                diagnostic.message().to_owned()
            },
        );
        let index = match self.seen.get(&key) {
            Some(index) => *index,
            None => {
                let Some(index) = self.push((file, span.start), diagnostic) else {
                    return;
                };
                self.seen.insert(key, index);
                index
            }
        };
        let finding = &mut self.list[index];
        if let Some(row) = row.filter(|row| finding.last_row != Some(*row)) {
            finding
                .first_rows
                .extend((finding.row_count < NAMED_ROWS).then_some(row));
            finding.last_row = Some(row);
            finding.row_count += 1;
        }
    }

    /// Errors and warnings are limited apart, so that warnings cannot crowd out an error.
    pub fn push(&mut self, order: (u32, u32), diagnostic: Diagnostic) -> Option<usize> {
        let is_error = diagnostic.severity() == Severity::Error;
        if limits::DIAGNOSTICS
            == if is_error {
                self.errors
            } else {
                self.list.len() - self.errors
            }
        {
            return None;
        }
        self.errors += usize::from(is_error);
        self.list.push(Finding {
            diagnostic,
            order,
            first_rows: Vec::new(),
            last_row: None,
            row_count: 0,
        });
        Some(self.list.len() - 1)
    }

    pub fn finish(mut self, files: &[PathBuf], rows: &[Row]) -> Diagnostics {
        self.list.sort_by_key(|finding| finding.order);
        let mut diagnostics = Vec::new();
        for Finding {
            mut diagnostic,
            first_rows,
            row_count,
            ..
        } in self.list
        {
            let named: Vec<String> = first_rows
                .iter()
                .map(|row| describe_row(files, rows, *row))
                .collect();
            if let Some((first, others)) = named.split_first() {
                diagnostic.add_help(format!("for {first}"));
                match row_count - named.len() {
                    _ if others.is_empty() => {}
                    0 => diagnostic.add_help(format!("likewise for {}", others.join("; "))),
                    more => diagnostic.add_help(format!(
                        "likewise for {}; and {more} more",
                        others.join("; ")
                    )),
                }
            }
            diagnostics.push(diagnostic);
        }
        if self.errors == limits::DIAGNOSTICS {
            diagnostics.push(Diagnostic::error(format!(
                "stopped after {} errors",
                limits::DIAGNOSTICS
            )));
        }
        Diagnostics(diagnostics)
    }
}
