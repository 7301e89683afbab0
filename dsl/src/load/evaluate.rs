//! Expressions, with the variables and the items that are in scope.

use std::path::{Component, Path};
use std::rc::Rc;

use super::placeholders::{Binding, Text};
use super::values::Values;
use crate::dataset::{Datum, Item, NoField};
use crate::expression::{Expression, Filter, Origin, Outcome, is_true, parse_condition};
use crate::names::{code, quote, suggest};
use crate::syntax::{Span, Statement};

/// An error without a problem has been reported already.
pub(super) type Evaluated<T = Outcome> = Result<T, Option<NoField>>;

/// The text of a `where=`, which needs no braces but may have them.
pub(super) fn condition_text(text: &str) -> &str {
    let inner = text.trim().strip_prefix("{{");
    inner.and_then(|it| it.strip_suffix("}}")).unwrap_or(text)
}

/// Gives `None` for a value that is missing, null or empty.
fn present(value: Evaluated) -> Evaluated<Option<Outcome>> {
    match value {
        Ok(value) => Ok(Some(value).filter(|value| !value.datum.is_blank())),
        Err(Some(problem)) if problem.is_absent => Ok(None),
        Err(problem) => Err(problem),
    }
}

impl Values {
    /// Whether the statement has no `where=`, or one that holds.
    pub(super) fn is_wanted(&mut self, statement: &Statement) -> Option<bool> {
        let Some(value) = statement.property("where") else {
            return Some(true);
        };
        let key = (self.context.script.index, value.span);
        let parsed = self
            .conditions
            .entry(key)
            .or_insert_with(|| parse_condition(condition_text(&value.text)).map(Rc::new));
        let outcome = match parsed.clone() {
            Ok(condition) => self.holds(&condition, value.span),
            Err(problem) => Err(Some(problem)),
        };
        self.reported(outcome, value.span)
    }

    pub(super) fn reported<T>(&mut self, outcome: Evaluated<T>, span: Span) -> Option<T> {
        let problem = match outcome {
            Ok(value) => return Some(value),
            Err(problem) => problem?,
        };
        let mut error = crate::Diagnostic::error(problem.message)
            .at(span)
            .help(problem.help);
        if problem.is_absent {
            error.add_help("if some items lack it, add `| default(…)`".to_owned());
        }
        self.context.report(error);
        None
    }

    fn holds(&mut self, condition: &Expression, span: Span) -> Evaluated<bool> {
        Ok(is_true(&self.evaluate(condition, span)?.datum)?)
    }

    /// Never gives a null.
    pub(super) fn evaluate(&mut self, expression: &Expression, span: Span) -> Evaluated {
        // Each step costs something, or a long expression could be multiplied for free.
        self.context.spend(span, 1).ok_or(None)?;
        let flag = match expression {
            Expression::Literal(datum) => return Ok(Outcome::literal(datum.clone())),
            Expression::Field { name, field } => return self.look_up(name, field),
            Expression::Filtered(input, filters) => {
                let mut value = self.evaluate(input, span);
                for (filter, arguments) in filters {
                    value = self.filter(value, *filter, arguments, span);
                }
                return value;
            }
            Expression::Compared(left, comparison, right) => {
                comparison.holds(&self.evaluate(left, span)?, &self.evaluate(right, span)?)?
            }
            Expression::Defined(inner) => present(self.evaluate(inner, span))?.is_some(),
            Expression::Not(inner) => !self.holds(inner, span)?,
            Expression::All(parts) => !self.finds(false, parts, span)?,
            Expression::Any(parts) => self.finds(true, parts, span)?,
        };
        Ok(Outcome::literal(Datum::Flag(flag)))
    }

