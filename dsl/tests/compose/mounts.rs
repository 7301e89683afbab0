use aenv_model::Share;

use super::*;

fn folders(service: &Service) -> Vec<(&str, bool)> {
    service
        .folders
        .iter()
        .map(|folder| (folder.path.as_str(), folder.is_emptied))
        .collect()
}

#[test]
fn only_a_volume_that_is_mounted_twice_is_shared() {
    let read = services(&compose(
        "
services:
  a: {image: app, volumes: ['both:/out/', 'own:/data', /cache], tmpfs: ['/run:size=1m', /dev/shm]}
  b: {image: app, volumes: [{type: volume, source: both, target: /in}, {type: tmpfs, target: /tmp}]}
volumes: {both: , own: {driver: local}}
",
    ));
    let share = |path: &str| {
        [Share {
            name: "both".into(),
            path: path.into(),
        }]
    };
    assert_eq!(read[0].member.shares, share("/out"));
    assert_eq!(read[1].member.shares, share("/in"));
    assert_eq!(
        folders(&read[0]),
        [("/cache", false), ("/data", false), ("/run", true)]
    );
    assert_eq!(folders(&read[1]), [("/tmp", true)]);
}

#[test]
fn mounted_files_are_copied_from_the_outside_in() {
    let text = "
services:
  a:
    image: app
    volumes: ['./key:/site/[a]:ro', './site:/site']
    secrets: [token]
    configs: [{source: motd, target: /etc/motd}]
secrets: {token: {file: key}}
configs: {motd: {content: hello}}
";
    let folder = compose(text).with("key", "").with("site/index", "");
    let copy = |source, path: &str, exclude: &[&str]| Action::Copy {
        source: folder.path(source),
        destination: path.into(),
        exclude: exclude.iter().map(ToString::to_string).collect(),
    };
    let expected = [
        Action::Write {
            path: "/etc/motd".into(),
            text: "hello".into(),
        },
        copy("key", "/run/secrets/token", &[]),
        copy("site", "/site", &["!**", r"\[a\]"]),
        copy("key", "/site/[a]", &[]),
    ];
    let read = services(&folder);
    assert_eq!(
        Vec::from_iter(read[0].build.steps.iter().map(|step| step.action.clone())),
        expected
    );
    assert_eq!(folders(&read[0]), [("/site", true)]);
    let watched = folder.load(GROUP).watched;
    assert!(watched.trees.contains(&folder.path("site")));
    assert!(
        ["compose.yaml", ".env", "key"]
            .iter()
            .all(|name| watched.files.contains(&folder.path(name)))
    );
}

#[test]
fn what_a_copy_cannot_stand_for_is_refused() {
    for (first, second, error) in [
        (
            "'./d:/d'",
            "'./d/f:/f:ro'",
            "\"b\" would not see what \"a\" writes",
        ),
        ("'v:/v'", "'v:/v:ro'", "a shared volume that is read-only"),
        (
            "'v:/v', './d:/v/d'",
            "'v:/v'",
            "a mount inside a shared volume",
        ),
        (
            "'./d:/d', /d/modules",
            "",
            "a volume inside a mounted folder",
        ),
        ("'./d:/d', 'v:/d/'", "", "two things are mounted at \"/d\""),
        (
            "'/var/run/docker.sock:/s'",
            "",
            "the host's /var/run/docker.sock",
        ),
        ("'~/.cache:/c'", "", "the host's ~/.cache"),
        ("'./absent:/a'", "", "absent: it does not exist"),
        ("'w:/w'", "", "declares no volume \"w\""),
        ("'v:/a/../..'", "", "cannot mount anything at"),
        ("'v:/v:nocopy'", "", "the option `nocopy`"),
    ] {
        let text = format!(
            "services:\n  a: {{image: app, volumes: [{first}]}}\n  b: {{image: app, volumes: [{second}]}}\nvolumes: {{v: }}"
        );
        assert_says(&compose(text).with("d/f", "").errors(GROUP), &[error]);
    }
    let readers = "services: {a: {image: app, volumes: ['./d:/d:ro']}, b: {image: app, volumes: ['./d:/d:ro']}}";
    assert_eq!(services(&compose(readers).with("d/f", "")).len(), 2);
}

#[test]
fn a_datasets_file_reads_nothing_outside_the_project() {
    let outside = Folder::new().with("private", "A=1");
    let folder = Folder::new().with("common.env", "A=2");
    let text = |path| format!("services: {{a: {{image: app, env_file: {path}}}}}");
    let each = r#"each "task" dirs="tasks" { group "{{task.name}}" compose="{{task.path}}/compose.yaml"; }"#;
    folder.write("tasks/one/compose.yaml", text("../../common.env"));
    assert_eq!(
        environment(&folder.spec(each).nodes[0].services()[0]),
        [("A", "2")].into()
    );

    std::os::unix::fs::symlink(outside.path("private"), folder.path("tasks/one/link")).unwrap();
    folder.write("tasks/one/compose.yaml", text("link"));
    assert_says(
        &folder.errors(each),
        &["a Compose file may not read", "private"],
    );
    let chosen = folder.spec(r#"group "one" compose="tasks/one/compose.yaml""#);
    assert_eq!(
        environment(&chosen.nodes[0].services()[0]),
        [("A", "1")].into()
    );
}
