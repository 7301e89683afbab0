//! The files in `/etc` that say who and where the sandbox is.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use aenv_wire::init::Identity;

use crate::error::{Context, Result};
use crate::users::read_config;

/// Ends the one line of `/etc/hosts` that is envd's.
const OURS: &str = " # this sandbox";
const RESOLV_CONF: &str = "/etc/resolv.conf";

pub fn set_identity(identity: &Identity) -> Result<()> {
    // A container may not, and gets its name from the host.
    let _ = nix::unistd::sethostname(&identity.hostname);
    write("/etc/hostname", &format!("{}\n", identity.hostname))?;
    write("/etc/machine-id", &format!("{}\n", identity.machine_id))?;
    write("/etc/hosts", &hosts(&String::from_utf8_lossy(&read_config("/etc/hosts")), &identity.hostname))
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
    write(RESOLV_CONF, &nameservers.iter().map(|address| format!("nameserver {address}\n")).collect::<String>())
}

pub fn has_nameservers(nameservers: &[Ipv4Addr]) -> bool {
    names_all(&String::from_utf8_lossy(&read_config(RESOLV_CONF)), nameservers)
}

/// Tells a file that a sandbox has used, and perhaps added to, from one that came with an image.
fn names_all(resolv_conf: &str, nameservers: &[Ipv4Addr]) -> bool {
    let named: Vec<Ipv4Addr> = resolv_conf
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok())
        .collect();
    nameservers.iter().all(|address| named.contains(address))
}

/// Keeps what the image or a parent put there.
fn hosts(old: &str, hostname: &str) -> String {
    let mut lines: Vec<_> = old.lines().filter(|line| !line.ends_with(OURS)).collect();
    if !lines.iter().any(|line| !line.starts_with('#') && line.split_whitespace().any(|word| word == "localhost")) {
        lines.splice(..0, ["127.0.0.1\tlocalhost", "::1\tlocalhost ip6-localhost ip6-loopback"]);
    }
    format!("{}\n127.0.1.1\t{hostname}{OURS}\n", lines.join("\n"))
}

/// Overwrites in place, which needs no new block on a full disk and makes ext4 flush nothing.
fn write(path: &str, text: &str) -> Result<()> {
    let path = Path::new(path);
    let open =
        || OpenOptions::new().write(true).create(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    let file = open().or_else(|_| {
        fs::create_dir_all("/etc")?;
        // Images often have a link to a file that systemd would make.
        let _ = fs::remove_file(path);
        open()
    });
    let mut file = file.on("open", path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64)).on("write", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_only_the_old_name() {
        let parent = hosts("10.0.0.7 db\n", "parent");
        assert!(parent.starts_with("127.0.0.1\tlocalhost\n") && parent.contains("\n10.0.0.7 db\n"));
        assert_eq!(hosts(&parent, "child"), parent.replace("parent", "child"));
    }

    #[test]
    fn only_a_line_that_names_the_very_nameserver_counts() {
        let ours = [Ipv4Addr::new(192, 0, 0, 1)];
        assert!(names_all("search team.test\nnameserver\t192.0.0.1 # ours\n", &ours));
        assert!(!names_all("# nameserver 192.0.0.1\nnameserver 192.0.0.10\n", &ours));
    }
}
