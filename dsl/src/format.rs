//! `aenv fmt`. Only the space between tokens changes, so comments and the spelling of every value stay.

use std::path::Path;

use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::limits;
use crate::syntax::{self, Token, TokenKind};
use crate::text::SourceFile;

const INDENT: &str = "    ";

/// The formatted text of a file in any encoding that [`crate::load`] reads.
pub fn format_file(path: &Path) -> Result<String, Diagnostics> {
    format_source(&SourceFile::read(path, limits::FILE_BYTES).map_err(Diagnostic::error)?)
}

/// `path` only names the text in errors.
pub fn format_text(text: &str, path: &Path) -> Result<String, Diagnostics> {
    format_source(&SourceFile::new(path, text))
}

fn format_source(source: &SourceFile) -> Result<String, Diagnostics> {
    let document = syntax::parse(&source.text);
    if !document.errors.is_empty() {
        return Err(Diagnostics(
            document
                .errors
                .into_iter()
                .map(|error| error.in_file(source))
                .collect(),
        ));
    }
    let mut out = String::with_capacity(source.text.len());
    let mut depth = 0usize;
    let mut previous_line: &[Token] = &[];
    let mut after_blank_line = false;
    for line in document
        .tokens
        .split(|token| token.kind == TokenKind::Newline)
    {
        let Some(first) = line.first() else {
            after_blank_line = !previous_line.is_empty();
            continue;
        };
        let closes = first.kind == TokenKind::Close;
        let follows_backslash = last_kind(previous_line) == Some(TokenKind::Continuation);
        let is_continued = follows_backslash && !after_blank_line;
        // After a `\`, the empty line is what ends the statement.
        if after_blank_line
            && (follows_backslash || (!closes && last_kind(previous_line) != Some(TokenKind::Open)))
        {
            out.push('\n');
        }
        out.push_str(
            &INDENT.repeat((depth + usize::from(is_continued)).saturating_sub(usize::from(closes))),
        );
        for (index, token) in line.iter().enumerate() {
            if index > 0 && needs_space(line[index - 1].kind, token.kind) {
                out.push(' ');
            }
            out.push_str(source.text[token.span.range()].trim_end());
            match token.kind {
                TokenKind::Open => depth += 1,
                TokenKind::Close => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        out.push('\n');
        previous_line = line;
        after_blank_line = false;
    }
    Ok(out)
}

fn last_kind(line: &[Token]) -> Option<TokenKind> {
    let mut kinds = line.iter().map(|token| token.kind);
    kinds.rfind(|kind| !matches!(kind, TokenKind::LineComment | TokenKind::BlockComment))
}

fn needs_space(left: TokenKind, right: TokenKind) -> bool {
    use TokenKind::*;
    match (left, right) {
        (_, LineComment | BlockComment | Continuation) => true,
        (Equals | Slashdash, _) | (_, Equals | Semicolon) | (Open, Close) => false,
        _ => true,
    }
}
