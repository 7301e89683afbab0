//! From the SDK's instructions to a recipe. A place's line is the number of the instruction.

use std::collections::{HashMap, HashSet};

use aenv_dsl::{Kind, Machine, Phrase, Probe, Program, Ready, Start};
use aenv_model::Place;
use aenv_node_api::Credentials;
use serde::{Deserialize, Serialize};

use crate::builtin::BASE;
use crate::recipe::{Image, Op, Origin, Recipe, Step};
use crate::{Digest, Error, Result};

const DEFAULT_USER: &str = "user";
const READY_TIMEOUT_SECS: u64 = 600;
const MOST_STEPS: usize = 1000;
const SOURCE: u32 = 0;
const FINISH: u32 = u32::MAX;

/// The body of `POST /v2/templates/{id}/builds/{build}`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildRequest {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<Registry>,
    pub force: bool,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    pub steps: Vec<Instruction>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instruction {
    #[serde(rename = "type")]
    pub kind: String,
    pub args: Vec<String>,
    pub force: Option<bool>,
    pub files_hash: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(
    tag = "type",
    rename_all = "lowercase",
    rename_all_fields = "camelCase"
)]
pub enum Registry {
    Registry { username: String, password: String },
    Gcp { service_account_json: String },
    Aws,
}

fn place(line: u32) -> Place {
    Place {
        line,
        ..Place::default()
    }
}

/// What the SDK calls the part of a build that a place is in.
pub(super) fn stage(place: Option<Place>) -> String {
    match place.map_or(FINISH, |place| place.line) {
        SOURCE => "base".to_owned(),
        FINISH => "finalize".to_owned(),
        number => number.to_string(),
    }
}

impl BuildRequest {
    pub(super) fn credentials(&self) -> Result<Option<Credentials>> {
        let (username, password) = match &self.from_image_registry {
            None => return Ok(None),
            Some(Registry::Registry { username, password }) => (username.as_str(), password),
            Some(Registry::Gcp {
                service_account_json,
            }) => ("_json_key", service_account_json),
            Some(Registry::Aws) => {
                return Err(Error::invalid(
                    "AWS access keys are not supported: give from_image the user AWS and the password that \
                     `aws ecr get-login-password` prints",
                ));
            }
        };
        Ok(Some(Credentials {
            username: username.to_owned(),
            password: password.clone(),
        }))
    }

    pub(super) fn into_recipe(
        self,
        name: &str,
        machine: aenv_model::Machine,
        uploads: &HashMap<String, Digest>,
    ) -> Result<Recipe> {
        if self.steps.len() > MOST_STEPS {
            return Err(Error::invalid(format!(
                "a template may have at most {MOST_STEPS} steps"
            )));
        }
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let mut recipe = Recipe::new(name.to_owned(), Kind::Template, place(SOURCE));
        recipe.machine = Machine {
            cpus: Some(machine.cpus),
            memory_mib: Some(machine.memory_mib),
            disk_mib: Some(machine.disk_mib),
            ..Machine::default()
        };
        let mut accounts = HashSet::from(["root".to_owned()]);
        recipe.origin = match (
            given(self.from_image).filter(|image| !is_e2b_base(image)),
            given(self.from_template),
        ) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("give fromImage or fromTemplate, not both"));
            }
            (None, Some(template)) if template != BASE => Origin::Parent(template),
            (None, _) => {
                accounts.insert(DEFAULT_USER.to_owned());
                Origin::Parent(BASE.to_owned())
            }
            (Some(reference), None) => {
                // As on E2B, steps start as `user`, at home, whatever the image says.
                accounts.insert(DEFAULT_USER.to_owned());
                let ops = [
                    Op::Account(DEFAULT_USER.into()),
                    Op::User(DEFAULT_USER.into()),
                    Op::Home,
                ];
                recipe
                    .steps
                    .extend(ops.map(|op| Step::new(op, place(SOURCE))));
                Origin::Image(Image::Registry { reference })
            }
        };

        for (instruction, number) in self.steps.into_iter().zip(1..) {
            let step = instruction.into_step(place(number), uploads);
            let step = step.map_err(|error| {
                error
                    .during(format_args!("step {number}"))
                    .at(place(number))
            })?;
            if let Op::User(Phrase::Plain(user)) = &step.op
                && user.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && !user.contains([':', '$'])
                && !accounts.contains(user)
            {
                accounts.insert(user.clone());
                recipe.steps.push(Step {
                    op: Op::Account(user.clone()),
                    ..step.clone()
                });
            }
            recipe.steps.push(step);
        }
        let place = place(FINISH);
        recipe
            .starts
            .extend(given(self.start_cmd).map(|command| Start {
                program: Program::Shell(command),
                user: None,
                restart: Default::default(),
                place,
            }));
        let ready = |command| Ready {
            probe: probe(command),
            timeout_secs: Some(READY_TIMEOUT_SECS),
            place,
        };
        recipe.ready.extend(given(self.ready_cmd).map(ready));
        Ok(recipe)
    }
}

