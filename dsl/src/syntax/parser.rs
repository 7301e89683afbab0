//! Tokens to statements, carrying on after every mistake that leaves the structure clear.

use super::lexer::Tokens;
use super::{Document, Property, Span, Statement, Token, TokenKind, Value, literal};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::names::code;

pub(super) fn parse(text: &str, lexed: Tokens) -> Document {
    let Tokens {
        tokens,
        mut errors,
        complete,
    } = lexed;
    if !complete {
        return Document {
            tokens,
            statements: Vec::new(),
            errors,
            garbled: Vec::new(),
        };
    }
    let significant = significant_tokens(&tokens, &mut errors);
    let mut parser = Parser {
        text,
        tokens: &significant,
        at: 0,
        errors,
        garbled: Vec::new(),
        blocks: Vec::new(),
    };
    let statements = parser.statements(None, 0).unwrap_or_default();
    Document {
        statements,
        errors: parser.errors,
        garbled: parser.garbled,
        tokens,
    }
}

/// Leaves out comments, and the line breaks that `\` cancels.
fn significant_tokens(tokens: &[Token], errors: &mut Vec<Diagnostic>) -> Vec<Token> {
    let is_comment =
        |token: &Token| matches!(token.kind, TokenKind::LineComment | TokenKind::BlockComment);
    let mut tokens = tokens
        .iter()
        .copied()
        .filter(|token| !is_comment(token))
        .peekable();
    let mut kept = Vec::new();
    while let Some(token) = tokens.next() {
        if token.kind != TokenKind::Continuation {
            kept.push(token);
        } else if tokens
            .peek()
            .is_none_or(|next| next.kind == TokenKind::Newline)
        {
            tokens.next();
        } else {
            if errors.len() < limits::DIAGNOSTICS {
                let help = "outside quotes, `\\` can only end a line, to join the next one to it";
                errors.push(
                    Diagnostic::error("unexpected `\\`")
                        .at(token.span)
                        .help(help),
                );
            }
            kept.push(Token {
                kind: TokenKind::Broken,
                ..token
            });
        }
    }
    kept
}

fn is_literal(token: &Token) -> bool {
    matches!(
        token.kind,
        TokenKind::Word | TokenKind::Quoted | TokenKind::Broken
    )
}

/// Which words are allowed depends on whether a name or a value is expected.
type ReadWord = fn(&str, Span) -> Result<String, Diagnostic>;

struct Parser<'a> {
    text: &'a str,
    tokens: &'a [Token],
    at: usize,
    errors: Vec<Diagnostic>,
    garbled: Vec<Span>,
    /// Every pair of braces so far, in the order in which they closed.
    blocks: Vec<(Span, Span)>,
}

