//! Works through a plan's graph: a node starts once everything that it needs has been applied.

mod node;
mod pacing;
mod spent;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use aenv_dsl::Kind;
use aenv_model::{Authority, Project};
use futures::Stream;
use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::pacing::Pacing;
use self::spent::Spent;
use crate::declaration::Outcome;
use crate::graph::Intent;
use crate::marks::Marks;
use crate::pins::Pins;
use crate::plan::Planned;
use crate::volume_reads::OpenReads;
use crate::wire::{Action, Change, Event, Request, Summary};
use crate::work::Reporter;
use crate::{Graph, Result, blobs};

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
        self.store_secrets(project, &intent).await?;
        self.mark_outdated(project, &intent.plan).await?;
        let reads = self.volume_reads(project).open(&intent).await?;
        self.note_plan(project, &intent).await?;

        let (sender, receiver) = mpsc::unbounded_channel();
        let cancel = self.control().stopping().child_token();
        let report: Reporter = Arc::new(move |event| drop(sender.send(event)));
        let apply = Apply {
            graph: self.clone(),
            project: project.to_owned(),
            pacing: Pacing::new(&intent, self.0.width),
            intent,
            report,
            cancel: cancel.clone(),
        };
        tokio::spawn(async move {
            let report = apply.report.clone();
            let apply = Arc::new(apply);
            let summary = apply.clone().run(reads).await;
            apply.graph.prepare_listings(vec![apply.project.clone()]);
            drop(apply);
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
    pacing: Pacing,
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
        if self.graph.0.mirror.is_some() {
            let forced = dag.node_weights().filter(|node| node.forced);
            let reruns = forced
                .map(|it| (it.recipe.name.clone(), it.context.run))
                .collect();
            (self.report)(Event::Resumable { reruns });
        }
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
        let mut load = 0;
        let mut spent = Spent::default();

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
            while !stopping && self.pacing.has_room(load) {
                let Some(node) = queued.pop_front() else {
                    break;
                };
                load += self.pacing.load_of(&dag[node]);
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
            load -= node.map_or(0, |node| self.pacing.load_of(&dag[node]));
            if let Some(node) = node.filter(|_| result.is_ok() || !self.cancel.is_cancelled()) {
                self.settle(&mut progress, node, result);
                spent.note_end_of(node, &self, &progress.states).await;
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
            if recipe.kind != Kind::Volume {
                self.graph
                    .note_skipped(&self.project, &recipe.name, &reason);
            }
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
}
