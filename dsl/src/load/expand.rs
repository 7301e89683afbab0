//! A file's statements in turn, with `var` and `include`.

use std::path::Path;
use std::rc::Rc;

use super::placeholders::{Text, is_variable_name};
use super::{Loader, Script, paths};
use crate::describe::file_name;
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::names::{code, quote};
use crate::syntax::{Span, Statement};
use crate::text::SourceFile;

impl Loader {
    pub(super) fn expand_script(&mut self, script: Rc<Script>) {
        let outer = std::mem::replace(&mut self.values.context.script, script.clone());
        self.including.push(script.clone());
        // A variable may be used above the line that declares it.
        for statement in script
            .statements
            .iter()
            .filter(|statement| statement.keyword() == "var")
        {
            self.var(statement);
        }
        self.expand_statements(&script.statements);
        self.including.pop();
        self.values.context.script = outer;
    }

    pub(super) fn expand_statements(&mut self, statements: &[Statement]) {
        for statement in statements {
            if self.values.context.count_statement(statement).is_none() {
                return;
            }
            match statement.keyword() {
                "var" | "values" => None,
                "project" => self.project(statement),
                "each" => self.each(statement),
                _ if self.values.is_wanted(statement) != Some(true) => None,
                "include" => self.include(statement),
                _ => self.node(statement),
            };
        }
    }

    pub(super) fn variable_name(&mut self, statement: &Statement) -> Option<String> {
        let name = statement.arguments.first()?;
        if !is_variable_name(&name.text) {
            let help = "it starts with a letter, and has only letters, digits, `_` and `-`";
            return self.values.context.refuse_with(
                name.span,
                format!("{} cannot name a variable", quote(&name.text)),
                help,
            );
        }
        Some(name.text.clone())
    }

    fn var(&mut self, statement: &Statement) -> Option<()> {
        let name = self.variable_name(statement)?;
        let place = self.values.context.place(statement.head);
        if let Some((first, _)) = self.values.vars.get(&name) {
            // An included file may declare what it needs; the first declaration stands.
            if first.file == place.file && first.offset != place.offset {
                let error =
                    Diagnostic::error(format!("the variable {} is declared twice", code(&name)));
                self.values.context.report(
                    error
                        .label(statement.head, "again here")
                        .label(super::span_of(*first), "first here"),
                );
            }
            return None;
        }
        let value = match (self.given_vars.get(&name), statement.property("default")) {
            (Some(given), _) => Some(Text {
                text: given.clone(),
                ..Text::default()
            }),
            (None, Some(default)) => self.values.expand(default),
            (None, None) => {
                let help = format!("pass `--var {name}=…`, or add `default=\"…\"`");
                self.values.context.refuse_with(
                    statement.head,
                    format!("the variable {} has no value", code(&name)),
                    help,
                )
            }
        };
        self.values.vars.insert(name, (place, value.map(Rc::new)));
        Some(())
    }

    fn include(&mut self, statement: &Statement) -> Option<()> {
        let value = statement.arguments.first()?;
        let written = self.values.host_path(value)?;
        let path = paths::canonical(&written);
        self.values.watched.files.extend([written, path.clone()]);
        if let Some(start) = self.including.iter().position(|script| script.path == path) {
            let cycle = self.including[start..]
                .iter()
                .chain([&self.including[start]]);
            let names: Vec<String> = cycle
                .map(|script| file_name(&self.values.context.files, script.index))
                .collect();
            return self.values.context.refuse(
                value.span,
                format!(
                    "these files include each other in a cycle: {}",
                    names.join(" → ")
                ),
            );
        }
        if self.including.len() > limits::INCLUDE_DEPTH {
            let message = format!(
                "includes are nested deeper than the limit of {}",
                limits::INCLUDE_DEPTH
            );
            return self.values.context.refuse(value.span, message);
        }
        let script = match self.scripts.get(&path) {
            Some(script) => script.clone(),
            None => {
                let source = self.read(&path, value.span, limits::FILE_BYTES)?;
                self.values.context.spend(value.span, source.text.len())?;
                self.parse(source)
            }
        };
        // Two files may both include a third.
        let is_new = self
            .included
            .insert((script.index, self.values.context.row));
        if is_new {
            self.expand_script(script);
        }
        Some(())
    }

    pub(super) fn read(&mut self, path: &Path, span: Span, limit: u64) -> Option<SourceFile> {
        let message = match SourceFile::read(path, limit) {
            Ok(source) => return Some(source),
            Err(message) => message,
        };
        self.incomplete = true;
        if path.exists() {
            self.values.context.refuse(span, message)
        } else {
            self.values
                .context
                .refuse_with(span, message, self.values.advice_for_missing(path))
        }
    }
}
