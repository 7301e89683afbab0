//! Builds on first use. Control calls these once for however many ask, and lets them finish if they all hang up.

use std::sync::{Arc, Weak};

use aenv_control::{Builder, Entry, Held, Target};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::builtin::{self, Builtin};
use crate::declaration::Declaration;
use crate::graph::Shared;
use crate::records::Space;
use crate::wire::Event;
use crate::work::{Reporter, Work};
use crate::{Digest, Error, Graph, Result};

/// Weak, since the graph holds control, which holds this.
pub(crate) struct Hook(pub Weak<Shared>);

/// Progress of a lazy build, for an apply that waits on it.
#[derive(Clone)]
pub(crate) struct LazyLine {
    pub project: String,
    pub name: String,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
struct BuiltinRecord {
    key: Digest,
    target: Target,
}

impl Hook {
    fn graph(&self) -> Result<Graph> {
        self.0.upgrade().map(Graph).ok_or_else(|| Error::internal("the server is stopping"))
    }
}

#[async_trait]
impl Builder for Hook {
    fn is_builtin(&self, name: &str) -> bool {
        self.graph().is_ok_and(|graph| graph.is_builtin(name))
    }

    async fn build(&self, project: &str, name: &str, entry: Option<Arc<Entry>>) -> aenv_model::Result<Held> {
        let graph = self.graph()?;
        let declaration = entry.as_deref().map(Declaration::read).transpose()?.flatten();
        let (built, written_in) = match (declaration, graph.0.builtins.get(name)) {
            (Some(Declaration { recipe, written_in, .. }), _) => {
                let (report, cancel) = (graph.lazy_reporter(project, name), graph.control().stopping().child_token());
                let file = entry.as_ref().and_then(|entry| entry.definition.file.clone());
                let reader = entry.filter(|_| recipe.reads_volumes());
                let built = async {
                    let held = Work { file, ..Work::new(&graph, project, recipe, report, cancel) }.build().await?;
                    if let Some(entry) = reader {
                        graph.note_reads(project, &entry, &held.target.profile).await?;
                    }
                    Ok::<_, Error>(held)
                };
                (built.await, Some(written_in))
            }
            (None, Some(builtin)) => (graph.builtin(builtin).await, None),
            (None, None) => return Err(aenv_model::Error::not_found(format!("{name:?} does not exist"))),
        };
        built.map_err(|error| {
            tracing::warn!(project, name, "a build on first use failed: {error}");
            let error = error.during(format_args!("{name:?} could not be built"));
            aenv_model::Error::new(error.kind, error.in_full(written_in.as_deref()))
        })
    }

    async fn collect(&self) -> aenv_model::Result<()> {
        Ok(self.graph()?.trim_all().await?)
    }
}

impl Graph {
    /// A built-in's snapshot outlives the server, for as long as its recipe and the runtime stay the same.
    async fn builtin(&self, builtin: &Builtin) -> Result<Held> {
        let control = self.control();
        let name = &builtin.recipe.name;
        let (records, holder) = (self.records(builtin::PROJECT, Space::Builtin), format!("builtin/{name}"));
        if let (Some(BuiltinRecord { key, target }), Some(lease)) = (records.get(name).await?, control.held(&holder))
            && key == builtin.keys.all
            && *lease.id() == target.snapshot
        {
            return Ok(Held { target, lease });
        }
        let (report, cancel) = (self.lazy_reporter(builtin::PROJECT, name), control.stopping().child_token());
        let held = Work::new(self, builtin::PROJECT, builtin.recipe.clone(), report, cancel).build().await?;
        control.hold(&holder, &held.lease).await?;
        records.put(name, &BuiltinRecord { key: builtin.keys.all, target: held.target.clone() }).await?;
        Ok(held)
    }

    fn lazy_reporter(&self, project: &str, name: &str) -> Reporter {
        let (lines, project, name) = (self.0.lazy_lines.clone(), project.to_owned(), name.to_owned());
        Arc::new(move |event| {
            if let Event::Step { text, .. } | Event::Output { line: text, .. } = event {
                let _ = lines.send(LazyLine { project: project.clone(), name: name.clone(), text });
            }
        })
    }
}
