//! The text of a string in any of KDL's spellings.

use super::lexer::is_newline;

/// The one escape that a version of KDL has and the other lacks.
#[derive(Clone, Copy, PartialEq)]
enum Extra {
    /// `\/`, in KDL 1.
    Slash,
    /// `\s`, in KDL 2.
    Space,
}

/// `literal` is a whole token, with its quotes. `None` if neither version allows it.
pub(super) fn decode(literal: &str) -> Option<String> {
    let quoted = literal.trim_start_matches('r').trim_matches('#');
    let body = &quoted[1..quoted.len() - 1];
    if literal.starts_with('r') {
        return Some(body.to_owned());
    }
    let is_raw = literal.starts_with('#');
    if let Some(block) = quoted.strip_prefix("\"\"\"") {
        let lines = block.strip_prefix(is_newline)?.strip_suffix("\"\"\"")?;
        return if is_raw {
            dedent(lines)
        } else {
            unescape(&dedent(&drop_escaped_space(lines)?)?, Extra::Space)
        };
    }
    if is_raw {
        return (!body.contains(is_newline)).then(|| body.to_owned());
    }
    unescape(body, Extra::Slash).or_else(|| {
        let line = drop_escaped_space(body).filter(|line| !line.contains(is_newline))?;
        unescape(&line, Extra::Space)
    })
}

/// The last line holds only the indentation that every other one loses.
fn dedent(block: &str) -> Option<String> {
    let mut lines = block.split(is_newline);
    let indentation = lines.next_back().filter(|last| last.trim().is_empty())?;
    let lines = lines.map(|line| {
        if line.trim().is_empty() {
            Some("")
        } else {
            line.strip_prefix(indentation)
        }
    });
    Some(lines.collect::<Option<Vec<_>>>()?.join("\n"))
}

/// KDL 2 removes a `\` with the white space after it before it dedents, and reads the other escapes afterwards.
fn drop_escaped_space(mut rest: &str) -> Option<String> {
    let mut text = String::with_capacity(rest.len());
    while let Some((before, after)) = rest.split_once('\\') {
        text.push_str(before);
        if after.starts_with(char::is_whitespace) {
            rest = after.trim_start();
        } else {
            let (_, length) = escape(after, Extra::Space)?;
            text.push('\\');
            text.push_str(&after[..length]);
            rest = &after[length..];
        }
    }
    Some(text + rest)
}

fn unescape(mut rest: &str, extra: Extra) -> Option<String> {
    let mut text = String::with_capacity(rest.len());
    while let Some((before, after)) = rest.split_once('\\') {
        let (character, length) = escape(after, extra)?;
        text.push_str(before);
        text.push(character);
        rest = &after[length..];
    }
    Some(text + rest)
}

/// What the text after a `\` stands for, and how many of its bytes that takes.
fn escape(after: &str, extra: Extra) -> Option<(char, usize)> {
    if let Some(code) = after.strip_prefix("u{") {
        let (digits, _) = code.split_once('}')?;
        if digits.len() > 6 || digits.starts_with('+') {
            return None;
        }
        let character = char::from_u32(u32::from_str_radix(digits, 16).ok()?)?;
        return Some((character, "u{}".len() + digits.len()));
    }
    let character = match after.chars().next()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'b' => '\u{8}',
        'f' => '\u{c}',
        '"' => '"',
        '\\' => '\\',
        '/' if extra == Extra::Slash => '/',
        's' if extra == Extra::Space => ' ',
        _ => return None,
    };
    Some((character, 1))
}
