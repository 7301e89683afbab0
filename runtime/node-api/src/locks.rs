//! A lock for each key, which exists only while somebody holds it or waits for it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Slot = tokio::sync::Mutex<()>;

pub type Lock = OwnedMutexGuard<()>;

pub struct Locks<K = String>(Mutex<HashMap<K, Weak<Slot>>>);

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq> Locks<K> {
    /// First come, first served.
    pub async fn lock(&self, key: &(impl ToOwned<Owned = K> + ?Sized)) -> Lock {
        self.slot(key.to_owned()).lock_owned().await
    }

    pub fn try_lock(&self, key: &(impl ToOwned<Owned = K> + ?Sized)) -> Option<Lock> {
        self.slot(key.to_owned()).try_lock_owned().ok()
    }

    fn slot(&self, key: K) -> Arc<Slot> {
        let mut slots = self.0.lock();
        if let Some(slot) = slots.get(&key).and_then(Weak::upgrade) {
            return slot;
        }
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| slot.strong_count() > 0);
        }
        let slot = Arc::default();
        slots.insert(key, Arc::downgrade(&slot));
        slot
    }
}