fn is_e2b_base(image: &str) -> bool {
    let image = image.strip_prefix("docker.io/").unwrap_or(image);
    image.strip_suffix(":latest").unwrap_or(image) == "e2bdev/base"
}

/// The SDKs wait for a port with `ss`, which E2B installs in every image and we do not.
fn probe(command: String) -> Probe {
    let port = command
        .strip_prefix("[ -n \"$(ss -Htuln sport = :")
        .and_then(|rest| rest.strip_suffix(")\" ]"));
    let port = port.or_else(|| command.strip_prefix("ss -tuln | grep :"));
    port.and_then(|port| port.parse().ok())
        .map_or(Probe::Run(command), Probe::Port)
}

impl Instruction {
    fn into_step(self, place: Place, uploads: &HashMap<String, Digest>) -> Result<Step> {
        let given = |text: Option<&String>| text.filter(|text| !text.is_empty()).cloned();
        let mut source_name = String::new();
        let op = match (self.kind.to_ascii_uppercase().as_str(), &self.args[..]) {
            ("RUN", [command, rest @ ..]) => Op::Run {
                command: command.clone(),
                user: given(rest.first()),
                timeout_secs: None,
                secrets: Vec::new(),
            },
            ("COPY", [source, destination, rest @ ..]) => {
                let blob = self.files_hash.as_ref().and_then(|hash| uploads.get(hash));
                let blob = *blob.ok_or_else(|| {
                    Error::invalid(format!("the files of {source:?} were not uploaded"))
                })?;
                let mode = given(rest.get(1)).map(|mode| {
                    let bits = u32::from_str_radix(&mode, 8)
                        .ok()
                        .filter(|bits| *bits <= 0o7777);
                    bits.ok_or_else(|| {
                        Error::invalid(format!("{mode:?} is not an octal mode, such as 0755"))
                    })
                });
                source_name.clone_from(source);
                let pattern = source.clone();
                let destination = Phrase::parse(destination);
                let owner = given(rest.first());
                let owner = owner.as_deref().map(Phrase::parse);
                Op::Copy {
                    blob,
                    pattern,
                    destination,
                    owner,
                    mode: mode.transpose()?,
                }
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let values = pairs
                    .chunks(2)
                    .map(|pair| (pair[0].clone(), Phrase::parse(&pair[1])));
                if let Some((name, _)) = values
                    .clone()
                    .find(|(name, _)| name.is_empty() || name.contains(['=', '\0']))
                {
                    return Err(Error::invalid(format!("{name:?} cannot name a variable")));
                }
                Op::Env(values.collect())
            }
            ("WORKDIR", [path]) if !path.is_empty() => Op::Workdir(Phrase::parse(path)),
            ("USER", [user, ..]) if !user.is_empty() => Op::User(Phrase::parse(user)),
            (kind @ ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER"), args) => {
                return Err(Error::invalid(format!(
                    "{kind} cannot take these {} arguments",
                    args.len()
                )));
            }
            (kind, _) => {
                return Err(Error::invalid(format!(
                    "{kind:?} is not RUN, COPY, ENV, WORKDIR or USER"
                )));
            }
        };
        Ok(Step {
            op,
            place,
            source_name,
            force: self.force.unwrap_or(false),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn recipe(body: serde_json::Value) -> Result<Recipe> {
        serde_json::from_value::<BuildRequest>(body)
            .unwrap()
            .into_recipe("t", Default::default(), &HashMap::new())
    }

    fn steps(recipe: &Recipe) -> Vec<String> {
        recipe.steps.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn the_default_image_is_our_base_and_any_other_gets_the_account() {
        let user = |name| json!({"type": "USER", "args": [name]});
        let base = recipe(
            json!({"fromImage": "e2bdev/base", "steps": [user("user"), user("1000"), user("me")]}),
        )
        .unwrap();
        assert_eq!(base.parent(), Some(BASE));
        assert_eq!(
            steps(&base),
            [
                "user \"user\"",
                "user \"1000\"",
                "add the account \"me\"",
                "user \"me\""
            ]
        );

        let other = recipe(
            json!({"fromImage": "alpine", "readyCmd": "[ -n \"$(ss -Htuln sport = :80)\" ]"}),
        )
        .unwrap();
        assert_eq!(other.steps[0].op, Op::Account("user".into()));
        assert_eq!(other.ready[0].probe, Probe::Port(80));
    }

    #[test]
    fn a_bad_instruction_is_refused_with_its_number() {
        for (instruction, complaint) in [
            (json!({"type": "VOLUME", "args": []}), "is not RUN"),
            (json!({"type": "ENV", "args": ["A"]}), "1 arguments"),
            (
                json!({"type": "COPY", "args": ["a", "/b"], "filesHash": "0"}),
                "not uploaded",
            ),
        ] {
            let error = recipe(json!({"steps": [{"type": "RUN", "args": ["true"]}, instruction]}))
                .unwrap_err();
            assert!(error.message.contains(complaint), "{error}");
            assert_eq!(stage(error.place), "2");
        }
    }
}
