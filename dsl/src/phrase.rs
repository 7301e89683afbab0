//! Text in which `$NAME` stands for a variable of the sandbox, as in a Dockerfile. Nothing in it is ever run.

use std::fmt;
use std::iter::Peekable;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Defaults within defaults.
const DEEPEST: usize = 8;
/// Variables can double a value at every step.
const LONGEST: usize = 1 << 20;

/// A value or a path of a step. Plain text is stored and hashed as a string.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Phrase {
    Plain(String),
    Parts(Vec<PhrasePart>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PhrasePart {
    Text(String),
    Variable(String),
    /// `${NAME-word}`, or with `if_set` `${NAME+word}`. With a `:` before the sign, an empty variable counts as unset.
    Choice {
        name: String,
        if_set: bool,
        colon: bool,
        word: Phrase,
    },
}

impl Phrase {
    /// A `$` that begins none of the known forms stays as it is.
    pub fn parse(text: &str) -> Self {
        Self::parse_around(text, &[]).0
    }

    /// The `verbatim` ranges, which are in order, are only ever text. Also says whether every `${` was understood.
    pub(crate) fn parse_around(text: &str, verbatim: &[Range<usize>]) -> (Self, bool) {
        if !text.contains('$') {
            return (text.into(), true);
        }
        let mut ranges = verbatim.iter().peekable();
        let mut symbols = Vec::new();
        for (offset, character) in text.char_indices() {
            while let Some(range) = ranges.next_if(|range| range.end <= offset) {
                // Even an empty value ends a name.
                symbols.extend(range.is_empty().then_some(Symbol::Gap));
            }
            let is_verbatim = ranges.peek().is_some_and(|range| range.contains(&offset));
            symbols.push(if is_verbatim {
                Symbol::Verbatim(character)
            } else {
                Symbol::Written(character)
            });
        }
        let mut parser = Parser {
            symbols: symbols.into_iter().peekable(),
            understood: true,
        };
        let (phrase, _) = parser.phrase(0);
        (phrase, parser.understood)
    }

    /// A variable that `lookup` does not know is empty.
    pub fn expand(&self, lookup: &dyn Fn(&str) -> Option<String>) -> String {
        let parts = match self {
            Self::Plain(text) => return text.clone(),
            Self::Parts(parts) => parts,
        };
        let mut expanded = String::new();
        for part in parts {
            if expanded.len() > LONGEST {
                break;
            }
            expanded += &match part {
                PhrasePart::Text(text) => text.clone(),
                PhrasePart::Variable(name) => lookup(name).unwrap_or_default(),
                PhrasePart::Choice {
                    name,
                    if_set,
                    colon,
                    word,
                } => {
                    let value = lookup(name).filter(|value| !(*colon && value.is_empty()));
                    if value.is_some() == *if_set {
                        word.expand(lookup)
                    } else {
                        value.unwrap_or_default()
                    }
                }
            };
        }
        expanded
    }

    pub(crate) fn variables(&self) -> Vec<&str> {
        let mut names = Vec::new();
        let Self::Parts(parts) = self else {
            return names;
        };
        for part in parts {
            match part {
                PhrasePart::Text(_) => {}
                PhrasePart::Variable(name) => names.push(name),
                PhrasePart::Choice { name, word, .. } => {
                    names.push(name);
                    names.extend(word.variables());
                }
            }
        }
        names
    }

    fn of(parts: Vec<PhrasePart>) -> Self {
        match &parts[..] {
            [] => "".into(),
            [PhrasePart::Text(text)] => text.as_str().into(),
            _ => Self::Parts(parts),
        }
    }
}

impl From<&str> for Phrase {
    fn from(text: &str) -> Self {
        Self::Plain(text.to_owned())
    }
}

impl From<String> for Phrase {
    fn from(text: String) -> Self {
        Self::Plain(text)
    }
}

/// Plain text as it is, and variables by name.
impl fmt::Display for Phrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = match self {
            Self::Plain(text) => return f.write_str(text),
            Self::Parts(parts) => parts,
        };
        parts.iter().try_for_each(|part| match part {
            PhrasePart::Text(text) => f.write_str(text),
            PhrasePart::Variable(name) => write!(f, "${{{name}}}"),
            PhrasePart::Choice {
                name,
                if_set,
                colon,
                word,
            } => {
                write!(
                    f,
                    "${{{name}{}{}{word}}}",
                    if *colon { ":" } else { "" },
                    if *if_set { '+' } else { '-' }
                )
            }
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Symbol {
    Written(char),
    Verbatim(char),
    Gap,
}

struct Parser {
    symbols: Peekable<std::vec::IntoIter<Symbol>>,
    understood: bool,
}

impl Parser {
    fn is_next(&mut self, character: char) -> bool {
        self.symbols.peek() == Some(&Symbol::Written(character))
    }

    fn take(&mut self, character: char) -> bool {
        self.symbols
            .next_if_eq(&Symbol::Written(character))
            .is_some()
    }

    /// To the end, or within braces to the closing one. Says whether it found that.
    fn phrase(&mut self, depth: usize) -> (Phrase, bool) {
        let mut parts = Vec::new();
        while let Some(symbol) = self.symbols.next() {
            let part = match symbol {
                Symbol::Gap => continue,
                Symbol::Written('}') if depth > 0 => return (Phrase::of(parts), true),
                Symbol::Written('\\') => {
                    let escapes_dollar = self.take('$');
                    PhrasePart::Text(if escapes_dollar { "$" } else { "\\" }.into())
                }
                Symbol::Written('$') => self.after_dollar(depth),
                Symbol::Written(character) | Symbol::Verbatim(character) => {
                    PhrasePart::Text(character.into())
                }
            };
            match (parts.last_mut(), part) {
                (Some(PhrasePart::Text(text)), PhrasePart::Text(more)) => text.push_str(&more),
                (_, part) => parts.push(part),
            }
        }
        (Phrase::of(parts), false)
    }

    fn after_dollar(&mut self, depth: usize) -> PhrasePart {
        let is_braced = self.take('{');
        let name = self.name();
        if !is_braced && name.is_empty() {
            return PhrasePart::Text("$".into());
        }
        if !is_braced {
            return PhrasePart::Variable(name);
        }
        if !name.is_empty() && self.is_next('}') {
            self.symbols.next();
            return PhrasePart::Variable(name);
        }
        let colon = self.take(':');
        let mut read = format!("${{{name}{}", if colon { ":" } else { "" });
        if !name.is_empty()
            && depth < DEEPEST
            && let Some(sign) = ['-', '+'].into_iter().find(|sign| self.is_next(*sign))
        {
            self.symbols.next();
            match self.phrase(depth + 1) {
                (word, true) => {
                    return PhrasePart::Choice {
                        name,
                        if_set: sign == '+',
                        colon,
                        word,
                    };
                }
                (unclosed, false) => read += &format!("{sign}{unclosed}"),
            }
        }
        self.understood = false;
        PhrasePart::Text(read)
    }

    fn name(&mut self) -> String {
        let mut name = String::new();
        while let Some(&Symbol::Written(next)) = self.symbols.peek()
            && (next.is_ascii_alphabetic()
                || next == '_'
                || (next.is_ascii_digit() && !name.is_empty()))
        {
            name.push(next);
            self.symbols.next();
        }
        name
    }
}
