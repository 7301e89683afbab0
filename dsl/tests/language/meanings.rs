//! A file means what it says, or is refused.

use aenv_dsl::{Action, Body, Phrase, Spec};

use crate::support::*;

fn lookup(name: &str) -> Option<String> {
    [("A", "x"), ("E", "")]
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, value)| (*value).to_owned())
}

#[test]
fn variables_expand_as_in_a_dockerfile() {
    for (text, expected) in [
        ("$A/${A}y$Ay", "x/xy"),
        ("${E:-d}${E-d}${N:-${A}}${A:+p}${N:+q}${E:+r}${E+s}", "dxps"),
        (
            r"\$A $ $1 $(id) `id` a\b ${A ${A%x} é$é ${A:-",
            r"$A $ $1 $(id) `id` a\b ${A ${A%x} é$é ${A:-",
        ),
    ] {
        assert_eq!(Phrase::parse(text).expand(&lookup), expected);
    }
}

#[test]
fn no_placeholder_begins_extends_ends_or_escapes_a_variable() {
    let folder = Folder::new();
    for (written, value, expected) in [
        ("{{v}}:$A", "$A", "$A:x"),
        ("${{v}}", "A", "$A"),
        ("$A{{v}}", "B", "xB"),
        ("$A{{v}}B", "", "xB"),
        ("{{v}}$A", "\\", "\\x"),
        ("${N:-{{v}} }", "}$A", "}$A "),
    ] {
        let file = format!("var \"v\"\nsnapshot \"s\" from=\"base\" {{ env V=\"{written}\" }}");
        let spec = folder
            .load_with(file, &[("v", value)])
            .into_result()
            .unwrap();
        let received: Spec = serde_json::from_str(&serde_json::to_string(&spec).unwrap()).unwrap();
        let Action::Env(values) = &received.nodes[0].steps()[0].action else {
            panic!()
        };
        assert_eq!(values["V"].expand(&lookup), expected, "{written}");
    }
}

#[test]
fn what_would_not_do_as_it_says_is_refused() {
    let folder = Folder::new();
    let job =
        |body: &str| format!("var \"v\" default=1\nfork \"f\" from=\"base\" count=1 {{ {body} }}");
    for (body, complaint) in [
        (r#"env A="${B%x}""#, "cannot expand"),
        (r#"workdir "/out/$AENV_FORK_INDEX""#, "read it in a command"),
        (r#"mount "data" "/home/$USER/data""#, "has no variables"),
        (
            r#"run "x"; ready run="test {{v}}""#,
            "not expanded inside a command",
        ),
        (r#"score "echo {{ v }}""#, "not expanded inside a command"),
        (r#"on-fork "echo {{v}}""#, "not expanded inside a command"),
        (
            r#"score "x"; write "/answers" "42""#,
            "`write` cannot follow `score`",
        ),
        (
            r#"score "x"; start "grader""#,
            "`start` cannot follow `score`",
        ),
        (
            r#"score "x" { run "y" { secret "S" } }"#,
            "only for a template",
        ),
    ] {
        assert_says(&folder.errors(job(body)), &[complaint]);
    }
    folder.spec(job(r#"run "docker inspect -f '{{.Id}} {{other}}'"; score "x" { write "/a" "b" }; collect "/a""#));
}

#[test]
fn what_the_server_would_refuse_is_refused_here() {
    let folder = Folder::new();
    assert_says(
        &folder.errors(r#"fork "f" from="base" count=10001"#),
        &["at most 10000"],
    );
    folder.spec(r#"fork "f" from="base" count=10001 { run "true" }"#);
    for (body, complaint) in [
        (r#"from image="Team/App:v1""#, "lower case"),
        (r#"from image="app:v1+2""#, "a tag has"),
        (r#"from image="app@sha256:abc""#, "64 hex digits"),
        (r#"from debian="Bookworm""#, "Debian release"),
        (
            r#"from debian="sid" { packages "git=1:2.39" }"#,
            "without a version",
        ),
        (r#"from debian="sid"; memory "8MiB""#, "32MiB to 16TiB"),
        (
            r#"from debian="sid"; network { allow "2001:db8::/32" }"#,
            "no IPv6",
        ),
        (
            r#"from debian="sid"; network { deny "host.1" }"#,
            "is not an address",
        ),
        (
            r#"from debian="sid"; ready http="http://localhost:80800/""#,
            "cannot probe",
        ),
    ] {
        assert_says(
            &folder.errors(format!("template \"t\" {{ {body} }}")),
            &[complaint],
        );
    }
}

const SIZES: &str = r#"each "r" csv="d.csv" {
    template "{{r.name}}" { from debian="sid"; cpus "{{r.cpus}}"; memory "{{r.gb}}GiB"; timeout "{{r.gb}}h" }
}"#;

#[test]
fn numbers_and_totals_as_spreadsheets_save_them() {
    let clean = Folder::new()
        .with("d.csv", "name,cpus,gb\na,1,1.5\nsum,2,4\n")
        .spec(SIZES);
    let Body::Template(first) = &clean.nodes[0].body else {
        panic!()
    };
    assert_eq!(
        (names(&clean), first.machine.memory_mib),
        (vec!["a", "sum"], Some(1536))
    );
    for csv in [
        "name;cpus;gb\na;1,0;1,5\nsum;2;4\n",
        "name,cpus,gb\na,1,\"1,5\"\nsum,2,4\n",
        "name,cpus,gb\na,1.00E+00,1.5E+00\nsum,2e0,4.000E+00\n",
        "name;cpus;gb\na;1;1,500E+00\nsum;2;4\n",
        "name,cpus,gb\na,1,1.5\nsum,2,4\n\nTotal,3,5.5\n",
        "name;cpus;gb\na;1;1,5\nsum;2;4\nSumme:;;5,5\n",
    ] {
        assert_eq!(
            meaning(&Folder::new().with("d.csv", csv).spec(SIZES)),
            meaning(&clean),
            "{csv}"
        );
    }
    for (csv, parts) in [
        (
            "name,cpus,gb\na,1,\"1,024\"\n",
            ["may set thousands apart", "line 2 of d.csv"],
        ),
        (
            "name;cpus;gb\na;1.000;1\n",
            ["may set thousands apart", "line 2 of d.csv"],
        ),
        (
            "name,cpus,gb\na,1,1\nb,2,4\nTotal,2,2.5\n",
            ["looks like a spreadsheet's total", "d.csv:4"],
        ),
    ] {
        assert_says(&Folder::new().with("d.csv", csv).errors(SIZES), &parts);
    }
}
