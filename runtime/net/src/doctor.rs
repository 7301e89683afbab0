//! Whether this host can give sandboxes a network.

use std::os::fd::AsFd;
use std::path::Path;

use aenv_model::{NetworkPolicy, Result};
use aenv_node_api::SandboxId;
use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::networks::{Config, Home};
use crate::{blocking, namespace};

/// Builds a router and connects a container to it, in namespaces that are thrown away. The error says what is missing.
pub async fn check() -> Result<()> {
    blocking(|| {
        let dir = tempfile::tempdir().context("cannot make a temporary folder")?;
        namespace::on_own_thread(|| try_network(dir.path()))
    })
    .await
}

fn try_network(dir: &Path) -> anyhow::Result<()> {
    namespace::enter_new()?;
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    mount(
        None::<&str>,
        "/",
        None::<&str>,
        MsFlags::MS_REC | MsFlags::MS_PRIVATE,
        None::<&str>,
    )?;
    mount(
        Some("tmpfs"),
        dir,
        Some("tmpfs"),
        MsFlags::empty(),
        None::<&str>,
    )?;
    let home = Home::open(&Config::new(dir))?;
    let container = namespace::create()?;
    let sandbox = home.acquire(SandboxId::random(), &NetworkPolicy::default())?;
    sandbox.attach(&home.router, |link| link.add_veth(container.as_fd()))
}
