//! `.env` and `env_file`, by Compose's rules. They hold passwords, so an error gives the line's number and not its text.

use super::variables::{self, Failure, Variables};
use crate::limits;

pub(super) struct Mistake {
    pub line: usize,
    pub message: String,
    pub help: String,
}

enum Fault {
    Syntax(&'static str),
    Variable(Failure),
}

/// A value may use `outer`, and the lines above it.
pub(super) fn parse(text: &str, outer: &[&Variables]) -> Result<Variables, Mistake> {
    let mut parsed = Variables::new();
    let mut bytes = 0;
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        if rest.starts_with('#') {
            rest = split_line(rest).1.trim_start();
            continue;
        }
        let mistake = |message, help| Mistake {
            line: 1 + text[..text.len() - rest.len()].matches('\n').count(),
            message,
            help,
        };
        let scopes = [outer, &[&parsed]].concat();
        let (name, value, after) = assignment(rest, &scopes).map_err(|fault| match fault {
            Fault::Syntax(message) => mistake(message.to_owned(), "write `NAME=value`".to_owned()),
            Fault::Variable(failure) => mistake(failure.message(), failure.help()),
        })?;
        bytes += value.as_ref().map_or(0, String::len);
        if bytes > limits::COMPOSE_EXPANDED_BYTES {
            let message = format!(
                "the file expands to more than the limit of {} MiB",
                limits::COMPOSE_EXPANDED_BYTES >> 20
            );
            return Err(mistake(message, Failure::TooLong.help()));
        }
        parsed.extend(value.map(|value| (name.to_owned(), value)));
        rest = after.trim_start();
    }
    Ok(parsed)
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The name, its value if it has one, and the text that is left.
fn assignment<'a>(
    text: &'a str,
    scopes: &[&Variables],
) -> Result<(&'a str, Option<String>, &'a str), Fault> {
    let text = text
        .strip_prefix("export")
        .filter(|rest| rest.starts_with([' ', '\t']))
        .unwrap_or(text);
    let (name, rest) = text.split_at(text.find(['=', ':', '\n']).unwrap_or(text.len()));
    let name = name.trim();
    if name.is_empty() || name.contains(|c: char| !c.is_alphanumeric() && !"_.-[]".contains(c)) {
        return Err(Fault::Syntax("this is not the name of a variable"));
    }
    let Some(rest) = rest.strip_prefix(['=', ':']) else {
        return Ok((name, variables::lookup(name, scopes).cloned(), rest));
    };
    let rest = rest.trim_start_matches([' ', '\t']);
    let expand = |text: &str| variables::expand(text, scopes).map_err(Fault::Variable);
    let (value, rest) = match rest.chars().next() {
        Some('\'') => quoted(&rest[1..], '\'')?,
        Some('"') => {
            let (value, rest) = quoted(&rest[1..], '"')?;
            (expand(&value)?, rest)
        }
        _ => {
            let (line, rest) = split_line(rest);
            let value = line.split_once(" #").map_or(line, |(value, _)| value);
            (expand(value.trim_end())?, rest)
        }
    };
    Ok((name, Some(value), rest))
}

/// Up to the closing quote, and the text after it.
fn quoted(text: &str, quote: char) -> Result<(String, &str), Fault> {
    let mut value = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character == quote {
            return Ok((value, characters.as_str()));
        }
        if character != '\\' {
            value.push(character);
            continue;
        }
        match characters.next() {
            Some(next) if next == quote => value.push(quote),
            Some(next)
                if quote == '"'
                    && let Some(meaning) = escape(next) =>
            {
                value += meaning
            }
            next => value.extend(['\\'].into_iter().chain(next)),
        }
    }
    Err(Fault::Syntax("this quote is never closed"))
}

fn escape(character: char) -> Option<&'static str> {
    Some(match character {
        'a' => "\x07",
        'b' => "\x08",
        'f' => "\x0c",
        'n' => "\n",
        'r' => "\r",
        't' => "\t",
        'v' => "\x0b",
        '\\' => "\\",
        // Variables are expanded next.
        '$' => "$$",
        _ => return None,
    })
}
