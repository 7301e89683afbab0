//! Which statements go where, and what each takes. A file is checked against this once, however often it is expanded.

use std::collections::{BTreeSet, HashMap};

use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::load::is_one_placeholder;
use crate::names::{code, list, quote, suggest, suggest_or_list};
use crate::syntax::Statement;

struct Shape {
    keyword: &'static str,
    usage: &'static str,
    /// The fewest and the most.
    arguments: (usize, usize),
    properties: Properties,
    /// Properties that must be there.
    required: &'static [&'static str],
    /// Keywords, in groups.
    children: &'static [&'static [&'static str]],
    /// At most one in a block.
    once: bool,
}

enum Properties {
    Named(&'static [&'static str]),
    /// One or more, with keys of the user's choosing.
    Pairs,
}

const fn shape(keyword: &'static str, usage: &'static str, arguments: usize) -> Shape {
    let arguments = (arguments, arguments);
    let properties = Properties::Named(&[]);
    Shape {
        keyword,
        usage,
        arguments,
        properties,
        required: &[],
        children: &[],
        once: false,
    }
}

impl Shape {
    const fn arguments(self, fewest: usize, most: usize) -> Self {
        Self {
            arguments: (fewest, most),
            ..self
        }
    }

    const fn or_more(self) -> Self {
        Self {
            arguments: (self.arguments.0, usize::MAX),
            ..self
        }
    }

    const fn properties(self, keys: &'static [&'static str]) -> Self {
        Self {
            properties: Properties::Named(keys),
            ..self
        }
    }

    const fn pairs(self) -> Self {
        Self {
            properties: Properties::Pairs,
            ..self
        }
    }

    const fn requires(self, required: &'static [&'static str]) -> Self {
        Self { required, ..self }
    }

    const fn children(self, children: &'static [&'static [&'static str]]) -> Self {
        Self { children, ..self }
    }

    const fn once(self) -> Self {
        Self { once: true, ..self }
    }

    fn child_keywords(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.children.iter().flat_map(|group| group.iter().copied())
    }

    fn allows(&self, keyword: &str) -> bool {
        self.child_keywords().any(|child| child == keyword)
    }
}

const NODES: &[&str] = &[
    "template", "group", "snapshot", "pool", "fork", "volume", "each", "include",
];
pub(crate) const STEPS: &[&str] = &["run", "copy", "write", "env", "workdir", "user"];
pub(crate) const PROCESSES: &[&str] = &["start", "ready"];
const MACHINE: &[&str] = &["cpus", "memory", "disk", "isolation", "nesting"];
const SETTINGS: &[&str] = &[
    "network", "timeout", "mount", "label", "on-fork", "upstream",
];
/// With the nodes, these take `where=`.
const CONDITIONAL: &[&str] = &["from", "run", "copy", "write", "workdir", "user", "network"];
const DATASETS: &[&str] = &["jsonl", "json", "csv", "parquet", "dirs", "list"];
const RULES: &[&str] = &["allow", "deny", "host-port"];

const FILE: Shape = shape("", "", 0).children(&[NODES, &["project", "var"]]);

