//! What may follow a `|`.

use std::ops::RangeInclusive;
use std::sync::Arc;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::dataset::{Datum, NoField};
use crate::limits;
use crate::names::quote;

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    /// The loader applies it, as it needs to know why there is no value.
    Default,
    /// The loader applies it, as it looks at files.
    Has,
    Pure(fn(&Datum, &[Datum]) -> Result<Datum, NoField>),
}

impl Filter {
    /// Each with its name, how many values it takes, and an example.
    pub const ALL: [(&str, Self, RangeInclusive<usize>, &str); 17] = [
        ("default", Self::Default, 1..=1, "default('text')"),
        ("has", Self::Has, 1..=1, "has('Dockerfile')"),
        ("lower", Self::Pure(lower), 0..=0, "lower"),
        ("upper", Self::Pure(upper), 0..=0, "upper"),
        ("trim", Self::Pure(trim), 0..=0, "trim"),
        ("slug", Self::Pure(slug), 0..=0, "slug"),
        (
            "replace",
            Self::Pure(replace),
            2..=2,
            "replace('old', 'new')",
        ),
        ("truncate", Self::Pure(truncate), 1..=1, "truncate(12)"),
        (
            "startswith",
            Self::Pure(starts_with),
            1..=1,
            "startswith('a')",
        ),
        ("endswith", Self::Pure(ends_with), 1..=1, "endswith('z')"),
        ("split", Self::Pure(split), 0..=1, "split(',')"),
        ("join", Self::Pure(join), 1..=1, "join(' ')"),
        ("first", Self::Pure(first), 0..=0, "first"),
        ("last", Self::Pure(last), 0..=0, "last"),
        ("length", Self::Pure(length), 0..=0, "length"),
        ("tojson", Self::Pure(to_json), 0..=0, "tojson"),
        ("fromjson", Self::Pure(from_json), 0..=0, "fromjson"),
    ];
}

type Filtered = Result<Datum, NoField>;

fn text(text: impl Into<Arc<str>>) -> Filtered {
    Ok(Datum::Text(text.into()))
}

/// Asked before the text is made.
fn check_size(bytes: usize) -> Result<(), NoField> {
    if bytes <= limits::FILTERED_BYTES {
        return Ok(());
    }
    let message = format!(
        "a filter would make more than the limit of {} MiB",
        limits::FILTERED_BYTES >> 20
    );
    Err(NoField::new(message, "prepare this field in the dataset"))
}

fn list(input: &Datum) -> Result<Arc<[Datum]>, NoField> {
    match input.open()? {
        Datum::List(list) => Ok(list),
        _ => Err(NoField::not_a("list", input)),
    }
}

fn nonempty(argument: &Datum) -> Result<String, NoField> {
    if argument.is_blank() {
        let help = "give the filter some text to look for";
        return Err(NoField::new("cannot look for empty text", help));
    }
    Ok(argument.text().into())
}

fn lower(input: &Datum, _: &[Datum]) -> Filtered {
    text(input.text().to_lowercase())
}

fn upper(input: &Datum, _: &[Datum]) -> Filtered {
    text(input.text().to_uppercase())
}

fn trim(input: &Datum, _: &[Datum]) -> Filtered {
    text(input.text().trim())
}

fn slug(input: &Datum, _: &[Datum]) -> Filtered {
    let input = input.text();
    let unaccented = input.nfkd().filter(|c| !is_combining_mark(*c));
    let lower = String::from_iter(unaccented).to_ascii_lowercase();
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric());
    let slug = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    if slug.is_empty() && !input.is_empty() {
        return Err(NoField::new(
            format!("nothing of {} is left in a slug", quote(&input)),
            "a slug has only Latin letters and digits: use another field",
        ));
    }
    text(slug)
}

fn replace(input: &Datum, arguments: &[Datum]) -> Filtered {
    let input = input.text();
    let old = nonempty(&arguments[0])?;
    let new = arguments[1].text();
    if new.len() > old.len() {
        check_size(input.len() + input.matches(&old).count() * (new.len() - old.len()))?;
    }
    text(input.replace(&old, &new))
}

fn truncate(input: &Datum, arguments: &[Datum]) -> Filtered {
    let count = arguments[0].text();
    let count = count.parse().map_err(|_| {
        NoField::new(
            format!("expected a number of characters, not {}", quote(&count)),
            "write it like this: truncate(12)",
        )
    })?;
    text(String::from_iter(input.text().chars().take(count)))
}

fn starts_with(input: &Datum, arguments: &[Datum]) -> Filtered {
    Ok(Datum::Flag(input.text().starts_with(&*arguments[0].text())))
}

fn ends_with(input: &Datum, arguments: &[Datum]) -> Filtered {
    Ok(Datum::Flag(input.text().ends_with(&*arguments[0].text())))
}

fn split(input: &Datum, arguments: &[Datum]) -> Filtered {
    let input = input.text();
    check_size(input.len())?;
    let part = |part: &str| Datum::Text(part.into());
    Ok(Datum::List(match arguments.first() {
        Some(mark) if !input.is_empty() => input.split(&nonempty(mark)?).map(part).collect(),
        _ => input.split_whitespace().map(part).collect(),
    }))
}

fn join(input: &Datum, arguments: &[Datum]) -> Filtered {
    let list = list(input)?;
    let mark = arguments[0].text();
    let present = list.iter().filter(|it| !matches!(it, Datum::Null));
    let parts = Vec::from_iter(present.map(Datum::text));
    check_size(parts.iter().map(|part| part.len() + mark.len()).sum())?;
    text(parts.join(&*mark))
}

fn one_end(element: Option<&Datum>) -> Filtered {
    let element = element.filter(|it| !matches!(it, Datum::Null)).cloned();
    element.ok_or_else(|| {
        NoField::absent(
            "this list has no value there",
            "it is empty, or holds a null",
        )
    })
}

fn first(input: &Datum, _: &[Datum]) -> Filtered {
    one_end(list(input)?.first())
}

fn last(input: &Datum, _: &[Datum]) -> Filtered {
    one_end(list(input)?.last())
}

fn length(input: &Datum, _: &[Datum]) -> Filtered {
    let length = match input.open()? {
        Datum::List(list) => list.len(),
        Datum::Map(map) => map.len(),
        other => other.text().chars().count(),
    };
    Ok(Datum::Number(length.to_string().into()))
}

fn to_json(input: &Datum, _: &[Datum]) -> Filtered {
    check_size(input.text().len())?;
    text(input.json())
}

/// A list or a map stays as it is, as some copies of a dataset have as JSON text what others have as a list.
fn from_json(input: &Datum, _: &[Datum]) -> Filtered {
    let Datum::Text(json) = input else {
        return Ok(input.clone());
    };
    let json = serde_json::from_str(json)
        .map_err(|error| NoField::new(format!("{} is not JSON", quote(json)), error.to_string()))?;
    match Datum::from_json(json)? {
        Datum::Null => Err(NoField::absent(
            "this JSON is null",
            "give it a value in the dataset",
        )),
        datum => Ok(datum),
    }
}
