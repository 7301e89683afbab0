//! Has control review projects' shares of the disk while it is short, and tells it what their uploads and results take.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use aenv_control::{DiskShares, Kind};
use aenv_model::Project;
use aenv_node_api::DiskSpace;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::{Graph, Result};

/// At this speed, a project takes no more than a tenth of what is free between two looks.
const BYTES_A_SECOND: f64 = 1e9;
const SOONEST: Duration = Duration::from_millis(50);
const LATEST: Duration = Duration::from_secs(2);
/// A disk may stay short for good, and measuring must not take more than a small share of the time.
const REST_PER_WORK: u32 = 10;
const NOTICEABLE_BYTES: u64 = 1 << 20;

pub(crate) async fn watch(graph: Graph) {
    let mut last_free = u64::MAX;
    loop {
        let began = Instant::now();
        let free = look(&graph).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot measure projects' shares of the disk");
            u64::MAX
        });
        let work = began.elapsed();
        // On a busy host a look is slow, and a long rest would let a writer get into the reserve.
        let is_filling = free.saturating_add(NOTICEABLE_BYTES) < last_free;
        let rest = if is_filling {
            work
        } else {
            work * REST_PER_WORK
        };
        let safe = Duration::from_secs_f64(free as f64 / 10.0 / BYTES_A_SECOND);
        last_free = free;
        sleep(safe.max(rest).clamp(SOONEST, LATEST)).await;
    }
}

/// Gives what is free on the fullest disk.
async fn look(graph: &Graph) -> Result<u64> {
    let shares = &graph.control().disk_shares;
    let tenants = shares.tenants();
    let status = rustix::fs::statvfs(&graph.0.scratch).map_err(std::io::Error::from)?;
    let own = DiskSpace {
        total: status.f_blocks * status.f_frsize,
        free: status.f_bavail * status.f_frsize,
    };
    let mut spaces = vec![own];
    if !tenants.is_empty() {
        spaces.extend(shares.spaces().await?);
    }
    if !tenants.is_empty() && spaces.iter().copied().any(DiskShares::is_short) {
        let graph = graph.clone();
        let files = spawn_blocking(move || files_of(&graph, tenants)).await?;
        shares.review(files, own).await?;
    } else {
        shares.refuse_nobody();
    }
    Ok(spaces.iter().map(|space| space.free).min().unwrap_or(0))
}

fn files_of(graph: &Graph, tenants: BTreeSet<Project>) -> BTreeMap<Project, u64> {
    let of_project = |project: &Project| {
        let mut jobs = graph.control().names.list(project);
        jobs.retain(|entry| entry.definition.kind == Kind::Fork);
        let results = jobs
            .iter()
            .map(|job| bytes_under(&graph.results_folder(project, job.name())));
        bytes_under(&graph.0.blobs.folder(project)) + results.sum::<u64>()
    };
    let of_tenant = |tenant: Project| {
        let bytes = of_project(&tenant) + of_project(&tenant.dev());
        (tenant, bytes)
    };
    tenants.into_iter().map(of_tenant).collect()
}

fn bytes_under(folder: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
}
