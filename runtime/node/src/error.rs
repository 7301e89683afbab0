use std::io;

use aenv_node_api::{Error, ErrorKind, Remedy};

pub fn refuse(kind: ErrorKind, message: impl Into<String>) -> anyhow::Error {
    Error::new(kind, message).into()
}

/// The whole chain as one message, with the kind of the first cause that has one.
pub fn for_caller(error: anyhow::Error) -> Error {
    let message = format!("{error:#}");
    if is_disk_full(&error, &message) {
        let advice = "the server's disk is full: make room, or run `aenv gc`, and try again";
        return Error::new(ErrorKind::Exhausted, format!("{advice} ({message})"));
    }
    match error.chain().find_map(|cause| cause.downcast_ref::<Error>()) {
        Some(cause) => Error { message, ..cause.clone() },
        None => Error::new(ErrorKind::Internal, message),
    }
}

pub fn lacks_room(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<Error>()).any(|cause| cause.kind == ErrorKind::Exhausted)
}

/// Marks a failure to save or restore processes, unless it was for lack of room or the sandbox has gone.
pub fn blame_memory(error: anyhow::Error) -> anyhow::Error {
    let error = for_caller(error);
    match error.kind {
        ErrorKind::Exhausted | ErrorKind::NotRunning => error.into(),
        _ => error.with_remedy(Remedy::WithoutMemory).into(),
    }
}

/// SQLite, Firecracker and the block server only say so in words. So may a guest's command, whose error has a kind.
fn is_disk_full(error: &anyhow::Error, message: &str) -> bool {
    let is_full = |error: &io::Error| matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let says_so = ["No space left on device", "database or disk is full"].iter().any(|words| message.contains(words));
    error.chain().filter_map(|cause| cause.downcast_ref()).any(is_full)
        || says_so && !error.chain().any(|cause| cause.is::<Error>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_survives_context_and_a_full_disk_is_named() {
        let wrapped = for_caller(refuse(ErrorKind::NotFound, "no such thing").context("starting"));
        assert_eq!(wrapped, Error::new(ErrorKind::NotFound, "starting: no such thing"));

        let full = for_caller(anyhow::Error::from(io::Error::from(io::ErrorKind::StorageFull)).context("saving"));
        assert_eq!(full.kind, ErrorKind::Exhausted);
        assert!(full.message.contains("aenv gc"));

        let hook = for_caller(refuse(ErrorKind::Invalid, "on-fork: No space left on device"));
        assert_eq!(hook.kind, ErrorKind::Invalid);
    }
}
