use std::collections::BTreeMap;
use std::path::Path;

use aenv_control::{BuildStatus, DEFAULT_TAG, Profile, Target, Version};
use aenv_node_api::SnapshotId;

use super::*;
use crate::Error;
use crate::declaration::{Outcome, definition};
use crate::wire::Options;

const FILE: &str = "/a.aenv.kdl";
const CHAIN: &str = r#"
template "py" {
    from image="python"
    run "one"
    run "two"
    label team="a"
}
snapshot "snap" from="py" { run "three"; }
pool "warm" from="snap" warm=2
template "other" { from debian="bookworm"; }
"#;
const JOBS: &str = r#"
template "py" { from image="python"; label team="a"; }
fork "tries" from="py" count=4 parallel=2 { run "try"; score "grade"; }
snapshot "best" from="tries" pick="highest"
"#;

fn recipes(text: &str) -> Vec<Arc<Recipe>> {
    let spec = aenv_dsl::load_text(text, Path::new(FILE), &BTreeMap::new())
        .into_result()
        .unwrap();
    spec.nodes
        .into_iter()
        .map(|node| Arc::new(Recipe::from_node(node, &BTreeMap::new()).unwrap()))
        .collect()
}

impl Observed {
    fn after(text: &str) -> Self {
        let mut observed = Self {
            runtime: "runtime 1".into(),
            ..Self::default()
        };
        observed.apply(text, FILE, &Options::default());
        observed
    }

    /// Records what a successful apply would.
    fn apply(&mut self, text: &str, file: &str, options: &Options) {
        let plan = plan(&recipes(text), Some(file), options, self).unwrap();
        let order = petgraph::algo::toposort(&plan.dag, None).unwrap();
        for node in order
            .into_iter()
            .map(|index| &plan.dag[index])
            .filter(|node| node.action != Action::Keep)
        {
            let recipe = &node.recipe;
            let name = node.recipe.name.clone();
            if recipe.kind == Kind::Volume {
                self.volumes.insert(name, Some(file.into()));
                continue;
            }
            let target_of = |name: &str| self.names[name].declared_target().cloned();
            let target = match recipe.kind {
                _ if node.is_deferred() => None,
                Kind::Fork => None,
                Kind::Pool => target_of(recipe.parent().unwrap()),
                _ if !node.rebuild => target_of(&name),
                _ => Some(Target {
                    snapshot: SnapshotId::random(),
                    profile: Profile::default(),
                }),
            };
            let children = recipe
                .fork
                .as_ref()
                .filter(|fork| !fork.is_job)
                .map_or(0, |fork| fork.count);
            self.children
                .insert(children_owner(&name, node.keys.build), children);
            self.define(
                definition(
                    node,
                    Some(file),
                    file.into(),
                    Outcome {
                        children,
                        ..Outcome::default()
                    },
                ),
                target,
            );
        }
    }

    fn define(&mut self, definition: aenv_control::Definition, target: Option<Target>) {
        let name = definition.name.clone();
        let now = chrono::Utc::now();
        let declared = target.map(|target| Version {
            id: target.snapshot.to_string(),
            status: BuildStatus::Ready,
            tags: [DEFAULT_TAG.to_owned()].into(),
            machine: target.profile.machine,
            target: Some(target),
            error: None,
            sandbox: None,
            is_declared: true,
            created_at: now,
            finished_at: Some(now),
        });
        let versions = declared.into_iter().collect();
        let entry = Entry {
            id: name.clone(),
            definition,
            versions,
            created_at: now,
            updated_at: now,
        };
        self.names.insert(name, Arc::new(entry));
    }

    /// The plan, less what is kept.
    fn changes(&self, text: &str, options: &Options) -> Vec<String> {
        let changes = plan(&recipes(text), Some(FILE), options, self)
            .unwrap()
            .changes()
            .into_iter();
        let changes = changes.filter(|change| change.action != Action::Keep);
        changes
            .map(|change| format!("{} {}: {}", change.action, change.name, change.reason))
            .collect()
    }

