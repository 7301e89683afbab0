//! CRIU names a process by its pid on the host, which means nothing to the sandbox's user.

use std::fmt::{self, Display};
use std::fs;

/// What CRIU logged as it failed.
#[derive(Debug)]
pub struct Failure {
    pub errors: Vec<String>,
}

/// The later errors mostly repeat the first, as each caller gives up.
const SHOWN: usize = 4;

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "CRIU: {}",
            self.errors[..self.errors.len().min(SHOWN)].join("; ")
        )
    }
}

impl std::error::Error for Failure {}

struct Program {
    on_host: i32,
    name: String,
    inside: i32,
    tracer: i32,
}

impl Program {
    fn read(on_host: i32) -> Option<Self> {
        let status = fs::read(format!("/proc/{on_host}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.rsplit('\t').next())
        };
        let inside = field("NSpid:")?.parse().ok()?;
        let tracer = field("TracerPid:")?.parse().ok()?;
        Some(Self {
            on_host,
            name: field("Name:")?.to_owned(),
            inside,
            tracer,
        })
    }
}

impl Display for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} (pid {})", self.name, self.inside)
    }
}

/// Says which of these processes a dump failed for, if that can be told. Only once CRIU has let go of them.
pub fn name_in(error: anyhow::Error, processes: &[i32]) -> anyhow::Error {
    let Some(failure) = error.downcast_ref::<Failure>() else {
        return error;
    };
    let programs: Vec<_> = processes
        .iter()
        .filter_map(|pid| Program::read(*pid))
        .collect();
    let find = |pid| programs.iter().find(|program| program.on_host == pid);
    if let Some((traced, tracer)) = programs
        .iter()
        .find_map(|program| Some((program, find(program.tracer)?)))
    {
        return anyhow::anyhow!(
            "{tracer} is attached to {traced}, and a process can have only one debugger: detach it"
        );
    }
    let words = failure
        .errors
        .iter()
        .flat_map(|error| error.split(|letter: char| !letter.is_ascii_alphanumeric()));
    match words.filter_map(|word| word.parse().ok()).find_map(find) {
        Some(program) => error.context(format!("{program} holds something that cannot be saved")),
        None => error,
    }
}
