use aenv_dsl::{Action, Severity};

use crate::support::*;

fn each(source: &str) -> String {
    format!(
        r#"each "row" {source} {{ snapshot "t-{{{{row.task_id}}}}" from="base" {{ env V="{{{{row.text}}}}" }} }}"#
    )
}

#[test]
fn csv_as_spreadsheets_save_it() {
    let clean = "task_id,text\n1,\"a, \"\"b\"\"; é\"\n2,\"two\nlines\"\n";
    let semicolons = "task_id;text\n1;\"a, \"\"b\"\"; é\"\n2;\"two\nlines\"\n";
    let variants = [
        clean.as_bytes().to_vec(),
        semicolons.into(),
        clean
            .replace("d,", "d\t")
            .replace("1,", "1\t")
            .replace("2,", "2\t")
            .into(),
        format!("sep=;\n{semicolons}").into(),
        format!("Tasks, exported on Monday\n\n{clean}").into(),
        format!("My tasks;\n;\n{semicolons};\n;\n").into(),
        clean.replace("\n2", "\n\n,\n  \n2").into(),
        clean.replace("task_id,text", "Task ID,TEXT").into(),
        clean.replace("\n2", "\ntask_id,text\n2").into(),
        clean
            .replace("text\n", "text,\n")
            .replace("\"\n", "\",\n")
            .into(),
        clean.trim_end().into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        utf16(&format!("\u{feff}{semicolons}"), u16::to_le_bytes),
    ];
    for csv in variants {
        let spec = Folder::new()
            .with("d.csv", &csv)
            .spec(each("csv=\"d.csv\""));
        let expected = (vec!["t-1", "t-2"], vec!["a, \"b\"; é", "two\nlines"]);
        assert_eq!(
            (names(&spec), values(&spec)),
            expected,
            "{:?}",
            String::from_utf8_lossy(&csv)
        );
    }
    let padded = Folder::new()
        .with("d.csv", "task_id, text\n1, a b \n")
        .spec(each("csv=\"d.csv\""));
    assert_eq!(values(&padded), ["a b"]);
}

#[test]
fn csv_that_cannot_be_read_names_the_line_and_the_cause() {
    for (csv, parts) in [
        (
            &b"task_id,text\n\n1,a,b\n"[..],
            &["line 3 has 3 cells", "double quotes"][..],
        ),
        (
            b"task_id,text\n1,\"open\n2,b\n",
            &["quote on line 2 is never closed"],
        ),
        (
            b"task_id,text\n1,\"a\nb\"\n\n2\n",
            &["ends before the column `text`", "line 5 of d.csv"],
        ),
        (
            b"task_id,txt\n1,a\n",
            &["no field `text`", "did you mean `txt`?"],
        ),
        (b"task_id,Text,TEXT\n1,a,b\n", &["several columns"]),
        (b"task_id,text\n1,caf\xe9\n", &["line 2 is not UTF-8"]),
        (
            b"PK\x03\x04\x14\x00\x08\x08\x9c",
            &["line 1 is not UTF-8", "save the file as UTF-8"],
        ),
    ] {
        assert_says(
            &Folder::new()
                .with("d.csv", csv)
                .errors(each("csv=\"d.csv\"")),
            parts,
        );
    }
}

