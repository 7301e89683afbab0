//! What is kept in memory of sandboxes that can no longer be asked, so that one can still see what happened.
//!
//! Each project has limits of its own, so that a busy one pushes out nothing of another's.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use aenv_model::Project;
use aenv_node_api::SandboxId;
use aenv_wire::process::CommandLog;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use crate::Sandbox;

const DEPARTED_KEPT: usize = 500;
const OUTPUTS_KEPT: usize = 1000;
const OUTPUT_BYTES_KEPT: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Remains(Mutex<HashMap<Project, OfProject>>);

/// Each list has its oldest first.
#[derive(Default)]
struct OfProject {
    departed: VecDeque<Arc<Sandbox>>,
    /// Apart, since one job has more of them than are kept.
    children: VecDeque<Arc<Sandbox>>,
    outputs: VecDeque<Output>,
    bytes: usize,
}

#[derive(Clone)]
pub(crate) struct Output {
    sandbox: SandboxId,
    /// Its place among a group's services.
    service: usize,
    pub commands: Vec<CommandLog>,
    /// When it was last taken just before its guest was to go.
    pub final_at: Option<DateTime<Utc>>,
}

impl Output {
    fn bytes(&self) -> usize {
        let of_one = |it: &CommandLog| size_of::<CommandLog>() + it.command.len() + it.output.len();
        self.commands.iter().map(of_one).sum()
    }
}

impl Remains {
    pub fn add_departed(&self, sandbox: Arc<Sandbox>) {
        let mut projects = self.0.lock();
        let kept = projects.entry(sandbox.project.clone()).or_default();
        let list = match sandbox.child {
            Some(_) => &mut kept.children,
            None => &mut kept.departed,
        };
        if list.len() == DEPARTED_KEPT {
            list.pop_front();
        }
        list.push_back(sandbox);
    }

    pub fn departed(&self, project: &Project) -> Vec<Arc<Sandbox>> {
        let projects = self.0.lock();
        let kept = projects.get(project).into_iter();
        kept.flat_map(|kept| kept.departed.iter().chain(&kept.children))
            .cloned()
            .collect()
    }

    pub fn keep_output(
        &self,
        sandbox: &Sandbox,
        service: usize,
        commands: Vec<CommandLog>,
        is_final: bool,
    ) {
        let mut projects = self.0.lock();
        let kept = projects.entry(sandbox.project.clone()).or_default();
        let is_same = |it: &Output| it.sandbox == sandbox.id && it.service == service;
        let earlier = kept.outputs.iter().position(is_same);
        let earlier = earlier.and_then(|at| kept.outputs.remove(at));
        // A look that overlaps the final one saw no less.
        let final_at = is_final
            .then(Utc::now)
            .or(earlier.as_ref().and_then(|it| it.final_at));
        kept.bytes -= earlier.map_or(0, |it| it.bytes());
        let output = Output {
            sandbox: sandbox.id.clone(),
            service,
            commands,
            final_at,
        };
        kept.bytes += output.bytes();
        kept.outputs.push_back(output);
        while kept.outputs.len() > OUTPUTS_KEPT || kept.bytes > OUTPUT_BYTES_KEPT {
            kept.bytes -= kept.outputs.pop_front().map_or(0, |it| it.bytes());
        }
    }

    pub fn output(&self, sandbox: &Sandbox, service: usize) -> Option<Output> {
        let projects = self.0.lock();
        let mut outputs = projects.get(&sandbox.project)?.outputs.iter();
        outputs
            .find(|it| it.sandbox == sandbox.id && it.service == service)
            .cloned()
    }
}
