//! Data goes to standard output, and everything else to standard error.

use std::borrow::Cow;
use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use aenv_dsl::Diagnostics;
use anyhow::Result;
use serde::Serialize;

/// `println!` that ends the process quietly, rather than panicking, once nobody reads.
macro_rules! out {
    ($($argument:tt)*) => {
        $crate::output::write((format!($($argument)*) + "\n").as_bytes())
    };
}

/// `eprintln!` that does not panic when nobody reads.
macro_rules! note {
    ($($argument:tt)*) => {
        $crate::output::write_note((format!($($argument)*) + "\n").as_bytes())
    };
}

pub(crate) use note;
pub(crate) use out;

pub fn write(bytes: &[u8]) {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            std::process::exit(128 + libc::SIGPIPE)
        }
        Err(error) => {
            note!("error: cannot write the output: {error}");
            std::process::exit(1)
        }
    }
}

pub fn write_note(bytes: &[u8]) {
    let _ = std::io::stderr().write_all(bytes);
}

pub fn json(value: &impl Serialize) -> Result<()> {
    out!("{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

pub fn exit_code(success: bool) -> ExitCode {
    if success {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Whether the stream is a terminal that can redraw lines.
pub fn is_lively(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

pub fn has_colour(stream: &impl IsTerminal) -> bool {
    is_lively(stream) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

#[derive(Clone, Copy)]
pub enum Colour {
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

impl Colour {
    pub fn paint(self, text: &str, enabled: bool) -> String {
        if enabled {
            format!("\x1b[{}m{text}\x1b[0m", self as u8)
        } else {
            text.to_owned()
        }
    }
}

pub fn diagnostics(diagnostics: &Diagnostics) {
    if !diagnostics.0.is_empty() {
        note!("{}", diagnostics.render(has_colour(&std::io::stderr())));
    }
}

pub fn report(error: &anyhow::Error) {
    match error.downcast_ref::<Diagnostics>() {
        Some(found) => diagnostics(found),
        None => {
            let lines: Vec<String> = format!("{error:#}")
                .lines()
                .map(|line| plain(line).into_owned())
                .collect();
            note!(
                "{} {}",
                Colour::Red.paint("error:", has_colour(&std::io::stderr())),
                lines.join("\n")
            );
        }
    }
}

/// One line that cannot steer a terminal: colour codes are dropped, and other control characters become spaces.
pub fn plain(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut kept = String::new();
    let mut characters = text.chars().peekable();
    while let Some(c) = characters.next() {
        if c == '\x1b' && characters.next_if_eq(&'[').is_some() {
            characters.find(|c| ('@'..='~').contains(c));
        } else {
            kept.push(if c.is_control() { ' ' } else { c });
        }
    }
    kept.into()
}

/// Such as `1 node` and `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with('x') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}

/// The largest two units, such as `3m12s`.
pub fn duration(millis: u64) -> String {
    match millis / 1000 {
        0 => format!("{millis}ms"),
        1..60 => format!("{:.1}s", millis as f64 / 1000.0),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86400 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{:02}h", seconds / 86400, seconds % 86400 / 3600),
    }
}

pub fn age(since: chrono::DateTime<chrono::Utc>) -> String {
    duration((chrono::Utc::now() - since).num_milliseconds().max(0) as u64)
}

/// Prints aligned columns under a header.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows = rows
        .into_iter()
        .map(|row| row.map(|cell| plain(&cell).into_owned()));
    let rows: Vec<[String; N]> = std::iter::once(header.map(str::to_owned))
        .chain(rows)
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(130)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let mut text = String::new();
    for row in &rows {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        text.extend([line.trim_end(), "\n"]);
    }
    write(text.as_bytes());
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_guests_text_cannot_steer_the_terminal() {
        assert_eq!(
            super::plain("\x1b[1;31mred\x1b[0m\rover\x1b]0;title\x07\u{9b}é"),
            "red over ]0;title  é"
        );
    }
}
