//! The statements inside a node. The grammar has already removed those that its kind does not take.

use aenv_model::{Destination, Mount, NetworkRules, Rule};

use super::Loader;
use super::paths::Expect;
use crate::grammar::{STEPS, takes_where};
use crate::names::quote;
use crate::spec::{
    Action, Build, Collect, Command, ImageCommand, Isolation, Machine, Probe, Program, Ready,
    Settings, Start, Step, Timeout,
};
use crate::syntax::{Span, Statement, Value};
use crate::units::{parse_duration, parse_size};
use crate::{Phrase, Reference};

#[derive(Default)]
pub(super) struct Block {
    pub machine: Machine,
    pub build: Build,
    pub settings: Settings,
    pub score: Option<Command>,
    pub grading: Vec<Step>,
    pub grade: Option<crate::spec::Grade>,
    pub collect: Vec<Collect>,
    pub has_mistakes: bool,
    /// By their `where=`.
    pub has_left_out_steps: bool,
    /// Waiting for the next `run`, with where the first was written.
    secrets: Option<(Span, Vec<String>)>,
}

impl Loader {
    pub(super) fn block(&mut self, node: &Statement) -> Block {
        let mut block = Block::default();
        for statement in &node.children {
            block.has_mistakes |= self
                .values
                .context
                .count_statement(statement)
                .and_then(|()| self.statement(statement, &mut block))
                .is_none();
        }
        if let Some((span, _)) = block.secrets {
            self.values.context.refuse_with::<()>(
                span,
                "no `run` follows this secret",
                "a secret is given to the next `run` only",
            );
        }
        block.build.steps.shrink_to_fit();
        block
    }

    fn statement(&mut self, statement: &Statement, block: &mut Block) -> Option<()> {
        let first = statement.arguments.first();
        let keyword = statement.keyword();
        if keyword != "from" && takes_where(keyword) && !self.values.is_wanted(statement)? {
            // Its secrets are for no other step.
            block.secrets.take_if(|_| keyword == "run");
            block.has_left_out_steps |= STEPS.contains(&keyword);
            return Some(());
        }
        if block.score.is_some() {
            self.check_may_follow_score(statement, block)?;
        }
        let Block {
            machine,
            build,
            settings,
            ..
        } = block;
        match statement.keyword() {
            "from" | "service" | "after" | "alias" | "arg" => {}
            "cpus" => machine.cpus = Some(self.values.number(first?, aenv_model::Machine::CPUS)?),
            "memory" => machine.memory_mib = Some(self.values.quantity(first?, memory)?),
            "disk" => machine.disk_mib = Some(self.values.quantity(first?, parse_size)?),
            "isolation" => {
                let choices = [("vm", Isolation::Vm), ("container", Isolation::Container)];
                machine.isolation = Some(self.values.choice(first?, "isolation", &choices)?);
            }
            "nesting" => machine.nesting = Some(self.values.flag(first?)?),
            "start" => build.starts.push(self.start(statement)?),
            "ready" => build.ready.push(self.ready(statement)?),
            "build-network" => build.network = Some(self.network(statement)?),
            "network" => settings.network = Some(self.network(statement)?),
            "timeout" => settings.timeout = self.timeout(statement)?,
            "mount" => settings
                .mounts
                .push(self.mount(statement, &settings.mounts)?),
            "label" => settings.labels.extend(self.values.pairs(statement)),
            "on-fork" => settings.on_fork.push(self.command(statement)?),
            "upstream" => settings
                .upstreams
                .push(self.upstream(statement, &settings.upstreams)?),
            "grade" => self.grade(statement, block)?,
            "score" => {
                // Even a faulty `score` is one, for the nodes that pick by it.
                let faulty = Command {
                    command: String::new(),
                    user: None,
                    timeout_secs: None,
                    place: Default::default(),
                };
                block.score = Some(self.command(statement).unwrap_or(faulty));
                block.grading = self.block(statement).build.steps;
            }
            "collect" => {
                for value in &statement.arguments {
                    block.collect.push(Collect {
                        path: self.values.sandbox_path(value)?,
                        place: self.values.context.place(statement.head),
                    });
                }
            }
            "secret" => self.secrets(
                statement,
                &mut block.secrets.get_or_insert((statement.head, Vec::new())).1,
            ),
            _ => {
                let action = self.action(statement, block)?;
                block.build.steps.push(Step {
                    action,
                    place: self.values.context.place(statement.head),
                });
            }
        }
        Some(())
    }

