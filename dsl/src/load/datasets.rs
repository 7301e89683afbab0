//! The files that an `each` reads.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Loader;
use super::placeholders::collect_fields;
use crate::dataset::pattern::{self, WILDCARDS};
use crate::dataset::{self, Budget, Dataset};
use crate::limits;
use crate::names::quote;
use crate::syntax::{Statement, Value};
use crate::text::display_path;

/// Each with the index of its file.
pub(super) type Datasets = Rc<[(u32, Rc<Dataset>)]>;

impl Loader {
    /// `None` also for an `each` that reads no file.
    pub(super) fn datasets_of(&mut self, each: &Statement, variable: &str) -> Option<Datasets> {
        let mut formats = ["jsonl", "json", "csv", "parquet", "dirs"].into_iter();
        let (format, value) = formats.find_map(|format| Some((format, each.property(format)?)))?;
        let path = self.values.host_path(value)?;
        let key = (self.values.context.script.index, each.head.start, path);
        if let Some(datasets) = self.datasets.get(&key) {
            return Some(datasets.clone());
        }
        let datasets = self.read_all(each, variable, format, value, &key.2);
        let datasets = Datasets::from(datasets.unwrap_or_default());
        self.datasets.insert(key, datasets.clone());
        Some(datasets)
    }

    fn read_all(
        &mut self,
        each: &Statement,
        variable: &str,
        format: &str,
        value: &Value,
        path: &Path,
    ) -> Option<Vec<(u32, Rc<Dataset>)>> {
        let files = if format == "dirs" {
            self.values.watched.listings.insert(path.to_owned());
            vec![path.to_owned()]
        } else {
            let files = self.matching_files(value, path)?;
            self.values.watched.files.extend(files.clone());
            files
        };
        let sizes = files.iter().filter_map(|file| file.metadata().ok());
        if format != "parquet"
            && files.len() > 1
            && sizes.map(|it| it.len()).sum::<u64>() > limits::DATASET_BYTES
        {
            let message = format!(
                "these files together are larger than the limit of {} MiB",
                limits::DATASET_BYTES >> 20
            );
            return self.values.context.refuse(value.span, message);
        }
        let budget = Budget::default();
        let mut datasets = Vec::new();
        let mut items = 0;
        let mut has_errors = false;
        for file in files {
            let mut dataset = match format {
                "dirs" => dataset::read_dirs(&file),
                "parquet" if file.exists() => dataset::read_parquet(&file, &budget),
                _ => {
                    let source = self.read(&file, value.span, limits::DATASET_BYTES)?;
                    match format {
                        "json" => dataset::read_json(&source),
                        "jsonl" => dataset::read_jsonl(&source),
                        _ => {
                            let mut fields = BTreeSet::new();
                            collect_fields(each, variable, &mut fields);
                            dataset::read_csv(&source, &fields)
                        }
                    }
                }
            };
            self.values
                .watched
                .files
                .extend(dataset.other_files.drain(..));
            let context = &mut self.values.context;
            for error in dataset.errors.drain(..) {
                has_errors = true;
                if error.path().is_some() {
                    context.report_unplaced(error)
                } else {
                    context.report(error.at(value.span))
                }
            }
            items += dataset.items.len();
            if items > limits::ROWS {
                context.report(dataset::too_many_rows().at(value.span));
                return None;
            }
            datasets.push((context.file_index(&file), Rc::new(dataset)));
        }
        if items == 0 && !has_errors {
            self.values.context.warn(
                value.span,
                format!("{} has no items", display_path(path)),
                "this `each` declares nothing",
            );
        }
        Some(datasets)
    }

    /// A file of that very name comes before a pattern, and a dataset's text is never one.
    fn matching_files(&mut self, value: &Value, path: &Path) -> Option<Vec<PathBuf>> {
        let written = self.values.path_text(value)?;
        let is_data = |offset: usize| written.data.iter().any(|data| data.contains(&offset));
        let wildcards = written.text.match_indices(WILDCARDS);
        let first = wildcards.map(|it| it.0).find(|offset| !is_data(*offset));
        let Some(first) = first.filter(|_| !path.exists()) else {
            return Some(vec![path.to_owned()]);
        };
        let start = written.text[..first].rfind('/').map_or(0, |it| it + 1);
        let mut pattern = String::new();
        for (offset, c) in written.text[start..].char_indices() {
            if is_data(start + offset) && c.is_ascii_punctuation() && !"/.".contains(c) {
                pattern.push('\\');
            }
            pattern.push(c);
        }
        let base = self.values.resolve(&written.text[..start]);
        let found = pattern::find(&base, &pattern, &mut self.values.watched.listings);
        let message = match found {
            Ok(files) if !files.is_empty() => return Some(files),
            Ok(_) => format!("no file matches {}", quote(&written.text)),
            Err(message) => message,
        };
        self.incomplete = true;
        let help = "a pattern is relative to the file that holds it. `*` stays within a folder, and `**/` goes through any";
        self.values.context.refuse_with(value.span, message, help)
    }
}
