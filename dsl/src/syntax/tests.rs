//! Holds the parser against the `kdl` crate's, and the formatter against the parser.

use std::path::Path;

use kdl::{KdlDocument, KdlValue};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Statement, TokenKind, parse};
use crate::format_text;

fn outline(statements: &[Statement]) -> String {
    let one = |statement: &Statement| {
        let arguments: Vec<_> = statement
            .arguments
            .iter()
            .map(|value| &value.text)
            .collect();
        let properties: Vec<_> = statement
            .properties
            .iter()
            .map(|it| (&it.key.text, &it.value.text))
            .collect();
        format!(
            "{:?}{arguments:?}{properties:?}({})",
            statement.keyword(),
            outline(&statement.children)
        )
    };
    statements.iter().map(one).collect()
}

fn reference_outline(document: &KdlDocument) -> String {
    let text = |value: &KdlValue| match value {
        KdlValue::String(text) => text.clone(),
        KdlValue::Bool(flag) => flag.to_string(),
        other => other.to_string(),
    };
    let one = |node: &kdl::KdlNode| {
        let arguments: Vec<_> = node
            .iter()
            .filter(|it| it.name().is_none())
            .map(|it| text(it.value()))
            .collect();
        let properties: Vec<_> = node
            .iter()
            .filter_map(|it| Some((it.name()?.value(), text(it.value()))))
            .collect();
        let children = node.children().map(reference_outline).unwrap_or_default();
        format!(
            "{:?}{arguments:?}{properties:?}({children})",
            node.name().value()
        )
    };
    document.nodes().iter().map(one).collect()
}

const KDL_1: &[&str] = &[
    "\"a b\"",
    "\"\"",
    "12",
    "-3",
    "0x1f",
    "1.5",
    "true",
    "r\"a\\.b\"",
    "r#\"\"\"#",
    "\"a\n b\\/\"",
];
const KDL_2: &[&str] = &[
    "\"é // {\"",
    "bare",
    "1_000",
    "#false",
    "#\"a\\.\"b\"#",
    "\"\\t\\s\\u{e9}\\\"\"",
    "\"a\\\n   b\"",
    "\"\"\"\n    one\n\n      \"two\"\n    \"\"\"",
    "#\"\"\"\n\ta\\b\n\t\"\"\"#",
];

fn document(values: &'static [&'static str]) -> impl Strategy<Value = String> {
    use prop::sample::select;
    let entry = (
        select(
            &[
                " ",
                "   ",
                "\t",
                " /* a /* b */ */ ",
                " \\\n",
                " \\ // why\n  ",
            ][..],
        ),
        select(&["", "", "", "/-"][..]),
        select(&["", "key=", "\"a key\"="][..]),
        select(values),
    );
    let entries = prop::collection::vec(entry.prop_map(|(a, b, c, d)| [a, b, c, d].concat()), 0..4);
    let start = select(&["", "", "  ", "\n\n\n", "// above\n", "/* beside */ ", "/-"][..]);
    let head = (
        start,
        select(&["run", "on-fork", "\"in quotes\""][..]),
        entries,
    )
        .prop_map(|(start, name, entries)| format!("{start}{name}{}", entries.concat()))
        .boxed();
    let end = || select(&["\n", ";", " ;\n", "  // after\n", "\n\n"][..]);
    let leaf = (head.clone(), end()).prop_map(|(head, end)| head + end);
    let node = leaf.prop_recursive(3, 12, 3, move |inner| {
        (
            head.clone(),
            select(&[" {", " {\n", "  { // inside\n\n"][..]),
            prop::collection::vec(inner, 0..3),
            end(),
        )
            .prop_map(|(head, open, children, end)| {
                format!("{head}{open}{}}}{end}", children.concat())
            })
    });
    prop::collection::vec(node, 0..4).prop_map(|nodes| nodes.concat())
}

fn comments(text: &str) -> Vec<String> {
    let tokens = parse(text).tokens.into_iter();
    let comments = tokens
        .filter(|token| matches!(token.kind, TokenKind::LineComment | TokenKind::BlockComment));
    comments
        .map(|token| text[token.span.range()].trim_end().to_owned())
        .collect()
}

/// Up to `most` of `pieces`, in any order.
fn any_sequence_of(pieces: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(pieces), 0..=most).prop_map(|pieces| pieces.concat())
}