    fn edited(&self, text: &str, old: &str, new: &str) -> Vec<String> {
        assert!(text.contains(old));
        self.changes(&text.replace(old, new), &Options::default())
    }

    fn refusal(&self, text: &str, options: &Options) -> Error {
        plan(&recipes(text), Some(FILE), options, self).unwrap_err()
    }
}

#[test]
fn a_second_plan_keeps_everything_however_the_file_is_laid_out() {
    assert_eq!(
        Observed::default()
            .changes(CHAIN, &Options::default())
            .len(),
        4
    );
    assert!(
        Observed::after(CHAIN)
            .edited(CHAIN, "\n", "\n\n// a note\n  ")
            .is_empty()
    );
}

#[test]
fn a_changed_step_is_named_and_reaches_only_what_depends_on_it() {
    assert_eq!(
        Observed::after(CHAIN).edited(CHAIN, "two", "2"),
        [
            r#"update py: step 2 changed: run "2""#,
            r#"update snap: its parent "py" changed"#,
            r#"update warm: its parent "snap" changed"#,
        ]
    );
}

#[test]
fn each_kind_of_edit_has_its_own_reason() {
    let observed = Observed::after(CHAIN);
    for (old, new, reason) in [
        ("run \"one\"", "", r#"py: step 1 was removed: run "one""#),
        (
            "run \"one\"",
            "run \"zero\"; run \"one\"",
            r#"py: step 1 was added: run "zero""#,
        ),
        (
            "run \"two\"",
            "run \"two\"; env A=\"b\"",
            "py: step 3 was added: env A",
        ),
        (
            "\"python\"",
            "\"pypy\"",
            r#"py: it is now from image "pypy""#,
        ),
        (
            "run \"two\"",
            "run \"two\"; cpus 1; start \"serve\"",
            "py: `start` was added; `cpus` was added",
        ),
        (
            "team=\"a\"",
            "team=\"b\"",
            "py: `label` changed (nothing is rebuilt)",
        ),
        ("warm=2", "warm=3", "warm: `warm` changed"),
        (
            "from=\"py\"",
            "from=\"other\"",
            r#"snap: it is now from "other""#,
        ),
    ] {
        assert_eq!(
            observed.edited(CHAIN, old, new)[0],
            format!("update {reason}")
        );
    }
}

#[test]
fn a_new_runtime_or_a_moved_tag_rebuilds() {
    let mut observed = Observed::after(CHAIN);
    observed.moved.insert("python".into(), "sha256:new".into());
    let changes = observed.changes(CHAIN, &Options::default());
    assert_eq!(
        (&*changes[0], changes.len()),
        (r#"update py: "python" has moved to another digest"#, 3)
    );

    observed.runtime = "runtime 2".into();
    assert_eq!(
        observed.changes(CHAIN, &Options::default())[3],
        "update other: the backend, guest kernel or envd changed"
    );
}

#[test]
fn a_job_runs_again_only_for_what_its_children_could_notice() {
    let observed = Observed::after(JOBS);
    let reruns = |old: &str, new: &str| {
        let plan = plan(
            &recipes(&JOBS.replace(old, new)),
            Some(FILE),
            &Options::default(),
            &observed,
        )
        .unwrap();
        plan.dag
            .node_weights()
            .filter(|node| node.rebuild)
            .map(|node| node.recipe.name.clone())
            .collect::<Vec<_>>()
    };
    assert!(reruns("team=\"a\"", "team=\"b\"").is_empty());
    assert!(reruns("parallel=2", "parallel=3").is_empty());
    assert_eq!(
        reruns("label team=\"a\"", "on-fork \"reseed\""),
        ["tries", "best"]
    );
    assert_eq!(reruns("grade", "mark"), ["tries", "best"]);
    assert_eq!(reruns("highest", "lowest"), ["best"]);
}

#[test]
fn a_rerun_reaches_descendants_and_is_then_up_to_date() {
    let mut observed = Observed::after(JOBS);
    let rerun = Options {
        rerun: vec!["tries".into()],
        ..Options::default()
    };
    assert_eq!(
        observed.changes(JOBS, &rerun),
        [
            "update tries: asked to run again",
            r#"update best: its parent "tries" changed"#
        ]
    );
    observed.apply(JOBS, FILE, &rerun);
    assert!(observed.changes(JOBS, &Options::default()).is_empty());
}

#[test]
fn a_target_takes_its_ancestors_and_leaves_the_rest_for_later() {
    let mut observed = Observed::after(CHAIN);
    let edited = CHAIN.replace("one", "1");
    let target = Options {
        targets: vec!["snap".into()],
        ..Options::default()
    };
    assert_eq!(observed.changes(&edited, &target).len(), 2);
    observed.apply(&edited, FILE, &target);
    assert_eq!(
        observed.changes(&edited, &Options::default()),
        [r#"update warm: its parent "snap" changed"#]
    );

    let typo = Options {
        targets: vec!["snapp".into()],
        ..Options::default()
    };
    assert!(
        observed
            .refusal(CHAIN, &typo)
            .message
            .contains(r#"did you mean "snap"?"#)
    );
}

#[test]
fn another_files_name_is_refused_unless_adopted_and_may_be_built_on() {
    let mut observed = Observed::default();
    observed.apply(CHAIN, "/b.aenv.kdl", &Options::default());
    let same = r#"template "other" { from debian="bookworm"; }"#;
    let refusal = observed.refusal(same, &Options::default());
    assert!(
        refusal.message.contains("/b.aenv.kdl")
            && refusal.message.contains("--adopt")
            && refusal.place.is_some()
    );
    let adopt = Options {
        adopt: true,
        ..Options::default()
    };
    assert_eq!(
        observed.changes(same, &adopt),
        ["update other: adopted from /b.aenv.kdl"]
    );

    let child = r#"snapshot "mine" from="py" { run "x"; }"#;
    observed.apply(child, FILE, &Options::default());
    observed.apply(
        &CHAIN.replace("one", "1"),
        "/b.aenv.kdl",
        &Options::default(),
    );
    assert_eq!(
        observed.changes(child, &Options::default()),
        [r#"update mine: its parent "py" changed"#]
    );
}

#[test]
fn what_is_no_longer_declared_is_listed_with_the_flag_that_removes_it() {
    let observed = Observed::after("volume \"data\"\ntemplate \"data\" { from image=\"x\"; }");
    let rest = r#"template "new" { from image="x"; }"#;
    assert_eq!(
        observed.changes(rest, &Options::default())[1..],
        [
            "remove data: no longer declared; --prune removes it",
            "remove data: no longer declared; --prune --delete-volumes removes it",
        ]
    );
    let orphan = observed.refusal(r#"pool "p" from="data" warm=1"#, &Options::default());
    assert_eq!(orphan.message, r#"the file no longer declares "data""#);
}

#[test]
fn missing_children_are_a_reason_to_update_a_fork() {
    let text = "template \"py\" { from image=\"x\"; }\nfork \"kids\" from=\"py\" count=3";
    let mut observed = Observed::after(text);
    assert!(observed.changes(text, &Options::default()).is_empty());
    observed
        .children
        .values_mut()
        .for_each(|running| *running = 1);
    assert_eq!(
        observed.changes(text, &Options::default()),
        ["update kids: 2 of its 3 children are gone"]
    );
}

#[test]
fn lazy_templates_are_deferred_and_kept_while_unbuilt() {
    let text = r#"each "n" { values "a" "b"; template "t-{{n}}" lazy=#true { from image="x"; }; }"#;
    let changes = Observed::default().changes(text, &Options::default());
    assert_eq!(
        changes,
        [
            "create t-a: new; built on first use",
            "create t-b: new; built on first use"
        ]
    );
    let observed = Observed::after(text);
    assert!(observed.changes(text, &Options::default()).is_empty());
    assert_eq!(
        observed.edited(text, " lazy=#true", "")[0],
        "update t-a: `lazy` was removed"
    );
}

#[test]
fn a_path_without_uploaded_content_is_refused() {
    let source = aenv_dsl::Source::OciArchive {
        file: "/srv/image.tar".into(),
    };
    let node = crate::client::single("t", source, Default::default())
        .nodes
        .remove(0);
    assert!(
        Recipe::from_node(node, &BTreeMap::new())
            .unwrap_err()
            .message
            .contains("no content for /srv/image.tar")
    );
}

/// If this changes, an upgrade rebuilds everything that everyone has.
#[test]
fn keys_are_the_same_in_every_release() {
    let plan = plan(
        &recipes(JOBS),
        Some(FILE),
        &Options::default(),
        &Observed::default(),
    )
    .unwrap();
    assert_eq!(
        format!("{:.16}", plan.dag.node_weights().last().unwrap().keys.all),
        "da2520688b7ee56b"
    );
}

const SHOP: &str = r#"
template "app" { from image="python"; label team="a"; }
template "tools" { from image="tools"; }
group "shop" {
    service "db" from="postgres:16" { run "one"; start image=#true; }
    service "side" from="tools"
    service "main" from="app" after="db"
    timeout "5m"
}
"#;

#[test]
fn a_change_to_a_group_is_told_by_service() {
    let observed = Observed::after(SHOP);
    assert!(observed.edited(SHOP, "\n", "\n\n").is_empty());
    for (old, new, reason) in [
        ("one", "two", r#"service "db": step 1 changed: run "two""#),
        (
            ":16",
            ":17",
            r#"service "db": it is now from image "postgres:17""#,
        ),
        (
            "#true;",
            "#true; start \"x\";",
            r#"service "db": `start` changed"#,
        ),
        (
            " after=\"db\"",
            "",
            r#"service "main": `after` was removed"#,
        ),
        (
            "image=\"tools\"",
            "image=\"other\"",
            r#"service "side": its parent "tools" changed"#,
        ),
        (
            "\"side\"",
            "\"aide\"",
            r#"service "aide" was added; service "side" was removed"#,
        ),
        ("5m", "6m", "`timeout` changed (nothing is rebuilt)"),
        (
            "team=\"a\"",
            "team=\"b\"",
            r#"service "main": the settings of its parent "app" changed (nothing is rebuilt)"#,
        ),
    ] {
        let changes = observed.edited(SHOP, old, new);
        assert_eq!(changes.last(), Some(&format!("update shop: {reason}")));
    }
}

#[test]
fn a_group_follows_its_pins_and_needs_its_templates() {
    let mut observed = Observed::after(SHOP);
    observed
        .moved
        .insert("postgres:16".into(), "sha256:new".into());
    let options = Options {
        targets: vec!["shop".into()],
        ..Options::default()
    };
    assert_eq!(
        observed.changes(SHOP, &options),
        [r#"update shop: service "db": "postgres:16" has moved to another digest"#]
    );
    assert_eq!(Observed::default().changes(SHOP, &options).len(), 3);
}

#[test]
fn a_group_of_another_file_is_a_parent_but_not_of_a_template() {
    let mut observed = Observed::default();
    observed.apply(SHOP, "/b.aenv.kdl", &Options::default());
    let options = Options::default();
    assert_eq!(
        observed.changes(r#"pool "p" from="shop" warm=1"#, &options),
        ["create p: new"]
    );
    for text in [
        r#"template "t" { from template="shop"; }"#,
        r#"group "g" { service "a" from="shop"; }"#,
    ] {
        assert!(
            observed
                .refusal(text, &options)
                .message
                .contains("is a group")
        );
    }
}

#[test]
fn one_start_has_the_key_that_earlier_releases_gave_it() {
    let recipes = recipes(r#"template "t" { from image="a"; start "serve" user="www"; }"#);
    let inputs = inputs::inputs(&recipes[0], &Context::default());
    let start = inputs
        .iter()
        .find(|input| input.part == inputs::Part::Named("start"));
    assert_eq!(start.unwrap().value, r#"["serve","www",null]"#);
}
