//! What users, builds and the host do. Any of it may be refused.

use aenv_node_api::CaptureKind;
use rand::seq::IndexedRandom;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Create,
    Claim,
    ForkName,
    Fork,
    Pause,
    Connect,
    Visit,
    Snapshot,
    Rollback,
    Expire,
    Kill,
    Work,
    Warm,
    DefineTemplate,
    DefinePool,
    RemoveName,
    RemovePool,
    Limit,
    CreateVolume,
    DeleteVolume,
    Collect,
    Die,
    Evict,
    WakeEvicted,
    RunShortOfMemory,
}

/// Each with how often it comes.
const VERBS: [(Verb, u32); 25] = {
    use Verb::*;
    [
        (Create, 6),
        (Claim, 10),
        (ForkName, 3),
        (Fork, 4),
        (Pause, 7),
        (Connect, 7),
        (Visit, 3),
        (Snapshot, 4),
        (Rollback, 4),
        (Expire, 2),
        (Kill, 8),
        (Work, 4),
        (Warm, 2),
        (DefineTemplate, 2),
        (DefinePool, 4),
        (RemoveName, 2),
        (RemovePool, 1),
        (Limit, 4),
        (CreateVolume, 3),
        (DeleteVolume, 2),
        (Collect, 1),
        (Die, 3),
        (Evict, 3),
        (WakeEvicted, 1),
        (RunShortOfMemory, 1),
    ]
};

/// The first two are defined, and the last is a snapshot's.
const NAMES: [&str; 3] = ["snap", "plain", "saved"];

#[derive(Debug)]
pub struct Operation {
    pub verb: Verb,
    pub project: Project,
    /// Chooses the sandbox, the name or the count.
    number: u32,
    /// Chooses between the verb's two forms.
    flag: bool,
}

impl Operation {
    pub fn first_definitions() -> Vec<Self> {
        let define = |project: Project| {
            [Verb::DefinePool, Verb::DefineTemplate].map(|verb| Self {
                verb,
                project: project.clone(),
                number: 2,
                flag: false,
            })
        };
        projects().into_iter().flat_map(define).collect()
    }

    pub fn several(chance: &mut StdRng) -> Vec<Self> {
        let count = chance.random_range(1..10);
        let draw = |_| Self {
            verb: VERBS
                .choose_weighted(chance, |(_, weight)| *weight)
                .unwrap()
                .0,
            project: if chance.random_bool(0.6) {
                PROJECT.clone()
            } else {
                projects().choose(chance).unwrap().clone()
            },
            number: chance.random_range(0..60),
            flag: chance.random_bool(0.3),
        };
        (0..count).map(draw).collect()
    }

    pub fn changes_volumes(&self) -> bool {
        matches!(self.verb, Verb::CreateVolume | Verb::DeleteVolume)
    }

    /// For [`Verb::Limit`].
    pub fn limit(&self) -> Option<u32> {
        Some(2 + self.number % 8).filter(|_| !self.number.is_multiple_of(7))
    }

    fn pick<T: Clone>(&self, choices: &[T]) -> Option<T> {
        choices
            .get(self.number as usize % choices.len().max(1))
            .cloned()
    }

    fn request(&self) -> Request {
        let mounts = if self.flag {
            vec![Mount {
                volume: "data".into(),
                path: "/data".into(),
            }]
        } else {
            Vec::new()
        };
        let on_timeout = if self.number < 30 {
            OnTimeout::Pause
        } else {
            OnTimeout::Kill
        };
        let lifecycle = Some(Lifecycle {
            on_timeout,
            auto_resume: self.number < 15,
            ..Lifecycle::default()
        });
        Request {
            mounts,
            lifecycle,
            ..Request::default()
        }
    }
}

