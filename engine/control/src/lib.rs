//! Control: the catalog, names, sandboxes and pools.
