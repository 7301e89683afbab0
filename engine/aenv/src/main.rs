//! The `aenv` command: a client of the API, and the server behind it.

mod arguments;
mod auth;
mod client;
mod dashboard;
mod docker;
mod env;
mod files;
mod host;
mod interrupt;
mod nodes;
mod output;
mod project;
mod publish;
mod sandboxes;
mod server;
mod settings;
mod templates;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::settings::Settings;

/// Forkable Linux environments for AI agents, declared in a file.
#[derive(Parser)]
#[command(name = "aenv", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Check files for errors, without a server
    Check(files::Check),
    /// Format files, keeping their comments
    Fmt(files::Fmt),
    /// Show what `apply` would do, and why
    Plan(files::Plan),
    /// Build and start what a file declares
    Apply(files::Apply),
    /// Remove everything that a file owns
    Destroy(files::Destroy),
    /// Draw a file's nodes as text, DOT or Mermaid
    Graph(files::Graph),
    /// Apply a file again whenever it or its inputs change
    Dev(files::Dev),
    /// Show how the children of a fork job ended, and fetch their files
    Results(files::Results),

    /// Start a sandbox and open a shell in it
    Start(sandboxes::Start),
    /// Start many sandboxes from a template, a snapshot, a pool or a running sandbox
    Fork(sandboxes::Fork),
    /// Run a command in a sandbox
    Exec(sandboxes::Exec),
    /// Open a shell in a sandbox
    Connect(sandboxes::Connect),
    /// Copy files into or out of a sandbox
    Cp(sandboxes::Cp),
    /// Make a sandbox's port a port of this host, for plain TCP
    Forward(sandboxes::Forward),
    /// Save sandboxes and stop them
    Pause(sandboxes::Pause),
    /// Wake paused sandboxes
    Resume(sandboxes::Resume),
    /// Set how long a sandbox has left
    Timeout(sandboxes::Timeout),
    /// Capture a sandbox's files, processes and memory
    Snapshot(sandboxes::Snapshot),
    /// Take a sandbox back to one of its snapshots
    Rollback(sandboxes::Rollback),
    /// List sandboxes
    #[command(alias = "list")]
    Ls(sandboxes::Ls),
    /// Show what has happened to a sandbox, and its commands' output
    Logs(sandboxes::Logs),
    /// Delete sandboxes
    #[command(visible_alias = "rm")]
    Delete(sandboxes::Delete),

    /// Make a template of an image
    Pull(templates::Pull),
    /// Make a template of a Dockerfile
    Build(templates::Build),
    /// List and remove templates and snapshots
    #[command(subcommand)]
    Template(templates::Template),
    /// Build names and start spare sandboxes ahead of their use
    Warm(templates::Warm),
    /// Copy a template or a snapshot to the object store, for other servers to start
    Publish(publish::Publish),
    /// Withdraw a published name
    Unpublish(publish::Unpublish),

    /// Run the server in the foreground
    Serve(host::Serve),
    /// Show the server, its backend and its pools
    Status(server::Status),
    /// Print a link to the dashboard, with the key in it
    Dashboard(dashboard::Dashboard),
    /// Pause every sandbox and stop the server
    Shutdown(server::Shutdown),
    /// Delete the snapshots that nothing uses
    Gc(server::Gc),
    /// Read all that the server stores, and report what is damaged
    Verify(server::Verify),
    /// List and drain a cluster's nodes
    #[command(subcommand)]
    Node(nodes::Node),
    /// Manage API keys
    #[command(subcommand)]
    Auth(auth::Auth),
    /// Show a project, and manage its grants and registry logins
    #[command(subcommand)]
    Project(project::Project),
    /// Print the variables that point the E2B SDKs, or Docker's clients, at the server
    Env(env::Env),
    /// Run or stop the front that Docker's clients talk to
    #[command(subcommand)]
    Docker(docker::Docker),
    /// Install what this host lacks
    Setup(host::Setup),
    /// Say which backend works on this host, and why
    Doctor(host::Doctor),
    /// Measure starts, claims and forks, beside their floors
    Bench(host::Bench),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Man { folder: std::path::PathBuf },
}

fn command() -> clap::Command {
    Cli::command().args(settings::flags())
}

fn main() -> ExitCode {
    if let Some(code) = host::run_helper() {
        return code;
    }
    let matches = command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    run(cli.verb, &matches).unwrap_or_else(|error| {
        output::report(&error);
        ExitCode::FAILURE
    })
}

