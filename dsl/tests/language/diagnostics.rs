use aenv_dsl::Severity;

use crate::support::*;

/// The file has exactly one mistake, which is told once.
#[track_caller]
fn assert_one_error(text: &str, parts: &[&str]) {
    let found = Folder::new().with("repo/a", "").load(text).diagnostics;
    assert_eq!(
        (found.count(Severity::Error), found.0.len()),
        (1, 1),
        "for {text}:\n{found}"
    );
    assert_says(&found.to_string(), parts);
}

#[test]
fn what_people_type_gets_the_right_spelling() {
    for (statement, advice) in [
        ("timeout 10m", "write it in quotes: \"10m\""),
        ("memory 512MiB", "write it in quotes: \"512MiB\""),
        ("memory 2g", "write it in quotes: \"2g\""),
        ("memory 512 MB", "memory \"512MB\""),
        ("memory 512", "\"512MiB\""),
        (r#"run "grep a\.b""#, r##"#"grep a\.b"#"##),
        ("run 'echo hi'", "write \"echo hi\""),
        ("run “echo hi”", "write \"echo hi\""),
        ("run pip install pytest", "run \"pip install pytest\""),
        (r#"run "echo "hi"""#, r#"is written `\"`"#),
        ("run \"echo hi\n    workdir \"/work\"", "never closed"),
        ("workdir /work", "\"/work\""),
        ("copy ./repo \"/work\"", "\"./repo\""),
        (
            "ready http=http://localhost:80/up",
            "\"http://localhost:80/up\"",
        ),
        ("cpus {{n}}", "\"{{n}}\""),
        ("cpus = 2", "`cpus 2`"),
        ("cpus: 2", "did you mean `cpus`?"),
        ("RUN \"make\"", "did you mean `run`?"),
        ("cmd \"serve\"", "did you mean `start`?"),
        ("# a comment", "write `//`"),
        ("collect \"/a\"", "block of `fork`"),
        ("packages \"git\"", "block of `from`"),
        ("env \"A=1\"", "env NAME=\"value\""),
        ("network { allow \"a.com\", \"b.com\" }", "remove the comma"),
        (
            "network { allow \"https://a.com\" }",
            "give only the domain, such as example.com, not a URL",
        ),
        ("network { deny \"10.0.0.0/33\" }", "not an address"),
        ("ready prot=80", "did you mean `port`?"),
        ("ready port=99999", "from 1 to 65535"),
        ("ready", "exactly one of"),
        ("copy \"rpeo\" \"/w\"", "did you mean \"repo\"?"),
        ("cpus 1; cpus 2", "only one `cpus`"),
        ("isolation \"vn\"", "did you mean `vm`?"),
        ("timeout \"3h\" max=\"1h\"", "longer than its own `max`"),
        ("secret \"TOKEN\"", "no `run` follows"),
        ("run \"a\u{202e}b\"", "U+202E"),
    ] {
        assert_one_error(
            &format!("template \"t\" {{\n    from debian=\"sid\"\n    {statement}\n}}\n"),
            &[advice, ":3:"],
        );
    }
}

#[test]
fn what_neither_version_of_kdl_allows_is_refused() {
    for (statement, advice) in [
        ("env true=\"a\"", "write it in quotes: \"true\""),
        ("env #false=\"a\"", "not a name without quotes"),
        ("env 2024=\"a\"", "write it in quotes: \"2024\""),
        ("/-false \"a\"", "not a name without quotes"),
        ("/-12 \"a\"", "not a name without quotes"),
        ("env LIMIT=inf", "write it in quotes: \"inf\""),
        ("env LIMIT=-inf", "write it in quotes: \"-inf\""),
        ("cpus 1;;", "this `;` ends nothing"),
        ("network { ; }", "this `;` ends nothing"),
        ("run nan", "write it in quotes: \"nan\""),
        (r##"run #"""make all"""#"##, "on the line after the opening"),
    ] {
        assert_one_error(
            &format!("template \"t\" {{\n    from debian=\"sid\"\n    {statement}\n}}\n"),
            &[advice, ":3:"],
        );
    }
    Folder::new().spec("template \"t\" { from debian=\"sid\"; env inf=\"nan\" \"true\"=true; }");
}

#[test]
fn rules_of_nodes() {
    let job = "fork \"job\" from=\"base\" count=2 { score \"x\" }\n";
    for (text, part) in [
        (
            "tempalte \"t\" { from debian=\"sid\" }",
            "did you mean `template`?",
        ),
        ("template \"t\"", "has no `from`"),
        ("template \"t\"\n{\n}", "at the end of the line"),
        (
            "template \"t\" { from debian=\"sid\" image=\"a\" }",
            "exactly one of",
        ),
        (
            "template \"t\" { from image=\"a\" { packages \"git\" } }",
            "only for `from debian=`",
        ),
        (
            "template \"t\" lazy=#true { from image=\"a\"; secret \"A\"; run \"x\" }",
            "lazy template cannot",
        ),
        ("volume \"a b\"", "not a valid name"),
        ("volume \"a\"\nvolume \"a\"", "first declared"),
        ("pool \"p\" form=\"base\" warm=1", "did you mean `from`?"),
        ("pool \"p\" from=\"base\"", "needs `warm=`"),
        ("pool \"p\" from=\"base\" warm=-1", "whole number"),
        (
            "snapshot \"s\" from=\"base\" { cpus 2 }",
            "the machine is the template's",
        ),
        (
            "snapshot \"s\" from=\"base\" { run \"x\" { secret \"A\" } }",
            "captured memory",
        ),
        (
            "fork \"f\" from=\"base\" count=1 { secret \"A\"; run \"x\" }",
            "captured memory",
        ),
        ("fork \"f\" from=\"base\" count=0", "from 1 to"),
        (
            "fork \"f\" from=\"base\" count=1 retries=1",
            "only for a fork that is a job",
        ),
        (
            "fork \"f\" from=\"base\" count=1 keep=2",
            "`keep` needs `pick`",
        ),
        (
            "fork \"f\" from=\"base\" count=1\nsnapshot \"s\" from=\"f\" pick=\"highest\"",
            "has no `score`",
        ),
        (
            &format!("{job}snapshot \"s\" from=\"job\""),
            "say which of its children",
        ),
        (
            &format!("{job}pool \"p\" from=\"job\" warm=1"),
            "a pool cannot start from the fork",
        ),
        (
            &format!("{job}fork \"f\" from=\"job\" count=1 pick=\"lowest\" keep=3"),
            "only 2 children",
        ),
        ("project \"a\"\nproject \"b\"", "only one `project`"),
        (
            "var \"size\" default=1\nvolume \"{{sise}}\"",
            "did you mean `size`?",
        ),
        ("each \"x\" { volume \"a\" }", "or a child `values`"),
        (
            "template \"t\" {\n    network {\n        allow \"a.b\"\n    from debian=\"sid\"\n}\n",
            ":2:13",
        ),
        ("volume \"a\"\n}", "closes nothing"),
    ] {
        assert_one_error(text, &[part]);
    }
}

#[test]
fn one_pass_reports_every_error_in_order() {
    let found = Folder::new()
        .load(
            r#"template "python" {
                   from debian="sid"
                   memory 512MiB
                   rnu "x"
                   cpus 0
               }
               pool "p" from="pyhton" warm=1
               volume "{{nothing}}"
               snapshot "s" from="s""#,
        )
        .diagnostics;
    let lines: Vec<_> = found
        .0
        .iter()
        .map(|diagnostic| diagnostic.position().unwrap().0)
        .collect();
    assert_eq!(lines, [3, 4, 5, 7, 8, 9], "{found}");
}

#[test]
fn an_undeclared_name_is_the_servers_to_find_unless_it_looks_like_a_typo() {
    let folder = Folder::new();
    let load = |from: &str| {
        folder.load(format!(
            "template \"py312\" {{ from debian=\"sid\" }}\npool \"p\" from=\"{from}\" warm=1"
        ))
    };
    for name in ["base", "code-interpreter-v1", "elsewhere", "py311"] {
        assert!(load(name).diagnostics.0.is_empty(), "{name}");
    }
    assert_eq!(
        Vec::from_iter(load("elsewhere").spec.unwrap().undeclared()),
        ["elsewhere"]
    );
    for (name, meant) in [("yp312", "py312"), ("bsae", "base"), ("Py312", "py312")] {
        let loaded = load(name);
        assert!(
            loaded.spec.is_some() && loaded.diagnostics.count(Severity::LikelyTypo) == 1,
            "{name}"
        );
        assert_says(
            &loaded.diagnostics.to_string(),
            &[&format!("did you mean `{meant}`?")],
        );
    }
}

#[test]
fn a_cycle_is_shown_whole() {
    let folder = Folder::new().with("other.kdl", "snapshot \"c\" from=\"a\"");
    let text = "pool \"p\" from=\"a\" warm=1\nsnapshot \"a\" from=\"b\"\nsnapshot \"b\" from=\"c\"\ninclude \"other.kdl\"";
    assert_says(
        &folder.errors(text),
        &[
            "a → b → c → a",
            "\"b\" starts from \"c\"",
            "\"c\" starts from \"a\" at other.kdl:1",
        ],
    );
    folder.write("other.kdl", "include \"main.aenv.kdl\"");
    assert_says(
        &folder.errors(text),
        &["main.aenv.kdl → other.kdl → main.aenv.kdl"],
    );
}

#[test]
fn a_mistake_in_many_rows_is_told_once() {
    let rows: String = (1..=500)
        .map(|id| {
            format!(
                "{{\"id\": \"{}\"}}\n",
                if id < 3 {
                    id.to_string()
                } else {
                    format!("a/{id}")
                }
            )
        })
        .collect();
    let folder = Folder::new().with("d.jsonl", rows + "{\"id\": 1, \"output\": true}");
    let found = folder
        .load("each \"r\" jsonl=\"d.jsonl\" {\n    volume \"{{r.id}}\" output=\"{{r.output | default(false)}}\"\n}")
        .diagnostics;
    assert_eq!(found.0.len(), 2, "{found}");
    assert_says(
        &found.to_string(),
        &[
            "\"a/3\" is not a valid name",
            "for line 3 of d.jsonl",
            "and 494 more",
            "first declared for line 1 of",
            "for line 501 of",
        ],
    );
}

#[test]
fn a_place_in_the_spec_can_be_shown_later() {
    let loaded = Folder::new().load(
        "each \"v\" {\n    values \"a\"\n    snapshot \"s\" from=\"base\" { run \"make\" }\n}",
    );
    let place = loaded.spec.as_ref().unwrap().nodes[0].steps()[0].place;
    let text = loaded
        .error_at(place, "it failed", "exit code 3")
        .render(false);
    assert_says(
        &text,
        &[
            "main.aenv.kdl:3:32",
            "run \"make\"",
            "exit code 3",
            "for \"a\" in",
        ],
    );
}
