//! The one walk over a node's inputs. Its keys and the explanation of a change both come from it, so they agree.

use aenv_dsl::{Command, Kind, Program, Start};
use aenv_model::{NetworkPolicy, NetworkRules};
use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::digest::{Hasher, json};
use crate::recipe::{Origin, Recipe};

/// Each key covers the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keys {
    /// What it takes work to change: a snapshot, or a fork's children.
    pub build: Digest,
    /// What a process in one of its sandboxes could notice.
    pub behavior: Digest,
    pub all: Digest,
}

/// The inputs of a node that its text does not give.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Context {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Keys>,
    /// Of what a fork is graded in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grader: Option<Keys>,
    /// The image's pin, once a refresh has moved it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<String>,
    /// [`aenv_node_api::NodeInfo::runtime`], for a template.
    pub runtime: String,
    pub run: u32,
    /// What its source denies, if its steps follow that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_network: Option<NetworkPolicy>,
    /// Those of a group's services, in their order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Context>,
    /// The volumes for whose sake `run` has just been raised.
    #[serde(skip)]
    pub changed_volumes: Vec<String>,
}

/// The first of the [`Keys`] that an input is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Build,
    Behavior,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Source,
    Pin,
    Parent(Tier),
    Runtime,
    SourceNetwork,
    Run,
    Step(usize),
    Services,
    /// Known by its spelling in the language.
    Named(&'static str),
}

#[derive(Debug, PartialEq)]
pub(super) struct Input {
    pub part: Part,
    tier: Tier,
    pub value: String,
}

#[derive(Default)]
struct Walk(Vec<Input>);

impl Walk {
    fn add(&mut self, tier: Tier, part: Part, value: &impl Serialize) {
        self.0.push(Input {
            part,
            tier,
            value: json(value),
        });
    }

    /// What is absent is no input, so that a new kind of line changes no existing key.
    fn line<T: Serialize + Default + PartialEq>(
        &mut self,
        tier: Tier,
        name: &'static str,
        value: &T,
    ) {
        if *value != T::default() {
            self.add(tier, Part::Named(name), value);
        }
    }
}

