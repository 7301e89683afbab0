//! Open layers and merged indexes, shared by the disks that use them: 64 forks cost one of each.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};

use aenv_image::{LayerId, LayerStore};
use aenv_overlaybd::{Layer, Stack};

use crate::Context;

/// Stays in the cache for as long as someone holds it.
pub struct SharedStack {
    pub stack: Stack,
    _layers: Vec<Arc<Layer>>,
}

#[derive(Default)]
pub struct StackCache {
    layers: HashMap<LayerId, Weak<Layer>>,
    stacks: HashMap<Vec<LayerId>, Weak<SharedStack>>,
}

impl StackCache {
    pub fn open(&mut self, store: &LayerStore, ids: &[LayerId]) -> io::Result<Arc<SharedStack>> {
        if let Some(stack) = self.stacks.get(ids).and_then(Weak::upgrade) {
            return Ok(stack);
        }
        self.stacks.retain(|_, stack| stack.strong_count() > 0);
        self.layers.retain(|_, layer| layer.strong_count() > 0);
        let layers = ids
            .iter()
            .map(|id| self.open_layer(store, id))
            .collect::<io::Result<Vec<_>>>()?;
        let stack = Stack::new(layers.iter().map(|layer| Layer::clone(layer)));
        let shared = Arc::new(SharedStack {
            stack,
            _layers: layers,
        });
        self.stacks.insert(ids.to_vec(), Arc::downgrade(&shared));
        Ok(shared)
    }

    fn open_layer(&mut self, store: &LayerStore, id: &LayerId) -> io::Result<Arc<Layer>> {
        if let Some(layer) = self.layers.get(id).and_then(Weak::upgrade) {
            return Ok(layer);
        }
        let layer = Arc::new(
            store
                .open_for_sandboxes(id)
                .and_then(Layer::open)
                .context(format_args!("layer {id}"))?,
        );
        self.layers.insert(id.clone(), Arc::downgrade(&layer));
        Ok(layer)
    }
}
