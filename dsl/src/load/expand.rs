//! The statements that make more statements: `var`, `include` and `each`.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use super::placeholders::{Binding, Text, collect_fields, is_variable_name};
use super::{Loader, Script, paths};
use crate::dataset::{self, Dataset, Item};
use crate::describe::file_name;
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::names::{code, quote};
use crate::spec::Row;
use crate::syntax::{Span, Statement, Value};
use crate::text::{SourceFile, display_path};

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

    fn expand_statements(&mut self, statements: &[Statement]) {
        for statement in statements {
            if self.values.context.count_statement(statement).is_none() {
                return;
            }
            match statement.keyword() {
                "var" | "values" => None,
                "project" => self.project(statement),
                "include" => self.include(statement),
                "each" => self.each(statement),
                _ => self.node(statement),
            };
        }
    }

    fn variable_name(&mut self, statement: &Statement) -> Option<String> {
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

    fn read(&mut self, path: &Path, span: Span, limit: u64) -> Option<SourceFile> {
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

    fn each(&mut self, statement: &Statement) -> Option<()> {
        let variable = self.variable_name(statement)?;
        if self.values.is_bound(&variable) {
            let message = format!("{} already names a variable", code(&variable));
            return self.values.context.refuse_with(
                statement.arguments[0].span,
                message,
                "choose another name for the item",
            );
        }
        if self.values.bindings.len() == limits::NESTING {
            return self.values.context.refuse(
                statement.head,
                format!(
                    "`each` is nested deeper than the limit of {}",
                    limits::NESTING
                ),
            );
        }
        let mut formats = ["jsonl", "csv", "dirs"].into_iter();
        let Some((format, value)) =
            formats.find_map(|format| Some((format, statement.property(format)?)))
        else {
            for value in statement
                .children_named("values")
                .flat_map(|values| &values.arguments)
            {
                let Some(text) = self.values.expand(value) else {
                    continue;
                };
                let row = Row {
                    file: self.values.context.script.index,
                    line: 0,
                    name: Some(text.text.clone()),
                    parent: self.values.context.row,
                };
                self.expand_item(statement, &variable, Binding::Value(Rc::new(text)), row)?;
            }
            return Some(());
        };
        let path = self.values.host_path(value)?;
        let key = (
            self.values.context.script.index,
            statement.head.start,
            path.clone(),
        );
        let dataset = match self.datasets.get(&key) {
            Some(dataset) => dataset.clone(),
            None => {
                let dataset = Rc::new(
                    self.dataset(statement, &variable, format, value, &path)
                        .unwrap_or_default(),
                );
                self.datasets.insert(key, dataset.clone());
                dataset
            }
        };
        let file = self.values.context.file_index(&path);
        for (index, item) in dataset.items.iter().enumerate() {
            let (line, name) = match item {
                Item::Json { line, .. } | Item::Csv { line, .. } => (*line, None),
                Item::Folder { name, .. } => (0, Some(name.clone())),
            };
            let row = Row {
                file,
                line,
                name,
                parent: self.values.context.row,
            };
            self.expand_item(
                statement,
                &variable,
                Binding::Item(dataset.clone(), index),
                row,
            )?;
        }
        Some(())
    }

    fn dataset(
        &mut self,
        each: &Statement,
        variable: &str,
        format: &str,
        value: &Value,
        path: &Path,
    ) -> Option<Dataset> {
        let mut dataset = if format == "dirs" {
            self.values.watched.listings.insert(path.to_owned());
            dataset::read_dirs(path)
        } else {
            self.values.watched.files.insert(path.to_owned());
            let source = self.read(path, value.span, limits::DATASET_BYTES)?;
            if format == "csv" {
                let mut fields = BTreeSet::new();
                collect_fields(&each.children, variable, &mut fields);
                dataset::read_csv(&source, &fields)
            } else {
                dataset::read_jsonl(&source)
            }
        };
        self.values
            .watched
            .files
            .extend(std::mem::take(&mut dataset.other_files));
        if dataset.items.is_empty() && dataset.errors.is_empty() {
            self.values.context.warn(
                value.span,
                format!("{} has no items", display_path(path)),
                "this `each` declares nothing",
            );
        }
        for error in std::mem::take(&mut dataset.errors) {
            if error.path().is_some() {
                self.values.context.report_unplaced(error)
            } else {
                self.values.context.report(error.at(value.span))
            }
        }
        Some(dataset)
    }

    fn expand_item(
        &mut self,
        each: &Statement,
        variable: &str,
        binding: Binding,
        row: Row,
    ) -> Option<()> {
        if self.values.context.rows.len() == limits::ROWS {
            return self
                .values
                .context
                .over_limit(each.head, "items", limits::ROWS);
        }
        self.values.context.rows.push(row);
        let outer = self
            .values
            .context
            .row
            .replace(self.values.context.rows.len() as u32 - 1);
        self.values.bindings.push((variable.to_owned(), binding));
        self.expand_statements(&each.children);
        self.values.bindings.pop();
        self.values.context.row = outer;
        (!self.values.context.stopped).then_some(())
    }
}
