//! Works through a plan's graph: a node starts once everything that it needs has been applied.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_control::{Definition, Target};
use aenv_dsl::Kind;
use aenv_model::{Authority, Project};
use futures::Stream;
use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::declaration::{Outcome, definition};
use crate::graph::Intent;
use crate::marks::Marks;
use crate::pins::Pins;
use crate::plan::Planned;
use crate::volume_reads::OpenReads;
use crate::wire::{Action, Change, Event, Request, Summary};
use crate::work::{Reporter, Work};
use crate::{Error, Graph, Result, blobs};

const HEARTBEAT: Duration = Duration::from_secs(5);

impl Graph {
    /// Plans, and then applies in the background. Dropping the stream cancels the apply, and keeps what is finished.
    pub async fn apply(
        &self,
        project: &Project,
        authority: Authority,
        request: Request,
    ) -> Result<impl Stream<Item = Event> + Send + use<>> {
        let subject = match request
            .spec
            .nodes
            .first()
            .filter(|_| request.options.unowned)
        {
            Some(node) => node.name.clone(),
            None => request.spec.file.to_string_lossy().into_owned(),
        };
        let lock = self.lock_file(project, &subject).await?;
        let intent = self.intent(project, authority, request, true).await?;
        let marks = self.claim_blobs(project, &intent)?;
        if let Some(new) = &intent.new_limits {
            self.control()
                .projects
                .set_limits(project, new.limits)
                .await?;
        }
        for (reference, pin) in &intent.moved {
            Pins {
                graph: self,
                project,
                file: intent.file.as_deref(),
            }
            .save(reference, pin)
            .await?;
        }
        self.move_file(project, &intent).await?;
        let reads = self.volume_reads(project).open(&intent).await?;

        let (sender, receiver) = mpsc::unbounded_channel();
        let cancel = self.control().stopping().child_token();
        let report: Reporter = Arc::new(move |event| drop(sender.send(event)));
        let apply = Apply {
            graph: self.clone(),
            project: project.to_owned(),
            intent,
            report,
            cancel: cancel.clone(),
        };
        tokio::spawn(async move {
            let report = apply.report.clone();
            let summary = Arc::new(apply).run(reads).await;
            drop((marks, lock));
            report(Event::Done { summary });
        });
        Ok(futures::stream::unfold(
            Some((receiver, cancel.drop_guard())),
            |state| async {
                let (mut receiver, guard) = state?;
                let event = tokio::time::timeout(HEARTBEAT, receiver.recv())
                    .await
                    .unwrap_or(Some(Event::Alive))?;
                let more = !matches!(event, Event::Done { .. });
                Some((event, more.then_some((receiver, guard))))
            },
        ))
    }

    fn claim_blobs(&self, project: &Project, intent: &Intent) -> Result<Marks> {
        let marks = self.0.in_use.marks();
        let mut seen = HashSet::new();
        for node in intent.plan.dag.node_weights() {
            for digest in node.recipe.blobs().filter(|digest| seen.insert(*digest)) {
                marks.mark(blobs::mark(project, digest));
                self.0.blobs.arrived(project, digest);
                self.0
                    .blobs
                    .path(project, digest)
                    .map_err(|error| error.at(node.recipe.place))?;
            }
        }
        Ok(marks)
    }
}

struct Apply {
    graph: Graph,
    project: Project,
    intent: Intent,
    report: Reporter,
    cancel: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// For this many other nodes.
    Waiting(usize),
    Applied,
    Failed,
}

struct Progress {
    states: Vec<State>,
    ready: VecDeque<NodeIndex>,
    summary: Summary,
}

