//! Text to tokens. A word is taken whole even where KDL forbids it, so that the error can show it in quotes.

use super::Span;
use crate::diagnostic::Diagnostic;
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenKind {
    /// Anything without quotes.
    Word,
    /// A string in quotes, raw or not.
    Quoted,
    /// A literal whose error has been reported.
    Broken,
    Equals,
    Open,
    Close,
    Semicolon,
    Newline,
    /// `\`, which joins the next line to this one.
    Continuation,
    /// `/-`, which comments out what follows.
    Slashdash,
    LineComment,
    BlockComment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    pub kind: TokenKind,
    pub span: Span,
}

pub(super) struct Tokens {
    pub tokens: Vec<Token>,
    pub errors: Vec<Diagnostic>,
    /// False if the end of the text was swallowed or never reached.
    pub complete: bool,
}

pub(super) fn is_newline(c: char) -> bool {
    matches!(
        c,
        '\n' | '\r' | '\u{b}' | '\u{c}' | '\u{85}' | '\u{2028}' | '\u{2029}'
    )
}

fn line_length(rest: &str) -> usize {
    rest.find(is_newline).unwrap_or(rest.len())
}

pub(super) fn tokenize(text: &str) -> Tokens {
    let mut lexer = Lexer {
        text,
        at: 0,
        out: Tokens {
            tokens: Vec::new(),
            errors: Vec::new(),
            complete: true,
        },
    };
    if let Some(at) = text.find('\0') {
        // Text in the wrong encoding has one in every word, and one error says enough.
        lexer.at = at;
        lexer.report(
            1,
            "the invisible character U+0000 is not allowed here",
            "delete it, or save the file as UTF-8",
        );
        return Tokens {
            complete: false,
            ..lexer.out
        };
    }
    while let Some(first) = text[lexer.at..].chars().next() {
        if lexer.out.errors.len() >= limits::DIAGNOSTICS {
            lexer.out.complete = false;
            break;
        }
        if first.is_whitespace() && !is_newline(first) {
            lexer.at += first.len_utf8();
            continue;
        }
        let (kind, length) = lexer.token(first);
        lexer.out.tokens.push(Token {
            kind,
            span: Span::new(lexer.at, lexer.at + length),
        });
        lexer.at += length;
    }
    lexer.out
}

struct Lexer<'a> {
    text: &'a str,
    at: usize,
    out: Tokens,
}

