//! Compose's `$NAME`, `${NAME}`, `${NAME:-default}`, `${NAME:+other}` and `${NAME:?error}`.

use std::collections::BTreeMap;

use crate::limits;
use crate::names::{code, quote};

pub(super) type Variables = BTreeMap<String, String>;

#[derive(Debug)]
pub(super) enum Failure {
    /// Compose would take it from the caller's environment, so an empty value would be a guess.
    Unset {
        name: String,
        why: String,
    },
    Malformed,
    TooLong,
}

impl Failure {
    pub fn message(&self) -> String {
        match self {
            Self::Unset { name, why } if why.is_empty() => {
                format!("the variable {} is not set", code(name))
            }
            Self::Unset { name, why } => {
                format!("the variable {} is not set: {}", code(name), quote(why))
            }
            Self::Malformed => "cannot expand this `${`".to_owned(),
            Self::TooLong => "this value is longer than the limit of 128 KiB".to_owned(),
        }
    }

    pub fn help(&self) -> String {
        match self {
            Self::Unset { name, .. } => format!(
                "your environment is not read. Write `arg {name}=\"…\"` in the group's block, or set it in `.env`. To \
                 leave it to the service's shell, write `$${name}`"
            ),
            Self::Malformed => {
                "write `${NAME}`, `${NAME:-default}`, `${NAME:+other}` or `${NAME:?error}`. `$$` is a `$`".to_owned()
            }
            Self::TooLong => "put it in a file, and mount that".to_owned(),
        }
    }
}

/// `scopes` are searched in order. What a variable yields is not expanded again.
pub(super) fn expand(text: &str, scopes: &[&Variables]) -> Result<String, Failure> {
    expand_within(text, scopes, 0)
}

pub(super) fn lookup<'a>(name: &str, scopes: &[&'a Variables]) -> Option<&'a String> {
    scopes.iter().find_map(|scope| scope.get(name))
}

fn expand_within(text: &str, scopes: &[&Variables], depth: usize) -> Result<String, Failure> {
    if depth > limits::NESTING {
        return Err(Failure::Malformed);
    }
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        if let Some(after) = after.strip_prefix('{') {
            let end = closing_brace(after).ok_or(Failure::Malformed)?;
            expanded += &braced(&after[..end], scopes, depth)?;
            rest = &after[end + 1..];
        } else if let Some((name, after)) = split_name(after) {
            expanded += &braced(name, scopes, depth)?;
            rest = after;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
        if expanded.len() > limits::ARGUMENT_BYTES {
            return Err(Failure::TooLong);
        }
    }
    expanded += rest;
    if expanded.len() > limits::ARGUMENT_BYTES {
        return Err(Failure::TooLong);
    }
    Ok(expanded)
}

fn split_name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        .then(|| text.split_at(end.unwrap_or(text.len())))
}

/// Of a brace that is open where `text` begins.
fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 0;
    for (offset, byte) in text.bytes().enumerate() {
        match byte {
            b'{' => open += 1,
            b'}' if open == 0 => return Some(offset),
            b'}' => open -= 1,
            _ => {}
        }
    }
    None
}

/// `inside` is what stands between the braces.
fn braced(inside: &str, scopes: &[&Variables], depth: usize) -> Result<String, Failure> {
    let (name, operation) = split_name(inside).ok_or(Failure::Malformed)?;
    let unset = |why| Failure::Unset {
        name: name.to_owned(),
        why,
    };
    let value = lookup(name, scopes);
    if operation.is_empty() {
        return value.cloned().ok_or_else(|| unset(String::new()));
    }
    let (value, operation) = match operation.strip_prefix(':') {
        Some(operation) => (value.filter(|value| !value.is_empty()), operation),
        None => (value, operation),
    };
    let (sign, word) = operation.split_at_checked(1).ok_or(Failure::Malformed)?;
    match (sign, value) {
        ("-" | "?", Some(value)) => Ok(value.clone()),
        ("-", None) | ("+", Some(_)) => expand_within(word, scopes, depth + 1),
        ("+", None) => Ok(String::new()),
        ("?", None) => Err(unset(word.to_owned())),
        _ => Err(Failure::Malformed),
    }
}
