use aenv_dsl::{Action, Body, Source, Spec};
use serde_json::json;

use crate::support::*;

const EVERYTHING: &str = include_str!("everything.aenv.kdl");

#[test]
fn every_statement_reaches_the_spec() {
    let folder = Folder::new().with("repo/a", "");
    let spec = folder.spec(EVERYTHING);
    let project = spec.project.as_ref().unwrap();
    assert_eq!(
        (
            project.name.as_str(),
            project.limits.sandboxes,
            project.limits.builds
        ),
        ("team", Some(100), Some(4))
    );
    let steps = [
        json!({"run": {"command": "fetch", "user": "root", "timeout_secs": 300, "secrets": ["OTHER", "TOKEN"]}}),
        json!({"run": {"command": "make"}}),
        json!({"copy": {"source": folder.path("repo"), "destination": "/work/", "exclude": [".git", "*.log"]}}),
        json!({"write": {"path": "/etc/motd", "text": "size 512MiB, {{size}}"}}),
        json!({"env": {"A": "1", "B": "3.10"}}),
        json!({"workdir": "/work"}),
        json!({"user": "app"}),
    ];
    let expected = json!([
        {"name": "cache", "body": "volume"},
        {"name": "py", "body": {"template": {
            "source": {"debian": {"suite": "bookworm", "packages": ["git", "python3"]}},
            "machine": {"cpus": 2, "memory_mib": 512, "disk_mib": 2048, "isolation": "vm"},
            "build": {
                "steps": steps.map(|action| json!({"action": action})),
                "start": {"command": "serve", "user": "www"},
                "ready": [
                    {"probe": {"port": 8080}},
                    {"probe": {"http": "http://127.0.0.1:8080/health"}, "timeout_secs": 30},
                    {"probe": {"run": "test -e /up"}},
                ],
                "network": {"allow": ["*.example.com"], "deny": ["0.0.0.0/0"]},
            },
            "settings": {
                "network": {"allow": ["10.0.0.1"], "host_ports": [8001]},
                "timeout": {"default_secs": 1800, "max_secs": 7200, "idle_secs": 600},
                "mounts": [{"volume": {"name": "cache"}, "path": "/cache"}],
                "labels": {"team": "rl"},
                "on_fork": [{"command": "reseed", "timeout_secs": 5}],
            },
        }}},
        {"name": "child", "body": {"template": {"source": {"template": {"name": "py"}}, "lazy": true}}},
        {"name": "ready", "body": {"pool": {"from": {"name": "py"}, "warm": 2, "max": 8}}},
        {"name": "tries", "body": {"fork": {
            "from": {"name": "py"}, "count": 8, "seed": 42, "keep": 1, "parallel": 4, "retries": 1,
            "build": {"steps": [{"action": {"run": {"command": "try"}}}]},
            "score": {"command": "grade"},
            "collect": [{"path": "/a"}, {"path": "/b"}],
        }}},
        {"name": "again", "body": {"fork": {
            "from": {"name": "tries"}, "count": 3, "pick": "lowest", "keep": 2, "score": {"command": "grade"},
        }}},
        {"name": "best", "body": {"snapshot": {"from": {"name": "again"}, "pick": "highest"}}},
    ]);
    assert_eq!(meaning(&spec), expected);
    assert_eq!(Vec::from_iter(spec.secrets()), ["OTHER", "TOKEN"]);
    assert_eq!(
        spec.describe(spec.nodes[1].steps()[1].place),
        "main.aenv.kdl:14"
    );
}

#[test]
fn a_spec_survives_the_network_and_is_checked_on_arrival() {
    let spec = Folder::new().with("repo/a", "").spec(EVERYTHING);
    let received: Spec = serde_json::from_slice(&serde_json::to_vec(&spec).unwrap()).unwrap();
    assert_eq!(received, spec);
    assert_eq!(received.validate(), Ok(()));

    let damaged = |damage: fn(&mut Spec)| {
        let mut spec = spec.clone();
        damage(&mut spec);
        spec.validate().unwrap_err()
    };
    assert_says(&damaged(|spec| spec.version += 1), &["same version"]);
    assert_says(
        &damaged(|spec| spec.nodes[1].name = "../x".into()),
        &["not a valid name"],
    );
    assert_says(
        &damaged(|spec| spec.nodes[2].name = "py".into()),
        &["declared twice"],
    );
}

