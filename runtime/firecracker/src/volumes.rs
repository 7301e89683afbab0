//! Volumes, which guests mount from the NFS server at their gateway.

use std::path::Path;
use std::time::Duration;

use aenv_backend::VolumeMount;
use aenv_net::{GATEWAY, GatewayListener, Networks};
use aenv_node_api::SandboxId;
use aenv_volume::{NFS_PORT, Nfs, nfs_mount};
use aenv_wire::init::NfsMount;
use anyhow::{Context, Result};
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct VolumeServer {
    nfs: Nfs,
    _serving: DropGuard,
}

impl VolumeServer {
    pub async fn start(key_file: &Path, networks: &Networks) -> Result<Self> {
        let nfs = Nfs::open(key_file)?;
        nfs.set_adopting(true);
        let listener = networks.listen(NFS_PORT).await?;
        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned(accept(
            listener,
            nfs.clone(),
            stop.clone(),
        )));
        Ok(Self {
            nfs,
            _serving: stop.drop_guard(),
        })
    }

    /// Makes these the only volumes that a sandbox can reach, and gives what its guest must mount.
    pub fn grant(&self, sandbox: &SandboxId, mounts: &[VolumeMount]) -> Result<Vec<NfsMount>> {
        let folders = |are_shares: bool| {
            let chosen = mounts.iter().filter(|mount| mount.is_share == are_shares);
            Vec::from_iter(chosen.map(|mount| (mount.volume.clone(), mount.directory.clone())))
        };
        self.nfs
            .export_with_shares(sandbox, &folders(false), &folders(true))
            .context("cannot share the sandbox's volumes")?;
        Ok(mounts
            .iter()
            .map(|mount| nfs_mount(GATEWAY, &mount.volume, &mount.path))
            .collect())
    }

    /// For a guest that may believe that it has locks on these, of which this server has not heard.
    pub fn expect_locks<'a>(
        &self,
        sandbox: &SandboxId,
        mounts: impl Iterator<Item = &'a VolumeMount>,
    ) {
        mounts.for_each(|mount| self.nfs.expect_locks(sandbox, &mount.directory));
    }

    pub fn holds_lock(&self, sandbox: &SandboxId) -> bool {
        self.nfs.holds_volume_lock(sandbox)
    }

    pub fn all_are_adopted(&self) {
        self.nfs.set_adopting(false);
    }

    pub fn revoke(&self, sandbox: &SandboxId) {
        // With nothing to open, it cannot fail.
        let _ = self.nfs.export(sandbox, &[]);
    }
}

async fn accept(listener: GatewayListener, nfs: Nfs, stop: CancellationToken) {
    loop {
        match listener.accept().await {
            Ok((stream, sandbox)) => {
                let nfs = nfs.clone();
                tokio::spawn(
                    stop.clone()
                        .run_until_cancelled_owned(async move { nfs.serve(stream, sandbox).await }),
                );
            }
            // Out of descriptors. The connection waits in the backlog.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
