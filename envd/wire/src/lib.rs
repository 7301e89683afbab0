//! Wire types shared by envd and the host.

#![forbid(unsafe_code)]

pub mod init;
