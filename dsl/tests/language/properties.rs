//! No input panics, and whatever `fmt` accepts keeps its meaning.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use crate::support::*;

const FRAGMENTS: &[&str] = &[
    "",
    " ",
    "\n",
    "\r",
    "\u{2028}",
    "\u{a0}",
    "\u{feff}",
    "\0",
    "é",
    "😀",
    "“",
    "'",
    "\"",
    "\"\"\"",
    "\"\"\"\n",
    "#",
    "#\"",
    "\"#",
    "r#\"",
    "\\",
    "\\\n",
    "\\u{",
    "\\u{d800}",
    "{",
    "}",
    "{{",
    "}}",
    "{{size}}",
    "{{size.x}}",
    ";",
    "=",
    "/",
    "//",
    "/*",
    "*/",
    "/-",
    "(",
    "[",
    ",",
    ".",
    "..",
    "-",
    "0x",
    "1e999",
    "99999999999999999999999999999999999999999",
    "#true",
    "null",
    "run",
    "from",
    "each \"r\" { values 1 2\n",
    "include \"main.aenv.kdl\"\n",
];

fn damaged(text: &'static str) -> impl Strategy<Value = String> {
    prop::collection::vec((any::<Index>(), 0..6usize, select(FRAGMENTS)), 1..4).prop_map(
        move |edits| {
            let mut text = text.to_owned();
            for (at, removed, inserted) in edits {
                let start = text.floor_char_boundary(at.index(text.len() + 1));
                text.replace_range(start..text.floor_char_boundary(start + removed), inserted);
            }
            text
        },
    )
}

fn arbitrary_source() -> impl Strategy<Value = String> {
    prop::collection::vec(select(FRAGMENTS), 0..12).prop_map(|fragments| fragments.concat())
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_text_loads_or_is_explained(text in prop_oneof![damaged(include_str!("everything.aenv.kdl")), arbitrary_source()]) {
        let folder = Folder::new().with("repo/a", "");
        let path = folder.path("main.aenv.kdl");
        let load = |text: &str| aenv_dsl::load_text(text, &path, &BTreeMap::new());
        let loaded = load(&text);
        prop_assert!(loaded.spec.is_some() || loaded.diagnostics.render(false).contains("error: "));
        prop_assert_eq!(loaded.spec.as_ref().map_or(Ok(()), |spec| spec.validate()), Ok(()));
        match aenv_dsl::format_text(&text, &path) {
            Ok(formatted) => {
                prop_assert_eq!(load(&formatted).spec.as_ref().map(meaning), loaded.spec.as_ref().map(meaning));
                prop_assert_eq!(aenv_dsl::format_text(&formatted, &path).unwrap(), formatted);
            }
            Err(_) => prop_assert!(loaded.spec.is_none()),
        }
    }

    #[test]
    fn any_dataset_loads_or_is_explained(
        bytes in prop_oneof![
            damaged("id,v\n1,\"a\nb\"\n2,c\n").prop_map(String::into_bytes),
            damaged("{\"id\": 1, \"v\": {\"a\": \"é\"}}\n{\"id\": 2, \"v\": 1}").prop_map(String::into_bytes),
            damaged("id = 1\nv = \"é\"\n[t]\n").prop_map(String::into_bytes),
            prop::collection::vec(any::<u8>(), 0..20),
        ],
    ) {
        let folder = Folder::new().with("d/a/task.toml", bytes);
        for source in ["csv=\"d/a/task.toml\"", "jsonl=\"d/a/task.toml\"", "dirs=\"d\""] {
            let loaded = folder.load(format!("each \"r\" {source} {{ pool \"{{{{r.id}}}}\" from=\"base\" warm=1 {{ label v=\"{{{{r.v}}}}\" }} }}"));
            prop_assert!(loaded.spec.is_some() || loaded.diagnostics.render(false).contains("error: "));
        }
    }
}