impl Server<'_> {
    pub async fn perform(&self, operation: &Operation) {
        let Err(error) = self.try_to(operation).await else {
            return;
        };
        // Control has no failure of its own: one that is no refusal is the node's.
        let is_the_nodes = [
            "the node failed",
            "the answer was lost",
            "a warm sandbox stopped",
        ]
        .iter()
        .any(|text| error.message.contains(text));
        assert!(
            error.kind != ErrorKind::Internal || is_the_nodes,
            "{operation:?}: {error}"
        );
    }

    async fn try_to(&self, operation: &Operation) -> Result<()> {
        let Control {
            starts,
            sandboxes,
            names,
            pools,
            volumes,
            projects,
            ..
        } = &self.control;
        let &Operation {
            verb,
            ref project,
            number,
            flag,
        } = operation;
        let name = operation.pick(&NAMES).unwrap();
        let id = operation
            .pick(&sandboxes.list(project))
            .map_or_else(SandboxId::random, |sandbox| sandbox.id.clone());
        let guest = operation
            .pick(&Vec::from_iter(self.node.ids()))
            .unwrap_or_else(SandboxId::random);
        let profile = if flag {
            with_hook("fail in child 1")
        } else {
            Profile::default()
        };
        match verb {
            Verb::Create => {
                self.promise([starts.create(project, name, operation.request()).await])?
            }
            Verb::Claim => {
                self.promise([starts.create(project, "pool", operation.request()).await])?
            }
            Verb::ForkName => self.promise(
                starts
                    .fork(project, name, 2 + number % 2, operation.request())
                    .await?,
            )?,
            Verb::Fork => self.promise(
                starts
                    .fork_sandbox(
                        project,
                        &id,
                        2,
                        Request {
                            boot: flag,
                            ..Request::default()
                        },
                    )
                    .await?,
            )?,
            Verb::Pause => sandboxes.pause(project, &id, !flag).await?,
            Verb::Connect => drop(
                sandboxes
                    .connect(
                        project,
                        &id,
                        Connect {
                            boot: flag,
                            ..Connect::default()
                        },
                    )
                    .await?,
            ),
            Verb::Visit => drop(sandboxes.visit(&id).await?),
            Verb::Snapshot => drop(
                sandboxes
                    .snapshot(project, &id, Some("saved".into()), !flag)
                    .await?,
            ),
            Verb::Rollback => sandboxes.rollback(project, &id, name).await?,
            Verb::Expire => {
                self.promises.lock().ended.insert(id.clone());
                sandboxes.set_timeout(project, &id, 0).await?;
            }
            Verb::Kill => {
                self.promises.lock().ended.insert(id.clone());
                sandboxes.kill(project, &id).await?;
                assert!(
                    !self.node.ids().contains(&id) && sandboxes.find(&id).is_none(),
                    "{id} outlived its kill"
                );
            }
            Verb::Work => {
                let held = names.resolve(project, name).await?;
                let work = starts
                    .start_work(
                        project,
                        &held.target,
                        WorkOptions {
                            on_fork: !flag,
                            ..WorkOptions::default()
                        },
                    )
                    .await?;
                work.capture(CaptureKind::Step).await?;
                // Otherwise it is dropped.
                if number < 30 {
                    work.kill().await?;
                }
            }
            Verb::Warm => drop(pools.warm(project, name, 1 + number % 4, 600).await?),
            Verb::DefineTemplate => {
                let held = capture(&self.control, self.node, profile);
                pools
                    .define(project, vec![template("plain", Some(&held))], false)
                    .await?;
            }
            Verb::DefinePool => {
                let held = capture(&self.control, self.node, profile);
                let pool = pool_of("snap", Some(&held), number % 4, Some(POOL_MAX));
                pools
                    .define(project, vec![template("snap", Some(&held)), pool], false)
                    .await?;
            }
            Verb::RemoveName => drop(names.remove(project, vec![name.into()]).await?),
            Verb::RemovePool => drop(names.remove(project, vec!["pool".into()]).await?),
            Verb::Limit => {
                projects
                    .set_limits(
                        &project.owner(),
                        Limits {
                            sandboxes: operation.limit(),
                            builds: None,
                        },
                    )
                    .await?
            }
            Verb::CreateVolume => drop(volumes.create(project, "data").await?),
            Verb::DeleteVolume => {
                // After a failure the files may be gone already, so its user asks again.
                while let Err(error) = volumes.delete(project, "data").await {
                    if error.kind != ErrorKind::Internal {
                        return Err(error);
                    }
                }
            }
            Verb::Collect => drop(collect(&self.control).await?),
            Verb::Die => self.node.crash(&guest, "out of memory"),
            Verb::Evict => self.node.evict(&guest),
            Verb::WakeEvicted => self.node.wake_evicted(),
            Verb::RunShortOfMemory => drop(self.node.run_short_of_memory().await),
        }
        Ok(())
    }

    /// Gives the first failure.
    fn promise(&self, children: impl IntoIterator<Item = Result<Arc<Sandbox>>>) -> Result<()> {
        let children: Vec<_> = children.into_iter().collect();
        for child in children.iter().flatten() {
            let is_new = self.promises.lock().handed_out.insert(child.id.clone());
            assert!(is_new, "{} was handed out twice", child.id);
        }
        children.into_iter().try_for_each(|child| child.map(drop))
    }
}