    fn action(&mut self, statement: &Statement, block: &mut Block) -> Option<Action> {
        let first = statement.arguments.first();
        let second = statement.arguments.get(1);
        Some(match statement.keyword() {
            "run" => {
                if !block.build.starts.is_empty() {
                    let help = "move it above `start`. To run it against the started process, put it in a `snapshot`";
                    self.values.context.warn(
                        statement.name.span,
                        "this step runs before the `start` above it",
                        help,
                    );
                }
                let mut secrets = block
                    .secrets
                    .take()
                    .map(|(_, names)| names)
                    .unwrap_or_default();
                for secret in &statement.children {
                    self.values.context.count_statement(secret)?;
                    self.secrets(secret, &mut secrets);
                }
                secrets.sort();
                secrets.dedup();
                let Command {
                    command,
                    user,
                    timeout_secs,
                    ..
                } = self.command(statement)?;
                Action::Run {
                    command,
                    user,
                    timeout_secs,
                    secrets,
                }
            }
            "copy" => {
                let source = self.values.existing_path(first?, Expect::Either);
                let mut exclude = Vec::new();
                for patterns in &statement.children {
                    self.values.context.count_statement(patterns)?;
                    exclude.extend(
                        patterns
                            .arguments
                            .iter()
                            .filter_map(|pattern| self.values.text(pattern)),
                    );
                }
                Action::Copy {
                    destination: self.values.sandbox_path(second?)?,
                    source: source?,
                    exclude,
                }
            }
            "write" => {
                let path = self.values.sandbox_path(first?);
                Action::Write {
                    text: self.values.expand(second?)?.text,
                    path: path?,
                }
            }
            "env" => Action::Env(self.values.variables(statement)),
            "take" => {
                let paths = statement
                    .arguments
                    .iter()
                    .map(|it| self.values.sandbox_path(it));
                Action::Take(paths.collect::<Option<_>>()?)
            }
            "workdir" => Action::Workdir(self.values.sandbox_path(first?)?),
            _ => Action::User(self.values.user(first?)?),
        })
    }

    /// Names are taken as written: a dataset must not choose which of the caller's variables a step reads.
    pub(super) fn secrets(&mut self, statement: &Statement, names: &mut Vec<String>) {
        statement
            .arguments
            .iter()
            .for_each(|value| self.secret(value, names));
    }

    pub(super) fn secret(&mut self, Value { text, span }: &Value, names: &mut Vec<String>) {
        let is_name = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if is_name {
            names.extend(
                self.values
                    .context
                    .spend(*span, text.len())
                    .map(|()| text.clone()),
            );
        } else {
            let help =
                "write the name of one of your environment variables, without `$` or `{{…}}`";
            self.values.context.refuse_with::<()>(
                *span,
                "this is not the name of a variable",
                help,
            );
        }
    }

    fn command(&mut self, statement: &Statement) -> Option<Command> {
        let user = statement
            .property("user")
            .and_then(|user| self.values.user(user));
        let timeout_secs = self.values.duration_at(statement, "timeout");
        let command = self.values.command_text(statement)?;
        Some(Command {
            command,
            user,
            timeout_secs,
            place: self.values.context.place(statement.head),
        })
    }

    fn start(&mut self, statement: &Statement) -> Option<Start> {
        let user = statement
            .property("user")
            .and_then(|user| self.values.user(user));
        let program = match statement.property("image") {
            Some(flag) => self
                .values
                .parsed(flag, |text| match text.to_lowercase().as_str() {
                    "true" => Ok(Program::Image(ImageCommand::default())),
                    _ => Err(format!("`image=` can only be `#true`, not {}", quote(text))),
                })?,
            None => Program::Shell(self.values.command_text(statement)?),
        };
        Some(Start {
            program,
            user,
            restart: Default::default(),
            place: self.values.context.place(statement.head),
        })
    }

    fn ready(&mut self, statement: &Statement) -> Option<Ready> {
        let timeout_secs = self.values.duration_at(statement, "timeout");
        let port = match statement.property("port") {
            Some(port) => Some(self.values.number(port, 1..=u16::MAX)?),
            None => None,
        };
        let probe = match (statement.property("http"), statement.property("run")) {
            (Some(url), _) => Probe::Http(self.values.parsed(url, |url| probe_url(url, port))?),
            (None, Some(command)) => Probe::Run(self.values.shell_text(command)?),
            (None, None) => Probe::Port(port?),
        };
        Some(Ready {
            probe,
            timeout_secs,
            place: self.values.context.place(statement.head),
        })
    }

