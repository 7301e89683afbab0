//! YAML text to a tree that knows its places, with aliases and merge keys resolved.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use aenv_model::Place;
use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, Span, StrInput};

use crate::limits;
use crate::names::code;

/// What a node counts for besides its text, so that aliases of empty lists add up too.
const NODE_BYTES: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub value: Value,
    pub place: Place,
}

/// An alias shares its anchor's value.
#[derive(Clone, Debug)]
pub(super) enum Value {
    Null,
    /// A number or a boolean is the text that Compose makes of it.
    Text(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: Rc<str>,
    /// The key's.
    pub place: Place,
    pub node: Node,
}

#[derive(Debug)]
pub(super) struct Mistake {
    pub place: Place,
    pub message: String,
    pub help: &'static str,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Whether it asks for nothing: `null`, `false`, or empty.
    pub fn is_off(&self) -> bool {
        match &self.value {
            Value::Null => true,
            Value::Text(text) => matches!(&**text, "" | "false"),
            Value::List(items) => items.is_empty(),
            Value::Map(entries) => entries.is_empty(),
        }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    /// A key whose value is `null` is absent.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &self.value else {
            return None;
        };
        let entry = entries.iter().find(|entry| &*entry.key == key)?;
        Some(&entry.node).filter(|node| !node.is_null())
    }

    /// A list's items, or else the node itself.
    pub fn one_or_more(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }
}

/// `origin` gives every place its file and its row.
pub(super) fn parse(text: &str, origin: Place) -> Result<Node, Mistake> {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        text,
        origin,
        anchors: HashMap::new(),
        bytes: 0,
    };
    let mut root = None;
    loop {
        let (event, place) = builder.next()?;
        match event {
            Event::StreamEnd { .. } => {
                let value = Value::Null;
                let place = builder.place(0, 0, 1);
                return Ok(root.unwrap_or(Node { value, place }));
            }
            event if event.is_node() => {
                let node = builder.node(event, place, 0)?;
                if node.is_null() {
                    continue;
                }
                if root.is_some() {
                    let help = "merge the documents into one";
                    return refuse(place, "a second YAML document is not supported", help);
                }
                root = Some(node);
            }
            _ => {}
        }
    }
}

fn refuse<T>(place: Place, message: impl Into<String>, help: &'static str) -> Result<T, Mistake> {
    Err(Mistake {
        place,
        message: message.into(),
        help,
    })
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    origin: Place,
    /// With what each adds to `bytes`.
    anchors: HashMap<usize, (Value, usize)>,
    /// The size of the tree so far, if every alias were written out.
    bytes: usize,
}

impl<'a> Builder<'a> {
    /// At most one line is pointed at.
    fn place(&self, start: usize, end: usize, line: usize) -> Place {
        let written = self.text.get(start..end).unwrap_or_default();
        Place {
            offset: start as u32,
            len: written.lines().next().map_or(0, str::len) as u32,
            line: line as u32,
            ..self.origin
        }
    }

    fn place_of(&self, span: Span) -> Place {
        let range = span.byte_range().unwrap_or_default();
        self.place(range.start, range.end, span.start.line())
    }

    fn next(&mut self) -> Result<(Event<'a>, Place), Mistake> {
        let error = match self.parser.next_event() {
            Some(Ok((event, span))) => return Ok((event, self.place_of(span))),
            Some(Err(error)) => error,
            None => return refuse(self.origin, "the file ends too early", "complete it"),
        };
        let help = match error.kind() {
            ErrorKind::TabNotAllowed
            | ErrorKind::TabInBlockIndentation
            | ErrorKind::TabAtBlockScalarStart
            | ErrorKind::TabInIndentation
            | ErrorKind::TabInPlainScalar => "indent with spaces, not tabs",
            _ => "check the indentation, and put text that holds `: ` or ` #` in quotes",
        };
        let place = self.place_of(Span::empty(*error.marker()));
        refuse(place, format!("this is not YAML: {}", error.info()), help)
    }

