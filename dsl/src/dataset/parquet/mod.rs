//! Parquet. A column of a row group is read when a field of it is first asked for, so no other is read at all.
//!
//! The `parquet` crate believes the sizes that a file states, and panics on some damage. So `footer` and `pages` check
//! sizes before it sees them, and it runs inside [`guarded`].

mod column;
mod footer;
mod lengths;
mod pages;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::{panic, thread};

use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;

use super::{Dataset, Datum, Item, NoField, datum, too_many_rows};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::names::code;
use crate::text::{describe_io_error, display_path};

const THREAD: &str = "parquet";
/// Enough for the crate to recurse through the deepest schema that `footer` lets it see.
const STACK_BYTES: usize = 128 << 20;

/// The bytes that the files of one `each` have come to so far.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicU64>);

impl Budget {
    fn left(&self) -> u64 {
        limits::DATASET_BYTES.saturating_sub(self.0.load(Ordering::Relaxed))
    }

    /// Once one is refused, all are.
    pub fn spend(&self, bytes: u64) -> Option<()> {
        let bytes = bytes.min(limits::DATASET_BYTES + 1);
        (self.0.fetch_add(bytes, Ordering::Relaxed) + bytes <= limits::DATASET_BYTES).then_some(())
    }
}

#[derive(Debug)]
enum Failure {
    Damaged(String),
    TooLarge,
    /// What is wrong, and the fix.
    Other(String, &'static str),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Damaged(why) => {
                let why = why.chars().filter(|c| !c.is_control()).take(120);
                write!(f, "it is damaged ({})", String::from_iter(why))
            }
            Self::TooLarge => write!(
                f,
                "the columns in use unpack to more than the limit of {} MiB",
                limits::DATASET_BYTES >> 20
            ),
            Self::Other(why, _) => f.write_str(why),
        }
    }
}

impl std::error::Error for Failure {}

impl Failure {
    fn help(&self) -> &'static str {
        match self {
            Self::Damaged(_) => "download it or write it again",
            Self::TooLarge => "use fewer columns, or a file with fewer rows",
            Self::Other(_, help) => help,
        }
    }
}

impl From<ParquetError> for Failure {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(inner) => match inner.downcast::<Self>() {
                Ok(ours) => *ours,
                Err(other) => Self::Damaged(other.to_string()),
            },
            ParquetError::General(why) | ParquetError::EOF(why) => Self::Damaged(why),
            other => Self::Damaged(other.to_string()),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Other(
            describe_io_error(&error),
            "a path is relative to the file that holds it",
        )
    }
}

/// Runs `work` on a thread with a deep stack, where a panic prints nothing and counts as damage.
fn guarded<T: Send>(work: impl FnOnce() -> Result<T, Failure> + Send) -> Result<T, Failure> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if thread::current().name() != Some(THREAD) {
                usual(info);
            }
        }));
    });
    thread::scope(|scope| {
        let builder = thread::Builder::new()
            .name(THREAD.to_owned())
            .stack_size(STACK_BYTES);
        let outcome = builder.spawn_scoped(scope, work)?.join();
        outcome.unwrap_or_else(|_| Err(Failure::Damaged("its parts do not fit together".into())))
    })
}

type Cells = Result<Vec<Datum>, NoField>;

pub(crate) struct Table {
    path: PathBuf,
    metadata: ParquetMetaData,
    budget: Budget,
    /// By row group and column.
    read: RefCell<HashMap<(usize, usize), Cells>>,
}

pub(crate) fn read(path: &Path, budget: &Budget) -> Dataset {
    let metadata = match guarded(|| footer::read(path)) {
        Ok(metadata) => metadata,
        Err(failure) => {
            let message = format!("cannot read {}: {failure}", display_path(path));
            return Dataset::refused(Diagnostic::error(message).help(failure.help()));
        }
    };
    let table = Rc::new(Table {
        path: path.to_owned(),
        metadata,
        budget: budget.clone(),
        read: RefCell::default(),
    });
    let mut dataset = Dataset::default();
    for (group, metadata) in table.metadata.row_groups().iter().enumerate() {
        let rows = metadata.num_rows() as usize;
        if rows > limits::ROWS - dataset.items.len() {
            return Dataset::refused(too_many_rows());
        }
        dataset.items.extend((0..rows).map(|row| Item::Parquet {
            table: table.clone(),
            group,
            row,
        }));
    }
    dataset
}

impl Table {
    pub(super) fn field(&self, group: usize, row: usize, path: &str) -> Result<Datum, NoField> {
        let columns = self.metadata.file_metadata().schema().get_fields();
        let names = columns.iter().map(|column| column.name());
        let (key, column, rest) = datum::find(names.zip(0..), path)?;
        let mut read = self.read.borrow_mut();
        let cells = read.entry((group, column)).or_insert_with(|| {
            let Self {
                path,
                metadata,
                budget,
                ..
            } = self;
            guarded(|| column::read(path, metadata.row_group(group), column, budget)).map_err(
                |failure| {
                    let message = format!(
                        "cannot read the column {} of {}: {failure}",
                        code(columns[column].name()),
                        display_path(path)
                    );
                    NoField::new(message, failure.help())
                },
            )
        });
        cells.as_ref().map_err(NoField::clone)?[row].descend(key, rest)
    }
}