impl Apply {
    async fn run(self: Arc<Self>, reads: OpenReads) -> Summary {
        let dag = &self.intent.plan.dag;
        (self.report)(Event::Plan {
            changes: self.intent.changes(),
        });
        let states = dag
            .node_indices()
            .map(|node| State::Waiting(dag.neighbors_directed(node, Incoming).count()));
        let ready = dag.externals(Incoming).collect();
        let mut progress = Progress {
            states: states.collect(),
            ready,
            summary: Summary::default(),
        };
        if let Some(new) = &self.intent.new_limits {
            let Change {
                kind, name, action, ..
            } = new.change.clone();
            progress.summary.updated += 1;
            (self.report)(Event::Finished {
                kind,
                name,
                action,
                millis: 0,
            });
        }
        let mut queued = VecDeque::new();
        let mut running = JoinSet::new();
        let mut tasks = HashMap::new();

        loop {
            let stopping = self.cancel.is_cancelled()
                || (progress.summary.failed > 0 && !self.intent.options.keep_going);
            let mut deferred = Vec::new();
            while let Some(node) = progress.ready.pop_front() {
                match &dag[node] {
                    planned if planned.action == Action::Keep => {
                        self.settle(&mut progress, node, Ok(()))
                    }
                    _ if stopping => {}
                    planned if planned.is_deferred() => deferred.push(node),
                    _ => queued.push_back(node),
                }
            }
            if !deferred.is_empty() {
                self.defer(&mut progress, deferred).await;
                continue;
            }
            // Wider than the host's bound on builds, since jobs and pools mostly wait.
            while !stopping && running.len() < 2 * self.graph.0.width {
                let Some(node) = queued.pop_front() else {
                    break;
                };
                let apply = self.clone();
                tasks.insert(
                    running.spawn(async move { apply.node(node).await }).id(),
                    node,
                );
            }
            let (task, result) = match running.join_next_with_id().await {
                Some(Ok(finished)) => finished,
                Some(Err(error)) => (error.id(), Err(error.into())),
                None => break,
            };
            let node = tasks.remove(&task);
            if let Some(node) = node.filter(|_| result.is_ok() || !self.cancel.is_cancelled()) {
                self.settle(&mut progress, node, result);
            }
        }
        let is_applied = |node: NodeIndex| progress.states[node.index()] == State::Applied;
        if let Err(error) = self
            .graph
            .volume_reads(&self.project)
            .close(&self.intent.plan, reads, is_applied)
            .await
        {
            tracing::warn!(
                "cannot record the state of volumes, so what wrote to them may run again: {error}"
            );
        }
        self.conclude(progress).await
    }

    fn settle(&self, progress: &mut Progress, node: NodeIndex, result: Result<()>) {
        let dag = &self.intent.plan.dag;
        let Planned { recipe, action, .. } = &dag[node];
        if let Err(error) = result {
            progress.states[node.index()] = State::Failed;
            progress.summary.failed += 1;
            let failure = error.at(recipe.place);
            return (self.report)(Event::Failed {
                kind: recipe.kind,
                name: recipe.name.clone(),
                failure,
            });
        }
        progress.states[node.index()] = State::Applied;
        match action {
            Action::Create => progress.summary.created += 1,
            Action::Update => progress.summary.updated += 1,
            Action::Keep | Action::Remove => progress.summary.kept += 1,
        }
        for dependent in dag.neighbors(node) {
            if let State::Waiting(needs) = &mut progress.states[dependent.index()] {
                *needs -= 1;
                if *needs == 0 {
                    progress.ready.push_back(dependent);
                }
            }
        }
    }

    /// Records lazy nodes, all in one transaction.
    async fn defer(&self, progress: &mut Progress, nodes: Vec<NodeIndex>) {
        let dag = &self.intent.plan.dag;
        let definitions = nodes
            .iter()
            .map(|node| self.definition(&dag[*node], None, Outcome::default()))
            .collect();
        match self
            .graph
            .control()
            .pools
            .define(&self.project, definitions, self.intent.options.adopt)
            .await
        {
            Ok(()) => {
                (self.report)(Event::Declared { count: nodes.len() });
                nodes
                    .into_iter()
                    .for_each(|node| self.settle(progress, node, Ok(())));
            }
            Err(error) => self.settle(progress, nodes[0], Err(error)),
        }
    }

    async fn conclude(
        &self,
        Progress {
            states,
            mut summary,
            ..
        }: Progress,
    ) -> Summary {
        let dag = &self.intent.plan.dag;
        summary.cancelled = self.cancel.is_cancelled();
        for node in dag
            .node_indices()
            .filter(|node| matches!(states[node.index()], State::Waiting(_)))
        {
            let Planned { recipe, action, .. } = &dag[node];
            if *action == Action::Keep {
                summary.kept += 1;
                continue;
            }
            let unmet = dag
                .neighbors_directed(node, Incoming)
                .find(|need| states[need.index()] != State::Applied);
            let reason = match unmet {
                _ if summary.cancelled => "the apply was cancelled".to_owned(),
                Some(need) => format!("it needs {:?}", dag[need].recipe.name),
                None => "another node failed; --keep-going carries on".to_owned(),
            };
            summary.skipped += 1;
            (self.report)(Event::Skipped {
                kind: recipe.kind,
                name: recipe.name.clone(),
                reason,
            });
        }

        let options = &self.intent.options;
        let prune = options.prune && summary.succeeded();
        let mut removals = self.intent.plan.removals.clone();
        removals
            .retain(|removal| prune && (removal.kind != Kind::Volume || options.delete_volumes));
        if let (Some(file), Some(first)) = (&self.intent.file, removals.first().cloned()) {
            match self.graph.remove(&self.project, file, &removals).await {
                Ok(()) => {
                    summary.removed = removals.len();
                    for Change {
                        kind, name, action, ..
                    } in removals
                    {
                        (self.report)(Event::Finished {
                            kind,
                            name,
                            action,
                            millis: 0,
                        });
                    }
                }
                Err(error) => {
                    summary.failed += 1;
                    let failure = error.during("pruning failed");
                    (self.report)(Event::Failed {
                        kind: first.kind,
                        name: first.name,
                        failure,
                    });
                }
            }
        }
        summary.undeclared = self.intent.plan.removals.len() - summary.removed;
        summary
    }

