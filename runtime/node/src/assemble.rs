//! Joining the files of several services into the snapshot of a group.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use aenv_backend::{Filesystem, Group, Manifest, StoredService, StoredShare};
use aenv_model::{ErrorKind, MAX_SERVICES};
use aenv_node_api::{Assemble, SnapshotInfo, VolumeId};
use anyhow::Result;

use crate::error::refuse;
use crate::snapshots::{Snapshot, Snapshots};

/// `files` has the snapshot of each service, in order.
pub async fn assemble(
    snapshots: &Snapshots,
    request: Assemble,
    files: Vec<Arc<Snapshot>>,
) -> Result<SnapshotInfo> {
    snapshots.check_unused(&request.snapshot)?;
    check(&request, &files)?;
    let shared: BTreeSet<_> = request
        .services()
        .flat_map(|it| &it.service.shares)
        .map(|share| &share.name)
        .collect();
    let empty_share = |name: &String| StoredShare {
        name: name.clone(),
        volume: VolumeId::random(),
        content: Filesystem {
            layers: Vec::new(),
            mib: request.main.machine.disk_mib,
        },
    };
    let shares = shared.into_iter().map(empty_share).collect();
    let others = request.others.into_iter().zip(&files[1..]);
    let others = others.map(|(other, files)| StoredService {
        service: other.service,
        machine: other.machine,
        defaults: other.defaults,
        manifest: Arc::new(files.manifest.without_memory()),
    });
    let group = Group {
        main: request.main.service,
        others: others.collect(),
        shares,
    };
    let snapshot = snapshots.keep(Manifest {
        group: Some(Box::new(group)),
        ..files[0].manifest.without_memory()
    });
    snapshots.add_durably(request.snapshot, snapshot).await
}

fn check(request: &Assemble, files: &[Arc<Snapshot>]) -> Result<()> {
    let names: HashSet<_> = request.services().map(|it| &it.service.name).collect();
    let refusal = if files.len() > MAX_SERVICES {
        format!("a group has at most {MAX_SERVICES} services")
    } else if names.len() != files.len() {
        "each service of a group needs a name of its own".to_owned()
    } else if files.iter().any(|it| it.manifest.group.is_some()) {
        "a service cannot be a group: list its services in this one".to_owned()
    } else {
        return Ok(());
    };
    Err(refuse(ErrorKind::Invalid, refusal))
}
