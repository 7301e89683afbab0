//! What a word or a string means, and how to spell it when it is not KDL.

use super::{Span, strings};
use crate::diagnostic::Diagnostic;
use crate::names::{code, quote};

/// Characters that KDL forbids because they can hide what a file says.
fn is_invisible(c: char) -> bool {
    (c.is_control() && !c.is_whitespace())
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

fn refuse_invisible(literal: &str, span: Span) -> Result<(), Diagnostic> {
    let Some((at, c)) = literal.char_indices().find(|(_, c)| is_invisible(*c)) else {
        return Ok(());
    };
    let start = span.start as usize + at;
    Err(Diagnostic::error(format!(
        "the invisible character U+{:04X} is not allowed here",
        c as u32
    ))
    .at(Span::new(start, start + c.len_utf8()))
    .help(format!(
        "delete it, or write it in a string as `\\u{{{:x}}}`",
        c as u32
    )))
}

/// A word as the name of a statement or the key of a property, where KDL takes only a string.
pub(super) fn name(written: &str, span: Span) -> Result<String, Diagnostic> {
    let text = word(written, span)?;
    if is_numeric(written) || matches!(written, "true" | "false" | "#true" | "#false") {
        return Err(needs_quotes(written, span, "is not a name without quotes"));
    }
    Ok(text)
}

/// A word as a value. KDL 2 reserves these three, and KDL 1 takes them only as names.
pub(super) fn value(written: &str, span: Span) -> Result<String, Diagnostic> {
    match written {
        "inf" | "-inf" | "nan" => Err(needs_quotes(written, span, "is not valid without quotes")),
        _ => word(written, span),
    }
}

fn needs_quotes(word: &str, span: Span, why: &str) -> Diagnostic {
    Diagnostic::error(format!("{} {why}", code(word)))
        .at(span)
        .help(format!("write it in quotes: {}", quote(word)))
}

fn is_numeric(word: &str) -> bool {
    let unsigned = without_sign(word);
    unsigned
        .strip_prefix('.')
        .unwrap_or(unsigned)
        .starts_with(|c: char| c.is_ascii_digit())
}

fn without_sign(word: &str) -> &str {
    word.strip_prefix(['+', '-']).unwrap_or(word)
}

fn word(word: &str, span: Span) -> Result<String, Diagnostic> {
    refuse_invisible(word, span)?;
    let refuse =
        |message: String, help: String| Err(Diagnostic::error(message).at(span).help(help));
    match word {
        "#true" | "#false" => Ok(word[1..].to_owned()),
        "null" | "#null" | "#inf" | "#-inf" | "#nan" => refuse(
            format!("{} has no meaning in this language", code(word)),
            "leave it out".to_owned(),
        ),
        _ if word.starts_with('#') => refuse(
            format!("{} is not a keyword", code(word)),
            format!("write {}", code(&word.to_lowercase())),
        ),
        _ if word.ends_with(',') => refuse(
            "values are separated by spaces, not commas".to_owned(),
            "remove the comma".to_owned(),
        ),
        _ if word.starts_with('[') || word == "]" => refuse(
            "KDL has no lists in brackets".to_owned(),
            "write the values in a row: \"a\" \"b\"".to_owned(),
        ),
        _ if word.starts_with('(') => refuse(
            "type annotations have no meaning in this language".to_owned(),
            "leave it out".to_owned(),
        ),
        _ if word.contains(['/', '(', ')', '[', ']', '{', '#']) => {
            Err(needs_quotes(word, span, "is not valid without quotes"))
        }
        _ if is_numeric(word) => {
            number(word).ok_or_else(|| needs_quotes(word, span, "is neither a number nor a string"))
        }
        _ => Ok(word.to_owned()),
    }
}

/// A decimal number stays as it is written, so that the version `3.10` does not become `3.1`.
fn number(word: &str) -> Option<String> {
    if word.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(word.to_owned());
    }
    let unsigned = without_sign(word);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ => (10, unsigned),
    };
    if is_digits(digits, radix) {
        let magnitude = i128::from_str_radix(&digits.replace('_', ""), radix).ok()?;
        return Some(
            if word.starts_with('-') {
                -magnitude
            } else {
                magnitude
            }
            .to_string(),
        );
    }
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
    let is_decimal = [whole, fraction, without_sign(exponent)]
        .iter()
        .all(|part| is_digits(part, 10));
    is_decimal.then(|| word.replace('_', ""))
}

fn is_digits(text: &str, radix: u32) -> bool {
    text.starts_with(|c: char| c.is_digit(radix))
        && text.chars().all(|c| c == '_' || c.is_digit(radix))
}

pub(super) fn string(literal: &str, span: Span) -> Result<String, Diagnostic> {
    refuse_invisible(literal, span)?;
    let is_block = literal.trim_start_matches('#').starts_with("\"\"\"");
    if literal.starts_with('"') {
        refuse_unknown_escapes(literal, span, is_block)?;
    }
    if let Some(text) = strings::decode(literal) {
        return Ok(text);
    }
    let help = if is_block {
        "start the text on the line after the opening `\"\"\"`, put the closing `\"\"\"` on a line of its own, and \
         indent every line at least as far as that"
    } else if literal.contains('\n') {
        "text of several lines goes between `\"\"\"`, each on a line of its own"
    } else {
        "a character is written by its number as in `\\u{1b}`"
    };
    let first_line = literal.find('\n').unwrap_or(literal.len());
    let start = span.start as usize;
    Err(Diagnostic::error("this string is not valid KDL")
        .at(Span::new(start, start + first_line))
        .help(help))
}

fn refuse_unknown_escapes(literal: &str, span: Span, is_block: bool) -> Result<(), Diagnostic> {
    let mut characters = literal.char_indices();
    while let Some((at, _)) = characters.find(|(_, c)| *c == '\\') {
        let Some((_, escaped)) = characters.next() else {
            break;
        };
        let is_code_point = escaped == 'u' && literal[at + 2..].starts_with('{');
        if is_code_point || escaped.is_whitespace() || "nrtbfs\"\\/".contains(escaped) {
            continue;
        }
        let raw = if is_block
            || literal.len() > 100
            || literal.contains('\n')
            || literal.contains("\\\"")
        {
            "make it a raw string by putting `#` before and after its quotes".to_owned()
        } else {
            format!("use a raw string: #{literal}#")
        };
        let start = span.start as usize + at;
        return Err(
            Diagnostic::error(format!("`\\{escaped}` is not an escape in KDL"))
                .at(Span::new(start, start + 1 + escaped.len_utf8()))
                .help(format!("double the backslash (`\\\\{escaped}`), or {raw}")),
        );
    }
    Ok(())
}
