//! What a home holds on its host, shared by the node and its backend.

use std::ffi::OsString;
use std::path::PathBuf;

use aenv_backend::{Cgroups, Parts};
use aenv_block::{BlockClient, BlockConfig, Transport};
use aenv_image::LayerStore;
use aenv_net::Networks;
use anyhow::{Context, Result};

/// Where the node keeps things in a home.
#[derive(Clone, Debug)]
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn journal(&self) -> PathBuf {
        self.0.join("journal.db")
    }

    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    pub fn parts(&self) -> PathBuf {
        self.0.join("parts")
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    pub fn shares(&self) -> PathBuf {
        self.0.join("shares")
    }

    pub fn block(&self) -> PathBuf {
        self.0.join("block")
    }

    pub fn network(&self) -> PathBuf {
        self.0.join("network")
    }
}

#[derive(Clone)]
pub struct Host {
    pub home: PathBuf,
    pub store: LayerStore,
    pub parts: Parts,
    pub cgroups: Cgroups,
    pub block: BlockClient,
    pub networks: Networks,
}

impl Host {
    /// `block_helper` is the command that reaches [`aenv_block::block_server_main`].
    pub async fn open(
        home: PathBuf,
        network: aenv_net::Config,
        block_helper: Vec<OsString>,
        transport: Option<Transport>,
    ) -> Result<Self> {
        if let Err(error) = aenv_block::keep_udev_away() {
            tracing::warn!(%error, "cannot add the rule that keeps udev from probing sandboxes' disks");
        }
        let layout = Layout(home.clone());
        let block = BlockConfig {
            dir: layout.block(),
            store: layout.layers(),
            helper: block_helper,
            transport,
        };
        Ok(Self {
            store: LayerStore::new(layout.layers()).context("cannot open the layer store")?,
            parts: Parts::open(&layout.parts()).context("cannot open the snapshots' folder")?,
            block: BlockClient::new(block),
            networks: Networks::open(network)
                .await
                .context("cannot set up the sandboxes' network")?,
            cgroups: Cgroups::open(&home).context("cannot make cgroups")?,
            home,
        })
    }

    /// With no guest left: leaves no process, mount, link or cgroup. One failure stops no other step.
    pub async fn release(&self) -> Result<()> {
        let (block, networks, cgroups) = tokio::join!(
            self.block.shutdown(),
            self.networks.shutdown(),
            self.cgroups.close()
        );
        block?;
        networks?;
        cgroups
    }
}
