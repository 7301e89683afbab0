//! A job keeps its last results until a new run ends. Those of a job that has changed, or has left its file, must not
//! pass for current meanwhile.

use aenv_dsl::Kind;
use aenv_model::Project;

use crate::plan::Plan;
use crate::records::Space;
use crate::results::Run;
use crate::wire::Action;
use crate::{Digest, Graph, Result};

impl Graph {
    /// Before the plan is applied, so that it holds however the apply ends.
    pub(crate) async fn mark_outdated(&self, project: &Project, plan: &Plan) -> Result<()> {
        let marks = self.records(project, Space::Outdated);
        let forks = plan
            .dag
            .node_weights()
            .filter(|it| it.recipe.kind == Kind::Fork);
        let marked = marks
            .keys("")
            .await?
            .into_iter()
            .collect::<std::collections::HashSet<_>>();
        let mut current = Vec::new();
        for fork in forks {
            let name = &fork.recipe.name;
            let is_changed = fork.action == Action::Update;
            let old = is_changed.then(|| self.job(project, name).ok()).flatten();
            match old.filter(|(run, _)| run.key != fork.keys.build) {
                Some((run, _)) => marks.put(name, &run.key).await?,
                None => current.extend(marked.get(name).cloned()),
            }
        }
        for removal in plan.removals.iter().filter(|it| it.kind == Kind::Fork) {
            if let Ok((run, _)) = self.job(project, &removal.name) {
                marks.put(&removal.name, &run.key).await?;
            }
        }
        marks.delete(&current).await
    }
}

impl Run<'_> {
    pub(crate) async fn is_outdated(self) -> Result<bool> {
        let marks = self.graph.records(self.project, Space::Outdated);
        Ok(marks.get::<Digest>(self.name).await? == Some(self.key))
    }
}