#[test]
fn encodings_and_line_endings_mean_the_same() {
    let folder = Folder::new().with("repo/a", "");
    let text = EVERYTHING.to_owned()
        + "snapshot \"s\" from=\"py\" {\n    run \"\"\"\n        one é\n        two\n        \"\"\"\n}\n";
    let clean = folder.spec(&text);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
    ] {
        assert_eq!(folder.spec(bytes), clean);
    }
    assert_says(
        &folder.errors(b"volume \"a\"\n// caf\xe9\n"),
        &["line 2 is not UTF-8", "0xE9"],
    );
}

#[test]
fn other_encodings_get_one_error_with_the_fix() {
    let text = "volume \"a\"\nvolume \"b\"\n";
    let marked = format!("\u{feff}{text}");
    for bytes in [
        utf16(text, u16::to_le_bytes),
        utf16(text, u16::to_be_bytes),
        utf16("// é\n", u16::to_le_bytes),
        [utf16(&marked, u16::to_le_bytes), vec![b'a']].concat(),
        [utf16(&marked, u16::to_be_bytes), vec![0xd8, 0]].concat(),
        marked
            .chars()
            .flat_map(|c| u32::from(c).to_le_bytes())
            .collect(),
        marked
            .chars()
            .flat_map(|c| u32::from(c).to_be_bytes())
            .collect(),
        b"\xef\xbb\xbf// \xc3".to_vec(),
        b"\x1f\x8b\x08\x00".to_vec(),
    ] {
        let found = Folder::new().load(&bytes).diagnostics;
        assert_eq!(found.0.len(), 1, "for {bytes:?}:\n{found}");
        assert_says(&found.to_string(), &["save the file as UTF-8"]);
    }
}

#[test]
fn kdl_1_and_2_mean_the_same() {
    let folder = Folder::new();
    let one = "template \"a\" lazy=true { from debian=\"sid\"; run r#\"grep \"\\.\"\"#; write \"/f\" \"x\ny\\/\"; }";
    let two = "template a lazy=#true { from debian=sid; run #\"grep \"\\.\"\"#; write \"/f\" \"\"\"\n x\n y/\n \"\"\" }";
    assert_eq!(meaning(&folder.spec(one)), meaning(&folder.spec(two)));
}

#[test]
fn sources() {
    let folder = Folder::new()
        .with("layout/index.json", "")
        .with("a.tar", "")
        .with("app/Dockerfile", "");
    let source = |from: &str| match folder
        .spec(format!("template \"t\" {{ from {from} }}"))
        .nodes
        .remove(0)
        .body
    {
        Body::Template(template) => template.source,
        other => panic!("{other:?}"),
    };
    let directory = folder.path("layout");
    let file = folder.path("a.tar");
    assert_eq!(
        source("image=\"localhost:5000/a:1\""),
        Source::Image {
            reference: "localhost:5000/a:1".into()
        }
    );
    assert_eq!(
        source("image=\"oci:./layout\""),
        Source::OciLayout {
            directory: directory.clone(),
            tag: None
        }
    );
    assert_eq!(
        source("image=\"oci:app/../layout:v1\""),
        Source::OciLayout {
            directory,
            tag: Some("v1".into())
        }
    );
    assert_eq!(
        source("image=\"oci-archive:a.tar\""),
        Source::OciArchive { file: file.clone() }
    );
    assert_eq!(
        source("image=\"docker-archive:a.tar\""),
        Source::DockerArchive { file }
    );
    assert_eq!(
        source("dockerfile=\"app/Dockerfile\" target=\"test\" { arg V=\"1\" }"),
        Source::Dockerfile {
            secrets: Vec::new(),
            dockerfile: folder.path("app/Dockerfile"),
            context: folder.path("app"),
            args: [("V".into(), "1".into())].into(),
            target: Some("test".into()),
        }
    );
}

