//! A command's bytes as bounded lines, with secrets masked however they are split.

use std::collections::VecDeque;

use crate::wire::Secrets;

const MASK: &[u8] = b"***";
const LONGEST_LINE: usize = 4096;
const TAIL_LINES: usize = 40;

/// For text that is in lines already, so that a secret of several lines may have been taken apart.
pub(super) fn mask_lines(text: &str, secrets: &Secrets) -> String {
    let lines = secrets.0.values().flat_map(|value| value.lines());
    let mut hidden: Vec<_> = lines.map(str::trim).filter(|it| !it.is_empty()).collect();
    hidden.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let hide = |text: String, secret| text.replace(secret, "***");
    hidden.into_iter().fold(text.to_owned(), hide)
}

/// One stream of a command.
pub(super) struct Lines {
    /// Longest first, so that one that begins with another is hidden whole.
    secrets: Vec<Vec<u8>>,
    /// May yet turn out to begin a secret.
    undecided: Vec<u8>,
    line: Vec<u8>,
}

impl Lines {
    pub fn new(secrets: &Secrets) -> Self {
        // A value read from a file often ends in a newline that the command drops.
        let values = secrets
            .0
            .values()
            .map(|value| value.trim().as_bytes().to_vec());
        let mut secrets: Vec<_> = values.filter(|value| !value.is_empty()).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self {
            secrets,
            undecided: Vec::new(),
            line: Vec::new(),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let masked = self.mask(bytes, false);
        self.split(&masked)
    }

    pub fn finish(&mut self) -> Vec<String> {
        let masked = self.mask(&[], true);
        let mut lines = self.split(&masked);
        if !self.line.is_empty() {
            lines.push(self.take_line());
        }
        lines
    }

    fn mask(&mut self, bytes: &[u8], at_end: bool) -> Vec<u8> {
        if self.secrets.is_empty() {
            return bytes.to_vec();
        }
        let input = [&self.undecided, bytes].concat();
        let mut rest = &input[..];
        let mut masked = Vec::new();
        while let Some(first) = rest.first() {
            if !at_end
                && self
                    .secrets
                    .iter()
                    .any(|secret| secret.len() > rest.len() && secret.starts_with(rest))
            {
                break;
            }
            let secret = self.secrets.iter().find(|secret| rest.starts_with(secret));
            masked.extend(secret.map_or(std::slice::from_ref(first), |_| MASK));
            rest = &rest[secret.map_or(1, Vec::len)..];
        }
        self.undecided = rest.to_vec();
        masked
    }

    fn split(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for byte in bytes {
            let is_continuation = byte & 0xc0 == 0x80;
            if *byte == b'\n'
                || self.line.len() >= LONGEST_LINE + if is_continuation { 3 } else { 0 }
            {
                lines.push(self.take_line());
            }
            if *byte != b'\n' {
                self.line.push(*byte);
            }
        }
        lines
    }

    /// Of a line that was redrawn, such as a progress bar, only the last drawing.
    fn take_line(&mut self) -> String {
        let line = std::mem::take(&mut self.line);
        String::from_utf8_lossy(
            line.rsplit(|byte| *byte == b'\r')
                .find(|part| !part.is_empty())
                .unwrap_or(&[]),
        )
        .into()
    }
}

#[derive(Default)]
pub(super) struct Tail(VecDeque<String>);

impl Tail {
    pub fn push(&mut self, line: String) {
        if self.0.len() == TAIL_LINES {
            self.0.pop_front();
        }
        self.0.push_back(line);
    }

    pub fn text(&self) -> String {
        self.0
            .iter()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        let values = [
            ("A", "hunter"),
            ("B", "hunter2\n"),
            ("C", "two\nlines"),
            ("D", ""),
        ];
        let secrets = Secrets(
            values
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        );
        let text = b"a hunter2 b hunter c\r\n1%\rtwo\nlines hunt";
        for size in 1..=text.len() {
            let mut lines = Lines::new(&secrets);
            let mut all: Vec<_> = text
                .chunks(size)
                .flat_map(|chunk| lines.push(chunk))
                .collect();
            all.extend(lines.finish());
            assert_eq!(all, ["a *** b *** c", "*** hunt"], "in chunks of {size}");
        }
    }

    #[test]
    fn a_long_line_is_broken_between_characters() {
        let text = format!("a{}", "é".repeat(LONGEST_LINE));
        let mut lines = Lines::new(&Secrets::default());
        let all = [lines.push(text.as_bytes()), lines.finish()].concat();
        assert!(all.iter().all(|line| line.len() <= LONGEST_LINE + 3));
        assert_eq!(all.concat(), text);
    }
}