fn run(verb: Verb, matches: &ArgMatches) -> Result<ExitCode> {
    let settings = || Settings::resolve(matches);
    match verb {
        Verb::Check(verb) => verb.run(),
        Verb::Fmt(verb) => verb.run(),
        Verb::Graph(verb) => verb.run(),
        Verb::Plan(verb) => block_on(verb.run(&settings()?)),
        Verb::Apply(verb) => block_on(verb.run(&settings()?)),
        Verb::Destroy(verb) => block_on(verb.run(&settings()?)),
        Verb::Dev(verb) => block_on(verb.run(&settings()?)),
        Verb::Results(verb) => block_on(verb.run(&settings()?)),
        Verb::Start(verb) => block_on(verb.run(&settings()?)),
        Verb::Fork(verb) => block_on(verb.run(&settings()?)),
        Verb::Exec(verb) => block_on(verb.run(&settings()?)),
        Verb::Connect(verb) => block_on(verb.run(&settings()?)),
        Verb::Cp(verb) => block_on(verb.run(&settings()?)),
        Verb::Forward(verb) => block_on(verb.run(&settings()?)),
        Verb::Pause(verb) => block_on(verb.run(&settings()?)),
        Verb::Resume(verb) => block_on(verb.run(&settings()?)),
        Verb::Timeout(verb) => block_on(verb.run(&settings()?)),
        Verb::Snapshot(verb) => block_on(verb.run(&settings()?)),
        Verb::Rollback(verb) => block_on(verb.run(&settings()?)),
        Verb::Ls(verb) => block_on(verb.run(&settings()?)),
        Verb::Logs(verb) => block_on(verb.run(&settings()?)),
        Verb::Delete(verb) => block_on(verb.run(&settings()?)),
        Verb::Pull(verb) => block_on(verb.run(&settings()?)),
        Verb::Build(verb) => block_on(verb.run(&settings()?)),
        Verb::Template(verb) => block_on(verb.run(&settings()?)),
        Verb::Warm(verb) => block_on(verb.run(&settings()?)),
        Verb::Publish(verb) => block_on(verb.run(&settings()?)),
        Verb::Unpublish(verb) => block_on(verb.run(&settings()?)),
        Verb::Serve(verb) => block_on_all_cores(verb.run(&settings()?)),
        Verb::Setup(verb) => block_on(verb.run(&settings()?)),
        Verb::Doctor(verb) => block_on(verb.run(&settings()?)),
        Verb::Bench(verb) => block_on_all_cores(verb.run(&settings()?)),
        Verb::Status(verb) => block_on(verb.run(&settings()?)),
        Verb::Shutdown(verb) => block_on(verb.run(&settings()?)),
        Verb::Dashboard(verb) => block_on(verb.run(&settings()?)),
        Verb::Gc(verb) => block_on(verb.run(&settings()?)),
        Verb::Verify(verb) => block_on(verb.run(&settings()?)),
        Verb::Node(verb) => block_on(verb.run(&settings()?)),
        Verb::Auth(verb) => block_on(verb.run(&settings()?)),
        Verb::Project(verb) => block_on(verb.run(&settings()?)),
        Verb::Env(verb) => block_on(verb.run(&settings()?)),
        Verb::Docker(verb) => block_on_all_cores(verb.run(&settings()?)),
        Verb::Man { folder } => {
            Ok(clap_mangen::generate_to(command(), folder).map(|()| ExitCode::SUCCESS)?)
        }
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "aenv", &mut script);
            output::write(&script);
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn block_on(verb: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    run_on(tokio::runtime::Builder::new_current_thread(), verb)
}

fn block_on_all_cores(verb: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    run_on(tokio::runtime::Builder::new_multi_thread(), verb)
}

fn run_on(
    mut builder: tokio::runtime::Builder,
    verb: impl Future<Output = Result<ExitCode>>,
) -> Result<ExitCode> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(verb);
    // A read of standard input may never end.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_flags_clash() {
        super::command().debug_assert();
    }

    #[test]
    fn the_manual_has_every_verb_and_flag() {
        fn check(command: &clap::Command, manual: &str) {
            for flag in command
                .get_arguments()
                .filter(|flag| !flag.is_hide_set())
                .filter_map(|flag| flag.get_long())
            {
                assert!(
                    manual.contains(&format!("--{flag}")),
                    "docs/cli.md lacks --{flag}"
                );
            }
            for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
                let name = verb.get_name();
                let path = if command.get_name() == "aenv" {
                    name.into()
                } else {
                    format!("{} {name}", command.get_name())
                };
                assert!(
                    manual.contains(&format!("`{path}")),
                    "docs/cli.md lacks `{path}`"
                );
                check(verb, manual);
            }
        }
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cli.md"))
                .unwrap();
        check(&super::command(), &manual);
    }
}
