//! Making the fork contract true.

mod accounts;
mod etc;
mod kernel;
pub mod network;

use std::rc::Rc;

use aenv_wire::init::Init;
use aenv_wire::{PROTOCOL, Ready};

pub use self::kernel::Kernel;
use crate::agent::Agent;
use crate::error::Result;
use crate::http::{self, Response};
use crate::process;

/// Whether a boot would leave `/etc/resolv.conf` as it is.
pub fn would_boot_alike(agent: &Agent) -> bool {
    etc::has_nameservers(&agent.nameservers.borrow())
}

pub async fn apply(agent: &Rc<Agent>, init: Init) -> Result<Response> {
    agent.clock.start();
    if let Some(wake) = &init.wake {
        if let Some(kernel) = &agent.kernel {
            kernel::wake(kernel.clone().lock_owned().await, wake).await?;
        }
        etc::set_nameservers(&wake.nameservers, &agent.nameservers.borrow())?;
        agent.nameservers.replace(wake.nameservers.clone());
    }
    if let Some(kernel) = &agent.kernel {
        kernel.lock().await.release_volumes();
    }
    agent.watchers.rearm();
    if let Some(identity) = &init.identity {
        etc::set_identity(identity)?;
        if agent.kernel.is_some() {
            agent.meter.restart();
        }
    }
    for name in &init.accounts {
        accounts::add(name)?;
    }
    if let Some(defaults) = init.defaults {
        agent.defaults.replace(defaults);
    }
    for hook in init.run {
        process::run_hook(agent, hook).await?;
    }
    Ok(http::json(&Ready { protocol: PROTOCOL }))
}
