//! What is measured: a server, through its API.

use std::path::Path;
use std::time::Duration;

use aenv_api::native::{Child, Fork, Status};
use aenv_backend::Manifest;
use aenv_guest::Client;
use aenv_node::Layout;
use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;

use crate::Server;
use crate::templates::{GROUP, Template, group_declaration, service_names};
use crate::timing::{COMMAND, Sample, run, settle, time, time_call};

const REFILL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Subject<'a> {
    pub server: &'a dyn Server,
    pub home: &'a Path,
}

pub struct Started {
    pub id: String,
    pub client: Client,
}

async fn run_command(sandbox: &Started) -> Result<()> {
    run(&sandbox.client, COMMAND).await
}

async fn change(sandbox: &Started, commands: &[&[&str]]) -> Result<()> {
    for command in commands {
        run(&sandbox.client, command).await?;
    }
    settle().await
}

async fn time_call_and_commands(
    call: impl Future<Output = Result<()>>,
    sandboxes: &[Started],
) -> Result<Sample> {
    let called = async { call.await.map(|()| sandboxes.iter().collect()) };
    Ok(time(called, async |sandbox: &&Started| {
        run_command(sandbox).await
    })
    .await?
    .0)
}

impl Subject<'_> {
    /// Builds a template, and gives a snapshot of it that the floor can restore.
    pub async fn add(&self, template: Template) -> Result<Manifest> {
        let earlier = self.memories().await?;
        self.apply(&template.name(), &template.declaration())
            .await?;
        // The first start mounts the image, which the floor then shares.
        let first = self.start_one(template).await?;
        let earlier = if let Template::Idle = template {
            // Only a pause saves the envd of an idle sandbox.
            let earlier = self.memories().await?;
            self.call(&first, "pause").await?;
            self.call(&first, "snapshots").await?;
            earlier
        } else {
            earlier
        };
        self.server.delete(&first.id).await?;
        let state =
            |manifest: &Manifest| manifest.memory.as_ref().map(|memory| memory.state.clone());
        let is_new = |manifest: &Manifest| earlier.iter().all(|old| state(old) != state(manifest));
        self.memories()
            .await?
            .into_iter()
            .find(is_new)
            .context("the template has no memory")
    }

    async fn memories(&self) -> Result<Vec<Manifest>> {
        let manifests = aenv_node::read_manifests(&Layout(self.home.to_owned()).journal()).await?;
        Ok(manifests
            .into_iter()
            .filter(|manifest| manifest.memory.is_some())
            .collect())
    }

    async fn apply(&self, name: &str, text: &str) -> Result<()> {
        let file = self.home.join(format!("{name}.aenv.kdl"));
        std::fs::write(&file, text)?;
        self.server.apply(&file).await
    }

    async fn status(&self) -> Result<Status> {
        Ok(serde_json::from_slice(
            &self.server.get("/aenv/v1/status").await?,
        )?)
    }

    pub async fn start_children(&self, source: &str, count: u32) -> Result<Vec<Started>> {
        let request = Fork {
            source: source.into(),
            count: Some(count),
            ..Fork::default()
        };
        let answer = self
            .server
            .post("/aenv/v1/fork", &[], serde_json::to_value(request)?)
            .await?;
        let children: Vec<Child> = serde_json::from_slice(&answer)?;
        let started = |child: Child| {
            let id = child.id.with_context(|| child.error.unwrap_or_default())?;
            Ok(Started {
                client: self.server.sandbox(&id, child.access_token.as_deref()),
                id,
            })
        };
        children.into_iter().map(started).collect()
    }

    pub async fn start_one(&self, template: Template) -> Result<Started> {
        Ok(self.start_children(&template.name(), 1).await?.remove(0))
    }

    async fn call(&self, sandbox: &Started, verb: &str) -> Result<()> {
        self.server
            .post(
                &format!("/sandboxes/{{}}/{verb}"),
                &[&sandbox.id],
                json!({}),
            )
            .await
            .map(drop)
    }

    async fn connect(&self, sandbox: &Started) -> Result<()> {
        self.server
            .post("/aenv/v1/sandboxes/{}/connect", &[&sandbox.id], json!({}))
            .await
            .map(drop)
    }

    pub async fn delete_all(&self) -> Result<()> {
        self.server.delete_all().await
    }

    async fn time_and_delete(
        &self,
        start: impl Future<Output = Result<Vec<Started>>>,
    ) -> Result<Sample> {
        let (sample, children) = time(start, run_command).await?;
        self.delete(&children).await.map(|()| sample)
    }

    async fn delete(&self, sandboxes: &[Started]) -> Result<()> {
        let deletions = sandboxes.iter().map(|it| self.server.delete(&it.id));
        try_join_all(deletions).await.map(drop)
    }

    pub async fn fork(&self, template: Template, count: u32) -> Result<Sample> {
        self.time_and_delete(self.start_children(&template.name(), count))
            .await
    }

    pub async fn fork_running(&self, parent: &Started) -> Result<Sample> {
        self.time_and_delete(self.start_children(&parent.id, 1))
            .await
    }

    pub async fn add_group(&self) -> Result<()> {
        self.apply(GROUP, &group_declaration()).await
    }

    /// Until a command has run in every service.
    pub async fn fork_group(&self, source: &str, count: u32) -> Result<Sample> {
        let in_each_service = async |group: &Started| {
            let services = service_names().map(|name| group.client.clone().in_service(name));
            let commands = services.map(async |service| run(&service, COMMAND).await);
            try_join_all(commands).await.map(drop)
        };
        let (sample, groups) = time(self.start_children(source, count), in_each_service).await?;
        self.delete(&groups).await.map(|()| sample)
    }

    /// All at once.
    pub async fn fork_each(&self, parents: &[Started]) -> Result<Sample> {
        let forks = parents.iter().map(|it| self.start_children(&it.id, 1));
        let children = async { Ok(try_join_all(forks).await?.into_iter().flatten().collect()) };
        self.time_and_delete(children).await
    }

    pub async fn resume(&self) -> Result<Sample> {
        let paused = self.start_one(Template::SMALL).await?;
        self.call(&paused, "pause").await?;
        settle().await?;
        self.time_and_delete(async { self.connect(&paused).await.map(|()| vec![paused]) })
            .await
    }

    /// The changes are commands, which are not timed.
    pub async fn snapshot(&self, sandbox: &Started, changes: &[&[&str]]) -> Result<Sample> {
        change(sandbox, changes).await?;
        time_call_and_commands(
            self.call(sandbox, "snapshots"),
            std::slice::from_ref(sandbox),
        )
        .await
    }

    pub async fn pause(&self, sandbox: &Started, changes: &[&[&str]]) -> Result<Sample> {
        change(sandbox, changes).await?;
        let sample = time_call(self.call(sandbox, "pause")).await?;
        self.connect(sandbox).await.map(|()| sample)
    }

    /// Gives as many running sandboxes, for the claim's baseline.
    pub async fn add_pool(&self, warm: u32) -> Result<Vec<Started>> {
        let name = Template::SMALL.name();
        let declaration = Template::SMALL.declaration();
        self.apply(
            &name,
            &format!("{declaration}pool \"warm\" from=\"{name}\" warm={warm}\n"),
        )
        .await?;
        let running = self.start_children("warm", warm).await?;
        self.refilled().await.map(|()| running)
    }

    pub async fn claim(&self, count: u32) -> Result<Sample> {
        let sample = self
            .time_and_delete(self.start_children("warm", count))
            .await?;
        self.refilled().await.map(|()| sample)
    }

    pub async fn call_and_commands(&self, running: &[Started]) -> Result<Sample> {
        let call = async { self.server.get("/health").await.map(drop) };
        time_call_and_commands(call, running).await
    }

    async fn refilled(&self) -> Result<()> {
        let wait = async {
            while self
                .status()
                .await?
                .pools
                .iter()
                .any(|pool| pool.ready < pool.warm as usize)
            {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            Ok(())
        };
        tokio::time::timeout(REFILL_TIMEOUT, wait)
            .await
            .context("the pool did not refill")?
    }
}
