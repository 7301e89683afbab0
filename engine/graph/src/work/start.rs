//! `start`: processes that are left running, and watched until they are up.

use std::time::Duration;

use aenv_dsl::{ImageCommand, Probe, Program, Ready, Start};
use aenv_guest::{Command, Exit};
use aenv_model::Place;
use aenv_node_api::ImageProcess;
use aenv_wire::init::Defaults;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::guest::{Guest, Running, command, image_command};
use crate::recipe::{Recipe, brief};
use crate::{Error, Result};

/// With no `ready`, how long a `start` command has in which to fail.
const SETTLE: Duration = Duration::from_millis(500);

/// What runs once the steps are done. It is stored, for a template that is from this one.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Startup {
    #[serde(rename = "start", with = "aenv_dsl::one_or_more_starts")]
    pub starts: Vec<Start>,
    pub ready: Vec<Ready>,
    user: Option<String>,
    workdir: Option<String>,
    /// Absent if an earlier release imported the image, and nothing has needed this since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageProcess>,
}

/// A `start` that has been launched.
pub(super) struct Started {
    running: Running,
    exit: Option<Exit>,
    title: String,
    place: Place,
}

impl Startup {
    /// What `recipe` makes of an inherited one. `defaults` are as its steps leave them.
    pub fn under(mut self, recipe: &Recipe, defaults: &Defaults) -> Self {
        if !recipe.starts.is_empty() || self.starts.is_empty() {
            self.starts.clone_from(&recipe.starts);
            self.user.clone_from(&defaults.user);
            self.workdir.clone_from(&defaults.workdir);
        }
        if recipe.serves() {
            self.ready.clone_from(&recipe.ready);
        }
        self
    }

    /// An inherited `start` keeps the user and the folder that it had.
    pub fn defaults(&self, of_sandbox: &Defaults) -> Defaults {
        Defaults {
            user: self.user.clone(),
            workdir: self.workdir.clone(),
            ..of_sandbox.clone()
        }
    }

    /// For one that was written in another file.
    pub fn move_to(&mut self, place: Place) {
        self.starts.iter_mut().for_each(|start| start.place = place);
        self.ready.iter_mut().for_each(|ready| ready.place = place);
    }

    fn command(&self, start: &Start, defaults: &Defaults) -> Result<(String, Command)> {
        let user = start.user.as_deref();
        match &start.program {
            Program::Shell(script) => Ok((brief(script), command(script, user, defaults))),
            Program::Image(given) => {
                let argv = argv(given, &self.image.clone().unwrap_or_default());
                if argv.is_empty() {
                    let message = "the image has no ENTRYPOINT or CMD to start: give a command";
                    return Err(Error::invalid(message).at(start.place));
                }
                let shown = brief(&argv.join(" "));
                let argv = super::restart::wrap(argv, start.restart, defaults);
                Ok((shown, image_command(&argv, user, defaults)))
            }
        }
    }
}

impl Recipe {
    /// Whether it runs what the image says: its command, or its health check.
    pub fn needs_image_process(&self) -> bool {
        self.starts
            .iter()
            .any(|start| matches!(start.program, Program::Image(_)))
            || self
                .ready
                .iter()
                .any(|ready| matches!(ready.probe, Probe::Health(_)))
    }
}

fn argv(given: &ImageCommand, image: &ImageProcess) -> Vec<String> {
    let (entrypoint, cmd) = match &given.entrypoint {
        Some(entrypoint) => (&entrypoint[..], &[][..]),
        None => (&image.entrypoint[..], &image.cmd[..]),
    };
    // `[""]` is Docker's spelling of no entrypoint.
    let entrypoint = if entrypoint == [""] { &[] } else { entrypoint };
    [entrypoint, given.cmd.as_deref().unwrap_or(cmd)].concat()
}

