//! The floor: CRIU restoring the same snapshot, as many at once as the server does.

use std::time::Duration;

use aenv_backend::Parts;
use aenv_container::bare::{BareCriu, BareGuest};
use aenv_guest::{Client, Link};
use aenv_node::Layout;
use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::subject::Subject;
use super::{run_command, timed};
use crate::host::container;
use crate::settings::Settings;

pub struct Bare(BareCriu);

impl Bare {
    /// Absent unless the server runs containers.
    pub async fn beside(settings: &Settings, subject: &Subject) -> Result<Option<Self>> {
        if subject.status().await?.backend != "container" {
            return Ok(None);
        }
        let layout = Layout(settings.home.canonicalize()?);
        let mut manifests = aenv_node::read_manifests(&layout.journal()).await?.into_iter();
        let manifest = manifests.find(|manifest| manifest.memory.is_some()).context("the template has no memory")?;
        let (criu, parts) = (container::find_criu(settings)?.0, Parts::open(&layout.parts())?);
        Ok(Some(Self(BareCriu::new(criu, &container::directory(&layout.0), parts, manifest).await?)))
    }

    pub async fn restore(&self, count: u32) -> Result<Duration> {
        let (time, guests) = timed(async {
            let restores = stream::iter(0..count).map(|_| self.0.restore());
            let guests: Vec<_> = restores.buffer_unordered(aenv_node::parallelism()).try_collect().await?;
            try_join_all(guests.iter().map(use_guest)).await?;
            Ok(guests)
        })
        .await?;
        try_join_all(guests.into_iter().map(BareGuest::kill)).await.map(|_| time)
    }
}

async fn use_guest(guest: &BareGuest) -> Result<()> {
    let link = Link::new();
    link.attach(guest.dialer()?, &Default::default()).await?;
    run_command(&Client::new(link)).await
}
