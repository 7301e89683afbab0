//! The expressions of `where=` and of `{{field | filter}}`, which are spelled as Jinja's are.
//!
//! A Jinja crate does not evaluate them, because its values would not do: `3.10` must keep its spelling, a cell of CSV
//! must compare with a number, a name may hold a `-`, and each result must say whether a dataset had a hand in it.

mod compare;
mod filters;
mod parser;

pub(crate) use self::compare::{Comparison, is_true};
pub(crate) use self::filters::Filter;
pub(crate) use self::parser::{parse_condition, parse_placeholder};
use crate::dataset::Datum;

pub(crate) enum Expression {
    Literal(Datum),
    /// The field is empty if there is none.
    Field {
        name: String,
        field: String,
    },
    Filtered(Box<Expression>, Vec<(Filter, Vec<Expression>)>),
    Compared(Box<Expression>, Comparison, Box<Expression>),
    Defined(Box<Expression>),
    Not(Box<Expression>),
    All(Vec<Expression>),
    Any(Vec<Expression>),
}

/// Who chose a value, from the most trusted to the least.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub(crate) enum Origin {
    Literal,
    Variable,
    /// The `path` of an item of `dirs=`, which is safe as long as it is whole.
    Folder,
    /// A dataset's author, who may not steer a path.
    Data,
}

/// What an expression gives.
#[derive(Clone)]
pub(crate) struct Outcome {
    pub datum: Datum,
    pub origin: Origin,
    /// It is from a dataset in which a point may set thousands apart.
    pub has_doubtful_points: bool,
}

impl Outcome {
    pub fn literal(datum: Datum) -> Self {
        Self {
            datum,
            origin: Origin::Literal,
            has_doubtful_points: false,
        }
    }

    /// Another value from the same source.
    pub fn with(&self, datum: Datum) -> Self {
        Self { datum, ..*self }
    }
}

impl Expression {
    /// Each variable that is read, with its field.
    pub fn fields(&self) -> Vec<(&str, &str)> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Field { name, field } => vec![(name, field)],
            Self::Filtered(input, filters) => {
                let arguments = filters.iter().flat_map(|(_, arguments)| arguments);
                let parts = [&**input].into_iter().chain(arguments);
                parts.flat_map(Self::fields).collect()
            }
            Self::Compared(left, _, right) => [left.fields(), right.fields()].concat(),
            Self::Defined(inner) | Self::Not(inner) => inner.fields(),
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::fields).collect(),
        }
    }
}
