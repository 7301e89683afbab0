//! Builds on first use. Control asks once for however many want one, and it finishes even if they all hang up.

use std::sync::Arc;

use aenv_control::{BuildRequest, BuildRequests, Entry, Held, Holder, Target};
use aenv_model::Project;
use serde::{Deserialize, Serialize};

use crate::builtin::Builtin;
use crate::declaration::Declaration;
use crate::recipe::Recipe;
use crate::records::Space;
use crate::wire::Event;
use crate::work::{Reporter, Work};
use crate::{Digest, Error, Graph, Result};

/// Progress of a lazy build, for an apply that waits on it.
#[derive(Clone)]
pub(crate) struct LazyLine {
    pub project: Project,
    pub name: String,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
struct BuiltinRecord {
    key: Digest,
    target: Target,
}

pub(crate) async fn answer_requests(graph: Graph, mut requests: BuildRequests) {
    while let Some(BuildRequest {
        project,
        name,
        entry,
        built,
    }) = requests.recv().await
    {
        let graph = graph.clone();
        tokio::spawn(async move {
            built
                .send(build(&graph, &project, &name, entry.as_deref()).await)
                .ok()
        });
    }
}

async fn build(
    graph: &Graph,
    project: &Project,
    name: &str,
    entry: Option<&Entry>,
) -> Result<Held> {
    let declaration = entry.map(Declaration::read).transpose()?.flatten();
    let built = match (entry.zip(declaration.as_ref()), graph.0.builtins.get(name)) {
        (Some((entry, declaration)), _) => build_declared(graph, project, entry, declaration).await,
        (None, Some(builtin)) => build_builtin(graph, builtin).await,
        (None, None) => return Err(Error::not_found(format!("{name:?} does not exist"))),
    };
    built.map_err(|error| {
        tracing::warn!(%project, name, "a build on first use failed: {error}");
        let error = error.during(format_args!("{name:?} could not be built"));
        // A service may have been written in a Compose file.
        let file = error.place.map(|place| place.file);
        let declaration = declaration.filter(|it| Some(it.recipe.place.file) == file);
        Error::new(
            error.kind,
            error.in_full(declaration.as_ref().map(|it| it.written_in.as_str())),
        )
    })
}

async fn build_declared(
    graph: &Graph,
    project: &Project,
    entry: &Entry,
    declaration: &Declaration,
) -> Result<Held> {
    let Declaration {
        recipe, written_in, ..
    } = declaration;
    let began = chrono::Utc::now();
    let file = &entry.definition.file;
    let work = Work {
        file: file.clone(),
        ..work(graph, project, recipe)
    };
    let work = work.traced(file.clone(), written_in.clone(), true);
    let built = work.build().await;
    let file_of = |index| (index == recipe.place.file).then(|| written_in.clone());
    work.finish_trace(built.as_ref().err(), file_of).await;
    let held = built?;
    if recipe.reads_volumes() {
        graph
            .volume_reads(project)
            .note(entry, &held.target.profile, began)
            .await?;
    }
    Ok(held)
}

/// A built-in's snapshot outlives the server, for as long as its recipe and the runtime stay the same.
async fn build_builtin(graph: &Graph, builtin: &Builtin) -> Result<Held> {
    let snapshots = &graph.control().snapshots;
    let name = &builtin.recipe.name;
    let project = Project::built_in();
    let records = graph.records(&project, Space::Builtin);
    let holder = Holder::BuiltIn(name.clone());
    if let Some(BuiltinRecord { key, target }) = records.get(name).await?
        && let Some(reference) = snapshots.held_by(&holder)
        && key == builtin.keys.all
        && *reference.id() == target.snapshot
    {
        return Ok(Held { target, reference });
    }
    let held = work(graph, &project, &builtin.recipe).build().await?;
    snapshots.hold(holder, held.reference.clone()).await?;
    records
        .put(
            name,
            &BuiltinRecord {
                key: builtin.keys.all,
                target: held.target.clone(),
            },
        )
        .await?;
    Ok(held)
}

pub(crate) fn work(graph: &Graph, project: &Project, recipe: &Arc<Recipe>) -> Work {
    let lines = graph.0.lazy_lines.clone();
    let blank = LazyLine {
        project: project.clone(),
        name: recipe.name.clone(),
        text: String::new(),
    };
    let report: Reporter = Arc::new(move |event| {
        if let Event::Step { text, .. } | Event::Output { line: text, .. } = event {
            let _ = lines.send(LazyLine {
                text,
                ..blank.clone()
            });
        }
    });
    Work::new(
        graph,
        project,
        recipe.clone(),
        report,
        graph.control().stopping().child_token(),
    )
}
