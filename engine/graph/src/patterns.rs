//! Patterns of names, such as `try-*`. No name has a wildcard in it.

use globset::{Glob, GlobMatcher};

use crate::{Error, Result};

const LONGEST: usize = 1024;

pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '[', '{'])
}

pub(crate) fn compile(pattern: &str) -> Result<GlobMatcher> {
    if pattern.len() > LONGEST {
        return Err(Error::invalid(format!(
            "a pattern has at most {LONGEST} bytes"
        )));
    }
    let glob = Glob::new(pattern).map_err(|error| {
        Error::invalid(format!("{pattern:?} is not a pattern: {}", error.kind()))
    })?;
    // Unlike a matcher, a set reports a pattern that is too hard for it.
    globset::GlobSet::new([&glob])
        .map_err(|_| Error::invalid(format!("{pattern:?} is too intricate")))?;
    Ok(glob.compile_matcher())
}
