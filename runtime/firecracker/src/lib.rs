//! The Firecracker backend.