    async fn node(&self, node: NodeIndex) -> Result<()> {
        let planned = &self.intent.plan.dag[node];
        let kind = planned.recipe.kind;
        let name = &planned.recipe.name;
        let began = Instant::now();
        (self.report)(Event::Started {
            kind,
            name: name.clone(),
        });
        let work = Work {
            file: self.intent.file.clone(),
            secrets: self.intent.secrets.clone(),
            forced: planned.forced,
            ..Work::new(
                &self.graph,
                &self.project,
                planned.recipe.clone(),
                self.report.clone(),
                self.cancel.clone(),
            )
        };
        match kind {
            Kind::Project => return Err(Error::internal("a project is not a node")),
            Kind::Volume => {
                let file = self
                    .intent
                    .file
                    .as_deref()
                    .ok_or_else(|| Error::invalid("a volume needs a file"))?;
                self.graph
                    .control()
                    .volumes
                    .declare(&self.project, name, file, self.intent.options.adopt)
                    .await?;
            }
            Kind::Template | Kind::Group | Kind::Snapshot | Kind::Pool => {
                self.named(planned, &work).await?
            }
            Kind::Fork if planned.recipe.is_job() => self.job(planned, &work).await?,
            Kind::Fork => {
                let children = work.keep_running(planned.keys.build).await?;
                self.define(
                    planned,
                    None,
                    Outcome {
                        children,
                        ..Outcome::default()
                    },
                )
                .await?;
                self.graph
                    .retire_fork(&self.project, name, Some(planned.keys.build))
                    .await?;
            }
        }
        let millis = began.elapsed().as_millis() as u64;
        (self.report)(Event::Finished {
            kind,
            name: name.clone(),
            action: planned.action,
            millis,
        });
        Ok(())
    }

    /// Until the name is defined anew, its last good version stays in service.
    async fn named(&self, planned: &Planned, work: &Work) -> Result<()> {
        let control = self.graph.control();
        let name = &planned.recipe.name;
        let old = control.names.get(&self.project, name);
        let reusable = old
            .as_ref()
            .filter(|_| !planned.rebuild && planned.recipe.kind != Kind::Pool);
        let held = match reusable.and_then(|entry| entry.declared_target()) {
            Some(target) => work.resettle(target).await?,
            None => work.build().await?,
        };
        self.define(planned, Some(held.target.clone()), Outcome::default())
            .await?;
        if old.is_some_and(|old| old.definition.kind == aenv_control::Kind::Fork) {
            self.graph.retire_fork(&self.project, name, None).await?;
        }
        if let Some(pool) = planned.recipe.pool.filter(|pool| pool.warm > 0) {
            work.step(format!("starting {} warm", pool.warm), false);
            work.or_cancel(control.pools.filled(&self.project, name))
                .await??;
        }
        Ok(())
    }

    async fn job(&self, planned: &Planned, work: &Work) -> Result<()> {
        let name = &planned.recipe.name;
        // A first run is given its name at once, so that its results can be read, and destroyed, if it is cut short.
        let old = self.graph.control().names.get(&self.project, name);
        let head = old
            .as_deref()
            .map(crate::declaration::Head::read)
            .transpose()?
            .flatten();
        if old.is_none() || head.is_some_and(|head| head.unfinished) {
            self.define(
                planned,
                None,
                Outcome {
                    unfinished: true,
                    ..Outcome::default()
                },
            )
            .await?;
        }
        let profile = work.run_job(planned.keys.build).await?;
        self.define(
            planned,
            None,
            Outcome {
                profile: Some(profile),
                ..Outcome::default()
            },
        )
        .await?;
        self.graph
            .retire_fork(&self.project, name, Some(planned.keys.build))
            .await
    }

    fn definition(
        &self,
        planned: &Planned,
        target: Option<Target>,
        outcome: Outcome,
    ) -> (Definition, Option<Target>) {
        let spec = &self.intent.spec;
        let written_in = spec
            .files
            .get(planned.recipe.place.file as usize)
            .unwrap_or(&spec.file);
        (
            definition(
                planned,
                self.intent.file.as_deref(),
                written_in.to_string_lossy().into_owned(),
                outcome,
            ),
            target,
        )
    }

    async fn define(
        &self,
        planned: &Planned,
        target: Option<Target>,
        outcome: Outcome,
    ) -> Result<()> {
        let definitions = vec![self.definition(planned, target, outcome)];
        self.graph
            .control()
            .pools
            .define(&self.project, definitions, self.intent.options.adopt)
            .await
    }
}
