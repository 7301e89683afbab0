//! Other programs report a full disk only in words. This is where the words become a typed cause.

use std::io;

/// An error that reads `message`, for a program that failed and printed `printed`.
pub fn program_error(message: String, printed: &str) -> anyhow::Error {
    if says_disk_is_full(printed) {
        io::Error::new(io::ErrorKind::StorageFull, message).into()
    } else {
        anyhow::Error::msg(message)
    }
}

pub fn says_disk_is_full(printed: &str) -> bool {
    printed.contains("No space left on device")
}
