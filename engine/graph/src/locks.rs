//! Locks and marks by name. Each takes memory only while it is in use.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Slot = tokio::sync::Mutex<()>;

#[derive(Default)]
pub(crate) struct Locks(Mutex<HashMap<String, Weak<Slot>>>);

pub(crate) type Lock = OwnedMutexGuard<()>;

impl Locks {
    /// First come, first served.
    pub async fn lock(&self, name: &str) -> Lock {
        self.slot(name).lock_owned().await
    }

    fn slot(&self, name: &str) -> Arc<Slot> {
        let mut slots = self.0.lock();
        slots.retain(|_, slot| slot.strong_count() > 0);
        slots.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slot = Arc::default();
            slots.insert(name.to_owned(), Arc::downgrade(&slot));
            slot
        })
    }
}

/// What work in flight relies on, and trimming must leave alone.
#[derive(Clone, Default)]
pub(crate) struct InUse(Arc<Mutex<HashMap<String, usize>>>);

/// One piece of work's share of [`InUse`], given up when it is dropped.
pub(crate) struct Marks {
    in_use: InUse,
    names: Mutex<Vec<String>>,
}

impl InUse {
    pub fn marks(&self) -> Marks {
        Marks {
            in_use: self.clone(),
            names: Mutex::default(),
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.lock().contains_key(name)
    }
}

impl Marks {
    pub fn mark(&self, name: String) {
        *self.in_use.0.lock().entry(name.clone()).or_default() += 1;
        self.names.lock().push(name);
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        let mut counts = self.in_use.0.lock();
        for name in self.names.get_mut().drain(..) {
            match counts.get_mut(&name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(counts.remove(&name)),
            }
        }
    }
}
