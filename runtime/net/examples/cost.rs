//! Measures what a sandbox's network costs: `cargo run -p aenv-net --example cost -- 500`, as root.
//!
//! It works in namespaces of its own, and sends no packet.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use aenv_model::NetworkPolicy;
use aenv_net::{Config, Networks};
use aenv_node_api::SandboxId;
use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::time::{ClockId, clock_gettime};

fn main() -> Result<()> {
    let count = std::env::args()
        .nth(1)
        .map_or(Ok(64), |count| count.parse())
        .context("give a number of sandboxes")?;
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).context("run this as root")?;
    mount(
        None::<&str>,
        "/",
        None::<&str>,
        MsFlags::MS_REC | MsFlags::MS_PRIVATE,
        None::<&str>,
    )?;
    tokio::runtime::Runtime::new()?.block_on(measure(count))
}

async fn measure(count: usize) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let networks = phase("open", 1, async |_| {
        Ok(Networks::open(Config::new(dir.path())).await?)
    })
    .await?
    .remove(0);
    let mut policy = NetworkPolicy::default();
    let containers = (0..count)
        .map(|_| new_namespace())
        .collect::<Result<Vec<_>>>()?;
    let acquire = async |_| {
        Ok(networks
            .acquire(&SandboxId::random(), &NetworkPolicy::default())
            .await?)
    };
    let nets = phase("acquire", count, acquire).await?;
    phase("attach a container", count, async |n| {
        Ok(nets[n].attach_container(containers[n].as_fd()).await?)
    })
    .await?;
    let new_policy = async |n: usize| {
        policy.requested.deny = vec![format!("{n}.example").parse().unwrap()];
        Ok(nets[n].set_policy(&policy).await?)
    };
    phase("set a new policy", count.min(16), new_policy).await?;
    phase("set a known policy", count, async |n| {
        Ok(nets[n].set_policy(&policy).await?)
    })
    .await?;
    let release = async |n: usize| {
        nets[n].release().await?;
        // Deleting the links is otherwise left for later.
        Ok(if n + 1 == count {
            networks.sweep().await?
        } else {
            0
        })
    };
    phase("release and delete", count, release).await?;
    let nets = phase("acquire again", count, acquire).await?;
    phase("attach a microVM", count, async |n| {
        Ok(nets[n].attach_vm(1000, 1000).await?)
    })
    .await?;
    Ok(networks.shutdown().await?)
}

/// Runs `step` in series, and prints its median time and this process's mean CPU time.
async fn phase<T>(
    name: &str,
    count: usize,
    mut step: impl AsyncFnMut(usize) -> Result<T>,
) -> Result<Vec<T>> {
    let cpu = || clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from);
    let cpu_before = cpu()?;
    let mut times = Vec::new();
    let mut results = Vec::new();
    for number in 0..count {
        let start = Instant::now();
        results.push(step(number).await?);
        times.push(start.elapsed());
    }
    times.sort();
    let median = times.get(count / 2).context("give at least one sandbox")?;
    println!(
        "{name:<20} {median:>10.2?} median {:>10.2?} CPU",
        (cpu()? - cpu_before) / count as u32
    );
    Ok(results)
}

fn new_namespace() -> Result<File> {
    let create = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Ok(File::open("/proc/thread-self/ns/net")?)
    };
    std::thread::spawn(create)
        .join()
        .expect("making a namespace does not panic")
}
