//! JSON: one array.

use std::fmt;

use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Dataset, Datum, Item, too_many_rows};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::syntax::Span;
use crate::text::SourceFile;

/// Keeps one element more than the limit, and stops there.
struct Elements<'a, 'de>(&'a mut Vec<&'de RawValue>);

impl<'de> Visitor<'de> for Elements<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while self.0.len() <= limits::ROWS
            && let Some(element) = array.next_element()?
        {
            self.0.push(element);
        }
        Ok(())
    }
}

pub(crate) fn read(source: &SourceFile) -> Dataset {
    let mut elements = Vec::new();
    let mut reader = serde_json::Deserializer::from_str(&source.text);
    let outcome = reader
        .deserialize_seq(Elements(&mut elements))
        .and_then(|()| reader.end());
    if elements.len() > limits::ROWS {
        return Dataset::refused(too_many_rows());
    }
    if let Err(error) = outcome {
        return Dataset::refused(explain(source, &error));
    }
    let mut items = Vec::with_capacity(elements.len());
    for (number, element) in (1..).zip(elements) {
        let item = if element.get().starts_with('{') {
            serde_json::from_str(element.get()).ok().map(Item::Object)
        } else {
            Datum::from_json(element).ok().map(Item::Element)
        };
        let Some(item) = item else {
            let error = Diagnostic::error(format!("item {number} is not valid Unicode"));
            return Dataset::refused(error.in_file(source));
        };
        items.push(item);
    }
    Dataset {
        items,
        ..Dataset::default()
    }
}

fn explain(source: &SourceFile, error: &serde_json::Error) -> Diagnostic {
    let text = source.text.as_str();
    let lines_above = text
        .split_inclusive('\n')
        .take(error.line().saturating_sub(1));
    let offset = lines_above.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
    let at = text.floor_char_boundary(offset.min(text.len().saturating_sub(1)));
    let reason = error.to_string();
    let reason = if error.is_data() {
        ""
    } else {
        reason.split(" at line ").next().unwrap_or_default()
    };
    let help = if text.trim_start().starts_with('{') {
        "for one object a line, use `jsonl=`. For an array inside an object, take it out: `jq .tasks`"
    } else {
        "`json=` reads one array, such as [{\"id\": \"a\"}, {\"id\": \"b\"}]"
    };
    Diagnostic::error("this file is not a JSON array")
        .label(Span::new(at, text.ceil_char_boundary(at + 1)), reason)
        .help(help)
        .in_file(source)
}
