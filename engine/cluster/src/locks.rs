//! A lock for each id, which exists only while somebody holds it or waits for it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Lock = tokio::sync::Mutex<()>;

#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, Weak<Lock>>>);

impl Locks {
    pub async fn lock(&self, id: &str) -> OwnedMutexGuard<()> {
        self.find(id).lock_owned().await
    }

    pub fn try_lock(&self, id: &str) -> Option<OwnedMutexGuard<()>> {
        self.find(id).try_lock_owned().ok()
    }

    fn find(&self, id: &str) -> Arc<Lock> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(id).and_then(Weak::upgrade) {
            return lock;
        }
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = Arc::default();
        locks.insert(id.to_owned(), Arc::downgrade(&lock));
        lock
    }
}
