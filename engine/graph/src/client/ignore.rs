//! `.dockerignore` patterns: the last one that matches a path, or a folder above it, decides.

use std::io;
use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

pub(super) struct Ignore {
    patterns: GlobSet,
    /// Whether each pattern began with `!`.
    exceptions: Vec<bool>,
}

/// The pattern that decides a path, if any.
#[derive(Clone, Copy, Default)]
pub(super) struct Verdict(Option<usize>);

impl Ignore {
    pub fn new<'a>(lines: impl IntoIterator<Item = &'a str>) -> io::Result<Self> {
        let mut patterns = GlobSetBuilder::new();
        let mut exceptions = Vec::new();
        for line in lines
            .into_iter()
            .filter(|line| !line.starts_with('#'))
            .map(str::trim)
        {
            let (exception, text) = line
                .strip_prefix('!')
                .map_or((false, line), |rest| (true, rest.trim()));
            let parts: Vec<_> = text
                .split('/')
                .filter(|part| !matches!(*part, "" | "."))
                .collect();
            if parts.is_empty() {
                continue;
            }
            // Braces are plain text to Docker, and alternatives to globset.
            let text = parts.join("/").replace('{', "\\{").replace('}', "\\}");
            let glob = GlobBuilder::new(&text)
                .literal_separator(true)
                .backslash_escape(true)
                .build();
            patterns.add(glob.map_err(|error| {
                io::Error::other(format!("{line:?} is no pattern: {}", error.kind()))
            })?);
            exceptions.push(exception);
        }
        Ok(Self {
            patterns: patterns.build().map_err(io::Error::other)?,
            exceptions,
        })
    }

    pub fn judge(&self, relative: &Path, parent: Verdict) -> Verdict {
        Verdict(
            self.patterns
                .matches(relative)
                .into_iter()
                .max()
                .max(parent.0),
        )
    }

    pub fn excludes(&self, verdict: Verdict) -> bool {
        verdict.0.is_some_and(|index| !self.exceptions[index])
    }

    /// Whether a later `!` pattern could bring back something inside an excluded folder.
    pub fn may_include_below(&self, verdict: Verdict) -> bool {
        self.exceptions[verdict.0.unwrap_or(0)..].contains(&true)
    }
}
