//! The server of volumes against real mounts.

mod everyday;
mod fixture;
mod kernel_client;
mod own_client;
