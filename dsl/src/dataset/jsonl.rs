//! JSON Lines: one object a line.

use super::{Dataset, Item, too_many_rows};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::syntax::Span;
use crate::text::SourceFile;

/// More than these are the same mistake again.
const REPORTED_LINES: usize = 5;

pub(crate) fn read(source: &SourceFile) -> Dataset {
    let mut dataset = Dataset::default();
    let mut end = 0;
    for (line, written) in (1..).zip(source.text.split_inclusive('\n')) {
        end += written.len();
        // Files that were joined with `cat` have a byte order mark at the start of each.
        let json = written.trim_start_matches(|c: char| c == '\u{feff}' || c.is_whitespace());
        let start = end - json.len();
        let json = json.trim_end();
        if json.is_empty() {
            continue;
        }
        if dataset.items.len() == limits::ROWS {
            return Dataset {
                errors: vec![too_many_rows()],
                ..Dataset::default()
            };
        }
        let error = match serde_json::from_str(json) {
            Ok(fields) => {
                dataset.items.push(Item::Line { line, fields });
                continue;
            }
            Err(error) => error,
        };
        let at = json.floor_char_boundary(error.column().saturating_sub(1).min(json.len() - 1));
        let reason = error.to_string();
        let reason = if error.is_data() {
            ""
        } else {
            reason.split(" at line ").next().unwrap_or_default()
        };
        let diagnostic = Diagnostic::error(format!("line {line} is not a JSON object"))
            .label(
                Span::new(start + at, start + json.ceil_char_boundary(at + 1)),
                reason,
            )
            .in_file(source);
        let is_whole_document = dataset.items.is_empty() && (json.starts_with('[') || json == "{");
        dataset
            .errors
            .push(diagnostic.help(match json.chars().next() {
                Some('[') => {
                    "JSON Lines has one object a line, not an array: read that with `json=`"
                }
                _ if is_whole_document => {
                    "JSON Lines has each object on one line: `jq -c .` converts it"
                }
                _ => "JSON Lines has one object a line, such as {\"id\": \"a\"}",
            }));
        if is_whole_document || dataset.errors.len() == REPORTED_LINES {
            break;
        }
    }
    dataset
}
