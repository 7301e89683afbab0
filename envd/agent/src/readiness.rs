//! Descriptors that the runtime waits on.

use std::io;
use std::os::fd::AsRawFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn register<T: AsRawFd + 'static>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: every `T` here owns its one descriptor, and none is replaced while it is registered.
    unsafe { AsyncFd::register_with_interest(owner, interest) }.map_err(io::Error::from)
}
