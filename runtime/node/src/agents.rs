//! A container's memory maps the envd that it was captured with, and a host of another release lacks that one. So every
//! host puts those that it has in the object store.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aenv_image::Bucket;

pub const FOLDER: &str = "agents";

fn key(name: &str) -> String {
    format!("{FOLDER}/{name}")
}

fn is_agent(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Blocks. Gives the bytes that were sent.
pub fn upload(bucket: &Bucket, folder: &Path, name: &str) -> io::Result<u64> {
    let _held = bucket.hold(&key(name))?;
    send(bucket, folder, name)
}

fn send(bucket: &Bucket, folder: &Path, name: &str) -> io::Result<u64> {
    bucket.put_stream(&key(name), |out| {
        io::copy(&mut File::open(folder.join(name))?, out).map(drop)
    })
}

/// Blocks. It covers what this home exported under a release that kept no agents there.
pub fn upload_earlier(bucket: &Bucket, folder: &Path) -> io::Result<()> {
    let names = fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let names: Vec<_> = names.filter(|name| is_agent(name)).collect();
    // A home that has had one release has only exported what carries its agent.
    if names.len() > 1 {
        names
            .iter()
            .try_for_each(|name| send(bucket, folder, name).map(drop))?;
    }
    Ok(())
}

/// Blocks. `draft` is an unused path on the same filesystem.
pub fn download(bucket: &Bucket, folder: &Path, name: &str, draft: &Path) -> io::Result<()> {
    let path = folder.join(name);
    if !is_agent(name) || path.exists() {
        return Ok(());
    }
    let mut source = bucket.get_stream(&key(name))?;
    let mut file = File::create_new(draft)?;
    io::copy(&mut source, &mut file)?;
    file.set_permissions(Permissions::from_mode(0o755))?;
    file.sync_all()?;
    drop(file);
    fs::rename(draft, path)
}
