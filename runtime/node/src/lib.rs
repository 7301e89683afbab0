//! The local node: the lifecycle of the sandboxes on one host.
