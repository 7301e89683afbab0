//! CSV as spreadsheets save it: any common separator, perhaps a title above the header, empty rows and a total.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use csv::StringRecord;

use super::totals::{self, Verdict};
use super::{Dataset, Item, NoField, fold, too_many_rows};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::names::{code, quote};
use crate::syntax::Span;
use crate::text::SourceFile;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down the header may be.
const SAMPLE_ROWS: usize = 30;
const REPORTED_ROWS: usize = 5;

pub(crate) struct Header {
    names: Vec<String>,
    /// The columns of each folded name.
    columns: HashMap<String, Vec<usize>>,
    /// The file has spaces around its separators, which are then no part of any value.
    padded: bool,
}

impl Header {
    fn new(record: &StringRecord) -> Self {
        let names: Vec<String> = record.iter().map(|name| name.trim().to_owned()).collect();
        let mut columns = HashMap::<String, Vec<usize>>::new();
        for (index, name) in names
            .iter()
            .enumerate()
            .filter(|(_, name)| !name.is_empty())
        {
            columns.entry(fold(name)).or_default().push(index);
        }
        Self {
            names,
            columns,
            padded: record.iter().any(|name| name.trim() != name),
        }
    }

    pub fn cell<'a>(&self, cells: &'a StringRecord, field: &str) -> Result<&'a str, NoField> {
        let refuse = |message: String, help: &str| Err(NoField::new(message, help));
        let similar = self
            .columns
            .get(&fold(field))
            .filter(|_| !field.is_empty())
            .map_or(&[][..], Vec::as_slice);
        let exact: Vec<usize> = similar
            .iter()
            .copied()
            .filter(|column| self.names[*column] == field)
            .collect();
        let column = match (similar, &exact[..]) {
            ([column], _) | (_, [column]) => *column,
            ([], _) => {
                return Err(NoField::missing(
                    field,
                    self.names
                        .iter()
                        .map(String::as_str)
                        .filter(|it| !it.is_empty()),
                ));
            }
            _ => {
                return refuse(
                    format!("several columns are called {}", code(field)),
                    "rename all but one",
                );
            }
        };
        match cells.get(column) {
            None => Err(NoField::absent(
                format!("this row ends before the column {}", code(field)),
                "complete the row, or remove it",
            )),
            Some(cell)
                if self.padded && cell.starts_with(' ') && cell.trim_start().starts_with('"') =>
            {
                refuse(
                    format!(
                        "the column {} has a space before its opening quote",
                        code(field)
                    ),
                    "remove the spaces after the separators",
                )
            }
            Some(cell) => Ok(if self.padded { cell.trim() } else { cell }),
        }
    }
}

/// The rows that are not empty, each with the offset at which it starts.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (usize, StringRecord)> {
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    // Reading cannot fail: the text is in memory, it is UTF-8, and rows may have any length.
    reader
        .into_records()
        .flatten()
        .filter(|record| width(record) > 0)
        .map(|record| {
            let rest = &text[record
                .position()
                .map_or(0, |position| position.byte() as usize)..];
            (text.len() - rest.trim_start_matches('\n').len(), record)
        })
}

/// Counts up to the last cell that holds anything.
fn width(record: &StringRecord) -> usize {
    record.len()
        - record
            .iter()
            .rev()
            .take_while(|cell| cell.trim().is_empty())
            .count()
}

