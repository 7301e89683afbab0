//! The floor: CRIU or Firecracker restoring the same snapshot, as many at once as the server does.

use std::sync::Arc;

use aenv_backend::Parts;
use aenv_block::{BlockClient, BlockConfig};
use aenv_container::bare::BareCriu;
use aenv_firecracker::bare::BareFirecracker;
use aenv_guest::{Client, Dial, Link};
use aenv_node::Layout;
use aenv_node_api::BackendKind;
use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::memory::TouchedMemory;
use super::timing::{COMMAND, Sample, run, time};
use crate::host::{container, helper};
use crate::settings::Settings;

pub enum Bare {
    Criu(BareCriu),
    Firecracker(BareFirecracker),
}

impl Bare {
    /// Beside the running server of these settings, which has one snapshot with memory.
    pub async fn beside(settings: &Settings) -> Result<Self> {
        let layout = Layout(settings.home.canonicalize()?);
        let mut manifests = aenv_node::read_manifests(&layout.journal()).await?.into_iter();
        let manifest = manifests.find(|manifest| manifest.memory.is_some()).context("the template has no memory")?;
        let parts = Parts::open(&layout.parts())?;
        let (dir, transport) = (layout.block(), settings.block_transport);
        let block = BlockClient::new(BlockConfig { dir, store: layout.layers(), helper: helper("block"), transport });
        if manifest.backend == Some(BackendKind::Firecracker) {
            return BareFirecracker::new(block, &parts, &manifest).await.map(Self::Firecracker);
        }
        let (criu, directory) = (container::find_criu(settings)?, container::directory(&layout.0));
        BareCriu::new(criu, &directory, parts, block, &helper("container"), manifest).await.map(Self::Criu)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Criu(_) => "bare CRIU",
            Self::Firecracker(_) => "bare Firecracker",
        }
    }

    pub async fn restore(&self, count: u32) -> Result<Sample> {
        let _memory = TouchedMemory::for_children(count)?;
        match self {
            Self::Criu(bare) => time_restores(count, || bare.restore(), |it| it.dialer(), |it| it.kill()).await,
            Self::Firecracker(bare) => {
                time_restores(count, || bare.restore(), |it| Ok(it.dialer()), |it| it.kill()).await
            }
        }
    }
}

async fn time_restores<G, R: Future<Output = Result<G>>, K: Future<Output = Result<()>>>(
    count: u32,
    restore: impl Fn() -> R,
    dialer: impl Fn(&G) -> Result<Arc<dyn Dial>>,
    kill: impl Fn(G) -> K,
) -> Result<Sample> {
    let use_guest = async |guest: &G| {
        let link = Link::new();
        link.attach(dialer(guest)?, &Default::default()).await?;
        run(&Client::new(link), COMMAND).await
    };
    let restores = stream::iter(0..count).map(|_| restore()).buffer_unordered(aenv_node::parallelism());
    let (sample, guests) = time(restores.try_collect(), use_guest).await?;
    try_join_all(guests.into_iter().map(kill)).await.map(|_| sample)
}
