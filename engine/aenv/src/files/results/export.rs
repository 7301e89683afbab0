//! Results as CSV and as Parquet.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use parquet::basic::{ConvertedType, Repetition, Type as Physical};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::{Row, or_empty};
use crate::output;

pub struct Column {
    pub name: String,
    pub cells: Cells,
}

pub enum Cells {
    Text(Vec<Option<String>>),
    Whole(Vec<Option<i64>>),
    Unsigned(Vec<Option<u64>>),
    Real(Vec<Option<f64>>),
    Flag(Vec<Option<bool>>),
}

impl Column {
    pub fn of<R, T>(
        name: &str,
        rows: &[R],
        kind: fn(Vec<Option<T>>) -> Cells,
        cell: impl Fn(&R) -> Option<T>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            cells: kind(rows.iter().map(cell).collect()),
        }
    }
}

pub fn columns(rows: &[Row]) -> Vec<Column> {
    use Cells::{Flag, Real, Text, Unsigned, Whole};
    let mut columns = vec![
        Column::of("index", rows, Whole, |it| Some(it.child.index.into())),
        Column::of("status", rows, Text, |it| Some(it.child.status.to_string())),
        Column::of("score", rows, Real, |it| it.child.score),
        Column::of("parent", rows, Whole, |it| it.child.parent.map(i64::from)),
        Column::of("seed", rows, Unsigned, |it| Some(it.child.seed)),
        Column::of("attempts", rows, Whole, |it| Some(it.child.attempts.into())),
        Column::of("millis", rows, Whole, |it| it.child.millis.try_into().ok()),
        Column::of("exit_code", rows, Whole, |it| {
            it.child.exit_code.map(i64::from)
        }),
        Column::of("error", rows, Text, |it| it.child.error.clone()),
        Column::of("output", rows, Text, |it| Some(it.child.output.clone())),
        Column::of("job", rows, Text, |it| Some(it.job.to_owned())),
        Column::of("timed_out", rows, Flag, |it| Some(it.child.timed_out)),
        Column::of("host_failures", rows, Whole, |it| {
            Some(it.child.host_failures.into())
        }),
    ];
    for name in BTreeSet::from_iter(rows.iter().flat_map(|it| it.labels.keys())) {
        columns.push(Column::of(&format!("label_{name}"), rows, Text, |it| {
            it.labels.get(name).cloned()
        }));
    }
    for name in BTreeSet::from_iter(rows.iter().flat_map(|it| it.child.scores.keys())) {
        columns.push(Column::of(&format!("score_{name}"), rows, Real, |it| {
            it.child.scores.get(name).copied()
        }));
    }
    columns
}

pub fn to_csv(columns: &[Column]) -> Result<Vec<u8>> {
    let texts = |column: &Column| -> Vec<String> {
        match &column.cells {
            Cells::Text(cells) => cells
                .iter()
                .map(|it| inert(it.as_deref().unwrap_or_default()))
                .collect(),
            Cells::Whole(cells) => cells.iter().copied().map(or_empty).collect(),
            Cells::Unsigned(cells) => cells.iter().copied().map(or_empty).collect(),
            Cells::Real(cells) => cells.iter().copied().map(or_empty).collect(),
            Cells::Flag(cells) => cells.iter().copied().map(or_empty).collect(),
        }
    };
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(columns.iter().map(|it| inert(&it.name)))?;
    let texts: Vec<_> = columns.iter().map(texts).collect();
    for row in 0..texts.first().map_or(0, Vec::len) {
        csv.write_record(texts.iter().map(|column| &column[row]))?;
    }
    Ok(csv.into_inner()?)
}

pub fn write_parquet(columns: &[Column], file: &Path) -> Result<()> {
    let field = |Column { name, cells }: &Column| {
        let (physical, meaning) = match cells {
            Cells::Text(_) => (Physical::BYTE_ARRAY, ConvertedType::UTF8),
            Cells::Whole(_) => (Physical::INT64, ConvertedType::NONE),
            Cells::Unsigned(_) => (Physical::INT64, ConvertedType::UINT_64),
            Cells::Real(_) => (Physical::DOUBLE, ConvertedType::NONE),
            Cells::Flag(_) => (Physical::BOOLEAN, ConvertedType::NONE),
        };
        let field =
            Type::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL);
        field.with_converted_type(meaning).build().map(Arc::new)
    };
    let fields = columns.iter().map(field).collect::<Result<_, _>>()?;
    let schema = Type::group_type_builder("results")
        .with_fields(fields)
        .build()?;
    let mut writer = SerializedFileWriter::new(
        std::fs::File::create(file)?,
        Arc::new(schema),
        Arc::default(),
    )?;
    let mut group = writer.next_row_group()?;
    for Column { cells, .. } in columns {
        let out = group
            .next_column()?
            .context("a column is not in the schema")?;
        match cells {
            Cells::Text(cells) => {
                write::<ByteArrayType, _>(out, cells, |it| ByteArray::from(it.as_str()))
            }
            Cells::Whole(cells) => write::<Int64Type, _>(out, cells, |it| *it),
            Cells::Unsigned(cells) => write::<Int64Type, _>(out, cells, |it| it.cast_signed()),
            Cells::Real(cells) => write::<DoubleType, _>(out, cells, |it| *it),
            Cells::Flag(cells) => write::<BoolType, _>(out, cells, |it| *it),
        }?;
    }
    group.close()?;
    writer.close()?;
    Ok(())
}

fn write<D: DataType, T>(
    mut out: SerializedColumnWriter,
    cells: &[Option<T>],
    convert: impl Fn(&T) -> D::T,
) -> Result<()> {
    let values: Vec<_> = cells.iter().flatten().map(convert).collect();
    let are_present: Vec<_> = cells.iter().map(|it| i16::from(it.is_some())).collect();
    out.typed::<D>()
        .write_batch(&values, Some(&are_present), None)?;
    Ok(out.close()?)
}

/// Text that no spreadsheet takes for a formula, even one that splits cells at semicolons and ignores our quotes.
fn inert(text: &str) -> String {
    let mut out = String::new();
    let mut may_start_cell = true;
    for c in output::plain(text.trim_end()).chars() {
        if may_start_cell && "=+-@＝＋－＠".contains(c) {
            out.push('\'');
        }
        may_start_cell = c == ';' || (may_start_cell && (c.is_whitespace() || c == '"'));
        out.push(c);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::inert;

    #[test]
    fn exported_text_cannot_become_a_formula() {
        assert_eq!(inert("=1+1"), "'=1+1");
        assert_eq!(inert("\t\r @SUM(A1)"), "   '@SUM(A1)");
        assert_eq!(inert("a;-2+3;\"+4"), "a;'-2+3;\"'+4");
        assert_eq!(inert("ok\n=1\n"), "ok =1");
        assert_eq!(inert("x = a - b"), "x = a - b");
    }
}
