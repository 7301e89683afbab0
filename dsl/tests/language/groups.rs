use aenv_dsl::{Severity, main_service};
use serde_json::json;

use crate::support::*;

#[test]
fn a_group_keeps_what_its_services_say() {
    let spec = Folder::new().spec(
        r#"
        group "shop" lazy=#true {
            service "db" from="postgres:16" { alias "sql"; start image=#true user="pg"; start "tick" }
            service "cache" { from debian="sid"; memory "1g" }
            service "main" from="app" after="db" { after "cache"; run "make" }
            label team="rl"
        }"#,
    );
    let after = |service| json!({"service": service, "condition": "ready"});
    assert_eq!(
        meaning(&spec)[0]["body"]["group"],
        json!({
            "lazy": true,
            "settings": {"labels": {"team": "rl"}},
            "services": [
                {
                    "member": {"name": "db", "aliases": ["sql"], "networks": ["default"]},
                    "source": {"image": {"reference": "postgres:16"}},
                    "build": {"start": [{"image": {}, "user": "pg"}, {"command": "tick"}]},
                },
                {
                    "member": {"name": "cache", "networks": ["default"]},
                    "source": {"debian": {"suite": "sid", "packages": []}},
                    "machine": {"memory_mib": 1024},
                },
                {
                    "member": {"name": "main", "networks": ["default"]},
                    "source": {"template": {"name": "app"}},
                    "build": {"steps": [{"action": {"run": {"command": "make"}}}]},
                    "after": [after("db"), after("cache")],
                },
            ],
        })
    );
    assert_eq!(Vec::from_iter(spec.undeclared()), ["app"]);
    let sent = serde_json::to_string(&spec).unwrap();
    assert_eq!(serde_json::from_str::<aenv_dsl::Spec>(&sent).unwrap(), spec);
}

#[test]
fn the_main_service_is_main_or_default_or_the_first() {
    assert_eq!(main_service(["a", "default", "main"].into_iter()), 2);
    assert_eq!(main_service(["a", "default"].into_iter()), 1);
    assert_eq!(main_service(["a", "b"].into_iter()), 0);
}

#[test]
fn each_mistake_in_a_group_is_told_once() {
    let many: String = (0..=aenv_model::MAX_SERVICES)
        .map(|n| format!("service \"s{n}\" from=\"base\"\n"))
        .collect();
    for (block, part) in [
        ("", "has no service"),
        (r#"service "a""#, "this service has no `from`"),
        (
            r#"service "a" from="base" { from debian="sid" }"#,
            "two `from`s",
        ),
        (
            r#"service "a" from="Not An Image""#,
            "not an image reference",
        ),
        (r#"service "a b" from="base""#, "not a host name"),
        (r#"service "localhost" from="base""#, "not a host name"),
        (
            r#"service "a" from="base" { alias "10.0.0.1" }"#,
            "as an address",
        ),
        (
            r#"service "a" from="base"; service "A" from="base""#,
            "used twice",
        ),
        (
            r#"service "a" from="base"; service "b" from="base" { alias "a" }"#,
            "used twice",
        ),
        (
            r#"service "cache" from="base"; service "b" from="base" after="cach""#,
            "did you mean `cache`?",
        ),
        (r#"service "a" from="base" after="a""#, "a → a"),
        (
            r#"service "a" from="base" after="b"; service "b" from="base" after="c"; service "c" from="base" after="b""#,
            "each other: b → c → b",
        ),
        (r#"service "a" from="g""#, "cannot start from the group"),
        (
            r#"service "a" from="base" { mount "v" "/v" }"#,
            "block of the `group`",
        ),
        (r#"service "a" from="base"; cpus 1"#, "block of a `service`"),
        (
            r#"service "a" from="base" { start "x" image=#true }"#,
            "either a command or",
        ),
        (
            r#"service "a" from="base" { start image=#false }"#,
            "can only be `#true`",
        ),
        (
            r#"service "a" from="base" { secret "S"; run "x" }"#,
            "a lazy group cannot use a secret",
        ),
        (&many, "at most 32 services"),
    ] {
        let text = format!("group \"g\" lazy=#true {{\n{block}\n}}");
        let found = Folder::new().load(&text).diagnostics;
        assert_eq!(
            (found.count(Severity::Error), found.0.len()),
            (1, 1),
            "for {text}:\n{found}"
        );
        assert_says(&found.to_string(), &[part, "main.aenv.kdl:"]);
    }
}

#[test]
fn only_what_has_one_image_of_its_own_can_use_it() {
    let group = r#"group "g" { service "a" from="base" }; "#;
    for (node, part) in [
        (
            r#"template "t" { from template="g" }"#,
            "a template cannot start from the group",
        ),
        (
            r#"snapshot "s" from="g" { start image=#true }"#,
            "a snapshot has no image",
        ),
    ] {
        assert_says(&Folder::new().errors(format!("{group}{node}")), &[part]);
    }
}

#[test]
fn a_server_checks_the_groups_that_it_is_sent() {
    let spec = Folder::new()
        .spec(r#"group "g" { service "a" from="base"; service "b" from="base" after="a" }"#);
    let sent = serde_json::to_string(&spec).unwrap();
    for (old, new, part) in [
        (
            r#""service":"a""#,
            r#""service":"b""#,
            "wait for each other",
        ),
        (r#""name":"b""#, r#""name":"../b""#, "not a host name"),
    ] {
        let changed: aenv_dsl::Spec = serde_json::from_str(&sent.replace(old, new)).unwrap();
        assert_says(&changed.validate().unwrap_err(), &[part]);
    }
}