    /// Stops at the first part that gives `wanted`.
    fn finds(&mut self, wanted: bool, parts: &[Expression], span: Span) -> Evaluated<bool> {
        for part in parts {
            if self.holds(part, span)? == wanted {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn filter(
        &mut self,
        input: Evaluated,
        filter: Filter,
        arguments: &[Expression],
        span: Span,
    ) -> Evaluated {
        let apply = match filter {
            Filter::Default => {
                return present(input)?.map_or_else(|| self.evaluate(&arguments[0], span), Ok);
            }
            Filter::Has => {
                let name = self.evaluate(&arguments[0], span)?;
                return self.has(&input?, &name.datum.text());
            }
            Filter::Pure(apply) => apply,
        };
        let mut value = input?;
        let mut given = Vec::new();
        for argument in arguments {
            let argument = self.evaluate(argument, span)?;
            value.origin = value.origin.max(argument.origin);
            value.has_doubtful_points |= argument.has_doubtful_points;
            given.push(argument.datum);
        }
        if value.origin == Origin::Folder {
            value.origin = Origin::Data;
        }
        let made = apply(&value.datum, &given)?;
        if let (Datum::Text(before), Datum::Text(after)) = (&value.datum, &made) {
            let growth = after.len().saturating_sub(before.len());
            self.context.spend(span, growth).ok_or(None)?;
        }
        Ok(value.with(made))
    }

    fn has(&mut self, folder: &Outcome, name: &str) -> Evaluated {
        let check = |path: &str| {
            let mut components = Path::new(path).components();
            if components.all(|it| matches!(it, Component::Normal(_) | Component::CurDir)) {
                return Ok(());
            }
            Err(NoField::new(
                format!(
                    "`has` may not look outside a folder, as {} does",
                    quote(path)
                ),
                "write it like this: task.path | has('environment/Dockerfile')",
            ))
        };
        check(name)?;
        if folder.origin == Origin::Data {
            check(&folder.datum.text())?;
        }
        let path = self.resolve(&folder.datum.text()).join(name);
        let exists = path.exists();
        self.watched.files.insert(path);
        Ok(Outcome::literal(Datum::Flag(exists)))
    }

    pub(super) fn look_up(&self, name: &str, field: &str) -> Evaluated {
        let value = match self.binding(name) {
            Some(Binding::Item(dataset, index)) => {
                let item = &dataset.items[*index];
                Outcome {
                    datum: item.field(field)?,
                    origin: match item {
                        Item::Folder { .. } if field == "path" => Origin::Folder,
                        _ => Origin::Data,
                    },
                    has_doubtful_points: dataset.has_decimal_commas,
                }
            }
            Some(Binding::Element(element)) => element.with(element.datum.descend(name, field)?),
            _ => {
                let text = self.plain_value(name, field)?;
                Outcome {
                    datum: Datum::Text(text.text.as_str().into()),
                    origin: match (text.data.is_empty(), text.filled.is_empty()) {
                        (false, _) => Origin::Data,
                        // It may hold a folder's path.
                        (true, false) if self.binding(name).is_some() => Origin::Folder,
                        (true, _) => Origin::Variable,
                    },
                    has_doubtful_points: text.has_doubtful_points,
                }
            }
        };
        match value.datum {
            Datum::Null => Err(Some(NoField::null(if field.is_empty() {
                name
            } else {
                field
            }))),
            _ => Ok(value),
        }
    }

    pub(super) fn binding(&self, name: &str) -> Option<&Binding> {
        let found = self.bindings.iter().find(|(bound, _)| bound == name);
        found.map(|(_, binding)| binding)
    }

    /// Of a `var`, or of an item of `values`.
    pub(super) fn plain_value(&self, name: &str, field: &str) -> Evaluated<&Text> {
        let text = match (self.binding(name), self.vars.get(name)) {
            (Some(Binding::Value(text)), _) => text,
            (_, Some((_, text))) => text.as_ref().ok_or(None)?,
            _ => return Err(Some(self.unknown_variable(name))),
        };
        if !field.is_empty() {
            return Err(Some(NoField::new(
                format!("{} is one value, without fields", code(name)),
                format!("write {}", code(&format!("{{{{{name}}}}}"))),
            )));
        }
        Ok(text)
    }

    /// The variable that `name` is a likely slip for.
    pub(super) fn similar_variable(&self, name: &str) -> Option<&str> {
        let bound = self.bindings.iter().map(|(name, _)| name);
        let known = bound.chain(self.vars.keys().take(1000));
        suggest(name, known.map(String::as_str))
    }

    fn unknown_variable(&self, name: &str) -> NoField {
        let help = match self.similar_variable(name) {
            Some(meant) => format!("did you mean {}?", code(meant)),
            None => "declare it with `var` or `each`. For the braces themselves, write `{{{{`. In an expression, \
                     text goes in quotes"
                .to_owned(),
        };
        NoField::new(format!("unknown variable {}", code(name)), help)
    }
}
