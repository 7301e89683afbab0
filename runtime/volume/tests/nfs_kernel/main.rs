//! These tests need an NFS client. They are in a module so that one filter selects or skips them all.

mod kernel_client;
