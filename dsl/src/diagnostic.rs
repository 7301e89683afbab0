//! Errors and warnings that point at the text.

use std::fmt;
use std::sync::Arc;

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, NamedSource};

use crate::syntax::Span;
use crate::text::{SourceFile, display_path};

/// Text with a longer line than this is not drawn: nobody could read it.
const LONGEST_DRAWN_LINE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Error,
    /// A name that is nearly a declared one. Only a server can tell whether it exists as it is spelled.
    LikelyTypo,
    Warning,
}

#[derive(Clone, Debug)]
pub struct Diagnostic(Box<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    severity: Severity,
    message: String,
    source: Option<SourceFile>,
    /// The first is the one that the diagnostic is about.
    labels: Vec<(Span, String)>,
    help: Vec<String>,
}

impl Diagnostic {
    pub fn error(message: impl Into<String>) -> Self {
        let severity = Severity::Error;
        let message = message.into();
        Self(Box::new(Parts {
            severity,
            message,
            source: None,
            labels: Vec::new(),
            help: Vec::new(),
        }))
    }

    pub fn with_severity(mut self, severity: Severity) -> Self {
        self.0.severity = severity;
        self
    }

    /// Adds a line of advice under the text.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.add_help(help.into());
        self
    }

    pub(crate) fn add_help(&mut self, help: String) {
        self.0.help.push(help);
    }

    pub(crate) fn label(mut self, span: Span, label: impl Into<String>) -> Self {
        self.0.labels.push((span, label.into()));
        self
    }

    pub(crate) fn at(self, span: Span) -> Self {
        self.label(span, "")
    }

    /// Sets the file of the labels, unless that is known already.
    pub(crate) fn in_file(mut self, source: &SourceFile) -> Self {
        self.0.source.get_or_insert_with(|| source.clone());
        self
    }

    pub(crate) fn span(&self) -> Option<Span> {
        self.0.labels.first().map(|(span, _)| *span)
    }

    pub fn severity(&self) -> Severity {
        self.0.severity
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn advice(&self) -> &[String] {
        &self.0.help
    }

    pub fn path(&self) -> Option<&std::path::Path> {
        self.0.source.as_ref().map(|source| source.path.as_path())
    }

    /// The line and the column, each from 1.
    pub fn position(&self) -> Option<(usize, usize)> {
        let before = self
            .0
            .source
            .as_ref()?
            .text
            .get(..self.span()?.start as usize)?;
        let column = before
            .rsplit('\n')
            .next()
            .map_or(0, |line| line.chars().count());
        Some((before.matches('\n').count() + 1, column + 1))
    }

    /// The message, the text that it is about, and the advice.
    pub fn render(&self, colour: bool) -> String {
        let theme = if colour {
            GraphicalTheme::unicode()
        } else {
            GraphicalTheme::unicode_nocolor()
        };
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        let drawn = self
            .0
            .source
            .as_ref()
            .filter(|source| self.fits_a_screen(&source.text));
        let message = match (drawn, self.path(), self.position()) {
            (None, Some(path), Some((line, column))) => {
                format!("{}:{line}:{column}: {}", display_path(path), self.message())
            }
            _ => self.message().to_owned(),
        };
        let source =
            drawn.map(|source| NamedSource::new(display_path(&source.path), source.text.clone()));
        let mut text = String::new();
        match handler.render_report(
            &mut text,
            &Report {
                parts: &self.0,
                message,
                source,
            },
        ) {
            // Datasets come from strangers, and their lines must not steer the terminal.
            Ok(()) => text.replace(
                |c: char| c.is_control() && c != '\n' && !(colour && c == '\x1b'),
                "�",
            ),
            Err(_) => format!("{}\n", self.message()),
        }
    }

    fn fits_a_screen(&self, text: &str) -> bool {
        self.0.labels.iter().all(|(span, _)| {
            let (Some(before), Some(within), Some(after)) = (
                text.get(..span.start as usize),
                text.get(span.range()),
                text.get(span.end as usize..),
            ) else {
                return false;
            };
            let mut lines = before
                .rsplit('\n')
                .take(2)
                .chain(within.split('\n'))
                .chain(after.split('\n').take(3));
            lines.all(|line| line.len() <= LONGEST_DRAWN_LINE && !line.contains('\x1b'))
        })
    }
}

/// A [`Diagnostic`] as miette draws it.
#[derive(Debug)]
struct Report<'a> {
    parts: &'a Parts,
    message: String,
    source: Option<NamedSource<Arc<String>>>,
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.parts.severity == Severity::Error {
            "error"
        } else {
            "warning"
        };
        write!(f, "{kind}: {}", self.message)
    }
}

impl std::error::Error for Report<'_> {}

impl miette::Diagnostic for Report<'_> {
    fn severity(&self) -> Option<miette::Severity> {
        Some(if self.parts.severity == Severity::Error {
            miette::Severity::Error
        } else {
            miette::Severity::Warning
        })
    }

    fn help<'a>(&'a self) -> Option<Box<dyn fmt::Display + 'a>> {
        (!self.parts.help.is_empty()).then(|| Box::new(self.parts.help.join("\n")) as _)
    }

    fn source_code(&self) -> Option<&dyn miette::SourceCode> {
        self.source.as_ref().map(|source| source as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        Some(Box::new(self.parts.labels.iter().enumerate().map(
            |(index, (span, label))| {
                let label = (!label.is_empty()).then(|| label.clone());
                match index {
                    0 => LabeledSpan::new_primary_with_span(label, span.range()),
                    _ => LabeledSpan::new_with_span(label, span.range()),
                }
            },
        )))
    }
}

/// Everything that one pass found, in the order of the text.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn count(&self, severity: Severity) -> usize {
        self.0
            .iter()
            .filter(|diagnostic| diagnostic.severity() == severity)
            .count()
    }

    pub fn render(&self, colour: bool) -> String {
        self.0
            .iter()
            .map(|diagnostic| diagnostic.render(colour))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.render(false).trim_end())
    }
}

impl std::error::Error for Diagnostics {}
