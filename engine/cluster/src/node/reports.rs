//! Telling the scheduler what has changed since it last heard.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_model::Result;
use aenv_node_api::{GetDiskSpace, ListSandboxes, Node, SandboxId, SandboxStatus, State};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::protocol::Report;

pub struct Reports {
    node: Arc<dyn Node>,
    urgent_changes: watch::Receiver<u64>,
    last: Mutex<Option<Told>>,
}

/// What the scheduler knows if it has had the last report.
struct Told {
    id: u64,
    urgent_changes: u64,
    sandboxes: HashMap<SandboxId, SandboxStatus>,
}

impl Reports {
    pub fn new(node: Arc<dyn Node>) -> Self {
        let (counter, urgent_changes) = watch::channel(0);
        tokio::spawn(count_changes(node.clone(), node.changes(), counter));
        Self {
            node,
            urgent_changes,
            last: Mutex::default(),
        }
    }

    /// To a scheduler that has missed a report, it lists every sandbox at once.
    pub async fn next(&self, since: Option<u64>, longest_wait: Duration) -> Result<Report> {
        let told = self
            .last
            .lock()
            .take()
            .filter(|told| Some(told.id) == since);
        let mut changes = self.urgent_changes.clone();
        if let Some(told) = &told {
            let news = changes.wait_for(|count| *count != told.urgent_changes);
            let _ = tokio::time::timeout(longest_wait, news).await;
        }
        let urgent_changes = *changes.borrow();
        let listed = self.node.ask(ListSandboxes()).await?;
        let since = told.as_ref().map(|told| told.id);
        let mut sandboxes = told.map(|told| told.sandboxes).unwrap_or_default();
        let ids: HashSet<_> = listed.iter().map(|status| &status.id).collect();
        let gone = sandboxes.extract_if(|id, _| !ids.contains(id));
        let gone = gone.map(|(id, _)| id).collect();
        let is_news = |status: &SandboxStatus| sandboxes.get(&status.id) != Some(status);
        let changed: Vec<_> = listed.into_iter().filter(is_news).collect();
        sandboxes.extend(changed.iter().map(|it| (it.id.clone(), it.clone())));
        let id = rand::random();
        *self.last.lock() = Some(Told {
            id,
            urgent_changes,
            sandboxes,
        });
        Ok(Report {
            id,
            since,
            changed,
            gone,
            disks: self.node.ask(GetDiskSpace()).await.unwrap_or_default(),
        })
    }
}

/// Counts the changes that a node makes unasked, which the scheduler must hear of at once.
async fn count_changes(
    node: Arc<dyn Node>,
    mut statuses: mpsc::UnboundedReceiver<SandboxStatus>,
    counter: watch::Sender<u64>,
) {
    let mut evicted = HashSet::new();
    while let Some(status) = statuses.recv().await {
        if status.is_evicted != evicted.contains(&status.id) {
            // It is listed afresh, as a sandbox that is killed gets no last status.
            let sandboxes = node.ask(ListSandboxes()).await.unwrap_or_default();
            evicted = sandboxes
                .into_iter()
                .filter(|it| it.is_evicted)
                .map(|it| it.id)
                .collect();
        } else if status.state() != State::Stopped {
            continue;
        }
        counter.send_modify(|count| *count += 1);
    }
}
