//! Keeps udev from probing disks whose bytes a guest chose.
//!
//! It would parse them as root, link `/dev/disk/by-uuid` and `by-label` to whatever they claim to be, and assemble any
//! RAID or LVM that it found there.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

const RUNTIME_FOLDER: &str = "/run/udev";
/// Before the rules that probe.
const FILE: &str = "rules.d/10-aenv.rules";
const RULES: &str = r#"# Written by aenv: sandboxes choose what is on these devices, so the host does not probe them.
SUBSYSTEM!="block", GOTO="aenv_end"
KERNEL=="ublkb*", GOTO="aenv_disk"
KERNEL=="loop*", ATTR{loop/backing_file}=="*/block/files/*|*/volumes/*.ext4", GOTO="aenv_disk"
GOTO="aenv_end"

LABEL="aenv_disk"
ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{DM_UDEV_DISABLE_OTHER_RULES_FLAG}="1"
ENV{UDISKS_IGNORE}="1", OPTIONS:="nowatch"

LABEL="aenv_end"
"#;

/// Comes before the first device. The rule lasts until the host restarts, and a host without udev needs none.
pub fn keep_udev_away() -> io::Result<()> {
    let path = Path::new(RUNTIME_FOLDER).join(FILE);
    if !Path::new(RUNTIME_FOLDER).is_dir()
        || fs::read_to_string(&path).is_ok_and(|rules| rules == RULES)
    {
        return Ok(());
    }
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(&path, RULES)?;
    // udev finds new rules by itself, but only within a few seconds.
    let _ = Command::new("udevadm")
        .args(["control", "--reload"])
        .stdin(Stdio::null())
        .output();
    Ok(())
}
