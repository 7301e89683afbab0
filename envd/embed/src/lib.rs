//! The envd binary, for backends to put in their guests.

#![forbid(unsafe_code)]

/// A static executable for the architecture that this crate is built for.
pub static ENVD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/envd"));
