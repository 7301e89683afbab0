//! `{{name}}`, `{{row.field}}` and `{{row.field | filter}}`. What a placeholder yields is never scanned again.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use super::evaluate::{Evaluated, condition_text};
use super::values::Values;
use crate::dataset::Dataset;
use crate::expression::{Expression, Origin, Outcome, parse_condition, parse_placeholder};
use crate::names::{code, quote};
use crate::syntax::{Statement, Value};

/// The most bytes of a variable with its field, and of the filters after them.
const LONGEST_FIELD: usize = 256;
const LONGEST_FILTERS: usize = 1024;

/// Expanded text.
#[derive(Clone, Default)]
pub(super) struct Text {
    pub text: String,
    /// The parts that a dataset supplied.
    pub data: Vec<Range<usize>>,
    /// The parts that any placeholder supplied.
    pub filled: Vec<Range<usize>>,
    /// Some of it is from a dataset in which a point may set thousands apart.
    pub has_doubtful_points: bool,
}

impl Text {
    fn append(&mut self, other: &Text) {
        let shift = self.text.len();
        self.data.extend(
            other
                .data
                .iter()
                .map(|range| range.start + shift..range.end + shift),
        );
        self.text.push_str(&other.text);
        self.has_doubtful_points |= other.has_doubtful_points;
    }

    pub fn push(&mut self, value: &Outcome) {
        let start = self.text.len();
        self.text.push_str(&value.datum.text());
        self.has_doubtful_points |= value.has_doubtful_points;
        self.data
            .extend((value.origin == Origin::Data).then_some(start..self.text.len()));
    }
}

#[derive(Clone)]
pub(super) enum Binding {
    Value(Rc<Text>),
    Item(Rc<Dataset>, usize),
    /// Of a `list=`.
    Element(Outcome),
}

enum Piece<'a> {
    Literal(&'a str),
    Placeholder(Placeholder<'a>),
}

#[derive(Clone, Copy)]
struct Placeholder<'a> {
    name: &'a str,
    /// Empty if there is none.
    field: &'a str,
    has_filters: bool,
    /// With its braces.
    written: &'a str,
}

impl Placeholder<'_> {
    fn inner(&self) -> &str {
        &self.written[2..self.written.len() - 2]
    }
}

pub(super) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || c == '_' || c == '-')
}

/// Braces around anything but a name are left alone, and `{{{{` stands for `{{`.
fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let (piece, length) = match rest.find("{{") {
            None if rest.is_empty() => return None,
            None => (Piece::Literal(rest), rest.len()),
            Some(0) if rest.starts_with("{{{{") => (Piece::Literal("{{"), 4),
            Some(0) => match placeholder(rest) {
                Some(found) => (Piece::Placeholder(found), found.written.len()),
                None => (Piece::Literal("{"), 1),
            },
            Some(start) => (Piece::Literal(&rest[..start]), start),
        };
        rest = &rest[length..];
        Some(piece)
    })
}

fn placeholder(text: &str) -> Option<Placeholder<'_>> {
    let mut end = 2 + text[2..].find(['{', '}', '\n', '|'])?;
    let path = text[2..end].trim();
    let (name, field) = path.split_once('.').unwrap_or((path, ""));
    if !is_variable_name(name) || path.len() > LONGEST_FIELD {
        return None;
    }
    let has_filters = text[end..].starts_with('|');
    if has_filters {
        // A quote that is never closed is for the parser to refuse.
        let filters = &text[end..];
        end += end_of_filters(filters).or_else(|| filters.find(['{', '}']))?;
    }
    text[end..].starts_with("}}").then(|| Placeholder {
        name,
        field,
        has_filters,
        written: &text[..end + 2],
    })
}

/// The first `}}` that is not in quotes.
fn end_of_filters(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate().take(LONGEST_FILTERS);
    let mut quote = None;
    while let Some((offset, byte)) = bytes.next() {
        match (quote, byte) {
            (None, b'}') if text[offset..].starts_with("}}") => return Some(offset),
            (None, b'\'' | b'"') => quote = Some(byte),
            (Some(_), b'\\') => drop(bytes.next()),
            _ if quote == Some(byte) => quote = None,
            _ => {}
        }
    }
    None
}

/// The placeholder that is all of `text`.
fn only_placeholder(text: &str) -> Option<Placeholder<'_>> {
    match pieces(text).next()? {
        Piece::Placeholder(found) if found.written == text => Some(found),
        _ => None,
    }
}

pub(crate) fn is_one_placeholder(text: &str) -> bool {
    only_placeholder(text).is_some()
}

/// Adds the fields of `variable` that the statement and its block use.
pub(super) fn collect_fields(statement: &Statement, variable: &str, fields: &mut BTreeSet<String>) {
    let values = statement
        .arguments
        .iter()
        .chain(statement.properties.iter().map(|property| &property.value));
    let placeholders =
        values
            .flat_map(|value| pieces(&value.text))
            .filter_map(|piece| match piece {
                Piece::Placeholder(found) => parse_placeholder(found.inner()).ok(),
                Piece::Literal(_) => None,
            });
    let condition = statement
        .property("where")
        .and_then(|value| parse_condition(condition_text(&value.text)).ok());
    for expression in placeholders.chain(condition) {
        let used = expression.fields().into_iter();
        fields.extend(used.filter(|it| it.0 == variable).map(|it| it.1.to_owned()));
    }
    for child in &statement.children {
        collect_fields(child, variable, fields);
    }
}

