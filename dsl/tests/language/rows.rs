//! Choosing rows, and making values of their fields.

use aenv_dsl::{Action, Body, Phrase, Severity, Source};
use serde_json::json;

use crate::support::*;

const ROW: &str = r#"{"id": "Org/Repo__1", "py": 3.10, "none": null, "empty": "", "tests": ["a", "b"],
    "packed": "[\"x\", 2]", "map": {"k": "v"}, "up": "x/x", "text": "{{v}} $HOME"}"#;

fn folder() -> Folder {
    Folder::new().with("d.json", format!("[{ROW}]"))
}

fn with_step(step: &str) -> String {
    format!(
        "var \"v\" default=\"Var\"\neach \"r\" json=\"d.json\" {{ snapshot \"s\" from=\"base\" {{ {step} }} }}"
    )
}

#[test]
fn filters_make_text() {
    for (written, expected) in [
        ("{{r.id | slug}}", "org-repo-1"),
        (
            "{{r.no | default('Cr\u{e8}me Cre\u{300}me!') | slug}}",
            "creme-creme",
        ),
        (
            "{{ r.id|lower|replace('__', '_1776_') }}",
            "org/repo_1776_1",
        ),
        ("{{r.py | default('3.12')}}", "3.10"),
        (
            "{{r.no | default(3.10)}}{{r.none | default('n')}}{{r.empty | default('e')}}",
            "3.10ne",
        ),
        (
            "{{r.none.deeper | default(r.tests.5) | default(v | upper)}}",
            "VAR",
        ),
        ("{{r.no | lower | default('A')}}", "A"),
        ("{{r.id | split('/') | last | truncate(4)}}", "Repo"),
        ("{{r.tests | join('}}')}}", "a}}b"),
        (
            "{{r.packed | fromjson | first}}{{r.tests | fromjson | length}}",
            "x2",
        ),
        (
            "{{r.id | tojson}} {{r.id | split('/')}}",
            r#""Org/Repo__1" ["Org", "Repo__1"]"#,
        ),
        ("{{r.text | trim}}", "{{v}} $HOME"),
        ("{{r.id | replace(r.id, r.text)}}", "{{v}} $HOME"),
        (
            "{{ title | e }} {{{{v | lower}}",
            "{{ title | e }} {{v | lower}}",
        ),
    ] {
        let spec = folder().spec(with_step(&format!("env V=\"{written}\"")));
        assert_eq!(values(&spec), [expected], "{written}");
    }
}

#[test]
fn a_wrong_filter_or_field_is_explained() {
    let swelling = format!("r.id{}", " | replace('_', '________________')".repeat(8));
    for (written, says) in [
        ("r.no | lower", "no field `no`"),
        ("r.none | slug", "`none` is null"),
        ("r.id | lowr", "did you mean `lower`?"),
        ("r.id | replace('a')", "replace('old', 'new')"),
        ("r.id | replace('', 'a')", "empty text"),
        ("r.id | default('a)", "never closed"),
        ("r.id | default({})", "expected a field"),
        ("r.no | default(word)", "text goes in quotes"),
        ("r.id | join(' ')", "expected a list"),
        ("r.id | fromjson", "is not JSON"),
        ("rr.id | default(1)", "unknown variable `rr`"),
        ("vv | lower", "did you mean `v`?"),
        (&swelling, "limit of 16 MiB"),
    ] {
        let file = with_step(&format!("env V=\"{{{{{written}}}}}\""));
        assert_says(&folder().errors(file), &[says]);
    }
}

