//! Which snapshots are still wanted. Names, holds and work in flight each keep a [`Lease`], and a snapshot is deleted
//! from the node when its last lease goes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use aenv_node_api::{SnapshotId, SnapshotInfo};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{Control, ErrorKind, Result, Target, catalog};

/// Keeps a snapshot from being deleted.
#[derive(Clone, Debug)]
pub struct Lease(Arc<Leased>);

impl Lease {
    pub fn id(&self) -> &SnapshotId {
        &self.0.id
    }
}

#[derive(Debug)]
struct Leased {
    id: SnapshotId,
    unheld: mpsc::UnboundedSender<SnapshotId>,
}

impl Drop for Leased {
    fn drop(&mut self) {
        // Nobody listens once the server is stopping, and the next start deletes what is unheld.
        let _ = self.unheld.send(self.id.clone());
    }
}

/// A target whose snapshot is sure to exist.
#[derive(Clone, Debug)]
pub struct Held {
    pub target: Target,
    pub lease: Lease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Collected {
    pub deleted: usize,
    pub kept: usize,
}

pub(crate) struct Holds {
    leases: Mutex<HashMap<SnapshotId, Weak<Leased>>>,
    durable: Mutex<BTreeMap<String, Lease>>,
    unheld: mpsc::UnboundedSender<SnapshotId>,
    writing: tokio::sync::Mutex<()>,
    /// Held while deleting, so that `gc` returns only once nothing unheld is left.
    deleting: tokio::sync::Mutex<()>,
}

impl Holds {
    pub(crate) fn new() -> (Self, mpsc::UnboundedReceiver<SnapshotId>) {
        let (unheld, receiver) = mpsc::unbounded_channel();
        let (writing, deleting) = Default::default();
        (Self { leases: Mutex::default(), durable: Mutex::default(), unheld, writing, deleting }, receiver)
    }

    fn first_lease(&self, id: SnapshotId) -> Lease {
        let leased = Arc::new(Leased { id: id.clone(), unheld: self.unheld.clone() });
        self.leases.lock().insert(id, Arc::downgrade(&leased));
        Lease(leased)
    }
}

impl Control {
    /// A fresh id for a snapshot that is about to be made.
    pub fn new_snapshot(&self) -> Lease {
        self.inner.holds.first_lease(SnapshotId::random())
    }

    /// Absent if nothing holds the snapshot any more.
    pub fn lease(&self, snapshot: &SnapshotId) -> Option<Lease> {
        self.inner.holds.leases.lock().get(snapshot)?.upgrade().map(Lease)
    }

    /// Keeps a snapshot across restarts, in place of the one that `holder` held.
    pub async fn hold(&self, holder: &str, lease: &Lease) -> Result<()> {
        let (this, holder, lease) = (self.clone(), holder.to_owned(), lease.clone());
        self.detach(async move {
            let _writing = this.inner.holds.writing.lock().await;
            sqlx::query("INSERT INTO holds VALUES ($1, $2) ON CONFLICT (holder) DO UPDATE SET snapshot = $2")
                .bind(&holder)
                .bind(lease.id().as_str())
                .execute(this.database())
                .await?;
            this.inner.holds.durable.lock().insert(holder, lease);
            Ok(())
        })
        .await
    }

    /// Absent too if the snapshot is damaged, so that the holder makes it again.
    pub fn held(&self, holder: &str) -> Option<Lease> {
        self.inner.holds.durable.lock().get(holder).cloned().filter(|lease| !self.node().is_damaged(lease.id()))
    }

    pub fn is_hold_damaged(&self, holder: &str) -> bool {
        self.inner.holds.durable.lock().get(holder).is_some_and(|lease| self.node().is_damaged(lease.id()))
    }

    pub fn holders(&self, prefix: &str) -> Vec<String> {
        let durable = self.inner.holds.durable.lock();
        let holders = durable.range(prefix.to_owned()..).map(|(holder, _)| holder);
        holders.take_while(|holder| holder.starts_with(prefix)).cloned().collect()
    }

    pub async fn release(&self, holders: Vec<String>) -> Result<()> {
        let this = self.clone();
        self.detach(async move {
            let _writing = this.inner.holds.writing.lock().await;
            let mut transaction = this.database().begin().await?;
            for batch in holders.chunks(catalog::BATCH) {
                let rows = batch.iter().map(|holder| [holder.clone()]);
                catalog::with_rows("DELETE FROM holds WHERE holder IN ({})", rows).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
            let mut durable = this.inner.holds.durable.lock();
            for holder in &holders {
                durable.remove(holder);
            }
            Ok(())
        })
        .await
    }

    /// Drops builds that have no tag and whatever the builder can spare, then deletes every unheld snapshot.
    pub async fn gc(&self) -> Result<Collected> {
        let this = self.clone();
        self.detach(async move {
            let before = this.node().snapshots().await?;
            this.drop_untagged_builds().await?;
            this.collect(before).await
        })
        .await
    }

    /// Has the builder let go of what it can spare, and deletes those of `snapshots` that are then unheld.
    pub(crate) async fn collect(&self, snapshots: Vec<SnapshotInfo>) -> Result<Collected> {
        if let Some(builder) = self.inner.builder.get() {
            builder.collect().await?;
        }
        let mut collected = Collected { deleted: 0, kept: 0 };
        for snapshot in snapshots {
            if self.lease(&snapshot.id).is_some() {
                collected.kept += 1;
            } else {
                self.delete_snapshot(snapshot.id).await?;
                collected.deleted += 1;
            }
        }
        // One that was being deleted already is not among them.
        drop(self.inner.holds.deleting.lock().await);
        Ok(collected)
    }

    pub(crate) async fn lease_all_snapshots(&self) -> Result<Vec<Lease>> {
        let snapshots = self.node().snapshots().await?;
        Ok(snapshots.into_iter().map(|snapshot| self.inner.holds.first_lease(snapshot.id)).collect())
    }

    pub(crate) async fn load_holds(&self) -> Result<()> {
        let rows: Vec<(String, String)> =
            sqlx::query_as("SELECT holder, snapshot FROM holds").fetch_all(self.database()).await?;
        let holds = rows.into_iter().filter_map(|(holder, id)| Some((holder, self.lease(&id.parse().ok()?)?)));
        *self.inner.holds.durable.lock() = holds.collect();
        Ok(())
    }

    /// This task keeps `self` alive, so the leases of names are never dropped while it listens.
    pub(crate) async fn delete_unheld(self, mut unheld: mpsc::UnboundedReceiver<SnapshotId>) {
        while let Some(snapshot) = unheld.recv().await {
            self.inner.holds.leases.lock().remove(&snapshot);
            if let Err(error) = self.delete_snapshot(snapshot.clone()).await {
                tracing::warn!(%snapshot, %error, "cannot delete a snapshot; `aenv gc` tries again");
            }
        }
    }

    async fn delete_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        let _deleting = self.inner.holds.deleting.lock().await;
        match self.node().delete_snapshot(snapshot).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}
