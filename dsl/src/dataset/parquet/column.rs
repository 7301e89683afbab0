//! One column of one row group, with all that is nested in it.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parquet::basic::{ConvertedType, Type as Physical};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::reader::RowGroupReader;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::pages::Pages;
use super::{Budget, Failure};
use crate::dataset::Datum;

/// Gives a value for each row.
pub(super) fn read(
    path: &Path,
    group: &RowGroupMetaData,
    column: usize,
    budget: &Budget,
) -> Result<Vec<Datum>, Failure> {
    let whole = group.schema_descr();
    let field = with_text_as_bytes(&whole.root_schema().get_fields()[column])?;
    let root = Type::group_type_builder("row").with_fields(vec![field]);
    let schema = Arc::new(SchemaDescriptor::new(Arc::new(root.build()?)));
    let stored: Vec<&ColumnChunkMetaData> = (0..whole.num_columns())
        .filter(|leaf| whole.get_column_root_idx(*leaf) == column)
        .map(|leaf| group.column(leaf))
        .collect();
    let file = File::open(path)?;
    let file_bytes = file.metadata()?.len();
    let mut chunks = Vec::new();
    for (chunk, descriptor) in stored.iter().zip(schema.columns()) {
        let (start, length) = chunk.byte_range();
        if start.saturating_add(length) > file_bytes {
            return Err(Failure::Damaged("it lies past the end of the file".into()));
        }
        if length.max(chunk.uncompressed_size() as u64) > budget.left() {
            return Err(Failure::TooLarge);
        }
        // It says nothing of compression, so that the crate leaves that to `Pages`.
        let plain = ColumnChunkMetaData::builder(descriptor.clone())
            .set_data_page_offset(start as i64)
            .set_total_compressed_size(length as i64);
        chunks.push(plain.build()?);
    }
    let reader = Column {
        file: Arc::new(file),
        metadata: RowGroupMetaData::builder(schema)
            .set_num_rows(group.num_rows())
            .set_column_metadata(chunks)
            .build()?,
        stored,
        budget,
    };
    let mut cells = Vec::new();
    for row in reader.get_row_iter(None)? {
        for (_, field) in row?.get_column_iter() {
            cells.push(datum(field, budget)?);
        }
    }
    Ok(cells)
}

/// The crate copies text for each use of a dictionary's entry, before that could be counted. It shares bytes.
fn with_text_as_bytes(field: &TypePtr) -> Result<TypePtr, ParquetError> {
    let info = field.get_basic_info();
    let changed = if field.is_group() {
        let inner = field.get_fields().iter().map(with_text_as_bytes);
        Type::group_type_builder(field.name())
            .with_repetition(info.repetition())
            .with_converted_type(info.converted_type())
            .with_logical_type(info.logical_type_ref().cloned())
            .with_fields(inner.collect::<Result<_, _>>()?)
            .build()?
    } else if field.get_physical_type() == Physical::BYTE_ARRAY
        && info.converted_type() != ConvertedType::DECIMAL
    {
        Type::primitive_type_builder(field.name(), Physical::BYTE_ARRAY)
            .with_repetition(info.repetition())
            .build()?
    } else {
        return Ok(field.clone());
    };
    Ok(Arc::new(changed))
}

struct Column<'a> {
    file: Arc<File>,
    metadata: RowGroupMetaData,
    /// What the file says of each chunk in `metadata`.
    stored: Vec<&'a ColumnChunkMetaData>,
    budget: &'a Budget,
}

impl RowGroupReader for Column<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        &self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, leaf: usize) -> Result<Box<dyn PageReader>, ParquetError> {
        let rows = self.metadata.num_rows() as usize;
        let chunk = self.metadata.column(leaf);
        let packed = SerializedPageReader::new(self.file.clone(), chunk, rows, None)?;
        Ok(Box::new(Pages::new(packed, self.stored[leaf], self.budget)))
    }

    fn get_column_bloom_filter(&self, _leaf: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> Result<RowIter<'_>, ParquetError> {
        RowIter::from_row_group(projection, self)
    }
}

fn datum(field: &Field, budget: &Budget) -> Result<Datum, Failure> {
    let number = |text: String| Datum::Number(text.into());
    Ok(match field {
        Field::Null => Datum::Null,
        Field::Bool(flag) => Datum::Flag(*flag),
        // To pandas, NaN is a missing value.
        Field::Float(value) if value.is_nan() => Datum::Null,
        Field::Double(value) if value.is_nan() => Datum::Null,
        Field::Float(value) => number(format!("{value:?}")),
        Field::Double(value) => number(format!("{value:?}")),
        Field::Decimal(value) if value.data().len() > 32 || value.scale() > 76 => {
            let why = "it has a decimal of more than 256 bits".to_owned();
            return Err(Failure::Other(why, "store it as text"));
        }
        Field::Bytes(bytes) => {
            budget.spend(bytes.len() as u64).ok_or(Failure::TooLarge)?;
            let text = str::from_utf8(bytes.data()).map_err(|_| {
                let why = "it holds bytes that are not UTF-8".to_owned();
                Failure::Other(
                    why,
                    "only text, numbers, and lists and maps of them are read",
                )
            })?;
            Datum::Text(text.into())
        }
        Field::Str(text) => Datum::Text(text.as_str().into()),
        Field::Date(_)
        | Field::TimeMillis(_)
        | Field::TimeMicros(_)
        | Field::TimestampMillis(_)
        | Field::TimestampMicros(_) => Datum::Text(field.to_string().into()),
        Field::ListInternal(list) => {
            let elements = list.elements().iter().map(|it| datum(it, budget));
            Datum::List(elements.collect::<Result<_, _>>()?)
        }
        Field::Group(fields) => {
            let entries = fields
                .get_column_iter()
                .map(|(name, value)| Ok((name.clone(), datum(value, budget)?)));
            Datum::Map(entries.collect::<Result<_, Failure>>()?)
        }
        Field::MapInternal(map) => {
            let entries = map
                .entries()
                .iter()
                .map(|(key, value)| Ok((datum(key, budget)?.text().into(), datum(value, budget)?)));
            Datum::Map(entries.collect::<Result<_, Failure>>()?)
        }
        _ => number(field.to_string()),
    })
}