impl Lexer<'_> {
    fn report(&mut self, length: usize, message: &str, help: impl Into<String>) {
        self.out.errors.push(
            Diagnostic::error(message)
                .at(Span::new(self.at, self.at + length))
                .help(help),
        );
    }

    /// The kind and the length of the token that starts with `first`.
    fn token(&mut self, first: char) -> (TokenKind, usize) {
        let rest = &self.text[self.at..];
        match first {
            '{' if placeholder_length(rest).is_some() => (TokenKind::Word, word_length(rest)),
            '{' => (TokenKind::Open, 1),
            '}' => (TokenKind::Close, 1),
            ';' => (TokenKind::Semicolon, 1),
            '=' => (TokenKind::Equals, 1),
            '\\' => (TokenKind::Continuation, 1),
            '"' => self.string(rest),
            '/' if rest.starts_with("//") => (TokenKind::LineComment, line_length(rest)),
            '/' if rest.starts_with("/*") => (TokenKind::BlockComment, self.block_comment(rest)),
            '/' if rest.starts_with("/-") => (TokenKind::Slashdash, 2),
            '#' | 'r' if rest[1..].trim_start_matches('#').starts_with('"') => {
                self.raw_string(rest)
            }
            '#' if !is_keyword(rest) => {
                self.report(1, "`#` does not start a comment", "write `//` in its place");
                (TokenKind::LineComment, line_length(rest))
            }
            '\'' | '`' | '‘' | '“' | '„' => self.other_quotes(rest, first),
            _ if is_newline(first) => (TokenKind::Newline, first.len_utf8()),
            _ => (TokenKind::Word, word_length(rest)),
        }
    }

    fn block_comment(&mut self, rest: &str) -> usize {
        let mut depth = 0usize;
        let mut at = 0;
        while let Some(pair) = rest.as_bytes().get(at..at + 2) {
            match pair {
                b"/*" => {
                    depth += 1;
                    at += 2;
                }
                b"*/" if depth == 1 => return at + 2,
                b"*/" => {
                    depth -= 1;
                    at += 2;
                }
                _ => at += 1,
            }
        }
        self.report(2, "this comment is never closed", "end it with `*/`");
        self.out.complete = false;
        rest.len()
    }

    fn string(&mut self, rest: &str) -> (TokenKind, usize) {
        let quotes = if rest.starts_with("\"\"\"") {
            "\"\"\""
        } else {
            "\""
        };
        let bytes = rest.as_bytes();
        let mut at = quotes.len();
        while at < bytes.len() && !bytes[at..].starts_with(quotes.as_bytes()) {
            at += if bytes[at] == b'\\' { 2 } else { 1 };
        }
        if at < bytes.len() {
            let (string, after) = rest.split_at(at + quotes.len());
            // KDL 1 lets a string span lines. If a word follows at once, though, that quote opened another string.
            let ends_here = after
                .chars()
                .next()
                .is_none_or(|c| c.is_whitespace() || ";}=\\".contains(c));
            if quotes.len() == 3 || ends_here || after.starts_with("//") || !string.contains('\n') {
                return (TokenKind::Quoted, string.len());
            }
        }
        self.unclosed(rest, quotes.len(), quotes)
    }

    fn raw_string(&mut self, rest: &str) -> (TokenKind, usize) {
        let first_quote = rest.find('"').unwrap_or_default();
        let hashes = rest[..first_quote].trim_start_matches('r');
        let is_block = rest.starts_with('#') && rest[first_quote..].starts_with("\"\"\"") && {
            rest[first_quote + 3..].starts_with(is_newline)
        };
        let quotes = if is_block { "\"\"\"" } else { "\"" };
        let opening = first_quote + quotes.len();
        let closing = format!("{quotes}{hashes}");
        match rest[opening..].find(&closing) {
            Some(length) => (TokenKind::Quoted, opening + length + closing.len()),
            None => self.unclosed(rest, opening, &closing),
        }
    }

    fn unclosed(&mut self, rest: &str, opening: usize, closing: &str) -> (TokenKind, usize) {
        self.report(
            opening,
            "this string is never closed",
            format!("end it with {}", crate::names::code(closing)),
        );
        let line = &rest[..line_length(rest)];
        if closing.starts_with("\"\"\"") || line.trim_end().ends_with(['{', '}']) {
            self.out.complete = false;
            return (TokenKind::Broken, rest.len());
        }
        (TokenKind::Broken, line.len())
    }

    /// Text between the quotes of a shell or a word processor.
    fn other_quotes(&mut self, rest: &str, opening: char) -> (TokenKind, usize) {
        let closings: &[char] = match opening {
            '\'' => &['\''],
            '`' => &['`'],
            '‘' => &['’', '\''],
            _ => &['”', '“', '"'],
        };
        let inner = &rest[opening.len_utf8()..];
        match inner
            .char_indices()
            .find(|(_, c)| closings.contains(c) || is_newline(*c))
        {
            Some((length, closing)) if !is_newline(closing) => {
                let total = opening.len_utf8() + length + closing.len_utf8();
                let help = format!("write {}", crate::names::quote(&inner[..length]));
                self.report(total, "a string needs straight double quotes", help);
                (TokenKind::Broken, total)
            }
            _ => (TokenKind::Word, word_length(rest)),
        }
    }
}

fn is_keyword(rest: &str) -> bool {
    let word = &rest[1..word_length(rest)];
    ["true", "false", "null", "inf", "-inf", "nan"]
        .iter()
        .any(|keyword| keyword.eq_ignore_ascii_case(word))
}

/// The length of the `{{name}}` that `rest` starts with.
fn placeholder_length(rest: &str) -> Option<usize> {
    let inner = rest.strip_prefix("{{")?;
    let length = inner.find(|c: char| !c.is_alphanumeric() && !"_-. ".contains(c))?;
    (length > 0 && inner[length..].starts_with("}}")).then_some(length + 4)
}

fn word_length(rest: &str) -> usize {
    let mut at = 0;
    // In a path or a URL, `//` and `/*` were not meant as comments.
    let mut is_path = false;
    while let Some(c) = rest[at..].chars().next() {
        if let Some(length) = placeholder_length(&rest[at..]) {
            at += length;
            continue;
        }
        if at > 0 {
            is_path |= c == '/' && rest[..at].ends_with([':', '.']);
            let is_comment = !is_path && c == '/' && rest[at + 1..].starts_with(['/', '*', '-']);
            if is_comment || c.is_whitespace() || "{};=\"\\".contains(c) {
                break;
            }
        }
        is_path |= c == '/';
        at += c.len_utf8();
    }
    at
}
