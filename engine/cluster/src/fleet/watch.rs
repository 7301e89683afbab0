//! Keeping the records true to one member until it is lost, and then giving up what ran on it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aenv_model::{Error, Result};
use aenv_node_api::State;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use super::member::Member;
use super::sandboxes::Sandboxes;
use super::snapshots::Snapshots;
use crate::protocol::{Order, Report};

const RETRY: Duration = Duration::from_millis(250);
/// A node answers a watch within two seconds.
const WATCH_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a new scheduler waits for what the last one asked of a node.
const LEFTOVER_WORK: Duration = Duration::from_secs(60);

pub struct Watch {
    pub shared: Arc<Shared>,
    pub sandboxes: Sandboxes,
    pub snapshots: Snapshots,
    pub member: Arc<Member>,
}

impl Watch {
    pub async fn run(self) {
        let member = &self.member;
        if !member.lost.is_cancelled() {
            tracing::info!("node {} has joined", member.name);
            member.lost.run_until_cancelled(self.follow()).await;
            tracing::warn!("node {} is lost, or has left", member.name);
        }
        self.sandboxes.settle_all_on(member).await;
    }

    async fn follow(&self) {
        let member = &self.member;
        let began = Instant::now();
        let mut since = None;
        let mut listed = HashMap::new();
        let mut has_listed = false;
        let mut is_settled = false;
        loop {
            let round = async {
                if !has_listed {
                    self.snapshots.compare(member).await?;
                    has_listed = true;
                }
                Ok(member.try_order::<Report>(&Order::Watch { since }).await?)
            };
            let silent = |_| Err(Error::internal(format!("node {} is silent", member.name)));
            let report = timeout(WATCH_TIMEOUT, round).await.unwrap_or_else(silent);
            let needs_a_look = |report: &&Report| {
                let has_news =
                    report.since.is_none() || !report.changed.is_empty() || !report.gone.is_empty();
                has_news || !member.is_in_step.load(SeqCst)
            };
            if let Some(report) = report.as_ref().ok().filter(needs_a_look) {
                listed.retain(|id, _| report.since.is_some() && !report.gone.contains(id));
                listed.extend(report.changed.iter().map(|it| (it.id.clone(), it.clone())));
                let repairs = self.sandboxes.compare(member, &listed);
                if !is_settled {
                    let is_busy = listed
                        .values()
                        .any(|it| matches!(it.state(), State::Pausing | State::Resuming));
                    let _ = timeout(LEFTOVER_WORK, join_all(repairs)).await;
                    is_settled = !is_busy || began.elapsed() > LEFTOVER_WORK;
                }
            }
            self.note_round(&report, is_settled);
            since = report.ok().filter(|_| is_settled).map(|report| report.id);
            if since.is_none() {
                sleep(RETRY).await;
            }
        }
    }

    fn note_round(&self, report: &Result<Report>, is_settled: bool) {
        self.shared
            .state()
            .change_entry(self.member.index, |entry| {
                if entry.member.epoch != self.member.epoch {
                    return;
                }
                match report {
                    Ok(report) => {
                        entry.heard_at = Instant::now();
                        entry.disks.clone_from(&report.disks);
                    }
                    Err(error) if entry.answers != Some(false) => tracing::warn!("{error}"),
                    Err(_) => {}
                }
                entry.answers = Some(report.is_ok());
                entry.silence = report.as_ref().err().map(ToString::to_string);
                entry.is_settled = is_settled;
            });
    }
}