#[test]
fn a_filtered_field_is_still_text() {
    let folder = folder().with("tasks/a/f", "");
    for (step, says) in [
        (
            r#"workdir "/w/{{r.up | replace('x', '..')}}""#,
            "may not lead out",
        ),
        (
            r#"workdir "/w/{{v | replace('Var', r.up) | replace('x', '..')}}""#,
            "may not lead out",
        ),
        (
            r#"copy "{{r.no | default(r.up) | replace('x', '')}}" "/in""#,
            "absolute path",
        ),
        (
            r#"run "x" where="r.up | replace('x', '..') | has('f')""#,
            "outside a folder",
        ),
        (
            r#"run "x" where="v | has(r.up | replace('x', ''))""#,
            "outside a folder",
        ),
        (
            r#"run "echo {{r.id | slug}}""#,
            "not expanded inside a command",
        ),
        (r#"run script="echo {{r.id}}""#, "one field"),
        (
            r#"run script="{{r.id | replace('Org', r.text)}}""#,
            "one field",
        ),
        (r#"run script="{{r.tests}}""#, "join(' && ')"),
        (r#"run script="{{r.empty}}""#, "is empty"),
        (
            r#"run "a" script="{{r.id}}""#,
            "either a command or `script=`",
        ),
    ] {
        assert_says(&folder.errors(with_step(step)), &[says]);
    }
    let spliced = r#"each "r" json="d.json" {
        each "c" { values "echo {{r.text}}"; snapshot "s" from="base" { run script="{{c}}" } }
    }"#;
    assert_says(&folder.errors(spliced), &["one field"]);
    folder.spec(with_step(r#"workdir "/w/{{r.no | default('..')}}""#));
    let spec = folder.spec(with_step(r#"run script="{{r.text}}""#));
    assert!(
        matches!(&spec.nodes[0].steps()[0].action, Action::Run { command, .. } if command == "{{v}} $HOME")
    );
}

#[test]
fn where_means_the_same_in_each_format() {
    let rows = [
        json!({"id": "a", "n": 2, "ok": true, "note": "x"}),
        json!({"id": "b", "n": 10, "ok": false, "note": null}),
        json!({"id": "c", "n": 1.5, "ok": true}),
    ];
    let lines: Vec<String> = rows.iter().map(|row| row.to_string()).collect();
    let folder = Folder::new()
        .with("d.jsonl", lines.join("\n"))
        .with(
            "d.json",
            format!("\u{feff}{:#}", json!(rows)).replace('\n', "\r\n"),
        )
        .with(
            "d.csv",
            "Title\nID;N;OK;Note\na;2;TRUE;x\nb;10;FALSE;\nc;1,5;TRUE;\n",
        );
    for format in ["json", "jsonl", "csv"] {
        let file = |condition: &str| {
            format!(
                r#"var "most" default=3; each "r" {format}="d.{format}" where="{condition}" {{ volume "{{{{r.id}}}}" }}"#
            )
        };
        for (condition, expected) in [
            ("r.id != 'b'", "ac"),
            ("{{r.n > 1.5}}", "ab"),
            ("r.n <= most", "ac"),
            ("r.n in [2.0, 10]", "ab"),
            ("r.n == '2'", "a"),
            ("r.ok", "ac"),
            ("r.ok == false or r.id >= 'c'", "bc"),
            ("not (r.ok and r.id not in ['a'])", "ab"),
            ("r.note is defined and 'x' in r.note", "a"),
            ("r.note is not defined", "bc"),
            ("r.id | upper | startswith('B')", "b"),
        ] {
            let spec = folder.spec(file(condition));
            assert_eq!(names(&spec).concat(), expected, "{format}: {condition}");
            assert_eq!(spec.rows.len(), expected.len());
        }
        for (condition, says) in [
            ("r.idd == 'a'", "no field `idd`"),
            ("r.id = 'a'", "`==` compares"),
            ("r.id > 1", "compared with a number"),
            ("r.id", "expected true or false"),
            ("", "expected a field"),
            (&"(".repeat(50_000), "nested deeper"),
        ] {
            assert_says(&folder.errors(file(condition)), &[says]);
        }
        let nothing = folder.load(file("r.n > 99")).diagnostics;
        assert_eq!(nothing.count(Severity::Warning), 1);
    }
}

#[test]
fn a_sample_is_repeatable_in_order_and_within_a_larger_one() {
    let folder = Folder::new().with("d.json", json!(Vec::from_iter(0..1000)).to_string());
    let file = |how: &str| format!(r#"each "n" json="d.json" {how} {{ volume "{{{{n}}}}" }}"#);
    let chosen = |how: &str| -> Vec<u32> {
        let spec = folder.spec(file(how));
        names(&spec).iter().map(|n| n.parse().unwrap()).collect()
    };
    assert_eq!(chosen(r#"where="n >= 7" limit=3"#), [7, 8, 9]);
    // The lowest three of SplitMix64's first thousand outputs from the seed 0.
    assert_eq!(chosen("sample=3"), [366, 410, 821]);
    let half = chosen("sample=500 seed=1");
    assert!(half.len() == 500 && half.is_sorted() && (400..600).contains(&half[250]));
    assert!(chosen("sample=20 seed=1").iter().all(|n| half.contains(n)));
    assert_ne!(chosen("sample=500 seed=2"), half);
    assert_eq!(chosen(r#"where="n < 2" sample=5"#), [0, 1]);
    assert_says(&folder.errors(file("seed=1")), &["`seed` needs `sample`"]);
}

#[test]
fn json_that_is_no_array_is_explained() {
    for (text, says) in [
        ("{\"id\": 1}\n{\"id\": 2}", "`jsonl=`"),
        ("[{\"id\": 1},\n]", "trailing comma"),
        ("[{\"id\": \"é", "EOF"),
        ("", "not a JSON array"),
        ("[{\"id\": 1}, {}]", "item 2 of d.json"),
        (&format!("[{}0]", "0,".repeat(500_000)), "limit of 500000"),
    ] {
        let folder = Folder::new().with("d.json", text);
        assert_says(
            &folder.errors(r#"each "r" json="d.json" { volume "{{r.id}}" }"#),
            &[says],
        );
    }
}

#[test]
fn a_pattern_reads_its_files_in_order_and_watches_their_folders() {
    let folder = Folder::new();
    for name in [
        "d/b.json",
        "d/a.json",
        "d/.h.json",
        "d/sub/c.json",
        "d/[x].json",
        "e/[x]-1.json",
        "e/x-2.json",
    ] {
        folder.write(name, json!([name]).to_string());
    }
    std::os::unix::fs::symlink("..", folder.path("d/sub/loop")).unwrap();
    let file =
        |pattern: &str| format!(r#"each "f" json="{pattern}" {{ volume "{{{{f | slug}}}}" }}"#);
    assert_eq!(
        names(&folder.spec(file("d/?.json"))),
        ["d-a-json", "d-b-json"]
    );
    assert_eq!(names(&folder.spec(file("d/[x].json"))), ["d-x-json"]);
    let loaded = folder.load(file("d/**/*.json"));
    assert!(loaded.watched.listings.contains(&folder.path("d/sub")));
    assert!(loaded.watched.files.contains(&folder.path("d/sub/c.json")));
    assert_eq!(
        names(&loaded.spec.unwrap()),
        ["d-x-json", "d-a-json", "d-b-json", "d-sub-c-json"]
    );
    assert_says(&folder.errors(file("d/*.txt")), &["no file matches"]);

    let within = |field: &str, pattern| {
        folder.write("outer.json", json!([field]).to_string());
        format!(r#"each "o" json="outer.json" {{ {} }}"#, file(pattern))
    };
    assert_eq!(
        names(&folder.spec(within("[x]", "e/{{o}}-*.json"))),
        ["e-x-1-json"]
    );
    assert_says(
        &folder.errors(within("*", "d/{{o}}.json")),
        &["does not exist"],
    );
}

#[test]
fn lists_and_maps_stand_for_several_values() {
    let row = |env| {
        json!([{"apt": ["git", "curl"], "env": env, "runs": [{"n": 1}, {"n": 2}]}]).to_string()
    };
    let folder = Folder::new().with("d.json", row(json!({"A": "$B", "B": 2, "C": null})));
    let text = r#"each "r" json="d.json" {
        template "t" { from debian="sid" { packages "{{r.apt}}" "make" "{{r.no | default([])}}" }; env "{{r.env}}" B="own" }
        each "run" list="{{r.runs}}" { volume "run-{{run.n}}" }
        each "pair" list="{{r.env}}" { volume "{{pair.key}}-{{pair.value | slug}}" }
    }"#;
    let spec = folder.spec(text);
    assert_eq!(names(&spec), ["t", "run-1", "run-2", "A-b", "B-2"]);
    let (source, _) = spec.nodes[0].sources().next().unwrap();
    assert!(
        matches!(source, Source::Debian { packages, .. } if *packages == ["curl", "git", "make"])
    );
    let expected =
        [("A", "$B"), ("B", "own")].map(|(key, text)| (key.to_owned(), Phrase::Plain(text.into())));
    assert_eq!(
        spec.nodes[0].steps()[0].action,
        Action::Env(expected.into())
    );
    for (env, says) in [
        (json!({"BASH_ENV": "$(x)"}), "a shell would run"),
        (json!({"A B": "1"}), "not a valid key"),
        (json!({"A": "\0"}), "NUL"),
        (json!(["A=1"]), "expected a map"),
    ] {
        folder.write("d.json", row(env));
        assert_says(&folder.errors(text), &[says]);
    }
}

#[test]
fn rows_that_declare_the_same_share_a_node() {
    let folder = Folder::new().with("d.csv", "id,image\n1,a\n2,b\n3,a\n");
    let file = |extra: &str| {
        format!(
            r#"each "r" csv="d.csv" {{
                template "{{{{r.image}}}}" {{ from image="{{{{r.image}}}}:1"; run "x"; {extra} }}
                pool "p{{{{r.id}}}}" from="{{{{r.image}}}}" warm=1
            }}"#
        )
    };
    assert_eq!(names(&folder.spec(file(""))), ["a", "p1", "b", "p2", "p3"]);
    for extra in [r#"cpus "{{r.id}}""#, r#"label place="{{r.id}}""#] {
        assert_says(
            &folder.errors(file(extra)),
            &["declared twice", "line 4 of d.csv"],
        );
    }
    let volumes = r#"each "o" { values #true #false; volume "v" output="{{o}}" }"#;
    assert_says(&folder.errors(volumes), &["declared twice"]);
}

#[test]
fn where_chooses_among_nodes_sources_and_steps() {
    let folder = Folder::new()
        .with("tasks/built/Dockerfile", "")
        .with("tasks/pulled/task.toml", "image = 'a:1'")
        .with(
            "tasks/pulled/compose.yaml",
            "services: {db: {image: 'b:1'}}",
        );
    let loaded = folder.load(
        r#"each "t" dirs="tasks" {
            template "{{t.name}}" {
                from dockerfile="{{t.path}}/Dockerfile" where="t.path | has('Dockerfile')"
                from image="{{t.image}}"
                secret "TOKEN"
                run "pulled" where="t.image is defined"
                run "always"
            }
            group "g-{{t.name}}" compose="{{t.path}}/compose.yaml" main="{{t.name}}" where="t.path | has('compose.yaml')"
        }"#,
    );
    assert!(
        loaded
            .watched
            .files
            .contains(&folder.path("tasks/built/compose.yaml"))
    );
    let spec = loaded.into_result().unwrap();
    assert_eq!(names(&spec), ["built", "pulled", "g-pulled"]);
    assert!(
        matches!(&spec.nodes[0].body, Body::Template(it) if matches!(it.source, Source::Dockerfile { .. }))
    );
    // The secret goes with the step that was left out.
    assert!(
        matches!(spec.nodes[0].steps(), [only] if matches!(&only.action, Action::Run { secrets, .. } if secrets.is_empty()))
    );
    assert_eq!(spec.nodes[1].steps().len(), 2);
    let main = &spec.nodes[2].services()[1];
    assert_eq!(
        (&*main.member.name, &*main.source.template().unwrap().name),
        ("main", "pulled")
    );
    for (text, says) in [
        (
            r#"template "t" { from debian="sid" where="1 > 2" }"#,
            "no `from` of this template",
        ),
        (
            r#"template "t" { from debian="sid"; from debian="sid" where="true" }"#,
            "only one `from`",
        ),
        (
            r#"fork "f" from="base" count=2 { run "x" where="false" }"#,
            "no step",
        ),
    ] {
        assert_says(&folder.errors(text), &[says]);
    }
}
