//! `{{name}}` and `{{row.field}}`. What a placeholder yields is never scanned again.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use super::values::Values;
use crate::dataset::{Dataset, NoField};
use crate::names::{code, suggest};
use crate::syntax::{Statement, Value};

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
}

pub(super) enum Binding {
    Value(Rc<Text>),
    Item(Rc<Dataset>, usize),
}

enum Piece<'a> {
    Literal(&'a str),
    /// The field is empty if there is none.
    Placeholder {
        name: &'a str,
        field: &'a str,
        written: &'a str,
    },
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
            Some(0) => placeholder(rest).unwrap_or((Piece::Literal("{"), 1)),
            Some(start) => (Piece::Literal(&rest[..start]), start),
        };
        rest = &rest[length..];
        Some(piece)
    })
}

fn placeholder(text: &str) -> Option<(Piece<'_>, usize)> {
    let end = 2 + text[2..].find(['{', '}', '\n'])?;
    let inner = text[2..end].trim();
    let (name, field) = inner.split_once('.').unwrap_or((inner, ""));
    let is_placeholder =
        text[end..].starts_with("}}") && is_variable_name(name) && inner.len() <= 256;
    is_placeholder.then(|| {
        (
            Piece::Placeholder {
                name,
                field,
                written: &text[..end + 2],
            },
            end + 2,
        )
    })
}

/// Adds the fields of `variable` that the statements use.
pub(super) fn collect_fields(
    statements: &[Statement],
    variable: &str,
    fields: &mut BTreeSet<String>,
) {
    for statement in statements {
        let values = statement
            .arguments
            .iter()
            .chain(statement.properties.iter().map(|property| &property.value));
        for piece in values.flat_map(|value| pieces(&value.text)) {
            if let Piece::Placeholder { name, field, .. } = piece
                && name == variable
            {
                fields.insert(field.to_owned());
            }
        }
        collect_fields(&statement.children, variable, fields);
    }
}

impl Values {
    pub(super) fn is_bound(&self, name: &str) -> bool {
        self.vars.contains_key(name) || self.bindings.iter().any(|(bound, _)| bound == name)
    }

    pub(super) fn expand(&mut self, value: &Value) -> Option<Text> {
        let mut out = Text::default();
        let mut is_whole = true;
        for piece in pieces(&value.text) {
            let before = (out.text.len(), out.data.len() + out.filled.len());
            match piece {
                Piece::Literal(text) => out.text.push_str(text),
                Piece::Placeholder {
                    name,
                    field,
                    written,
                } => {
                    if let Err(problem) = self.append(name, field, &mut out) {
                        is_whole = false;
                        if let Some(NoField { message, help }) = problem {
                            self.context.refuse_with::<()>(
                                self.context.span_within(value, written),
                                message,
                                help,
                            );
                        }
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

    /// An error without a problem has been reported already.
    fn append(&self, name: &str, field: &str, out: &mut Text) -> Result<(), Option<NoField>> {
        let text = match self.bindings.iter().find(|(bound, _)| bound == name) {
            Some((_, Binding::Item(dataset, index))) => {
                let field = dataset.items[*index].field(field)?;
                let start = out.text.len();
                out.text.push_str(&field.text);
                out.has_doubtful_points |= dataset.has_decimal_commas;
                out.data
                    .extend((!field.trusted).then_some(start..out.text.len()));
                return Ok(());
            }
            Some((_, Binding::Value(text))) => text,
            None => self
                .vars
                .get(name)
                .ok_or_else(|| self.unknown_variable(name))?
                .1
                .as_ref()
                .ok_or(None)?,
        };
        if !field.is_empty() {
            let message = format!("{} is one value, without fields", code(name));
            return Err(Some(NoField {
                message,
                help: format!("write {}", code(&format!("{{{{{name}}}}}"))),
            }));
        }
        out.append(text);
        Ok(())
    }

    fn unknown_variable(&self, name: &str) -> NoField {
        let known = self
            .bindings
            .iter()
            .map(|(name, _)| name)
            .chain(self.vars.keys().take(1000));
        let help = match suggest(name, known.map(String::as_str)) {
            Some(meant) => format!("did you mean {}?", code(meant)),
            None => "declare it with `var` or `each`. For the braces themselves, write `{{{{`"
                .to_owned(),
        };
        NoField {
            message: format!("unknown variable {}", code(name)),
            help,
        }
    }

    /// A placeholder in a command would run as braces, where its author surely expected a value.
    pub(super) fn refuse_placeholders(&mut self, command: &Value) {
        let found = pieces(&command.text).find_map(|piece| match piece {
            Piece::Placeholder {
                name,
                field,
                written,
            } if self.is_bound(name) => Some((name, field, written)),
            _ => None,
        });
        let Some((name, field, written)) = found else {
            return;
        };
        let variable = if field.is_empty() { name } else { field }
            .to_uppercase()
            .replace(|c: char| !c.is_alphanumeric(), "_");
        let error = crate::Diagnostic::error(format!("{} is not expanded inside a command", code(written)))
            .at(self.context.span_within(command, written))
            .help(format!(
                "pass it with `env {variable}=\"{written}\"`, and write `\\\"${variable}\\\"` in the command. \
                 If the braces are meant, rename the variable"
            ));
        self.context
            .report_in(self.context.script.index, None, error);
    }
}