const SHAPES: &[Shape] = &[
    shape(
        "project",
        r#"project "name" { limit sandboxes=100 builds=4 }"#,
        1,
    )
    .children(&[&["limit"]]),
    shape("limit", "limit sandboxes=100 builds=4", 0).properties(&["sandboxes", "builds"]),
    shape("var", r#"var "name" default="text""#, 1).properties(&["default"]),
    shape("include", r#"include "other.aenv.kdl""#, 1),
    shape("each", r#"each "row" jsonl="tasks.jsonl" { … }"#, 1)
        .properties(&[
            "jsonl", "json", "csv", "parquet", "dirs", "list", "where", "sample", "seed", "limit",
        ])
        .children(&[NODES, &["values"]]),
    shape("values", r#"values "a" "b""#, 1).or_more(),
    shape("volume", r#"volume "name""#, 1).properties(&["output"]),
    shape(
        "template",
        r#"template "name" { from image="python:3.12-slim" }"#,
        1,
    )
    .properties(&["lazy"])
    .children(&[
        &["from"],
        STEPS,
        PROCESSES,
        &["secret", "build-network"],
        MACHINE,
        SETTINGS,
    ]),
    shape(
        "group",
        r#"group "name" { service "db" from="postgres:16" { … } }"#,
        1,
    )
    .properties(&["compose", "main", "lazy"])
    .children(&[&["service", "arg", "build-network"], SETTINGS]),
    shape("service", r#"service "name" from="template" { … }"#, 1)
        .properties(&["from", "after"])
        .children(&[
            &["from"],
            STEPS,
            PROCESSES,
            &["secret", "after", "alias"],
            MACHINE,
        ]),
    shape("after", r#"after "db" "cache""#, 1).or_more(),
    shape("alias", r#"alias "db.internal""#, 1).or_more(),
    shape("snapshot", r#"snapshot "name" from="template" { … }"#, 1)
        .properties(&["from", "pick", "lazy"])
        .requires(&["from"])
        .children(&[STEPS, PROCESSES, &["build-network"], SETTINGS]),
    shape("pool", r#"pool "name" from="snapshot" warm=16 max=256"#, 1)
        .properties(&["from", "warm", "max"])
        .requires(&["from", "warm"])
        .children(&[SETTINGS]),
    shape("fork", r#"fork "name" from="snapshot" count=8 { … }"#, 1)
        .properties(&[
            "from", "count", "seed", "pick", "keep", "parallel", "retries",
        ])
        .requires(&["from", "count"])
        .children(&[STEPS, PROCESSES, &["score", "grade", "collect"], SETTINGS]),
    shape("from", r#"from image="python:3.12-slim""#, 0)
        .properties(&[
            "image",
            "dockerfile",
            "debian",
            "template",
            "context",
            "target",
        ])
        .children(&[&["packages", "arg", "secret"]])
        .once(),
    shape("packages", r#"packages "git" "python3""#, 1).or_more(),
    shape("arg", r#"arg NAME="value""#, 0).pairs(),
    shape("run", r#"run "command""#, 1)
        .arguments(0, 1)
        .properties(&["user", "timeout", "script"])
        .children(&[&["secret"]]),
    shape("secret", r#"secret "NAME""#, 1).or_more(),
    shape("copy", r#"copy "./source" "/destination""#, 2).children(&[&["exclude"]]),
    shape("exclude", r#"exclude ".git""#, 1).or_more(),
    shape("write", r#"write "/path" "text""#, 2),
    shape("env", r#"env NAME="value""#, 0).pairs(),
    shape("workdir", r#"workdir "/path""#, 1),
    shape("user", r#"user "name""#, 1),
    shape("start", r#"start "command""#, 1)
        .arguments(0, 1)
        .properties(&["user", "image", "script"]),
    shape("ready", "ready port=8080", 0).properties(&["port", "http", "run", "timeout"]),
    shape("cpus", "cpus 2", 1).once(),
    shape("memory", r#"memory "512MiB""#, 1).once(),
    shape("disk", r#"disk "20GiB""#, 1).once(),
    shape("isolation", r#"isolation "vm""#, 1).once(),
    shape("nesting", "nesting #true", 1).once(),
    shape(
        "network",
        r#"network { allow "*.example.com"; deny "0.0.0.0/0" }"#,
        0,
    )
    .children(&[RULES])
    .once(),
    shape("build-network", r#"build-network { deny "0.0.0.0/0" }"#, 0)
        .children(&[RULES])
        .once(),
    shape("allow", r#"allow "*.example.com""#, 1).or_more(),
    shape("deny", r#"deny "0.0.0.0/0""#, 1).or_more(),
    shape("host-port", "host-port 8001", 1).or_more(),
    shape("timeout", r#"timeout "30m" max="2h" idle="10m""#, 0)
        .arguments(0, 1)
        .properties(&["max", "idle"])
        .once(),
    shape("mount", r#"mount "volume" "/path""#, 2),
    shape("label", r#"label key="value""#, 0).pairs(),
    shape("on-fork", r#"on-fork "command""#, 1)
        .arguments(0, 1)
        .properties(&["user", "timeout", "script"]),
    shape(
        "upstream",
        r#"upstream "model" url="https://llm.example.com" { header … }"#,
        1,
    )
    .properties(&["url", "env"])
    .requires(&["url"])
    .children(&[&["header"]]),
    shape(
        "header",
        r#"header Authorization="Bearer" secret="MODEL_KEY""#,
        0,
    )
    .pairs(),
    shape(
        "grade",
        r#"grade from="template" { take "/tmp/patch"; score "command" }"#,
        0,
    )
    .properties(&["from"])
    .children(&[STEPS, &["take", "score", "collect"]])
    .once(),
    shape("take", r#"take "/tmp/patch""#, 1).or_more(),
    shape("collect", r#"collect "/path""#, 1).or_more(),
    shape("score", r#"score "command""#, 1)
        .arguments(0, 1)
        .properties(&["user", "timeout", "script"])
        .children(&[STEPS])
        .once(),
];

/// Words that other tools use for the same thing.
const SYNONYMS: &[(&str, &str)] = &[
    ("add", "copy"),
    ("cmd", "start"),
    ("depends_on", "after"),
    ("entrypoint", "start"),
    ("environment", "env"),
    ("exec", "run"),
    ("for", "each"),
    ("foreach", "each"),
    ("healthcheck", "ready"),
    ("image", "from"),
    ("import", "include"),
    ("mem", "memory"),
    ("privileged", "nesting"),
    ("ram", "memory"),
    ("variable", "var"),
];

/// Every statement of the language, and every property as `key=`.
pub fn keywords() -> BTreeSet<String> {
    let mut words = BTreeSet::new();
    for shape in SHAPES {
        words.insert(shape.keyword.to_owned());
        if let Properties::Named(keys) = shape.properties {
            words.extend(keys.iter().map(|key| format!("{key}=")));
        }
    }
    words
}

pub(crate) fn takes_where(keyword: &str) -> bool {
    NODES.contains(&keyword) || CONDITIONAL.contains(&keyword)
}

/// Reports what is out of shape, and removes the statements that do not belong where they are.
pub(crate) fn check(statements: &mut Vec<Statement>) -> Vec<Diagnostic> {
    let mut errors = Vec::new();
    check_block(&FILE, statements, &mut errors);
    errors
}

fn check_block(parent: &Shape, statements: &mut Vec<Statement>, errors: &mut Vec<Diagnostic>) {
    let mut seen = HashMap::new();
    statements.retain_mut(|statement| {
        if errors.len() >= limits::DIAGNOSTICS {
            return false;
        }
        let keyword = statement.keyword();
        let Some(shape) = SHAPES
            .iter()
            .find(|shape| shape.keyword == keyword && parent.allows(keyword))
        else {
            errors.push(misplaced(parent, statement));
            return false;
        };
        let first = *seen.entry(shape.keyword).or_insert(statement.head);
        if shape.once && first != statement.head {
            let message = format!("a `{}` has only one `{keyword}`", parent.keyword);
            errors.push(
                Diagnostic::error(message)
                    .label(statement.head, "again here")
                    .label(first, "first here"),
            );
            return false;
        }
        if shape.keyword == "from" && statement.property("where").is_some() {
            // Another may follow, for when it does not hold.
            seen.remove("from");
        }
        if shape.keyword == "run" && !parent.allows("secret") {
            errors.extend(
                statement
                    .children_named("secret")
                    .take(1)
                    .map(|secret| misplaced(parent, secret)),
            );
        }
        if shape.keyword == "start" && !parent.allows("from") {
            errors.extend(statement.property("image").map(|flag| {
                let message = format!(
                    "a {} has no image whose command it could start",
                    parent.keyword
                );
                Diagnostic::error(message)
                    .at(flag.span)
                    .help("put `start image=#true` in the template")
            }));
        }
        check_entries(shape, statement, errors);
        let had_errors = errors.len();
        check_block(shape, &mut statement.children, errors);
        if errors.len() == had_errors {
            errors.extend(check_source(statement));
        }
        true
    });
}

/// A template, a service and a group each say in one way what they are made of.
fn check_source(statement: &Statement) -> Option<Diagnostic> {
    let has = |property, child| {
        (
            statement.property(property).is_some(),
            statement.children_named(child).next().is_some(),
        )
    };
    let (message, help) = match statement.keyword() {
        "template" if has("from", "from") == (false, false) => (
            "this template has no `from`",
            "start its block with `from image=`, `from dockerfile=`, `from debian=` or `from template=`",
        ),
        "service" => match has("from", "from") {
            (false, false) => (
                "this service has no `from`",
                "add `from=`, with a template's name or an image reference",
            ),
            (true, true) => (
                "this service has two `from`s",
                "remove `from=`, or the `from` in its block",
            ),
            _ => return None,
        },
        "group" => match has("compose", "service") {
            (false, false) => (
                "this group has no service",
                "add a `service` to its block, or name a Compose file with `compose=`",
            ),
            (true, true) => (
                "a group with `compose=` takes no `service`",
                "add the service to the Compose file",
            ),
            _ => return None,
        },
        _ => return None,
    };
    Some(Diagnostic::error(message).at(statement.head).help(help))
}

fn misplaced(parent: &Shape, statement: &Statement) -> Diagnostic {
    let keyword = statement.keyword();
    let here = match parent.keyword {
        "" => "at the top of a file".to_owned(),
        block => format!("in `{block}`"),
    };
    let homes: Vec<&str> = SHAPES
        .iter()
        .filter(|shape| shape.allows(keyword))
        .map(|shape| shape.keyword)
        .collect();
    if homes.is_empty() && !FILE.allows(keyword) {
        let synonym = SYNONYMS
            .iter()
            .find(|(word, ours)| word.eq_ignore_ascii_case(keyword) && parent.allows(ours));
        let help = match synonym {
            Some((_, ours)) => format!("did you mean `{ours}`?"),
            None if parent.children.is_empty() => format!("`{}` has no block", parent.keyword),
            None => suggest_or_list(
                keyword,
                parent.child_keywords(),
                &format!("the statements {here} are"),
            ),
        };
        return Diagnostic::error(format!("unknown statement {}", code(keyword)))
            .at(statement.name.span)
            .help(help);
    }
    let help = match keyword {
        _ if FILE.allows(keyword) => "it goes at the top of the file".to_owned(),
        "secret" if parent.keyword != "group" => {
            "a secret is only for a template's `run`: here, captured memory would keep it. An `upstream` keeps a key on the host"
                .to_owned()
        }
        "from" if parent.required.contains(&"from") => {
            format!("write it on the first line: {}", parent.usage)
        }
        _ if parent.keyword == "group" && homes.contains(&"service") => {
            "it goes in the block of a `service`".to_owned()
        }
        _ if parent.keyword == "service" && homes.contains(&"group") => {
            "it goes in the block of the `group`".to_owned()
        }
        _ if MACHINE.contains(&keyword) => "the machine is the template's: set it there".to_owned(),
        _ => format!(
            "it goes in the block of {}",
            list(homes).replace(" and ", " or ")
        ),
    };
    Diagnostic::error(format!("`{keyword}` is not allowed {here}"))
        .at(statement.name.span)
        .help(help)
}

/// Where entries are wrong, they are removed too, so that nothing more is said about them.
fn check_entries(shape: &Shape, statement: &mut Statement, errors: &mut Vec<Diagnostic>) {
    let keyword = shape.keyword;
    let had_errors = errors.len();
    let usage = || format!("write it like this: {}", shape.usage);
    let mut missing: Vec<&str> = shape
        .required
        .iter()
        .copied()
        .filter(|key| statement.property(key).is_none())
        .collect();
    let mut seen = HashMap::new();
    for property in &statement.properties {
        let key = property.key.text.as_str();
        let span = property.key.span;
        if errors.len() >= limits::DIAGNOSTICS {
            break;
        }
        let earlier = seen.insert(key, span);
        if let Some(first) = earlier {
            let message = format!("{} is given twice", code(key));
            errors.push(
                Diagnostic::error(message)
                    .label(span, "again here")
                    .label(first, "first here"),
            );
        } else if let Properties::Named(keys) = shape.properties
            && !keys.contains(&key)
            && !(key == "where" && takes_where(keyword))
        {
            let meant = suggest(key, keys.iter().copied());
            missing.retain(|key| Some(*key) != meant);
            let help = match meant {
                Some(meant) => format!("did you mean `{meant}`?"),
                None if shape.allows(key) => {
                    format!("`{key}` is a statement: it goes in the block")
                }
                None if keys.is_empty() => usage(),
                None => format!("its properties are {}", list(keys.iter().copied())),
            };
            errors.push(
                Diagnostic::error(format!("`{keyword}` has no property {}", code(key)))
                    .at(span)
                    .help(help),
            );
        }
    }
    let (fewest, most) = shape.arguments;
    let given = statement.arguments.len();
    let are_maps = ["env", "label", "arg"].contains(&keyword)
        && (statement.arguments.iter()).all(|value| is_one_placeholder(&value.text));
    if given > most && !are_maps {
        let words: Vec<&str> = statement
            .arguments
            .iter()
            .map(|value| value.text.as_str())
            .collect();
        let help = match keyword {
            "memory" | "disk" | "timeout" => {
                format!("write it in quotes: {keyword} {}", quote(&words.concat()))
            }
            "run" | "start" | "score" | "on-fork" => {
                format!("write it in quotes: {keyword} {}", quote(&words.join(" ")))
            }
            _ => usage(),
        };
        let message = match most {
            0 => format!("`{keyword}` takes no value without a `key=`"),
            _ => format!("`{keyword}` takes {}, not {given}", values(most)),
        };
        let extra = statement.arguments[most]
            .span
            .to(statement.arguments[given - 1].span);
        errors.push(Diagnostic::error(message).at(extra).help(help));
        if !FILE.allows(keyword) {
            statement.arguments.clear();
        }
    } else if given < fewest && errors.len() == had_errors {
        let message = format!("`{keyword}` needs {}", values(fewest));
        errors.push(Diagnostic::error(message).at(statement.head).help(usage()));
    }
    for key in missing {
        errors.push(
            Diagnostic::error(format!("`{keyword}` needs `{key}=`"))
                .at(statement.head)
                .help(usage()),
        );
    }
    if errors.len() > had_errors {
        return;
    }
    let is_empty = statement.arguments.is_empty()
        && statement.properties.is_empty()
        && statement.children.is_empty();
    let has = |key: &&str| statement.property(key).is_some();
    let one_of = |keys: &[&str], others: usize| {
        let choices = keys
            .iter()
            .map(|key| format!("`{key}=`"))
            .collect::<Vec<_>>()
            .join(", ");
        (keys.iter().copied().filter(has).count() + others != 1)
            .then(|| format!("`{keyword}` needs exactly one of {choices}"))
    };
    let problem = match keyword {
        "from" => one_of(&["image", "dockerfile", "debian", "template"], 0),
        "ready" if has(&"http") => one_of(&["http", "run"], 0),
        "ready" => one_of(&["port", "http", "run"], 0),
        "each" => one_of(DATASETS, statement.children_named("values").take(1).count())
            .map(|message| message + " or a child `values`"),
        "start" if ["image", "script"].into_iter().filter(has).count() + given != 1 => {
            Some("`start` needs either a command or `image=#true`, or else `script=`".to_owned())
        }
        "run" | "score" | "on-fork" if has(&"script") == (given == 1) => {
            Some(format!("`{keyword}` needs either a command or `script=`"))
        }
        "network" | "build-network" => None,
        _ => is_empty.then(|| format!("this `{keyword}` sets nothing")),
    };
    errors
        .extend(problem.map(|message| Diagnostic::error(message).at(statement.head).help(usage())));
}

fn values(count: usize) -> String {
    if count == 1 {
        "one value".to_owned()
    } else {
        format!("{count} values")
    }
}