/// Its methods give `None` once the structure is in doubt.
impl Parser<'_> {
    fn peek(&self) -> Option<Token> {
        self.tokens.get(self.at).copied()
    }

    fn take_if(&mut self, wanted: impl Fn(&Token) -> bool) -> Option<Token> {
        self.peek().filter(wanted).inspect(|_| self.at += 1)
    }

    fn take(&mut self, kind: TokenKind) -> Option<Token> {
        self.take_if(|token| token.kind == kind)
    }

    fn give_up<T>(&mut self, error: Diagnostic) -> Option<T> {
        self.errors.push(error);
        None
    }

    fn skip_newlines(&mut self) {
        self.at += self.tokens[self.at..]
            .iter()
            .take_while(|token| token.kind == TokenKind::Newline)
            .count();
    }

    fn slashdash(&mut self) -> bool {
        let found = self.take(TokenKind::Slashdash).is_some();
        if found {
            self.skip_newlines();
        }
        found
    }

    fn statements(&mut self, open: Option<Span>, depth: usize) -> Option<Vec<Statement>> {
        let mut statements = Vec::new();
        while self.errors.len() < limits::DIAGNOSTICS {
            self.skip_newlines();
            let semicolon = self.take(TokenKind::Semicolon);
            if let Some(semicolon) = semicolon {
                self.errors.push(
                    Diagnostic::error("this `;` ends nothing")
                        .at(semicolon.span)
                        .help("remove it"),
                );
                continue;
            }
            match (self.take(TokenKind::Close), open) {
                (Some(close), Some(open)) => {
                    self.blocks.push((open, close.span));
                    return Some(statements);
                }
                (Some(close), None) => {
                    let help = "remove it, or add the `{` that it belongs to";
                    return self.give_up(
                        Diagnostic::error("this `}` closes nothing")
                            .at(close.span)
                            .help(help),
                    );
                }
                (None, Some(open)) if self.peek().is_none() => {
                    return self.give_up(self.unclosed_block(open));
                }
                (None, None) if self.peek().is_none() => return Some(statements),
                (None, _) => {}
            }
            let commented_out = self.slashdash();
            let statement = self.statement(depth)?;
            self.take(TokenKind::Semicolon);
            statements.extend((!commented_out).then_some(statement));
        }
        None
    }

    /// The `{` that is left over is seldom the one that lacks its `}`: indentation tells which is.
    fn unclosed_block(&self, outermost: Span) -> Diagnostic {
        let indentation = |span: &Span| {
            let line = self.text[..span.start as usize]
                .rsplit('\n')
                .next()
                .unwrap_or_default();
            line.len() - line.trim_start().len()
        };
        let mut inner = self
            .blocks
            .iter()
            .rev()
            .take(100)
            .filter(|(open, _)| open.start > outermost.start);
        let misindented = inner.find(|(open, close)| indentation(open) > indentation(close));
        Diagnostic::error("this `{` is never closed")
            .at(misindented.map_or(outermost, |(open, _)| *open))
            .help("add the missing `}`")
    }

    fn statement(&mut self, depth: usize) -> Option<Statement> {
        let Some(first) = self.take_if(is_literal) else {
            let token = self.peek().or(self.tokens.last().copied())?;
            let error = Diagnostic::error("expected the name of a statement").at(token.span);
            return self.give_up(match token.kind {
                TokenKind::Open => {
                    error.help("a block's `{` goes at the end of the line that it belongs to")
                }
                _ => error,
            });
        };
        let mut mistake = None;
        let name = self.value(first, literal::name, &mut mistake);
        let mut statement = Statement {
            head: name.span,
            name,
            arguments: Vec::new(),
            properties: Vec::new(),
            children: Vec::new(),
        };
        let start = self.at - 1;
        self.entries(&mut statement, &mut mistake);
        let was_reported = self.tokens[start..self.at]
            .iter()
            .any(|token| token.kind == TokenKind::Broken);
        if was_reported || mistake.is_some() {
            self.garbled.push(statement.head);
            self.errors.extend(mistake.filter(|_| !was_reported));
        }
        self.blocks_of(&mut statement, depth)?;
        Some(statement)
    }

    /// Only the first mistake in a statement is kept, as it usually explains the rest.
    fn value(&self, token: Token, read_word: ReadWord, mistake: &mut Option<Diagnostic>) -> Value {
        let written = &self.text[token.span.range()];
        let text = match token.kind {
            TokenKind::Word => read_word(written, token.span),
            TokenKind::Quoted => literal::string(written, token.span),
            _ => Ok(String::new()),
        };
        let text = text.unwrap_or_else(|error| {
            mistake.get_or_insert(error);
            String::new()
        });
        Value {
            text,
            span: token.span,
        }
    }

    fn entries(&mut self, statement: &mut Statement, mistake: &mut Option<Diagnostic>) {
        loop {
            let before = self.at;
            let commented_out = self.slashdash();
            let equals = self.take(TokenKind::Equals);
            if let Some(equals) = equals {
                let error = Diagnostic::error("unexpected `=`").at(equals.span);
                mistake.get_or_insert_with(|| {
                    match (statement.head == statement.name.span, self.peek()) {
                        (true, Some(value)) if is_literal(&value) => {
                            let fixed = format!(
                                "{} {}",
                                statement.keyword(),
                                &self.text[value.span.range()]
                            );
                            error.help(format!(
                                "a space separates a statement from its value: {}",
                                code(&fixed)
                            ))
                        }
                        _ => error.help("a value that holds `=` goes in quotes"),
                    }
                });
                statement.head = statement.head.to(equals.span);
                continue;
            }
            let Some(token) = self.take_if(is_literal) else {
                self.at = before;
                return;
            };
            let is_key = self
                .peek()
                .is_some_and(|next| next.kind == TokenKind::Equals);
            let first = self.value(
                token,
                if is_key {
                    literal::name
                } else {
                    literal::value
                },
                mistake,
            );
            if token.span.start == statement.head.end {
                let help = "put a space between them. A quote inside a string is written `\\\"`";
                mistake.get_or_insert(
                    Diagnostic::error("these two values touch")
                        .at(token.span)
                        .help(help),
                );
            }
            statement.head = statement.head.to(token.span);
            let Some(equals) = self.take(TokenKind::Equals) else {
                statement
                    .arguments
                    .extend((!commented_out).then_some(first));
                continue;
            };
            statement.head = statement.head.to(equals.span);
            let Some(token) = self.take_if(is_literal) else {
                let message = format!("{} has no value", code(&format!("{}=", first.text)));
                mistake.get_or_insert(
                    Diagnostic::error(message)
                        .at(equals.span)
                        .help("an empty one is written \"\""),
                );
                continue;
            };
            let value = self.value(token, literal::value, mistake);
            statement.head = statement.head.to(token.span);
            statement
                .properties
                .extend((!commented_out).then_some(Property { key: first, value }));
        }
    }

    /// Reads the statement's block, any that are commented out, and its end.
    fn blocks_of(&mut self, statement: &mut Statement, depth: usize) -> Option<()> {
        let mut has_block = false;
        loop {
            let before = self.at;
            let commented_out = self.slashdash();
            let Some(open) = self
                .take_if(|token| token.kind == TokenKind::Open && (commented_out || !has_block))
            else {
                self.at = before;
                break;
            };
            if depth >= limits::NESTING {
                let message = format!(
                    "blocks are nested deeper than the limit of {}",
                    limits::NESTING
                );
                return self.give_up(Diagnostic::error(message).at(open.span));
            }
            let children = self.statements(Some(open.span), depth + 1)?;
            if !commented_out {
                statement.children = children;
                has_block = true;
            }
        }
        match self.peek() {
            Some(token)
                if !matches!(
                    token.kind,
                    TokenKind::Newline | TokenKind::Semicolon | TokenKind::Close
                ) =>
            {
                let help = "a statement ends with its block: put what follows before the `{`, or on a new line";
                self.give_up(
                    Diagnostic::error("expected the end of the statement")
                        .at(token.span)
                        .help(help),
                )
            }
            _ => Some(()),
        }
    }
}
