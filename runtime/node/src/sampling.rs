//! Sampling the guests that run, and noticing those that hang.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest::Link;
use aenv_node_api::{LimitsHit, Measured, SandboxId, State};
use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout};

use crate::guests::Guests;
use crate::sandbox::Sandbox;

const SAMPLES_TO_A_HANG: u32 = 10;
const SAMPLES_KEPT: usize = 720;

pub async fn sample_forever(guests: Arc<Guests>, hang_timeout: Duration) {
    let interval = hang_timeout / SAMPLES_TO_A_HANG;
    let mut silent_since: HashMap<SandboxId, Instant> = HashMap::new();
    loop {
        sleep(interval).await;
        let began = Instant::now();
        let mut running = guests.table.active();
        running.retain(|sandbox| sandbox.state() == State::Running);
        let probes = running
            .iter()
            .map(|sandbox| timeout(2 * interval, sample(&guests, sandbox)));
        let answers = join_all(probes).await;
        let earlier = std::mem::take(&mut silent_since);
        // A microVM that is waiting for room to write is silent too.
        if guests.admission.is_disk_full() {
            for sandbox in &running {
                sandbox.note_limits(LimitsHit {
                    host_disk: true,
                    ..LimitsHit::default()
                });
            }
            continue;
        }
        for (sandbox, _) in running
            .iter()
            .zip(answers)
            .filter(|(_, answer)| !matches!(answer, Ok(Ok(()))))
        {
            let since = earlier.get(&sandbox.id).copied().unwrap_or(began);
            silent_since.insert(sandbox.id.clone(), since);
            if since.elapsed() < hang_timeout {
                continue;
            }
            if let Some(locked) = sandbox.try_lock() {
                let seconds = hang_timeout.as_secs();
                guests.stop_later(
                    locked,
                    format!("it hung: its agent did not answer for {seconds} s"),
                );
            }
        }
    }
}

/// Adds a sample, unless the sandbox is busy. It fails if an envd does not answer. A group's is its main service's, with
/// the limits that any service has hit.
async fn sample(guests: &Guests, sandbox: &Arc<Sandbox>) -> Result<()> {
    let links = sandbox.links.all();
    let inside = try_join_all(links.iter().map(Link::usage)).await?;
    let Some(mut locked) = sandbox.try_lock() else {
        return Ok(());
    };
    let mut usages = Vec::new();
    for (member, inside) in locked.guest()?.members.iter_mut().zip(inside) {
        usages.push(member.instance.usage().await.unwrap_or(inside));
    }
    let mut usage = usages[0];
    usages
        .iter()
        .for_each(|it| usage.limits_hit.add(it.limits_hit));
    usage.limits_hit.host_disk |= guests.admission.is_disk_full() || sandbox.limits_hit().host_disk;
    sandbox.note_limits(usage.limits_hit);
    let mut samples = sandbox.samples.lock();
    samples.pop_back_if(|last| last.unix_seconds == usage.unix_seconds);
    if samples.len() == SAMPLES_KEPT {
        samples.pop_front();
    }
    samples.push_back(usage);
    Ok(())
}

pub async fn measure(guests: &Guests, id: &SandboxId) -> Result<Measured> {
    let sandbox = guests.table.find(id)?;
    if sandbox.has_guest() {
        sample(guests, &sandbox).await?;
    }
    let samples = sandbox.samples.lock().iter().copied().collect();
    Ok(Measured {
        samples,
        status: sandbox.status(),
    })
}
