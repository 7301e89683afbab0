//! Words a failed build: the Dockerfile's line, the cause, and what the step printed.

use tonic::Status;

use crate::Error;
use crate::daemon::root_cause;
use crate::source_map::Lines;

const MOST_LINES_QUOTED: usize = 10;

pub fn explain(
    status: &Status,
    dockerfile: &str,
    lines: Option<Lines>,
    output: &[String],
) -> Error {
    // A status that came over the wire has no source.
    if std::error::Error::source(status).is_some() {
        return Error::Daemon(format!("BuildKit broke off: {}", root_cause(status)));
    }
    let mut text = without_wrapping(status.message()).to_owned();
    if let Some(lines) = lines {
        text = format!("line {}: {text}", lines.start());
        let quoted = (1..)
            .zip(dockerfile.lines())
            .filter(|(number, _)| lines.contains(number));
        text.extend(
            quoted
                .take(MOST_LINES_QUOTED)
                .map(|(number, line)| format!("\n{number:>5} | {line}")),
        );
    }
    if !output.is_empty() {
        text += "\nIts output ended with:";
        text.extend(output.iter().map(|line| format!("\n  {line}")));
    }
    Error::Build(text)
}

/// Each of BuildKit's layers puts its own words in front of an error.
fn without_wrapping(mut message: &str) -> &str {
    const WRAPPING: [&str; 6] = [
        "failed to solve: ",
        "failed to solve with frontend dockerfile.v0: ",
        "failed to build LLB: ",
        "failed to create LLB definition: ",
        "failed to load LLB: ",
        "rpc error: code = Unknown desc = ",
    ];
    while let Some(rest) = WRAPPING
        .iter()
        .find_map(|prefix| message.strip_prefix(prefix))
    {
        message = rest;
    }
    message
}