#[test]
fn variables_come_from_the_caller_or_their_default() {
    let folder = Folder::new();
    let text = "volume \"{{b}}\"\nvar \"a\" default=\"x\"\nvar \"b\" default=\"{{a}}-y\"";
    assert_eq!(names(&folder.spec(text)), ["x-y"]);
    assert_eq!(
        names(&folder.load_with(text, &[("a", "z")]).spec.unwrap()),
        ["z-y"]
    );
    let unknown = folder
        .load_with("var \"size\" default=1", &[("sise", "2")])
        .into_result()
        .unwrap_err();
    assert_says(
        &unknown.to_string(),
        &["--var sets `sise`", "did you mean `size`?"],
    );
    let missing = folder.load("var \"a\"\nvolume \"{{a}}\"").diagnostics;
    assert_eq!(missing.0.len(), 1, "{missing}");
    assert_says(&missing.to_string(), &["--var a="]);
}

#[test]
fn includes_have_their_own_paths_and_count_once() {
    let folder = Folder::new()
        .with("lib/data", "")
        .with(
            "lib/base.aenv.kdl",
            "var \"v\" default=\"inner\"\ntemplate \"{{v}}\" { from debian=\"sid\"; copy \"data\" \"/d\" }",
        )
        .with("other.aenv.kdl", "include \"lib/base.aenv.kdl\"");
    let spec =
        folder.spec("var \"v\" default=\"outer\"\ninclude \"other.aenv.kdl\"\ninclude \"./lib/../lib/base.aenv.kdl\"");
    assert_eq!(names(&spec), ["outer"]);
    assert!(
        matches!(&spec.nodes[0].steps()[0].action, Action::Copy { source, .. } if *source == folder.path("lib/data"))
    );
    assert_eq!(spec.describe(spec.nodes[0].place), "lib/base.aenv.kdl:2");
}

#[test]
fn a_failed_load_still_tells_what_to_watch() {
    let folder = Folder::new()
        .with("repo/a", "")
        .with("broken.kdl", "{")
        .with("tasks/a/x", "");
    let loaded = folder.load(
        r#"project "team"
           include "broken.kdl"
           each "row" csv="missing.csv" { volume "a" }
           each "task" dirs="tasks" { volume "{{task.name}}" }
           template "t" { from debian="sid"; copy "repo" "/r"; copy "absent" "/a" }"#,
    );
    assert_eq!(
        (loaded.spec, loaded.project.as_deref()),
        (None, Some("team"))
    );
    let files = [
        "absent",
        "broken.kdl",
        "main.aenv.kdl",
        "missing.csv",
        "tasks/a/task.toml",
    ];
    assert_eq!(
        Vec::from_iter(loaded.watched.files),
        files.map(|name| folder.path(name))
    );
    assert_eq!(Vec::from_iter(loaded.watched.trees), [folder.path("repo")]);
    assert_eq!(
        Vec::from_iter(loaded.watched.listings),
        [folder.path("tasks")]
    );
}

#[test]
fn formatting() {
    let messy = "\n\n// top\ntemplate   \"a\"  lazy = true{\n\n\tfrom debian=\"sid\"   // why\n\n\n  network {allow \"a.b\" ;deny \"c.d\"}\n/-  run \"x\" \\\n user=\"u\"\n\n}";
    let tidy = "// top\ntemplate \"a\" lazy=true {\n    from debian=\"sid\" // why\n\n    network { allow \"a.b\"; deny \"c.d\" }\n    /-run \"x\" \\\n        user=\"u\"\n}\n";
    let format = |text| aenv_dsl::format_text(text, "a.kdl".as_ref());
    assert_eq!(format(messy).unwrap(), tidy);
    assert_eq!(format(EVERYTHING).unwrap(), EVERYTHING);
    assert_says(&format("memory 2g").unwrap_err().to_string(), &["\"2g\""]);
}