/// In the order in which they are worth blaming.
pub(super) fn inputs(recipe: &Recipe, context: &Context) -> Vec<Input> {
    use Tier::{All, Behavior, Build};
    // A fork's product is what its children do.
    let behavior = if recipe.kind == Kind::Fork {
        Build
    } else {
        Behavior
    };
    let command = |command: &Command| {
        (
            command.command.clone(),
            command.user.clone(),
            command.timeout_secs,
        )
    };
    let mut walk = Walk::default();

    walk.add(Build, Part::Named("kind"), &recipe.kind);
    if context.run > 0 {
        walk.add(Build, Part::Run, &context.run);
    }
    if !matches!(recipe.origin, Origin::Nothing) {
        walk.add(Build, Part::Source, &recipe.origin);
    }
    if let Some(digest) = &context.moved_to {
        walk.add(Build, Part::Pin, digest);
    }
    if let Some(parent) = &context.parent {
        for (tier, of_parent, key) in [
            (Build, Build, parent.build),
            (behavior, Behavior, parent.behavior),
            (All, All, parent.all),
        ] {
            walk.add(tier, Part::Parent(of_parent), &key);
        }
    }
    for (index, step) in recipe.steps.iter().enumerate() {
        walk.add(Build, Part::Step(index), &step.op);
    }
    for (service, context) in recipe.services.iter().zip(&context.services) {
        let keys = Keys::of(service, context);
        for (tier, key) in [
            (Build, keys.build),
            (Behavior, keys.behavior),
            (All, keys.all),
        ] {
            walk.add(tier, Part::Services, &(&service.name, key));
        }
    }
    let starts: Vec<_> = recipe.starts.iter().map(start).collect();
    match &starts[..] {
        [only] => walk.add(Build, Part::Named("start"), only),
        _ => walk.line(Build, "start", &starts),
    }
    walk.line(
        Build,
        "ready",
        &recipe
            .ready
            .iter()
            .map(|ready| ready.probe.clone())
            .collect::<Vec<_>>(),
    );
    let after = recipe
        .after
        .iter()
        .map(|after| (&after.service, after.condition));
    walk.line(Build, "after", &after.collect::<Vec<_>>());
    walk.line(Build, "alias", &recipe.member.aliases);
    if recipe.is_service() {
        walk.add(
            Build,
            Part::Named("networks"),
            &(&recipe.member.networks, recipe.member.is_internal),
        );
    }
    walk.line(Build, "volumes", &recipe.member.shares);
    walk.line(Build, "ro", &recipe.member.read_only);
    let build_network = recipe.build_network.clone().filter(|_| {
        recipe.runs_commands()
            || matches!(
                recipe.image(),
                Some(crate::recipe::Image::Dockerfile { .. })
            )
    });
    walk.line::<NetworkRules>(Build, "build-network", &build_network.unwrap_or_default());
    if let Some(network) = &context.source_network {
        walk.add(Build, Part::SourceNetwork, network);
    }
    walk.line(Build, "cpus", &recipe.machine.cpus);
    walk.line(Build, "memory", &recipe.machine.memory_mib);
    walk.line(Build, "disk", &recipe.machine.disk_mib);
    walk.line(Build, "nesting", &recipe.machine.nesting);
    if !context.runtime.is_empty() {
        walk.add(Build, Part::Runtime, &context.runtime);
    }

    let settings = &recipe.settings;
    let mounts: Vec<_> = settings
        .mounts
        .iter()
        .map(|mount| (&mount.volume.name, &mount.path))
        .collect();
    walk.line(Build, "mount", &mounts);
    let upstreams = if recipe.runs_commands() {
        Build
    } else {
        behavior
    };
    walk.line(upstreams, "upstream", &settings.upstreams);
    walk.line(behavior, "network", &settings.network);
    walk.line(
        behavior,
        "on-fork",
        &settings.on_fork.iter().map(command).collect::<Vec<_>>(),
    );
    walk.line(All, "isolation", &recipe.machine.isolation);
    walk.line(All, "timeout", &settings.timeout);
    walk.line(All, "label", &settings.labels);
    walk.line(All, "build-network", &recipe.build_network);
    walk.line(All, "lazy", &(recipe.lazy && !recipe.is_service()));

    if let Some(pool) = &recipe.pool {
        walk.line(All, "warm", &pool.warm);
        walk.line(All, "max", &pool.max);
    }
    if let Some(fork) = &recipe.fork {
        // Children that stay running are only topped up or trimmed.
        walk.line(if fork.is_job { Build } else { All }, "count", &fork.count);
        walk.line(Build, "seed", &fork.seed);
        walk.line(Build, "score", &fork.score.as_ref().map(command));
        walk.line(
            Build,
            "score",
            &fork.grading.iter().map(|step| &step.op).collect::<Vec<_>>(),
        );
        walk.line(
            Build,
            "collect",
            &fork
                .collect
                .iter()
                .map(|collect| &collect.path)
                .collect::<Vec<_>>(),
        );
        if let Some(grade) = &fork.grade {
            let collected: Vec<_> = grade.collect.iter().map(|it| &it.path).collect();
            let grader = context.grader.map(|keys| keys.behavior);
            walk.add(Build, Part::Named("grade"), &(grader, collected));
        }
        walk.line(All, "parallel", &fork.parallel);
        walk.line(All, "retries", &fork.retries);
    }
    walk.0
}

/// A command has the form of an `on-fork`, which is what stored keys were made from.
fn start(start: &Start) -> serde_json::Value {
    match &start.program {
        Program::Shell(command) => serde_json::json!([command, start.user, null]),
        Program::Image(image) => {
            serde_json::json!([
                image.entrypoint,
                image.cmd,
                start.user,
                start.restart,
                "image"
            ])
        }
    }
}

impl Part {
    fn tag(self) -> &'static str {
        match self {
            Self::Source => "from",
            Self::Pin => "pin",
            Self::Parent(_) => "parent",
            Self::Runtime => "runtime",
            Self::SourceNetwork => "source-network",
            Self::Run => "rerun",
            Self::Step(_) => "step",
            Self::Services => "service",
            Self::Named(name) => name,
        }
    }
}

impl Keys {
    pub fn of(recipe: &Recipe, context: &Context) -> Self {
        let inputs = inputs(recipe, context);
        let key = |tier, earlier: &[u8]| {
            let mut hasher = Hasher::default();
            hasher.update(earlier);
            // JSON holds no raw newline, so the lines cannot run together.
            for input in inputs.iter().filter(|input| input.tier == tier) {
                hasher.update(
                    [input.part.tag(), " ", &input.value, "\n"]
                        .concat()
                        .as_bytes(),
                );
            }
            hasher.finish()
        };
        let build = key(Tier::Build, b"aenv node 1\n");
        let behavior = key(Tier::Behavior, build.as_bytes());
        Self {
            build,
            behavior,
            all: key(Tier::All, behavior.as_bytes()),
        }
    }

    /// For a parent that has no recipe, and is known only by what it is.
    pub fn opaque(identity: &impl Serialize) -> Self {
        let key = Digest::of(identity);
        Self {
            build: key,
            behavior: key,
            all: key,
        }
    }
}
