use std::io;
use std::path::Path;

pub use aenv_wire::connect::{Code, Failure};

pub type Result<T> = std::result::Result<T, Failure>;

/// Turns a system error into a failure that says what was being done.
pub trait Context<T> {
    fn doing(self, action: &str) -> Result<T>;
    fn on(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|error| failure(action, error.into()))
    }

    fn on(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| failure(&format!("{verb} {}", path.display()), error.into()))
    }
}

fn failure(action: &str, error: io::Error) -> Failure {
    use libc::*;
    let code = match error.raw_os_error() {
        Some(ENOENT | ESRCH) => Code::NotFound,
        Some(EEXIST) => Code::AlreadyExists,
        Some(EACCES | EPERM | EROFS) => Code::PermissionDenied,
        Some(ENOSPC | EDQUOT | ENOMEM | EAGAIN | EMFILE | ENFILE) => Code::ResourceExhausted,
        Some(
            EISDIR | ENOTDIR | ENOTEMPTY | EINVAL | ELOOP | ENAMETOOLONG | ENOEXEC | E2BIG | ENXIO
            | ETXTBSY,
        ) => Code::InvalidArgument,
        Some(_) => Code::Internal,
        // Not from the kernel: a malformed stream, or a NUL in a name.
        None => Code::InvalidArgument,
    };
    Failure::new(code, format!("cannot {action}: {error}"))
}
