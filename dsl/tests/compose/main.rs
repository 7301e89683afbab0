//! Compose files, through `group compose=`. Where a test says what Compose does, `docker compose config` showed it.

mod files;
mod mounts;
mod refusals;
mod services;
#[allow(dead_code)]
#[path = "../language/support.rs"]
mod support;
mod variables;

use std::collections::BTreeMap;

use aenv_dsl::{Action, ImageCommand, Phrase, Program, Service};
use support::{Folder, assert_says};

const GROUP: &str = r#"group "task" compose="compose.yaml""#;

fn compose(text: impl AsRef<[u8]>) -> Folder {
    Folder::new().with("compose.yaml", text)
}

/// A file with one service, which has these keys besides its image.
fn with_keys(keys: &str) -> Folder {
    compose(format!(
        "services:\n  a:\n    image: app\n    {}\n",
        keys.replace('\n', "\n    ")
    ))
}

#[track_caller]
fn services(folder: &Folder) -> Vec<Service> {
    folder.spec(GROUP).nodes[0].services().to_vec()
}

fn names(services: &[Service]) -> Vec<&str> {
    services
        .iter()
        .map(|service| service.member.name.as_str())
        .collect()
}

fn command(service: &Service) -> &ImageCommand {
    let Program::Image(command) = &service.build.starts[0].program else {
        panic!("a shell runs it");
    };
    command
}

fn environment(service: &Service) -> BTreeMap<&str, &str> {
    let mut all = BTreeMap::new();
    for step in &service.build.steps {
        let Action::Env(variables) = &step.action else {
            continue;
        };
        for (name, value) in variables {
            let Phrase::Plain(value) = value else {
                panic!("{name} would be expanded again");
            };
            all.insert(name.as_str(), value.as_str());
        }
    }
    all
}