    fn node(&mut self, event: Event<'a>, place: Place, depth: usize) -> Result<Node, Mistake> {
        if depth > limits::NESTING {
            let message = format!("this is nested more than {} deep", limits::NESTING);
            return refuse(place, message, "no key of Compose's is that deep");
        }
        if let Some(tag) = event.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            let message = format!("the tag {} is not supported", code(&tag.original()));
            return refuse(place, message, "remove it: only one file is read");
        }
        let bytes_before = self.bytes;
        let anchor = event.anchor_id();
        let is_string = event.tag().is_some_and(|tag| tag.suffix() == "str");
        self.bytes += NODE_BYTES;
        let value = match event {
            Event::Scalar { value, style, .. } => {
                self.bytes += value.len();
                match style {
                    ScalarStyle::Plain { .. } if !is_string => plain(&value),
                    _ => Value::Text(value.into()),
                }
            }
            Event::Alias { anchor_id, .. } => {
                let Some((value, bytes)) = self.anchors.get(&anchor_id) else {
                    return refuse(place, "this alias is inside its own anchor", "remove it");
                };
                self.bytes += bytes;
                value.clone()
            }
            Event::SequenceStart { .. } => Value::List(self.children(depth)?.into()),
            _ => Value::Map(entries(&self.children(depth)?)?.into()),
        };
        if self.bytes > limits::COMPOSE_EXPANDED_BYTES {
            let message = format!(
                "the file expands to more than the limit of {} MiB",
                limits::COMPOSE_EXPANDED_BYTES >> 20
            );
            return refuse(place, message, "use fewer aliases within aliases");
        }
        if let Some(anchor) = anchor {
            let anchored = (value.clone(), self.bytes - bytes_before);
            self.anchors.insert(anchor, anchored);
        }
        Ok(Node { value, place })
    }

    /// A list's items, or a map's keys and values by turns.
    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Mistake> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => return Ok(children),
                (event, place) if event.is_node() => {
                    children.push(self.node(event, place, depth + 1)?);
                }
                _ => {}
            }
        }
    }
}

/// A map's own keys win over those that `<<` brings, and of those the first.
fn entries(children: &[Node]) -> Result<Vec<Entry>, Mistake> {
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    let mut keys = HashSet::new();
    for [key, node] in children.as_chunks().0 {
        let place = key.place;
        let Value::Text(key) = &key.value else {
            return refuse(place, "a key must be text", "put it in quotes");
        };
        if !keys.insert(key.clone()) {
            return refuse(place, format!("{} is given twice", code(key)), "keep one");
        }
        if &**key != "<<" {
            entries.push(Entry {
                key: key.clone(),
                place,
                node: node.clone(),
            });
            continue;
        }
        for other in node.one_or_more() {
            let Value::Map(more) = &other.value else {
                let help = "write `<<: *name`, or `<<: [*first, *second]`";
                return refuse(other.place, "`<<` merges only maps", help);
            };
            merged.extend(more.iter());
        }
    }
    for entry in merged {
        let is_new = keys.insert(entry.key.clone());
        entries.extend(is_new.then(|| entry.clone()));
    }
    Ok(entries)
}

/// Without quotes, `True` is `true`, `010` is `8` and `3.10` is `3.1`, as they are to Compose.
fn plain(text: &str) -> Value {
    Value::Text(match text {
        "" | "~" | "null" | "Null" | "NULL" => return Value::Null,
        "True" | "TRUE" => "true".into(),
        "False" | "FALSE" => "false".into(),
        _ => number(text).map_or_else(|| text.into(), Rc::from),
    })
}

fn number(text: &str) -> Option<String> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    let digits = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (radix, rest) = match digits.split_at_checked(2) {
        Some(("0x" | "0X", rest)) => (16, rest),
        Some(("0o" | "0O", rest)) => (8, rest),
        Some(("0b" | "0B", rest)) => (2, rest),
        _ if digits.starts_with('0') => (8, digits),
        _ => (10, digits),
    };
    if let Ok(whole) = u64::from_str_radix(rest, radix) {
        let sign = if text.starts_with('-') { "-" } else { "" };
        return Some(format!("{sign}{whole}"));
    }
    // Go would write a larger one with an exponent, and nobody means that.
    let real = text.parse::<f64>().ok().filter(|real| real.abs() < 1e21)?;
    Some(real.to_string())
}