/// The separator, and how many rows lie above the header.
///
/// The header is the first row that names the most of the fields in use. That leaves nothing to guess, unless no row
/// names any: then it is the first row as wide as the one below it.
fn find_header(text: &str, fields: &BTreeSet<String>) -> (u8, usize) {
    let wanted: BTreeSet<String> = fields.iter().map(|field| fold(field)).collect();
    let sample = &text[..text.floor_char_boundary(1 << 20)];
    let mut best = ((0, 0), (b',', 0));
    for separator in SEPARATORS {
        let rows: Vec<StringRecord> = records(sample, separator)
            .take(SAMPLE_ROWS)
            .map(|(_, row)| row)
            .collect();
        let named = |row: &StringRecord| {
            row.iter()
                .map(fold)
                .collect::<BTreeSet<_>>()
                .intersection(&wanted)
                .count()
        };
        let most = rows.iter().map(named).max().unwrap_or(0);
        let above = match most {
            0 => rows
                .windows(2)
                .position(|pair| width(&pair[0]) == width(&pair[1])),
            _ => rows.iter().position(|row| named(row) == most),
        };
        let above = above.unwrap_or(0);
        let merit = (most, rows.get(above).map_or(0, width));
        if merit > best.0 {
            best = (merit, (separator, above));
        }
    }
    best.1
}

/// The reader takes an unclosed quote to run to the end of the file, and with it every later row.
fn has_unclosed_quote(last_row: &str, separator: u8) -> bool {
    records(&format!("{last_row}\nend"), separator).count() == 1
}

/// `fields` are those that the `each` uses.
pub(crate) fn read(source: &SourceFile, fields: &BTreeSet<String>) -> Dataset {
    let text = source.text.as_str();
    let (separator, above) = find_header(text, fields);
    let mut dataset = Dataset {
        has_decimal_commas: separator == b';',
        ..Dataset::default()
    };
    let mut rows = records(text, separator).skip(above);
    let Some((mut last_start, header_row)) = rows.next() else {
        return dataset;
    };
    let header = Rc::new(Header::new(&header_row));
    let error_at = |start: usize, message: String, help: &str| {
        let length = text[start..].find('\n').unwrap_or(text.len() - start);
        Diagnostic::error(message)
            .at(Span::new(start, start + length))
            .help(help)
            .in_file(source)
    };
    let mut line = 1 + text[..last_start].matches('\n').count() as u32;
    for (start, cells) in rows {
        line += text[last_start..start].matches('\n').count() as u32;
        last_start = start;
        if dataset.items.len() == limits::ROWS {
            return Dataset {
                errors: vec![too_many_rows()],
                ..Dataset::default()
            };
        }
        // Files that were joined repeat their header.
        if cells
            .iter()
            .map(|cell| cell.trim_start_matches('\u{feff}'))
            .eq(&header_row)
        {
            continue;
        }
        if width(&cells) <= header_row.len() {
            dataset.items.push(Item::Csv {
                line,
                header: header.clone(),
                cells,
            });
        } else if dataset.errors.len() < REPORTED_ROWS {
            let message = format!(
                "line {line} has {} cells, but the header has {}",
                width(&cells),
                header_row.len()
            );
            let help = format!(
                "a value that holds {:?} goes in double quotes",
                char::from(separator)
            );
            dataset.errors.push(error_at(start, message, &help));
        }
    }
    if has_unclosed_quote(&text[last_start..], separator) {
        dataset.items.pop();
        let message = format!("a quote on line {line} is never closed");
        dataset.errors.push(error_at(
            last_start,
            message,
            "a quote inside a quoted value is written twice: \"\"",
        ));
    }
    let cells = dataset.items.iter().filter_map(|item| {
        if let Item::Csv { cells, .. } = item {
            Some(cells)
        } else {
            None
        }
    });
    let cells: Vec<&StringRecord> = cells.collect();
    match cells
        .split_last()
        .map(|(last, above)| totals::classify(last, above.iter().copied()))
    {
        None | Some(Verdict::Item) => {}
        Some(Verdict::Total) => drop(dataset.items.pop()),
        Some(Verdict::Doubtful(label)) => {
            dataset.items.pop();
            let message = format!(
                "the last row, {}, looks like a spreadsheet's total",
                quote(&label)
            );
            dataset.errors.push(error_at(
                last_start,
                message,
                "remove it, or if it is an item move it above another",
            ));
        }
    }
    dataset
}
