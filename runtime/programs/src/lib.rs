//! Finds the programs that aenv runs on its host: the host's own, and those that came in aenv's package.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// A service's `PATH` may lack some of these.
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// Relative to the prefix whose `bin` has aenv.
const PACKAGED: &str = "libexec/aenv";

/// The host's own comes first, since it gets the host's updates and understands what the host's other programs wrote.
pub fn find(name: &str) -> Option<PathBuf> {
    find_in(&env::var_os("PATH").unwrap_or_default(), name)
        .or_else(|| find_in(SYSTEM_PATH.as_ref(), name))
        .or_else(|| packaged(name))
}

/// The one that was installed with this very aenv.
pub fn packaged(name: &str) -> Option<PathBuf> {
    let aenv = env::current_exe().ok()?;
    let program = aenv.parent()?.parent()?.join(PACKAGED).join(name);
    program.is_file().then_some(program)
}

/// One of e2fsprogs, which then does the same whatever the host's settings and the caller's variables are. The
/// package's comes first, since the host's may be BusyBox's.
pub fn e2fsprogs(name: &str) -> Command {
    let mut command = Command::new(packaged(name).unwrap_or_else(|| name.into()));
    command
        .env_clear()
        .env("PATH", SYSTEM_PATH)
        .env("MKE2FS_CONFIG", "/dev/null");
    command
}

fn find_in(path: &std::ffi::OsStr, name: &str) -> Option<PathBuf> {
    env::split_paths(path)
        .map(|folder| folder.join(name))
        .find(|program| program.is_absolute() && program.is_file())
}
