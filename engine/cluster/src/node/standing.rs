//! Whether a node may go on running its sandboxes.
//!
//! The scheduler gives up a node that neither it nor the database has heard for a lease, and only while it has the
//! database. So a node is safe for as long as one of three vouches for it: the database, the scheduler, or most of the
//! witnesses, who say that the database is away for them too. A node that hears from none is alone, and must stop.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, future};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::peer::Peer;
use crate::protocol::NodeAt;
use crate::remote::Remote;
use crate::roster::Membership;
use crate::trust::Trust;

pub struct Standing {
    lease: Duration,
    file: PathBuf,
    membership: Mutex<Option<Membership>>,
    vouched_at: Mutex<Instant>,
    has_database: AtomicBool,
}

impl Standing {
    /// Sandboxes that were adopted from the last process may run for as long as its lease could have lasted.
    pub fn new(home: &Path, lease: Duration) -> Self {
        let file = home.join("membership.json");
        let membership = std::fs::read(&file)
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok());
        Self {
            lease,
            file,
            membership: Mutex::new(membership),
            vouched_at: Mutex::new(Instant::now()),
            has_database: AtomicBool::new(false),
        }
    }

    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub fn membership(&self) -> Option<Membership> {
        self.membership.lock().clone()
    }

    pub fn has_database(&self) -> bool {
        self.has_database.load(SeqCst)
    }

    pub fn vouch(&self, at: Instant) {
        let mut vouched_at = self.vouched_at.lock();
        *vouched_at = at.max(*vouched_at);
    }

    pub fn database_answered(&self, asked: Instant, membership: Membership) {
        self.vouch(asked);
        self.has_database.store(true, SeqCst);
        let before = self.membership.lock().replace(membership.clone());
        if before.as_ref() != Some(&membership)
            && let Err(error) = self.save(&membership)
        {
            tracing::warn!("cannot write {}: {error}", self.file.display());
        }
    }

    pub fn database_is_silent(&self) {
        self.has_database.store(false, SeqCst);
    }

    /// Completes when nobody has vouched for two thirds of a lease. The last third is for stopping the sandboxes.
    pub async fn until_alone(&self) {
        let deadline = || *self.vouched_at.lock() + self.lease * 2 / 3;
        let wait = async {
            while Instant::now() < deadline() {
                sleep_until(deadline()).await;
            }
        };
        tokio::select! {
            () = wait => {}
            never = self.consult_witnesses() => match never {},
        }
    }

    async fn consult_witnesses(&self) -> std::convert::Infallible {
        loop {
            sleep(self.lease / 16).await;
            let asked = Instant::now();
            let is_in_doubt =
                !self.has_database() && *self.vouched_at.lock() + self.lease / 8 < asked;
            if is_in_doubt
                && timeout(self.lease / 4, self.most_witnesses_lack_the_database()).await
                    == Ok(true)
            {
                self.vouch(asked);
            }
        }
    }

    async fn most_witnesses_lack_the_database(&self) -> bool {
        let Some(Membership {
            secret, witnesses, ..
        }) = self.membership()
        else {
            return false;
        };
        let Ok(trust) = Trust::of_cluster(&secret) else {
            return false;
        };
        let majority = witnesses.len() / 2 + 1;
        let ask = |witness: NodeAt| {
            let remote =
                Remote::of_node(&witness, Peer::new(witness.address.clone(), trust.clone()));
            async move { matches!(remote.has_database().await, Ok(false)) }
        };
        let answers: FuturesUnordered<_> = witnesses.into_iter().map(ask).collect();
        answers
            .filter(|lacks_it| future::ready(*lacks_it))
            .take(majority)
            .count()
            .await
            == majority
    }

    fn save(&self, membership: &Membership) -> std::io::Result<()> {
        // Only its owner can read a temporary file, as the secret needs.
        let mut draft = tempfile::NamedTempFile::new_in(self.file.with_file_name(""))?;
        draft.write_all(&serde_json::to_vec(membership)?)?;
        Ok(draft.persist(&self.file).map(drop)?)
    }
}
