//! Comparisons. Text in quotes compares as text, and otherwise a number makes the other side a number too.

use std::cmp::Ordering;

use super::{Origin, Outcome};
use crate::dataset::{Datum, NoField};
use crate::names::quote;
use crate::units::{check_points, parse_number};

#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    Equal,
    Unequal,
    AtMost,
    AtLeast,
    Less,
    More,
    In,
}

impl Comparison {
    /// The longer first.
    pub const SIGNS: [(&str, Self); 6] = [
        ("==", Self::Equal),
        ("!=", Self::Unequal),
        ("<=", Self::AtMost),
        (">=", Self::AtLeast),
        ("<", Self::Less),
        (">", Self::More),
    ];

    pub fn holds(self, left: &Outcome, right: &Outcome) -> Result<bool, NoField> {
        Ok(match self {
            Self::Equal => equal(left, right)?,
            Self::Unequal => !equal(left, right)?,
            Self::AtMost => order(left, right)?.is_le(),
            Self::AtLeast => order(left, right)?.is_ge(),
            Self::Less => order(left, right)?.is_lt(),
            Self::More => order(left, right)?.is_gt(),
            Self::In => contains(right, left)?,
        })
    }
}

pub(crate) fn is_true(datum: &Datum) -> Result<bool, NoField> {
    let text = datum.text();
    text.to_lowercase().parse().map_err(|_| {
        NoField::new(
            format!("expected true or false, not {}", quote(&text)),
            "compare it with something, or ask whether it `is defined`",
        )
    })
}

fn is_quoted(side: &Outcome) -> bool {
    side.origin == Origin::Literal && matches!(side.datum, Datum::Text(_))
}

fn is_numeric(sides: [&Outcome; 2]) -> bool {
    !sides.into_iter().any(is_quoted) && sides.iter().any(|it| matches!(it.datum, Datum::Number(_)))
}

fn equal(left: &Outcome, right: &Outcome) -> Result<bool, NoField> {
    match (&left.datum, &right.datum) {
        (Datum::Flag(flag), other) | (other, Datum::Flag(flag)) => Ok(is_true(other)? == *flag),
        _ if is_numeric([left, right]) => Ok(order_numbers(left, right)?.is_eq()),
        (left, right) => Ok(left.text() == right.text()),
    }
}

fn order(left: &Outcome, right: &Outcome) -> Result<Ordering, NoField> {
    // Cells of CSV and variables are text, even when they hold numbers.
    let looks_numeric = |side: &Outcome| {
        let text = side.datum.text();
        !is_quoted(side) && matches!(parse_number(&text.replace(',', ".")), Ok(Some(_)))
    };
    if is_numeric([left, right]) || looks_numeric(left) && looks_numeric(right) {
        order_numbers(left, right)
    } else {
        Ok(left.datum.text().cmp(&right.datum.text()))
    }
}

fn order_numbers(left: &Outcome, right: &Outcome) -> Result<Ordering, NoField> {
    // A long id has more digits than a float keeps.
    let whole = |side: &Outcome| side.datum.text().trim().parse::<i128>().ok();
    match (whole(left), whole(right)) {
        (Some(left), Some(right)) => Ok(left.cmp(&right)),
        _ => Ok(number(left)?
            .partial_cmp(&number(right)?)
            .unwrap_or(Ordering::Equal)),
    }
}

fn number(side: &Outcome) -> Result<f64, NoField> {
    let text = side.datum.text();
    let doubtful = |message| NoField::new(message, "it is compared with a number");
    if side.has_doubtful_points {
        check_points(&text).map_err(doubtful)?;
    }
    parse_number(&text).map_err(doubtful)?.ok_or_else(|| {
        NoField::new(
            format!("{} is compared with a number, but is none", quote(&text)),
            "to compare text, put the number in quotes. For an empty value, add `| default(0)`",
        )
    })
}

fn contains(whole: &Outcome, part: &Outcome) -> Result<bool, NoField> {
    match whole.datum.open()? {
        Datum::List(list) => {
            for element in list.iter().filter(|it| !matches!(it, Datum::Null)) {
                if equal(&whole.with(element.clone()), part)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        Datum::Map(map) => Ok(map
            .iter()
            .any(|(key, value)| *key == part.datum.text() && !matches!(value, Datum::Null))),
        other => Ok(other.text().contains(&*part.datum.text())),
    }
}