    fn network(&mut self, statement: &Statement) -> Option<NetworkRules> {
        let mut network = NetworkRules::default();
        for rule in &statement.children {
            self.values.context.count_statement(rule)?;
            for value in &rule.arguments {
                match rule.keyword() {
                    "allow" => network
                        .allow
                        .extend(self.values.parsed(value, allowed_destination)),
                    "deny" => network.deny.extend(self.values.parsed(value, destination)),
                    _ => network
                        .host_ports
                        .extend(self.values.number(value, 1..=u16::MAX)),
                }
            }
        }
        if network.allow.len().max(network.deny.len()) > NetworkRules::MOST_ENTRIES {
            let message = format!(
                "`allow` and `deny` each take at most {} entries",
                NetworkRules::MOST_ENTRIES
            );
            return self
                .values
                .context
                .refuse_with(statement.head, message, "use wider ones");
        }
        Some(network)
    }

    fn timeout(&mut self, statement: &Statement) -> Option<Timeout> {
        let timeout = Timeout {
            default_secs: statement
                .arguments
                .first()
                .and_then(|value| self.values.quantity(value, parse_duration)),
            max_secs: self.values.duration_at(statement, "max"),
            idle_secs: self.values.duration_at(statement, "idle"),
        };
        if timeout.max_secs.is_some() && timeout.default_secs > timeout.max_secs {
            return self
                .values
                .context
                .refuse(statement.head, "this timeout is longer than its own `max`");
        }
        Some(timeout)
    }

    fn mount(
        &mut self,
        statement: &Statement,
        earlier: &[Mount<Reference>],
    ) -> Option<Mount<Reference>> {
        let [volume, value] = &statement.arguments[..] else {
            return None;
        };
        let volume = self.values.reference(volume);
        let Phrase::Plain(path) = self.values.sandbox_path(value)? else {
            return self.values.context.refuse(
                value.span,
                "a volume is mounted before any step runs, so its path has no variables",
            );
        };
        let path = path.trim_end_matches('/').to_owned();
        if !path.starts_with('/') || path.split('/').any(|component| component == "..") {
            return self.values.context.refuse(
                value.span,
                "a volume is mounted at an absolute path below `/`, such as \"/data\"",
            );
        }
        if earlier.iter().any(|mount| mount.path == path) {
            return self.values.context.refuse(
                value.span,
                format!("two volumes are mounted at {}", quote(&path)),
            );
        }
        Some(Mount {
            volume: volume?,
            path,
        })
    }
}

fn memory(text: &str) -> Result<u64, String> {
    let in_range =
        Some(parse_size(text)?).filter(|mib| aenv_model::Machine::MEMORY_MIB.contains(mib));
    in_range.ok_or_else(|| {
        format!(
            "a sandbox has 32MiB to 16TiB of memory, not {}",
            quote(text)
        )
    })
}

fn probe_url(url: &str, port: Option<u16>) -> Result<String, String> {
    let is_plain = url
        .chars()
        .all(|c| c.is_ascii_graphic() && !"\"'`\\<>".contains(c));
    let has_host = |rest: &str| {
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let port = authority
            .rsplit_once(':')
            .map(|(_, port)| port)
            .filter(|port| !port.ends_with(']'));
        !authority.is_empty() && port.is_none_or(|port| port.parse::<u16>().is_ok())
    };
    match port {
        Some(port) if is_plain && url.starts_with('/') => {
            Ok(format!("http://127.0.0.1:{port}{url}"))
        }
        None if is_plain && url.strip_prefix("http://").is_some_and(has_host) => Ok(url.to_owned()),
        _ => Err(format!(
            "cannot probe {}: write `http=\"http://localhost:8080/health\"`, or `http=\"/health\" port=8080`",
            quote(url)
        )),
    }
}

fn allowed_destination(text: &str) -> Result<Rule, String> {
    let rule = destination(text)?;
    if *rule.destination() == Destination::Ipv6 {
        return Err(format!(
            "cannot allow {}: sandboxes have no IPv6",
            quote(text)
        ));
    }
    Ok(rule)
}

fn destination(text: &str) -> Result<Rule, String> {
    // Among names, `*` would leave every address as it is.
    let rule = if text == "*" {
        Err("everything is \"0.0.0.0/0\"")
    } else {
        text.to_ascii_lowercase().parse()
    };
    rule.map_err(|advice| {
        format!(
            "{} is not an address, a CIDR block or a domain: {advice}",
            quote(text)
        )
    })
}
