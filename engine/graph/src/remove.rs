//! Taking names away. Their sandboxes and descendants are left alone, but a fork's children go with it.

use aenv_dsl::Kind;
use aenv_model::Project;

use crate::checkouts::Applicant;
use crate::plan::{children_owner, owned};
use crate::wire::{Action, Change, Destroy};
use crate::{Digest, Graph, Result};

impl Graph {
    /// Finishes even if its caller hangs up.
    pub async fn destroy(&self, project: &Project, request: Destroy) -> Result<Vec<Change>> {
        let graph = self.clone();
        let project = project.to_owned();
        let destroy = async move {
            let _lock = graph.lock_file(&project, &request.file).await?;
            let applicant = Applicant {
                file: &request.file,
                checkout: request.checkout.as_ref(),
                recipes: &[],
                adopt: false,
            };
            let (former, _former_lock) = graph.former_path(&project, applicant, true).await?;
            let owns_nothing = owned(&graph.observe(&project), &request.file).is_empty();
            let file = former
                .as_ref()
                .filter(|_| owns_nothing)
                .unwrap_or(&request.file);
            let mut changes = owned(&graph.observe(&project), file);
            for change in &mut changes {
                (change.action, change.reason) =
                    if change.kind == Kind::Volume && !request.delete_volumes {
                        (
                            Action::Keep,
                            "it holds data; --delete-volumes removes it".to_owned(),
                        )
                    } else {
                        (Action::Remove, "destroyed".to_owned())
                    };
            }
            graph.remove(&project, file, &changes).await?;
            graph.forget_file(&project, file).await?;
            graph.forget_attempts_of(&project, file).await?;
            graph.forget_secrets(&project, file).await?;
            graph.collector().trim(&project).await?;
            Ok(changes)
        };
        tokio::spawn(destroy).await?
    }

    /// Carries out the removals among `changes`, where the name still belongs to `file`.
    pub(crate) async fn remove(
        &self,
        project: &Project,
        file: &str,
        changes: &[Change],
    ) -> Result<()> {
        let control = self.control();
        let removals = changes
            .iter()
            .filter(|change| change.action == Action::Remove);
        let (mut volumes, mut names): (Vec<_>, Vec<_>) =
            removals.partition(|change| change.kind == Kind::Volume);
        let ours = |owner: &Option<String>| owner.as_deref() == Some(file);
        names.retain(|change| {
            control
                .names
                .get(project, &change.name)
                .is_some_and(|entry| ours(&entry.definition.file))
        });
        volumes.retain(|change| {
            control
                .volumes
                .get(project, &change.name)
                .is_some_and(|volume| ours(&volume.file))
        });

        control
            .names
            .remove(
                project,
                names.iter().map(|change| change.name.clone()).collect(),
            )
            .await?;
        let gone = names.iter().map(|change| change.name.as_str()).collect();
        self.volume_reads(project).forget(gone).await?;
        let gone = names.iter().map(|change| change.name.clone()).collect();
        self.forget_attempts(project, gone).await?;
        for fork in names.iter().filter(|change| change.kind == Kind::Fork) {
            self.retire_fork(project, &fork.name, None).await?;
        }
        for volume in volumes {
            control.volumes.delete(project, &volume.name).await?;
        }
        Ok(())
    }

    /// Ends the children, and drops the results, of every version of a fork but `current`.
    pub(crate) async fn retire_fork(
        &self,
        project: &Project,
        name: &str,
        current: Option<Digest>,
    ) -> Result<()> {
        let spared = current.map(|build| children_owner(name, build));
        let is_old = |owner: &str| owner.rsplit_once('@').is_some_and(|(fork, _)| fork == name);
        let doomed = |sandbox: &aenv_control::Sandbox| {
            sandbox.owner != spared && sandbox.owner.as_deref().is_some_and(is_old)
        };
        self.control()
            .sandboxes
            .kill_matching(project, doomed)
            .await?;
        self.drop_results(project, name, current).await
    }
}