impl Guest<'_> {
    pub async fn bring_up(&self, startup: &Startup, defaults: &Defaults) -> Result<()> {
        let mut started = self.launch(startup, defaults).await?;
        self.until_up(&mut started, startup, defaults).await
    }

    pub async fn launch(&self, startup: &Startup, defaults: &Defaults) -> Result<Vec<Started>> {
        let defaults = startup.defaults(defaults);
        let mut started = Vec::new();
        for start in &startup.starts {
            let (shown, command) = startup.command(start, &defaults)?;
            let title = format!("start {shown}");
            self.announce(&title);
            let running = self.start(command.background().tag("start")).await;
            started.push(Started {
                running: running.map_err(|error| error.during(&title).at(start.place))?,
                exit: None,
                title,
                place: start.place,
            });
        }
        Ok(started)
    }

    /// Until every `ready` has passed.
    pub async fn until_up(
        &self,
        started: &mut [Started],
        startup: &Startup,
        defaults: &Defaults,
    ) -> Result<()> {
        if startup.ready.is_empty() {
            if let Ok(ended) = tokio::time::timeout(SETTLE, self.until_ended(started)).await {
                return ended;
            }
            return self.check_ended(started).await;
        }
        let defaults = startup.defaults(defaults);
        self.watch(started, self.all_ready(startup, &defaults))
            .await
    }

    /// Shows the processes' output during `wait`, and fails as soon as one of them does.
    pub async fn watch(
        &self,
        started: &mut [Started],
        wait: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut wait = std::pin::pin!(wait);
        // A command that ends well has perhaps left a daemon behind, so only `wait` can tell.
        let outcome = tokio::select! {
            outcome = &mut wait => outcome,
            ended = self.until_ended(started) => {
                ended?;
                wait.await
            }
        };
        self.check_ended(started).await?;
        outcome.map_err(|error| with_output_of(started, error))
    }

    /// Until all have exited with 0, or one has failed. Cancel-safe.
    pub async fn until_ended(&self, started: &mut [Started]) -> Result<()> {
        try_join_all(started.iter_mut().map(|one| self.until_success(one)))
            .await
            .map(drop)
    }

    async fn check_ended(&self, started: &mut [Started]) -> Result<()> {
        for one in started.iter_mut().filter(|one| one.exit.is_some()) {
            self.until_success(one).await?;
        }
        Ok(())
    }

    async fn until_success(&self, started: &mut Started) -> Result<()> {
        let Started {
            running,
            exit,
            title,
            place,
        } = started;
        let ended = async {
            let known = match *exit {
                Some(known) => known,
                None => self.wait(running).await?,
            };
            *exit = Some(known);
            self.check(running, known).await
        };
        ended.await.map_err(|error| error.during(title).at(*place))
    }
}

/// Why a server is not up is usually in what it printed.
pub(super) fn with_output_of(started: &[Started], error: Error) -> Error {
    let mut parts: Vec<_> = started.iter().map(|one| one.running.tail.text()).collect();
    parts.push(error.output.clone());
    parts.retain(|part| !part.is_empty());
    Error {
        output: parts.join("\n").trim_matches('\n').to_owned(),
        ..error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entrypoint_and_a_command_are_overridden_as_in_docker() {
        let words = |text: &str| text.split(' ').map(str::to_owned).collect::<Vec<_>>();
        let image = ImageProcess {
            entrypoint: words("init --"),
            cmd: words("serve 80"),
            ..ImageProcess::default()
        };
        for (entrypoint, cmd, expected) in [
            (None, None, "init -- serve 80"),
            (None, Some("check"), "init -- check"),
            (Some("env"), None, "env"),
            (Some("env"), Some("check"), "env check"),
            (Some(""), Some("check"), "check"),
        ] {
            let given = ImageCommand {
                entrypoint: entrypoint.map(words),
                cmd: cmd.map(words),
            };
            assert_eq!(argv(&given, &image), words(expected));
        }
    }

    #[test]
    fn what_earlier_releases_stored_still_loads() {
        let load = |start: &str| {
            let text = format!(r#"{{"start":{start},"ready":[],"user":null,"workdir":"/w"}}"#);
            serde_json::from_str::<Startup>(&text).unwrap()
        };
        assert!(load("null").starts.is_empty());
        let one = load(r#"{"command":"serve","user":"www","place":[0,1,2,3,null]}"#);
        assert_eq!(one.starts[0].program, Program::Shell("serve".into()));
        assert_eq!(one.starts[0].user.as_deref(), Some("www"));
        assert_eq!(one.image, None);
    }
}
