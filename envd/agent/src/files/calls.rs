//! The unary calls of the filesystem service.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use aenv_wire::Empty;
use aenv_wire::filesystem::{
    EntryResponse, ListDirRequest, ListDirResponse, MoveRequest, PathRequest,
};
use serde::Serialize;

use super::{children, entry, make_directories, make_parents, not_a_directory};
use crate::blocking;
use crate::error::{Code, Context, Failure, Result};
use crate::http::{self, Response};
use crate::users::{Accounts, User};

const MAX_ENTRIES: usize = 100_000;

async fn answer<T: Serialize + Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Response> {
    Ok(http::json(&blocking::run(work).await?))
}

fn entry_response(path: &Path) -> Result<EntryResponse> {
    match entry::describe(path, &Accounts::read()) {
        // A path that leads through a file does not exist either.
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            Err(nix::Error::ENOENT).on("find", path)
        }
        other => Ok(EntryResponse {
            entry: other.on("find", path)?,
        }),
    }
}

pub async fn stat(request: PathRequest, user: User) -> Result<Response> {
    answer(move || entry_response(&user.resolve(&request.path))).await
}

pub async fn make_dir(request: PathRequest, user: User) -> Result<Response> {
    answer(move || {
        let path = user.resolve(&request.path);
        if path.is_dir() {
            return Err(Failure::new(
                Code::AlreadyExists,
                format!("directory {} already exists", path.display()),
            ));
        }
        make_directories(&path, &user)?;
        entry_response(&path)
    })
    .await
}

pub async fn rename(request: MoveRequest, user: User) -> Result<Response> {
    answer(move || {
        let source = user.resolve(&request.source);
        let destination = user.resolve(&request.destination);
        source.symlink_metadata().on("find", &source)?;
        make_parents(&destination, &user)?;
        match fs::rename(&source, &destination) {
            // Between a volume and the disk, and for any directory of the image on overlayfs.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                super::relocate::relocate(&source, &destination)
            }
            other => other,
        }
        .doing(&format!(
            "move {} to {}",
            source.display(),
            destination.display()
        ))?;
        entry_response(&destination)
    })
    .await
}

pub async fn list_dir(request: ListDirRequest, user: User) -> Result<Response> {
    answer(move || {
        let root = user.resolve(&request.path);
        if !fs::metadata(&root).on("find", &root)?.is_dir() {
            return Err(not_a_directory(&root));
        }
        let accounts = Accounts::read();
        let mut entries = Vec::new();
        let mut levels = vec![children(&root).on("list", &root)?.into_iter()];
        while let Some(level) = levels.last_mut() {
            let Some(path) = level.next() else {
                levels.pop();
                continue;
            };
            // Files come and go during a listing.
            let Ok(entry) = entry::describe(&path, &accounts) else {
                continue;
            };
            if levels.len() < request.depth as usize && !entry.is_symlink {
                levels.extend(children(&path).map(Vec::into_iter));
            }
            entries.push(entry);
            if entries.len() > MAX_ENTRIES {
                let message = format!(
                    "{} has over {MAX_ENTRIES} entries: list less of it",
                    root.display()
                );
                return Err(Failure::invalid(message));
            }
        }
        Ok(ListDirResponse { entries })
    })
    .await
}

pub async fn remove(request: PathRequest, user: User) -> Result<Response> {
    answer(move || {
        let path = user.resolve(&request.path);
        if request.path.is_empty() || path.parent().is_none() {
            return Err(Failure::invalid(
                "give the path of what to remove; it may be neither empty nor /",
            ));
        }
        match super::relocate::remove_all(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(Empty {})
            }
            other => other.on("remove", &path).map(|()| Empty {}),
        }
    })
    .await
}
