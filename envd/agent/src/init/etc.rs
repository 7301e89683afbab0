//! The files in `/etc` that say who and where the sandbox is.

use std::fs::{self, Metadata, OpenOptions, Permissions};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use aenv_wire::init::Identity;

use crate::error::{Context, Result};
use crate::users::read_config;

/// Ends the one line of `/etc/hosts` that is envd's.
const OURS: &str = " # this sandbox";
const ON_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
const RESOLV_CONF: &str = "/etc/resolv.conf";
const MTAB: &str = "/etc/mtab";
/// Each address of the loopback, with its line.
const LOCALHOST: [(&str, &str); 2] = [
    ("127.0.0.1", "127.0.0.1\tlocalhost"),
    ("::1", "::1\tlocalhost ip6-localhost ip6-loopback"),
];

pub fn set_identity(identity: &Identity) -> Result<()> {
    // A container may not, and gets its name from the host.
    let _ = nix::unistd::sethostname(&identity.hostname);
    write("/etc/hostname", &format!("{}\n", identity.hostname))?;
    write("/etc/machine-id", &format!("{}\n", identity.machine_id))?;
    let old_hosts = String::from_utf8_lossy(&read_config("/etc/hosts")).into_owned();
    if !old_hosts.lines().any(|line| line.ends_with(OURS)) {
        adapt_image();
    }
    let address = identity.address.unwrap_or(ON_LOOPBACK);
    write(
        "/etc/hosts",
        &hosts(&old_hosts, address, &identity.hostname),
    )
}

/// What Docker makes true of any image. A sandbox can run without it, so a failure is no error.
fn adapt_image() {
    let _ = add_permissions(Path::new("/"), 0o755);
    if !Path::new(MTAB).is_symlink() {
        let _ = fs::remove_file(MTAB);
        let _ = symlink("/proc/mounts", MTAB);
    }
}

fn add_permissions(path: &Path, bits: u32) -> io::Result<()> {
    let mode = path.metadata()?.mode() & 0o7777;
    if mode & bits == bits {
        Ok(())
    } else {
        fs::set_permissions(path, Permissions::from_mode(mode | bits))
    }
}

/// `earlier` is what this envd was last given, so it is empty after a boot.
pub fn set_nameservers(nameservers: &[Ipv4Addr], earlier: &[Ipv4Addr]) -> Result<()> {
    // From its first wake on the file is the guest's, unless a package has made it a link to nothing.
    if nameservers == earlier && Path::new(RESOLV_CONF).exists() {
        return Ok(());
    }
    if has_nameservers(nameservers) {
        return Ok(());
    }
    write(
        RESOLV_CONF,
        &nameservers
            .iter()
            .map(|address| format!("nameserver {address}\n"))
            .collect::<String>(),
    )
}

pub fn has_nameservers(nameservers: &[Ipv4Addr]) -> bool {
    names_all(
        &String::from_utf8_lossy(&read_config(RESOLV_CONF)),
        nameservers,
    )
}

/// Tells a file that a sandbox has used, and perhaps added to, from one that came with an image.
fn names_all(resolv_conf: &str, nameservers: &[Ipv4Addr]) -> bool {
    let named: Vec<Ipv4Addr> = resolv_conf
        .lines()
        .filter_map(|line| {
            line.strip_prefix("nameserver")?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
        .collect();
    nameservers.iter().all(|address| named.contains(address))
}

/// Keeps what the image or a parent put there.
fn hosts(old: &str, address: Ipv4Addr, hostname: &str) -> String {
    let kept: Vec<_> = old.lines().filter(|line| !line.ends_with(OURS)).collect();
    let has_localhost = |address: &str| kept.iter().any(|line| names_localhost(line, address));
    // A sandbox that has taken one of the two out meant to.
    let is_settled = kept.len() < old.lines().count()
        && LOCALHOST.iter().any(|(address, _)| has_localhost(address));
    let missing = LOCALHOST
        .iter()
        .filter(|(address, _)| !is_settled && !has_localhost(address));
    let lines: Vec<_> = missing
        .map(|(_, line)| *line)
        .chain(kept.iter().copied())
        .collect();
    format!("{}\n{address}\t{hostname}{OURS}\n", lines.join("\n"))
}

fn names_localhost(line: &str, address: &str) -> bool {
    let mut words = line
        .split('#')
        .next()
        .unwrap_or_default()
        .split_whitespace();
    words.next() == Some(address) && words.any(|word| word == "localhost")
}

/// Leaves a plain file that every user can read, whatever the image had there.
fn write(path: &str, text: &str) -> Result<()> {
    let path = Path::new(path);
    remove_unless_plain_file(path).on("replace", path)?;
    // In place, which needs no new block on a full disk and makes ext4 flush nothing.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = OpenOptions::new()
        .write(true)
        .create(true)
        .custom_flags(flags)
        .open(path)
        .on("open", path)?;
    file.write_all(text.as_bytes())
        .and_then(|()| file.set_len(text.len() as u64))
        .on("write", path)?;
    add_permissions(path, 0o444).on("set the mode of", path)
}

/// Images often have a link to a file that systemd would make, and some have one empty file under several names.
fn remove_unless_plain_file(path: &Path) -> io::Result<()> {
    let is_plain = |found: &Metadata| found.is_file() && found.nlink() == 1;
    match path.symlink_metadata() {
        Ok(found) if is_plain(&found) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => fs::create_dir_all("/etc"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_only_the_old_name() {
        let parent = hosts("10.0.0.7 db\n", ON_LOOPBACK, "parent");
        assert!(parent.starts_with("127.0.0.1\tlocalhost\n") && parent.contains("\n10.0.0.7 db\n"));
        assert_eq!(
            hosts(&parent, ON_LOOPBACK, "child"),
            parent.replace("parent", "child")
        );
    }

    #[test]
    fn an_image_gets_the_localhost_that_it_lacks() {
        let first = hosts(
            "::1 localhost\n127.0.0.1 other # localhost\n",
            ON_LOOPBACK,
            "name",
        );
        assert!(first.starts_with("127.0.0.1\tlocalhost\n::1 localhost\n"));
        let edited = first.replace("::1 localhost\n", "");
        assert_eq!(hosts(&edited, ON_LOOPBACK, "name"), edited);
    }

    #[test]
    fn only_a_line_that_names_the_very_nameserver_counts() {
        let ours = [Ipv4Addr::new(192, 0, 0, 1)];
        assert!(names_all(
            "search team.test\nnameserver\t192.0.0.1 # ours\n",
            &ours
        ));
        assert!(!names_all(
            "# nameserver 192.0.0.1\nnameserver 192.0.0.10\n",
            &ours
        ));
    }
}
