//! Tells those who watch a project that something in it has changed. They then ask for what they show.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_model::Project;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    /// Warm spares too, and so pools.
    Sandboxes,
    /// Which names there are, and their states.
    Names,
    /// The steps, logs and children of builds and jobs.
    Builds,
    /// What is recorded over time.
    Series,
}

const TOPICS: [Topic; 4] = [Topic::Sandboxes, Topic::Names, Topic::Builds, Topic::Series];

/// How often each topic has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revisions([u64; TOPICS.len()]);

impl Revisions {
    pub fn of(self, topic: Topic) -> u64 {
        self.0[topic as usize]
    }

    pub fn changed_since(self, earlier: Self) -> impl Iterator<Item = Topic> {
        TOPICS
            .into_iter()
            .filter(move |topic| self.of(*topic) != earlier.of(*topic))
    }
}

/// A handle: clones share one state. No other lock is taken under its own.
#[derive(Clone, Default)]
pub struct Changes(Arc<Mutex<HashMap<Project, watch::Sender<Revisions>>>>);

impl Changes {
    /// Call it once the change can be seen.
    pub fn announce(&self, project: &Project, topic: Topic) {
        let mut projects = self.0.lock();
        let sender = projects.entry(project.clone()).or_default();
        sender.send_modify(|revisions| revisions.0[topic as usize] += 1);
    }

    pub fn revisions(&self, project: &Project) -> Revisions {
        let projects = self.0.lock();
        let sender = projects.get(project);
        sender.map(|sender| *sender.borrow()).unwrap_or_default()
    }

    pub fn watch(&self, project: &Project) -> watch::Receiver<Revisions> {
        self.0
            .lock()
            .entry(project.clone())
            .or_default()
            .subscribe()
    }
}
