//! Text to an [`Expression`].

use super::{Comparison, Expression, Filter};
use crate::dataset::{Datum, NoField};
use crate::limits;
use crate::names::{code, quote, suggest_or_list};

type Parsed<T = Expression> = Result<T, NoField>;

const USAGE: &str =
    "write it like this: task.repo != 'sympy/sympy' and (task.cpus | default(2)) <= 4";

/// The text of a `where=`.
pub(crate) fn parse_condition(text: &str) -> Parsed {
    let mut parser = Parser::new(text)?;
    let condition = parser.any()?;
    parser.finish(condition)
}

/// What is between the braces. A field's name may hold anything but a `|`.
pub(crate) fn parse_placeholder(text: &str) -> Parsed {
    let (path, filters) = text.split_at(text.find('|').unwrap_or(text.len()));
    let mut parser = Parser::new(filters)?;
    let filtered = parser.filters(field(path.trim()))?;
    parser.finish(filtered)
}

fn field(path: &str) -> Expression {
    let (name, field) = path.split_once('.').unwrap_or((path, ""));
    Expression::Field {
        name: name.to_owned(),
        field: field.to_owned(),
    }
}

struct Parser<'a> {
    /// It never starts with a space.
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Parsed<Self> {
        if text.len() > limits::ARGUMENT_BYTES {
            return Err(NoField::new(
                "this expression is longer than the limit of 128 KiB",
                "mark the items in the dataset instead",
            ));
        }
        Ok(Self {
            rest: text.trim_start(),
            depth: 0,
        })
    }

    fn finish(&self, expression: Expression) -> Parsed {
        match self.rest {
            "" => Ok(expression),
            _ => self.expected("the end"),
        }
    }

    fn expected<T>(&self, what: &str) -> Parsed<T> {
        let message = match self.rest {
            "" => format!("expected {what} at the end of this expression"),
            rest => format!("expected {what} at {}", quote(rest)),
        };
        let help = match self.rest.chars().next() {
            Some('=') => "`==` compares",
            Some('&' | '!') => "write `and`, `or` and `not`",
            Some('{') => "inside an expression, a field needs no braces",
            _ => USAGE,
        };
        Err(NoField::new(message, help))
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start();
        taken
    }

    fn take(&mut self, sign: &str) -> bool {
        self.rest.starts_with(sign) && !self.advance(sign.len()).is_empty()
    }

    fn next_word(&self) -> &'a str {
        let is_end = |c: char| !c.is_alphanumeric() && !"_-.".contains(c);
        self.rest.split(is_end).next().unwrap_or_default()
    }

    fn take_word(&mut self, word: &str) -> bool {
        self.next_word() == word && self.take(word)
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Parsed) -> Parsed {
        if self.depth == limits::NESTING {
            let message = format!(
                "this expression is nested deeper than the limit of {}",
                limits::NESTING
            );
            return Err(NoField::new(message, "write it with fewer brackets"));
        }
        self.depth += 1;
        let inner = parse(self);
        self.depth -= 1;
        inner
    }

    fn joined(
        &mut self,
        word: &str,
        parse: fn(&mut Self) -> Parsed,
        join: fn(Vec<Expression>) -> Expression,
    ) -> Parsed {
        let mut parts = vec![parse(self)?];
        while self.take_word(word) {
            parts.push(parse(self)?);
        }
        Ok(match parts.len() {
            1 => parts.remove(0),
            _ => join(parts),
        })
    }

    fn any(&mut self) -> Parsed {
        self.joined("or", Self::all, Expression::Any)
    }

    fn all(&mut self) -> Parsed {
        self.joined("and", Self::test, Expression::All)
    }

    fn test(&mut self) -> Parsed {
        if self.take_word("not") {
            return Ok(Expression::Not(self.nested(Self::test)?.into()));
        }
        let left = self.filtered()?;
        let asks_if_defined = self.take_word("is");
        let is_negated = self.take_word("not");
        let test = if asks_if_defined {
            if !self.take_word("defined") {
                return self.expected("`defined`");
            }
            Expression::Defined(left.into())
        } else if self.take_word("in") {
            Expression::Compared(left.into(), Comparison::In, self.filtered()?.into())
        } else if is_negated {
            return self.expected("`in`");
        } else if let Some((_, how)) = Comparison::SIGNS.iter().find(|(sign, _)| self.take(sign)) {
            Expression::Compared(left.into(), *how, self.filtered()?.into())
        } else {
            left
        };
        Ok(if is_negated {
            Expression::Not(test.into())
        } else {
            test
        })
    }

    fn filtered(&mut self) -> Parsed {
        let input = self.operand()?;
        self.filters(input)
    }

    fn filters(&mut self, input: Expression) -> Parsed {
        let mut filters = Vec::new();
        while self.take("|") {
            let name = self.advance(self.next_word().len());
            if name.is_empty() {
                return self.expected("a filter");
            }
            let Some((_, filter, count, usage)) = Filter::ALL.iter().find(|it| it.0 == name) else {
                let names = Filter::ALL.iter().map(|it| it.0);
                return Err(NoField::new(
                    format!("unknown filter {}", code(name)),
                    suggest_or_list(name, names, "the filters are"),
                ));
            };
            let arguments = if self.take("(") {
                self.until(")")?
            } else {
                Vec::new()
            };
            if !count.contains(&arguments.len()) {
                return Err(NoField::new(
                    format!("`{name}` has the wrong number of values"),
                    format!("write it like this: {usage}"),
                ));
            }
            filters.push((*filter, arguments));
        }
        Ok(if filters.is_empty() {
            input
        } else {
            Expression::Filtered(input.into(), filters)
        })
    }

    fn until(&mut self, closing: &str) -> Parsed<Vec<Expression>> {
        let mut parts = Vec::new();
        while !self.take(closing) {
            parts.push(self.nested(Self::any)?);
            if !self.take(",") && !self.rest.starts_with(closing) {
                return self.expected(&format!("`,` or `{closing}`"));
            }
        }
        Ok(parts)
    }

    fn operand(&mut self) -> Parsed {
        if self.take("(") {
            let inner = self.nested(Self::any)?;
            return if self.take(")") {
                Ok(inner)
            } else {
                self.expected("`)`")
            };
        }
        if self.take("[") {
            let elements = self.until("]")?.into_iter().map(|element| match element {
                Expression::Literal(datum) => Ok(datum),
                _ => Err(NoField::new(
                    "a list holds only numbers and text in quotes",
                    "write it like this: ['a', 'b']",
                )),
            });
            let list = Datum::List(elements.collect::<Parsed<_>>()?);
            return Ok(Expression::Literal(list));
        }
        if self.rest.starts_with(['\'', '"']) {
            return Ok(Expression::Literal(Datum::Text(self.quoted()?.into())));
        }
        let word = self.next_word();
        let operand = match word {
            "true" | "True" => Expression::Literal(Datum::Flag(true)),
            "false" | "False" => Expression::Literal(Datum::Flag(false)),
            _ if word.starts_with(|c: char| c.is_alphabetic() || c == '_') => field(word),
            _ if word.parse().is_ok_and(f64::is_finite) => {
                Expression::Literal(Datum::Number(word.into()))
            }
            _ => return self.expected("a field, a number or text in quotes"),
        };
        self.advance(word.len());
        Ok(operand)
    }

    fn quoted(&mut self) -> Parsed<String> {
        let mut characters = self.rest.char_indices();
        let opening = characters.next().map(|(_, c)| c);
        let mut text = String::new();
        while let Some((offset, c)) = characters.next() {
            match c {
                _ if Some(c) == opening => {
                    self.advance(offset + 1);
                    return Ok(text);
                }
                '\\' => match characters.next() {
                    Some((_, 'n')) => text.push('\n'),
                    Some((_, 't')) => text.push('\t'),
                    Some((_, c @ ('\\' | '\'' | '"'))) => text.push(c),
                    Some((_, c)) => text.extend(['\\', c]),
                    None => {}
                },
                _ => text.push(c),
            }
        }
        Err(NoField::new(
            format!("the quote of {} is never closed", quote(self.rest)),
            USAGE,
        ))
    }
}