fn string() -> impl Strategy<Value = String> {
    const QUOTES: &[(&str, &str)] = &[
        ("\"", "\""),
        ("r#\"", "\"#"),
        ("##\"", "\"##"),
        ("\"\"\"\n", "\"\"\""),
        ("\"\"\"\n ", "\n \"\"\""),
        ("#\"\"\"\n ", "\n \"\"\"#"),
    ];
    const PIECES: &[&str] = &[
        "x",
        "é",
        " ",
        "\t",
        "\u{a0}",
        "\n",
        "\n ",
        "\u{2028}",
        "\\\\",
        "\\ ",
        "\\\n",
        "\\n",
        "\\r\\t\\b\\f",
        "\\s",
        "\\/",
        "\\\"",
        "\\q",
        "\\u{e9}",
        "\\u{d800}",
        "\\u{00000e9}",
        "\\u{+9}",
        "\\u{9",
        "}",
    ];
    (prop::sample::select(QUOTES), any_sequence_of(PIECES, 5))
        .prop_map(|((open, close), body)| [open, &body, close].concat())
}

fn number() -> impl Strategy<Value = String> {
    let start = prop::sample::select(&["0", "1", "-2", "+3", "0x", "-0x", "0o", "0b"][..]);
    (
        start,
        any_sequence_of(&["0", "1", "7", "9", "f", "_", ".", "e", "E", "-", "+"], 5),
    )
        .prop_map(|(start, rest)| start.to_owned() + &rest)
}

/// Only KDL 2's spellings, since the parser lets one file use those of both versions and the crate does not.
const STRUCTURE: &[&str] = &[
    "a ", "a ", " \"b\"", " 1 ", " #true ", " k=", "=", " ", "\n", "\n", ";", " {", " { a\n}", "}",
    " /-", "/* c */", " // c\n", " \\\n",
];

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn strings_mean_what_they_do_to_the_kdl_crate(string in string()) {
        let text = format!("a {string}\n");
        let ours = parse(&text);
        let reference = KdlDocument::parse(&text).ok();
        prop_assert_eq!(ours.errors.is_empty().then(|| outline(&ours.statements)), reference.as_ref().map(reference_outline));
    }

    #[test]
    fn numbers_mean_what_they_do_to_the_kdl_crate(number in number()) {
        let text = format!("a {number}\n");
        let ours = parse(&text);
        let reference = KdlDocument::parse(&text);
        prop_assert_eq!(ours.errors.is_empty(), reference.is_ok());
        if let Ok(reference) = reference {
            let ours = &ours.statements[0].arguments[0].text;
            let reference = &reference.nodes()[0][0];
            prop_assert_eq!(ours.parse().ok(), reference.as_float().or(reference.as_integer().map(|it| it as f64)));
        }
    }

    #[test]
    fn structure_that_the_kdl_crate_refuses_is_refused(text in any_sequence_of(STRUCTURE, 6)) {
        let text = format!("a {text}\n");
        let ours = parse(&text);
        // The crate wrongly refuses a `;` after a statement that is commented out.
        let misleads_the_crate = text.split_once("/-").is_some_and(|(_, rest)| rest.contains(';'));
        if ours.errors.is_empty() && !misleads_the_crate {
            let reference = KdlDocument::parse(&text).ok();
            prop_assert_eq!(Some(outline(&ours.statements)), reference.as_ref().map(reference_outline));
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_parser_agrees_with_the_kdl_crate(text in prop_oneof![document(KDL_1), document(KDL_2)]) {
        let ours = parse(&text);
        prop_assert!(ours.errors.is_empty(), "{:?}", ours.errors);
        let reference = KdlDocument::parse(&text);
        prop_assume!(reference.is_ok());
        prop_assert_eq!(outline(&ours.statements), reference_outline(&reference.unwrap()));
    }

    #[test]
    fn formatting_keeps_meaning_and_comments_and_settles(text in prop_oneof![document(KDL_1), document(KDL_2)]) {
        let formatted = format_text(&text, Path::new("a.kdl")).unwrap();
        prop_assert_eq!(outline(&parse(&formatted).statements), outline(&parse(&text).statements));
        prop_assert_eq!(comments(&formatted), comments(&text));
        prop_assert_eq!(KdlDocument::parse(&formatted).is_ok(), KdlDocument::parse(&text).is_ok());
        prop_assert_eq!(format_text(&formatted, Path::new("a.kdl")).unwrap(), formatted);
    }
}
