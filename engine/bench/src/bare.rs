//! The floor: CRIU or Firecracker restoring the same snapshot, as many at once as the server does.

use std::path::Path;
use std::sync::Arc;

use aenv_backend::{Manifest, Parts};
use aenv_block::{BlockClient, BlockConfig};
use aenv_container::Criu;
use aenv_container::bare::BareCriu;
use aenv_firecracker::bare::BareFirecracker;
use aenv_guest::{Client, Dial, Link};
use aenv_model::BackendKind;
use aenv_node::Layout;
use anyhow::{Result, bail};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::Setup;
use crate::timing::{COMMAND, Sample, run, time, time_call};

pub enum Bare {
    Criu(Box<BareCriu>),
    Firecracker(BareFirecracker),
}

impl Bare {
    /// Beside the running server. Unless `criu` names another, it runs the server's, with no holder.
    pub async fn beside(
        setup: &Setup<'_>,
        criu: Option<&Path>,
        manifest: Manifest,
    ) -> Result<Self> {
        let layout = Layout(setup.home.clone());
        let parts = Parts::open(&layout.parts())?;
        let block = BlockClient::new(BlockConfig {
            dir: layout.block(),
            store: layout.layers(),
            helper: setup.block_helper.clone(),
            transport: setup.block_transport,
        });
        if manifest.backend == Some(BackendKind::Firecracker) {
            return BareFirecracker::new(block, &parts, &manifest)
                .await
                .map(Self::Firecracker);
        }
        let criu = criu.map_or_else(setup.find_criu, |path| Criu::at(path.to_owned()))?;
        BareCriu::new(
            criu,
            &setup.container_directory,
            parts,
            block,
            &setup.container_helper,
            manifest,
        )
        .await
        .map(|bare| Self::Criu(Box::new(bare)))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Criu(_) => "bare CRIU",
            Self::Firecracker(_) => "bare Firecracker",
        }
    }

    pub async fn restore(&self, count: u32) -> Result<Sample> {
        match self {
            Self::Criu(bare) => {
                time_restores(count, || bare.restore(), |it| it.dialer(), |it| it.kill()).await
            }
            Self::Firecracker(bare) => {
                time_restores(
                    count,
                    || bare.restore(),
                    |it| Ok(it.dialer()),
                    |it| it.kill(),
                )
                .await
            }
        }
    }

    /// It saves the processes alone, and does not wait for the disk.
    pub async fn dump(&self) -> Result<Sample> {
        let Self::Criu(bare) = self else {
            bail!("only CRIU's dumps are timed")
        };
        let guest = bare.restore().await?;
        let sample = time_call(bare.dump(&guest)).await?;
        guest.kill().await.map(|()| sample)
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
    let restores = stream::iter(0..count)
        .map(|_| restore())
        .buffer_unordered(aenv_node::parallelism());
    let (sample, guests) = time(restores.try_collect(), use_guest).await?;
    try_join_all(guests.into_iter().map(kill))
        .await
        .map(|_| sample)
}
