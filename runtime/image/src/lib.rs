//! Images and the layer store.
