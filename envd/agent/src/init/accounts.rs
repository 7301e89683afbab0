//! Adding an account without the image's tools.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, lchown};
use std::path::Path;

use crate::error::{Context, Failure, Result};
use crate::users::{Accounts, read_config};

pub fn add(name: &str) -> Result<()> {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    if !name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        || !name.chars().all(allowed)
    {
        return Err(Failure::invalid(format!(
            "'{name}' cannot name an account: use letters, digits, _ and -"
        )));
    }
    let accounts = Accounts::read();
    if accounts.has_user(name) || name == "root" {
        return Ok(());
    }
    let uid = accounts
        .free_id()
        .ok_or_else(|| Failure::invalid("the image has no free user id"))?;
    fs::create_dir_all("/etc/sudoers.d").doing("create /etc/sudoers.d")?;
    if !accounts.has_user("root") {
        append("/etc/passwd", 0o644, "root:x:0:0:root:/root:/bin/sh")?;
    }
    let gid = match accounts.group_id(name) {
        Some(gid) => gid,
        None => append("/etc/group", 0o644, &format!("{name}:x:{uid}:")).map(|()| uid)?,
    };
    let home = Path::new("/home").join(name);
    make_home(&home, uid, gid)?;
    append(
        &format!("/etc/sudoers.d/{name}"),
        0o440,
        &format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL"),
    )?;
    append("/etc/shadow", 0o640, &format!("{name}:*:::::::"))?;
    let shell = if Path::new("/bin/bash").exists() {
        "/bin/bash"
    } else {
        "/bin/sh"
    };
    // Last, so that a failure above is tried again.
    append(
        "/etc/passwd",
        0o644,
        &format!("{name}:x:{uid}:{gid}::{}:{shell}", home.display()),
    )
}

fn make_home(home: &Path, uid: u32, gid: u32) -> Result<()> {
    fs::create_dir_all(home)
        .and_then(|()| lchown(home, Some(uid), Some(gid)))
        .on("create", home)?;
    for model in fs::read_dir("/etc/skel").into_iter().flatten().flatten() {
        let copy = home.join(model.file_name());
        if model.path().is_file() && copy.symlink_metadata().is_err() {
            fs::copy(model.path(), &copy)
                .and_then(|_| lchown(&copy, Some(uid), Some(gid)))
                .on("create", &copy)?;
        }
    }
    Ok(())
}

fn append(path: &str, mode: u32, line: &str) -> Result<()> {
    let separator = if read_config(path).last().is_some_and(|last| *last != b'\n') {
        "\n"
    } else {
        ""
    };
    let file = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(mode)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    file.and_then(|mut file| file.write_all(format!("{separator}{line}\n").as_bytes()))
        .on("write", path.as_ref())
}
