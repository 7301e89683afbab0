use super::support::{meaning, utf16};
use super::*;

const ANCHORS: &str = r#"
x-base: &base {image: app, environment: &env {A: é, B: base}}
x-other: &other {image: other, user: nobody}
services:
  a:
    <<: [*base, *other]
    environment:
      B: own
      <<: *env
    command: [
      sh,	-c,
    "echo
    done"
    ]
    entrypoint: |
      one
      two
"#;

#[test]
fn anchors_merge_and_the_way_a_file_is_saved_changes_nothing() {
    let folder = compose(ANCHORS);
    let read = services(&folder);
    assert_eq!(
        read[0].source,
        aenv_dsl::Source::Image {
            reference: "app".into()
        }
    );
    assert_eq!(read[0].build.steps[0].action, Action::User("nobody".into()));
    assert_eq!(environment(&read[0]), [("A", "é"), ("B", "own")].into());
    assert_eq!(
        command(&read[0]).cmd.as_ref().unwrap(),
        &["sh", "-c", "echo done"]
    );

    let windows = format!("\u{feff}---{}", ANCHORS.replace('\n', "\r\n"));
    for saved in [utf16(&windows, u16::to_le_bytes), windows.into_bytes()] {
        assert_eq!(
            meaning(&compose(saved).spec(GROUP)),
            meaning(&folder.spec(GROUP))
        );
    }
}

#[test]
fn an_included_file_has_its_own_folder_and_variables() {
    let top = "include: [{path: db/compose.yaml}, db/compose.yaml]\nservices: {web: {image: app, networks: [back]}}";
    let included = "
include: [../compose.yaml]
services: {db: {build: ., environment: [A, B]}}
networks: {back: {internal: true}}
";
    let folder = compose(top)
        .with(".env", "A=top")
        .with("db/compose.yaml", included)
        .with("db/.env", "A=own\nB=own")
        .with("db/Dockerfile", "");
    let spec = folder.spec(GROUP);
    let read = spec.nodes[0].services();
    assert_eq!(names(read), ["web", "db"]);
    assert!(read[0].member.is_internal);
    assert_eq!(environment(&read[1]), [("A", "top"), ("B", "own")].into());
    assert_eq!(
        (&spec.files[read[1].place.file as usize], read[1].place.line),
        (&folder.path("db/compose.yaml"), 3)
    );

    folder.write("compose.yaml", format!("{top}\nnetworks: {{back: }}"));
    assert_says(
        &folder.errors(GROUP),
        &["another file declares \"back\" differently"],
    );
}

#[test]
fn what_is_not_a_compose_file_gets_a_clear_message() {
    for (text, error) in [
        ("", "has no services"),
        ("hello", "this is not a Compose file"),
        ("services:\n\ta:\n\t\timage: app", "indent with spaces"),
        (
            "services:\n  a:\n    image: app\n    command: echo a: b",
            "compose.yaml:4:",
        ),
        (
            "services: {a: {image: app, image: other}}",
            "`image` is given twice",
        ),
        ("services: {a: *absent}", "this is not YAML"),
        ("services: &s {a: *s}", "inside its own anchor"),
        ("services: {a: {image: !reset app}}", "the tag `!reset`"),
        ("services: {}\n---\nservices: {}", "a second YAML document"),
        ("services: [a]", "expected a map"),
        ("services: {a: }", "neither `image` nor `build`"),
        ("web: {image: app}", "a Compose file has no key `web`"),
    ] {
        assert_says(&compose(text).errors(GROUP), &[error]);
    }
}

#[test]
fn a_file_that_would_use_up_the_machine_is_refused() {
    let doubled = |first: &str, next: fn(usize) -> String| {
        format!("{first}\n{}", (1..60).map(next).collect::<String>())
    };
    let aliases = doubled("x-0: &a0 []", |n| {
        format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)
    });
    assert_says(
        &compose(aliases).errors(GROUP),
        &["expands to more than the limit of 16 MiB"],
    );
    let variables = with_keys("").with(".env", doubled("A=x", |_| "A=$A$A\n".into()));
    assert_says(
        &variables.errors(GROUP),
        &[".env:18: this value is longer than"],
    );
    let uses = with_keys(&format!("command: [{}]", "$A,".repeat(1000)))
        .with(".env", format!("A={}", "x".repeat(100_000)));
    assert_says(
        &uses.errors(GROUP),
        &["expands to more than the limit of 16 MiB"],
    );
    assert_says(
        &compose("#".repeat(2 << 20)).errors(GROUP),
        &["larger than the limit of 1 MiB"],
    );
    assert_says(
        &compose("- ".repeat(100_000)).errors(GROUP),
        &["nested more than 32 deep"],
    );
    assert_says(
        &with_keys(&format!(
            "user: {}{}",
            "${A:-".repeat(10_000),
            "}".repeat(10_000)
        ))
        .errors(GROUP),
        &["cannot expand"],
    );
}

#[test]
fn no_part_of_a_file_panics() {
    let folder = Folder::new();
    let text = format!(
        "{ANCHORS}{}",
        "    volumes: ['é:/é:é', {type: é}]\n    user: '${é:-é}$é'\n"
    );
    for (offset, character) in text.char_indices() {
        for damaged in [
            &text[..offset],
            &[&text[..offset], &text[offset + character.len_utf8()..]].concat(),
        ] {
            folder.write("compose.yaml", damaged);
            let loaded = folder.load(GROUP);
            assert!(loaded.spec.is_some() || loaded.diagnostics.to_string().contains("error"));
        }
    }
}