#[test]
fn json_lines_keep_their_values_as_written() {
    let jsonl = "\u{feff}{\"task_id\": 1, \"text\": 3.10}\r\n\r\n  \n{\"task_id\": 123456789012345678901234567890, \"text\": \"\\u00e9\"}\n\
                 {\"TaskId\": \"c\", \"text\": [1, {\"a\": true}]}";
    let spec = Folder::new()
        .with("d.jsonl", jsonl)
        .spec(each("jsonl=\"d.jsonl\""));
    assert_eq!(
        names(&spec),
        ["t-1", "t-123456789012345678901234567890", "t-c"]
    );
    assert_eq!(values(&spec), ["3.10", "é", "[1, {\"a\": true}]"]);
    assert_eq!(
        spec.describe(spec.nodes[1].steps()[0].place),
        "main.aenv.kdl:1, for line 4 of d.jsonl"
    );

    let folder = Folder::new().with("d.jsonl", r#"{"a": {"b": ["x", "y"]}}"#);
    assert_eq!(
        names(&folder.spec(r#"each "r" jsonl="d.jsonl" { volume "{{r.a.b.1}}" }"#)),
        ["y"]
    );
}

#[test]
fn json_lines_that_cannot_be_read_name_the_line_and_the_cause() {
    for (jsonl, parts) in [
        (
            "{\"task_id\": 1, \"text\": \"\"}\n{\"task_id\": 2,}",
            &["line 2 is not a JSON object", "trailing comma"][..],
        ),
        ("[\n{\"task_id\": 1}\n]", &["not an array"]),
        ("{\n  \"task_id\": 1\n}", &["on one line"]),
        (
            "{\"task_id\": 1, \"text\": null}",
            &["`text` is null", "line 1 of d.jsonl"],
        ),
        ("{\"task_id\": 1, \"text\": \"\\u0000\"}", &["NUL"]),
    ] {
        assert_says(
            &Folder::new()
                .with("d.jsonl", jsonl)
                .errors(each("jsonl=\"d.jsonl\"")),
            parts,
        );
    }
    let empty = Folder::new()
        .with("d.jsonl", "\n")
        .load(each("jsonl=\"d.jsonl\""));
    assert_eq!(
        (
            empty.spec.unwrap().nodes.len(),
            empty.diagnostics.count(Severity::Warning)
        ),
        (0, 1)
    );
}

#[test]
fn folders_give_their_name_their_path_and_their_task_toml() {
    let folder = Folder::new()
        .with("tasks/b/task.toml", "[environment]\ncpus = 2")
        .with("tasks/a/task.toml", "[environment]\ncpus = 1")
        .with("tasks/.git/x", "")
        .with("tasks/README.md", "");
    let text = r#"each "t" dirs="tasks" { snapshot "{{t.name}}" from="base" { env V="{{t.environment.cpus}}"; copy "{{t.path}}" "/t" } }"#;
    let spec = folder.spec(text);
    assert_eq!(
        (names(&spec), values(&spec)),
        (vec!["a", "b"], vec!["1", "2"])
    );
    assert!(
        matches!(&spec.nodes[1].steps()[1].action, Action::Copy { source, .. } if *source == folder.path("tasks/b"))
    );
    folder.write("tasks/a/task.toml", "[environment]\ncpu = 1");
    folder.write("tasks/b/task.toml", "cpus = = 2");
    assert_says(
        &folder.errors(text),
        &[
            "did you mean `cpu`?",
            "for \"a\" in tasks",
            "tasks/b/task.toml:1:",
        ],
    );
}

#[test]
fn each_nests() {
    let spec = Folder::new()
        .spec(r#"each "a" { values "x" "y"; each "b" { values 1 3.10; volume "{{a}}-{{b}}" } }"#);
    assert_eq!(names(&spec), ["x-1", "x-3.10", "y-1", "y-3.10"]);
    assert_says(
        &spec.describe(spec.nodes[2].place),
        &["for \"1\" in main.aenv.kdl, within \"y\""],
    );
}

#[test]
fn a_field_stays_text() {
    let text = "\"; $(touch x) `y` '\n../{{secret}}";
    let folder = Folder::new().with("d.jsonl", serde_json::json!({"text": text}).to_string());
    let file = r#"var "secret" default="no"
        each "row" jsonl="d.jsonl" { snapshot "s" from="base" { env V="{{row.text}}"; run "echo $V" } }"#;
    assert_eq!(values(&folder.spec(file)), [text]);
    assert_says(
        &folder.errors(file.replace("$V", "{{row.text}}")),
        &["not expanded inside a command", "env TEXT="],
    );
}

#[test]
fn a_field_names_no_other_path() {
    let folder = Folder::new()
        .with("files/ok", "")
        .with("private/key", "")
        .with("lib.kdl", "");
    let load = |field: &str, statement: &str| {
        folder.write("d.jsonl", serde_json::json!({"f": field}).to_string());
        let text = format!(
            r#"each "r" jsonl="d.jsonl" {{ each "v" {{ values "{{{{r.f}}}}"; template "t" {{ {statement} }} }} }}"#
        );
        folder.load(text).into_result()
    };
    let private = folder.path("private/key").display().to_string();
    for (field, statement) in [
        (
            "../private/key",
            r#"from debian="sid"; copy "files/{{r.f}}" "/x""#,
        ),
        (
            "../private/key",
            r#"from debian="sid"; copy "files/{{v}}" "/x""#,
        ),
        (
            ".",
            r#"from debian="sid"; copy "files/{{r.f}}./private" "/x""#,
        ),
        (&private, r#"from debian="sid"; copy "{{r.f}}" "/x""#),
        (
            "",
            &format!(r#"from debian="sid"; copy "{{{{r.f}}}}{private}" "/x""#),
        ),
        (
            "../etc/passwd",
            r#"from debian="sid"; write "/work/{{r.f}}" "x""#,
        ),
        ("..", r#"from debian="sid"; workdir "/work/{{r.f}}""#),
        ("../private/key", r#"from dockerfile="files/{{r.f}}""#),
        ("oci:..", r#"from image="{{r.f}}""#),
    ] {
        assert_says(
            &load(field, statement).unwrap_err().to_string(),
            &["a dataset's field may not", "line 1 of d.jsonl"],
        );
    }
    assert!(
        load(
            "ok",
            r#"from debian="sid"; copy "private/../files/{{r.f}}" "/x/{{r.f}}""#
        )
        .is_ok()
    );
    for statement in [
        r#"from debian="{{r.f}}""#,
        r#"from debian="sid" { packages "{{r.f}}" }"#,
        r#"from image="{{r.f}}""#,
    ] {
        assert_says(
            &load("--option=$(x)", statement).unwrap_err().to_string(),
            &["\"--option=$(x)\" is not"],
        );
    }
    assert_says(
        &load("HOME", r#"from debian="sid"; secret "{{r.f}}"; run "x""#)
            .unwrap_err()
            .to_string(),
        &["not the name"],
    );
}
