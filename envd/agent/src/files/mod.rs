//! Files. Every call acts as root: its user decides only where relative paths start and who owns what is new.

mod calls;
mod clear;
mod download;
mod entry;
mod extract;
mod filename;
mod inotify;
mod pack;
mod relocate;
mod upload;
mod watch;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

pub use self::calls::{list_dir, make_dir, remove, rename, stat};
pub use self::download::download;
pub use self::extract::extract;
pub use self::pack::pack;
pub use self::upload::upload;
pub use self::watch::Watchers;
use crate::agent::Agent;
use crate::error::{Context, Failure, Result};
use crate::http::{self, Head};
use crate::users::User;

/// Makes a directory and its missing parents, all owned by `owner`.
pub fn make_directories(path: &Path, owner: &User) -> Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| !folder.is_dir())
        .collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Ok(()) => {
                chown(folder, Some(owner.uid), Some(owner.gid)).on("set the owner of", folder)?
            }
            // Another request made it meanwhile.
            Err(_) if folder.is_dir() => {}
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(not_a_directory(folder));
            }
            Err(error) => return Err(error).on("create", folder),
        }
    }
    Ok(())
}

fn make_parents(path: &Path, owner: &User) -> Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| make_directories(parent, owner))
}

fn not_a_directory(path: &Path) -> Failure {
    Failure::invalid(format!("{} is not a directory", path.display()))
}

/// The paths in a directory, sorted by name.
fn children(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(directory)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn archive_options<T: DeserializeOwned>(head: &Head) -> Result<T> {
    aenv_wire::connect::parse(http::query(head, "options").unwrap_or_default().as_bytes())
}

/// Unlike E2B's calls, archives take relative paths from the working directory.
fn archive_path(agent: &Agent, workdir: Option<&str>, path: &str) -> Result<PathBuf> {
    let user = agent.user(None)?;
    let default = agent.workdir(&user).unwrap_or_else(|| user.home.clone());
    Ok(user.resolve_from(&user.resolve_from(&default, workdir.unwrap_or("")), path))
}
