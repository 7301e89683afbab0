//! Marks by name. Each takes memory only while it is in use.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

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
