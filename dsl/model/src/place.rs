use serde::{Deserialize, Serialize};

/// Where something was written. It is never part of a cache key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "PlaceFields", into = "PlaceFields")]
pub struct Place {
    /// An index into the Spec's files.
    pub file: u32,
    /// Bytes into the file's text, once decoded to UTF-8.
    pub offset: u32,
    pub len: u32,
    /// From 1.
    pub line: u32,
    /// An index into the Spec's rows: the innermost `each` item.
    pub row: Option<u32>,
}

type PlaceFields = (u32, u32, u32, u32, Option<u32>);

impl From<PlaceFields> for Place {
    fn from((file, offset, len, line, row): PlaceFields) -> Self {
        Self {
            file,
            offset,
            len,
            line,
            row,
        }
    }
}

impl From<Place> for PlaceFields {
    fn from(place: Place) -> Self {
        (place.file, place.offset, place.len, place.line, place.row)
    }
}
