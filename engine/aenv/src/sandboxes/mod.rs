//! The verbs for sandboxes.

mod copy;
mod exec;
mod fork;
mod forward;
mod lifecycle;
mod list;
mod logs;
mod spool;
mod terminal;

use aenv_api::native::{self, Child};
use anyhow::{Result, anyhow};
use reqwest::StatusCode;

pub use self::copy::Cp;
pub use self::exec::{Connect, Exec, relay_output};
pub use self::fork::{Fork, Start};
pub use self::forward::Forward;
pub use self::lifecycle::{Delete, Pause, Resume, Rollback, Snapshot, Timeout};
pub use self::list::Ls;
pub use self::logs::Logs;
use crate::client::{Api, is_status};

/// How many sandboxes a verb works on at once.
const AT_ONCE: usize = 128;

/// The new sandbox's id, and a client for it.
pub async fn start_one(api: &Api, request: native::Fork) -> Result<(String, aenv_guest::Client)> {
    let children: Vec<Child> = api.post("/aenv/v1/fork", &[], &request).await?;
    match children.into_iter().next() {
        Some(Child {
            id: Some(id),
            access_token,
            ..
        }) => Ok((id.clone(), api.sandbox(&id, access_token.as_deref()))),
        other => Err(anyhow!(
            other
                .and_then(|child| child.error)
                .unwrap_or("the server started nothing".to_owned())
        )),
    }
}

/// For a sandbox of our own making, which may have timed out meanwhile.
pub async fn delete(api: &Api, id: &str) -> Result<()> {
    match api.delete("/sandboxes/{}", &[id]).await {
        Err(error) if !is_status(&error, StatusCode::NOT_FOUND) => {
            Err(error.context(format!("cannot delete {id}")))
        }
        _ => Ok(()),
    }
}
