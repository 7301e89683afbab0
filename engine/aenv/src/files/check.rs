//! `check` and `fmt`, which need no server.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_dsl::{Diagnostic, Kind, Severity, Spec};
use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use super::{Vars, files_here};
use crate::output::{self, note, out};

#[derive(Args)]
pub struct Check {
    /// The files [default: every *.aenv.kdl here]
    files: Vec<PathBuf>,
    #[command(flatten)]
    vars: Vars,
    /// Print the errors and warnings as JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Result<ExitCode> {
        let files = if self.files.is_empty() {
            files_here()?
        } else {
            self.files
        };
        let mut found = Vec::new();
        let mut all_pass = true;
        for file in &files {
            let mut loaded = aenv_dsl::load(file, &self.vars.to_map());
            let refusals = loaded
                .spec
                .iter()
                .flat_map(aenv_graph::client::check)
                .take(aenv_dsl::limits::DIAGNOSTICS);
            let errors: Vec<_> = refusals
                .map(|it| loaded.error_at(it.place.unwrap_or_default(), it.message, ""))
                .collect();
            loaded.spec.take_if(|_| !errors.is_empty());
            loaded.diagnostics.0.extend(errors);
            let typos = loaded.diagnostics.count(Severity::LikelyTypo);
            all_pass &= loaded.spec.is_some() && typos == 0;
            if self.json {
                found.extend(loaded.diagnostics.0.iter().map(to_json));
                continue;
            }
            output::diagnostics(&loaded.diagnostics);
            match &loaded.spec {
                None => {
                    note!(
                        "{}: {}",
                        file.display(),
                        output::count(loaded.diagnostics.count(Severity::Error), "error")
                    )
                }
                Some(_) if typos > 0 => note!(
                    "{}: {}",
                    file.display(),
                    output::count(typos, "likely typo")
                ),
                Some(spec) => out!("{}: ok, {}", file.display(), summary(spec)),
            }
        }
        if self.json {
            output::json(&found)?;
        }
        Ok(output::exit_code(all_pass))
    }
}

fn to_json(diagnostic: &Diagnostic) -> serde_json::Value {
    let (line, column) = diagnostic.position().unzip();
    json!({
        "severity": if diagnostic.severity() == Severity::Warning { "warning" } else { "error" },
        "message": diagnostic.message(),
        "file": diagnostic.path().map(Path::to_string_lossy),
        "line": line,
        "column": column,
        "help": diagnostic.advice(),
    })
}

fn summary(spec: &Spec) -> String {
    let kinds = [
        Kind::Template,
        Kind::Group,
        Kind::Snapshot,
        Kind::Pool,
        Kind::Fork,
        Kind::Volume,
    ];
    let counts = kinds.map(|kind| {
        (
            spec.nodes.iter().filter(|node| node.kind() == kind).count(),
            kind,
        )
    });
    let parts: Vec<_> = counts
        .iter()
        .filter(|(n, _)| *n > 0)
        .map(|(n, kind)| output::count(*n, kind.as_str()))
        .collect();
    let declared = if parts.is_empty() {
        "nothing declared".to_owned()
    } else {
        parts.join(", ")
    };
    let undeclared = Vec::from_iter(spec.undeclared());
    match undeclared.len() {
        0 => declared,
        1..=5 => format!("{declared}; the server must have {}", undeclared.join(", ")),
        many => format!(
            "{declared}; the server must have {} and {} more",
            undeclared[..5].join(", "),
            many - 5
        ),
    }
}

#[derive(Args)]
pub struct Fmt {
    /// The files, or - to format standard input [default: every *.aenv.kdl here]
    files: Vec<PathBuf>,
    /// Change nothing; list the files that would change, and fail if there are any
    #[arg(long)]
    check: bool,
}

impl Fmt {
    pub fn run(self) -> Result<ExitCode> {
        let files = if self.files.is_empty() {
            files_here()?
        } else {
            self.files.clone()
        };
        let mut all_pass = true;
        for file in files {
            all_pass &= self
                .format(&file)
                .inspect_err(output::report)
                .unwrap_or(false);
        }
        Ok(output::exit_code(all_pass))
    }

    fn format(&self, file: &Path) -> Result<bool> {
        if file == Path::new("-") {
            let text =
                std::io::read_to_string(std::io::stdin()).context("cannot read standard input")?;
            let formatted = aenv_dsl::format_text(&text, Path::new("<stdin>"))?;
            if !self.check {
                output::write(formatted.as_bytes());
            }
            return Ok(!self.check || formatted == text);
        }
        let formatted = aenv_dsl::format_file(file)?;
        if std::fs::read(file)? == formatted.as_bytes() {
            return Ok(true);
        }
        if !self.check {
            replace(file, &formatted)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        out!("{}", file.display());
        Ok(!self.check)
    }
}

/// By rename, so that a full disk leaves the old text. A link stays a link.
fn replace(file: &Path, text: &str) -> Result<()> {
    use std::os::unix::fs::MetadataExt;

    let file = file.canonicalize()?;
    let old = file.metadata()?;
    let mut new = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
    new.write_all(text.as_bytes())?;
    // Only root can give a file away, and anyone else keeps it as any editor would.
    let _ = std::os::unix::fs::fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
    new.as_file().set_permissions(old.permissions())?;
    new.as_file().sync_all()?;
    new.persist(&file)?;
    Ok(())
}
