use aenv_dsl::limits;

use crate::support::*;

#[test]
fn size() {
    let folder = Folder::new();
    let sparse = |name: &str, limit: u64| {
        std::fs::File::create(folder.path(name))
            .unwrap()
            .set_len(limit + 1)
            .unwrap()
    };
    sparse("large.kdl", limits::FILE_BYTES);
    sparse("large.csv", limits::DATASET_BYTES);
    let errors =
        folder.errors("include \"large.kdl\"\neach \"r\" csv=\"large.csv\"\ninclude \"/dev/zero\"");
    assert_says(
        &errors,
        &["limit of 16 MiB", "limit of 1024 MiB", "not a regular file"],
    );
}

#[test]
fn nesting() {
    let folder = Folder::new();
    for repeated in ["a {", "/-a {", "a /-{"] {
        assert_says(
            &folder.errors(repeated.repeat(50_000)),
            &["nested deeper than the limit of 32"],
        );
    }
    assert_says(&folder.errors("/*".repeat(50_000)), &["never closed"]);
    folder.spec(format!("/*{}*/ volume \"a\"", "* ".repeat(50_000)));
    folder.spec(format!(
        "volume \"a\" {}{}",
        "/-{ a ".repeat(limits::NESTING),
        "}".repeat(limits::NESTING)
    ));
    assert_says(&folder.errors("}".repeat(50_000)), &["closes nothing"]);
    assert_says(
        &folder.errors("oops\n".repeat(50_000)),
        &["stopped after 100 errors"],
    );
    folder.write("d.jsonl", format!("{{\"a\": {}}}", "[".repeat(50_000)));
    assert_says(
        &folder.errors("each \"r\" jsonl=\"d.jsonl\""),
        &["line 1 is not a JSON object"],
    );
}

#[test]
fn include_depth() {
    let folder = Folder::new();
    for depth in 1..=limits::INCLUDE_DEPTH {
        folder.write(
            &format!("{depth}.kdl"),
            format!("include \"{0}.kdl\"\ninclude \"{0}.kdl\"", depth + 1),
        );
    }
    folder.write(
        &format!("{}.kdl", limits::INCLUDE_DEPTH + 1),
        "volume \"deep\"",
    );
    assert_eq!(names(&folder.spec("include \"2.kdl\"")), ["deep"]);
    assert_says(
        &folder.errors("include \"1.kdl\""),
        &["nested deeper than the limit of 16"],
    );
}

#[test]
fn expansion() {
    let folder = Folder::new();
    let nested = |body: &str| {
        let opening: String = (0..20)
            .map(|level| format!("each \"v{level}\" {{ values 0 1 2 3 4 5 6 7 8 9; "))
            .collect();
        format!("{opening}{body}{}", "}".repeat(20))
    };
    assert_says(&folder.errors(nested("")), &["limit of 500000 items"]);
    let doubling: String = (1..60)
        .map(|n| format!("var \"v{n}\" default=\"{{{{v{0}}}}}{{{{v{0}}}}}\"\n", n - 1))
        .collect();
    assert_says(
        &folder.errors(format!("var \"v0\" default=\"ha\"\n{doubling}")),
        &["limit of 256 MiB"],
    );
}

#[test]
fn a_large_dataset_gives_a_compact_spec() {
    let rows: String = (0..5000)
        .map(|id| format!("{{\"id\": {id}, \"commit\": \"{id:040}\"}}\n"))
        .collect();
    let spec = Folder::new().with("d.jsonl", rows).spec(
        r#"each "task" jsonl="d.jsonl" {
               template "swe-{{task.id}}" lazy=#true { from image="a:{{task.id}}"; env C="{{task.commit}}"; run "checkout" }
           }"#,
    );
    assert_eq!(spec.nodes.len(), 5000);
    assert!(serde_json::to_vec(&spec).unwrap().len() < 5000 * 450);
}