impl Values {
    pub(super) fn is_bound(&self, name: &str) -> bool {
        self.vars.contains_key(name) || self.binding(name).is_some()
    }

    pub(super) fn expand(&mut self, value: &Value) -> Option<Text> {
        let mut out = Text::default();
        let mut is_whole = true;
        for piece in pieces(&value.text) {
            let before = (out.text.len(), out.data.len() + out.filled.len());
            match piece {
                Piece::Literal(text) => out.text.push_str(text),
                Piece::Placeholder(found) if self.is_foreign(found) => {
                    out.text.push_str(found.written)
                }
                Piece::Placeholder(found) => {
                    if let Err(problem) = self.append(value, found, &mut out) {
                        is_whole = false;
                        let span = self.context.span_within(value, found.written);
                        self.reported::<()>(Err(problem), span);
                    }
                    out.filled.push(before.0..out.text.len());
                }
            }
            // Empty pieces cost something too, or they could be multiplied for free.
            let ranges = out.data.len() + out.filled.len() - before.1;
            self.context.spend(
                value.span,
                1 + out.text.len() - before.0 + size_of::<Range<usize>>() * ranges,
            )?;
        }
        is_whole.then_some(out)
    }

    /// Such as `{{ title | upper }}` in a template that a step writes for another program.
    fn is_foreign(&self, found: Placeholder) -> bool {
        found.has_filters
            && found.field.is_empty()
            && !self.is_bound(found.name)
            && self.similar_variable(found.name).is_none()
    }

    fn append(&mut self, value: &Value, found: Placeholder, out: &mut Text) -> Evaluated<()> {
        match self.binding(found.name) {
            // It knows which of its parts a dataset supplied.
            None | Some(Binding::Value(_)) if !found.has_filters => {
                out.append(self.plain_value(found.name, found.field)?)
            }
            _ => out.push(&self.outcome(value, found)?),
        }
        Ok(())
    }

    fn parsed_placeholder(&mut self, found: Placeholder) -> Evaluated<Rc<Expression>> {
        if let Some(expression) = self.placeholders.get(found.written) {
            return Ok(expression.clone());
        }
        let expression = Rc::new(parse_placeholder(found.inner())?);
        self.placeholders
            .insert(found.written.to_owned(), expression.clone());
        Ok(expression)
    }

    fn outcome(&mut self, value: &Value, found: Placeholder) -> Evaluated {
        if !found.has_filters {
            return self.look_up(found.name, found.field);
        }
        let expression = self.parsed_placeholder(found)?;
        self.evaluate(&expression, value.span)
    }

    /// What a value that is one placeholder stands for, which may be a list or a map.
    pub(super) fn whole(&mut self, value: &Value) -> Option<Outcome> {
        let Some(found) = only_placeholder(&value.text) else {
            return self.context.refuse_with(
                value.span,
                format!("expected one field, not {}", quote(&value.text)),
                "write one placeholder and nothing else, such as \"{{task.tests}}\"",
            );
        };
        let outcome = self.outcome(value, found);
        self.reported(outcome, value.span)
    }

    /// The text of a `script=`. It is all from one field, so no field that is meant as text is spliced into it.
    pub(super) fn script_text(&mut self, value: &Value) -> Option<String> {
        let is_one_field = only_placeholder(&value.text).is_some_and(|found| {
            // One that cannot be parsed is refused below.
            let parsed = self.parsed_placeholder(found).ok();
            let is_spliced = matches!(self.binding(found.name), Some(Binding::Value(text))
                if text.data.iter().any(|data| data.len() < text.text.len()));
            !is_spliced && parsed.is_none_or(|expression| expression.fields().len() == 1)
        });
        if !is_one_field {
            return self.context.refuse_with(
                value.span,
                "`script=` takes one field, and nothing around it",
                "write `script=\"{{task.command}}\"`, and pass other fields with `env`",
            );
        }
        let script = self.whole(value)?.datum;
        if script.is_collection() {
            return self.context.refuse_with(
                value.span,
                format!("expected a command, not {}", quote(&script.text())),
                "for a list of commands, add `| join(' && ')`",
            );
        }
        Some(script.text().into())
    }

    /// A placeholder in a command would run as braces, where its author surely expected a value.
    pub(super) fn refuse_placeholders(&mut self, command: &Value) {
        let found = pieces(&command.text).find_map(|piece| match piece {
            Piece::Placeholder(found) if self.is_bound(found.name) => Some(found),
            _ => None,
        });
        let Some(Placeholder {
            name,
            field,
            written,
            ..
        }) = found
        else {
            return;
        };
        let variable = if field.is_empty() { name } else { field }
            .to_uppercase()
            .replace(|c: char| !c.is_alphanumeric(), "_");
        let error = crate::Diagnostic::error(format!("{} is not expanded inside a command", code(written)))
            .at(self.context.span_within(command, written))
            .help(format!(
                "pass it with `env {variable}=\"{written}\"`, and write `\\\"${variable}\\\"` in the command. \
                 For a field that is itself a command, write `script=\"{written}\"`. \
                 If the braces are meant, rename the variable"
            ));
        self.context
            .report_in(self.context.script.index, None, error);
    }
}
