//! KDL 1 and 2, as tokens and as a tree of statements.
//!
//! The tests hold this parser against the `kdl` crate. That crate does not read users' files, because it is several
//! times slower, takes exponential time over nested `/-` blocks, and overflows the stack on a long comment.

mod lexer;
mod literal;
mod parser;
mod strings;

pub(crate) use lexer::{Token, TokenKind};

use crate::diagnostic::Diagnostic;

/// Bytes of a file's text. A span never splits a character.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    /// No text is larger than `u32` can count: see [`crate::limits`].
    pub fn new(start: usize, end: usize) -> Self {
        Self {
            start: start as u32,
            end: end as u32,
        }
    }

    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn to(self, last: Span) -> Self {
        Self {
            start: self.start,
            end: last.end,
        }
    }
}

/// Every value is text here, since a number may be given as text. A boolean is `true` or `false`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Value {
    pub text: String,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Property {
    pub key: Value,
    pub value: Value,
}

/// What KDL calls a node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Statement {
    pub name: Value,
    pub arguments: Vec<Value>,
    pub properties: Vec<Property>,
    pub children: Vec<Statement>,
    /// From the name to the last value.
    pub head: Span,
}

impl Statement {
    pub fn keyword(&self) -> &str {
        &self.name.text
    }

    pub fn property(&self, key: &str) -> Option<&Value> {
        self.properties
            .iter()
            .find(|property| property.key.text == key)
            .map(|property| &property.value)
    }

    pub fn children_named<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a Statement> {
        self.children
            .iter()
            .filter(move |child| child.keyword() == keyword)
    }
}

pub(crate) struct Document {
    pub tokens: Vec<Token>,
    /// Empty if a mistake left the structure in doubt.
    pub statements: Vec<Statement>,
    pub errors: Vec<Diagnostic>,
    /// The heads of statements with a syntax error. Anything else said of them would be noise.
    pub garbled: Vec<Span>,
}

pub(crate) fn parse(text: &str) -> Document {
    parser::parse(text, lexer::tokenize(text))
}

#[cfg(test)]
mod tests;
