//! Holds `docs/language.md` and `examples/` to the code.

use std::collections::BTreeMap;
use std::path::Path;

use aenv_dsl::limits;

use crate::support::*;

const MANUAL: &str = include_str!("../../../docs/language.md");

/// Each fenced block: its language, the words after that, and its text.
fn blocks() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    MANUAL.split("\n```").skip(1).step_by(2).map(|block| {
        let (info, text) = block.split_once('\n').unwrap();
        let (language, rest) = info.split_once(' ').unwrap_or((info, ""));
        (language, rest, text)
    })
}

/// A block's info line may name a file for the examples to use, or say `wrong` when the next block is its error,
/// or `binary` when it reads a Parquet file.
#[test]
fn every_example_in_the_manual_loads() {
    let folder = Folder::new()
        .with("repo/a", "")
        .with("app/Dockerfile", "")
        .with("tasks/hello/environment/Dockerfile", "");
    for (_, name, text) in blocks().filter(|(_, name, _)| name.contains('.')) {
        folder.write(name, text);
    }
    let mut examples = 0;
    for (position, (_, info, text)) in blocks()
        .enumerate()
        .filter(|(_, (language, ..))| *language == "kdl")
    {
        let text = format!("{text}\n");
        let loaded = folder.load(&text);
        if info == "wrong" {
            let shown = loaded
                .diagnostics
                .to_string()
                .replace(folder.path("").to_str().unwrap(), "");
            assert_eq!(shown.trim(), blocks().nth(position + 1).unwrap().2.trim());
            continue;
        }
        if info == "binary" {
            // The manual cannot hold its dataset, and that must be all that is wrong.
            assert_eq!(loaded.diagnostics.0.len(), 1, "{}", loaded.diagnostics);
            assert_says(&loaded.diagnostics.to_string(), &["does not exist"]);
            continue;
        }
        assert!(
            loaded.diagnostics.0.is_empty(),
            "{text}\n{}",
            loaded.diagnostics
        );
        assert_eq!(
            Vec::from_iter(loaded.spec.unwrap().undeclared()),
            [""; 0],
            "{text}"
        );
        assert_eq!(
            aenv_dsl::format_text(&text, Path::new("example")).unwrap(),
            text
        );
        examples += 1;
    }
    assert!(examples >= 10);
}

#[test]
fn the_manual_has_every_keyword_and_limit() {
    for keyword in aenv_dsl::keywords() {
        let spellings = [
            format!("`{keyword}`"),
            format!("`{keyword} "),
            format!(" {keyword}\""),
            format!("`{keyword}\""),
        ];
        assert!(
            spellings.iter().any(|spelling| MANUAL.contains(spelling)),
            "{keyword} is not in the manual"
        );
    }
    let section = MANUAL.split("## Limits").nth(1).unwrap().replace(',', "");
    let counts = [
        limits::NESTING,
        limits::INCLUDE_DEPTH,
        limits::ROWS,
        limits::NODES,
        limits::STATEMENTS,
        limits::CHILDREN as usize,
    ];
    let sizes = [
        limits::FILE_BYTES,
        limits::DATASET_BYTES,
        limits::EXPANDED_BYTES as u64,
    ]
    .map(|bytes| format!("| {} MiB |", bytes >> 20));
    for stated in counts
        .map(|count| format!("| {count} |"))
        .iter()
        .chain(&sizes)
    {
        assert_says(&section, &[stated]);
    }
}

#[test]
fn every_file_in_examples_loads() {
    let mut folders = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples")];
    let mut files = 0;
    while let Some(folder) = folders.pop() {
        for path in folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            // One that must first download its dataset is loaded by the end-to-end test that does so.
            if path.is_dir() && !path.join("prepare.py").exists() {
                folders.push(path);
            } else if path.to_string_lossy().ends_with(".aenv.kdl") {
                let loaded = aenv_dsl::load(&path, &BTreeMap::new());
                assert!(loaded.diagnostics.0.is_empty(), "{}", loaded.diagnostics);
                files += 1;
            }
        }
    }
    assert!(files > 0);
}
