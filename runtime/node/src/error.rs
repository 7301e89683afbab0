use std::io;

use aenv_model::{Error, ErrorKind, Remedy};

pub fn refuse(kind: ErrorKind, message: impl Into<String>) -> anyhow::Error {
    Error::new(kind, message).into()
}

/// The whole chain as one message, with the kind of the first cause that has one.
pub fn for_caller(error: anyhow::Error) -> Error {
    let message = format!("{error:#}");
    match error
        .chain()
        .find_map(|cause| cause.downcast_ref::<Error>())
    {
        Some(cause) => Error {
            message,
            ..cause.clone()
        },
        None if error.chain().any(is_disk_full) => Error::full_disk(message),
        None => Error::internal(message),
    }
}

pub fn has_kind(error: &anyhow::Error, kind: ErrorKind) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<Error>())
        .any(|cause| cause.kind == kind)
}

/// Marks a failure to save or restore processes, unless it was for lack of room or the sandbox has gone.
pub fn suggest_without_memory(error: anyhow::Error) -> anyhow::Error {
    let error = for_caller(error);
    match error.kind {
        ErrorKind::Exhausted | ErrorKind::NotRunning => error.into(),
        _ => error.with_remedy(Remedy::WithoutMemory).into(),
    }
}

fn is_disk_full(cause: &(dyn std::error::Error + 'static)) -> bool {
    let kind = if let Some(error) = cause.downcast_ref::<io::Error>() {
        error.kind()
    } else if let Some(errno) = cause.downcast_ref::<rustix::io::Errno>() {
        errno.kind()
    } else {
        return matches!(cause.downcast_ref(), Some(aenv_block::Error::Full(_)));
    };
    matches!(
        kind,
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_survives_context_and_a_full_disk_is_named() {
        let wrapped = for_caller(refuse(ErrorKind::NotFound, "no such thing").context("starting"));
        assert_eq!(
            wrapped,
            Error::new(ErrorKind::NotFound, "starting: no such thing")
        );

        let full = for_caller(
            anyhow::Error::from(io::Error::from(io::ErrorKind::StorageFull)).context("saving"),
        );
        assert_eq!(full.kind, ErrorKind::Exhausted);
        assert!(full.message.contains("aenv gc"));

        assert_eq!(
            for_caller(rustix::io::Errno::NOSPC.into()).kind,
            ErrorKind::Exhausted
        );
        let sealing = aenv_block::Error::from(io::Error::from(io::ErrorKind::StorageFull));
        assert_eq!(for_caller(sealing.into()).kind, ErrorKind::Exhausted);

        let hook = for_caller(refuse(
            ErrorKind::Invalid,
            "on-fork: No space left on device",
        ));
        assert_eq!(hook.kind, ErrorKind::Invalid);
    }
}
