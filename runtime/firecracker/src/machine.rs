//! What a microVM is made of.

use aenv_backend::Limits;
use aenv_guest::ENVD_PORT;
use aenv_image::FILESYSTEM_BYTES;
use aenv_model::Machine;
use aenv_net::GUEST_MAC;
use anyhow::Result;
use serde_json::{Value, json};

use crate::invalid;
use crate::jail::{OVERHEAD_BYTES, file};

pub const DRIVE: &str = "root";
pub const INTERFACE: &str = "eth0";

const MOST_CPUS: u32 = 32;
/// Debian's kernel does not reach its first program with much less.
pub const LEAST_MEMORY_MIB: u64 = 128;
const MOST_MIB: u64 = 8 << 20;
/// Firecracker's threads other than the processors', and those that the kernel makes for it.
const OTHER_THREADS: u64 = 32;

const KERNEL_ARGUMENTS: &[&str] = &[
    // Only envd's complaints and a panic are printed. A panic or a reboot ends Firecracker.
    "console=ttyS0 loglevel=1 panic=-1 reboot=k",
    // Hardware that is not there, and checks that only cost time or that a pause would set off.
    "i8042.noaux i8042.nomux i8042.nokbd swiotlb=noforce no_timer_check tsc=reliable",
    "cryptomgr.notests audit=0 nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    // One write to a huge page, or moving pages to make one, would add megabytes to the next Diff.
    "transparent_hugepage=madvise sysctl.vm.compaction_proactiveness=0",
    // As in a container, where a program may reserve more than it will use.
    "sysctl.vm.overcommit_memory=1",
    "sysctl.net.ipv6.conf.default.disable_ipv6=1 sysctl.net.ipv4.ip_unprivileged_port_start=0",
];

pub fn check(machine: Machine) -> Result<()> {
    let Machine {
        cpus,
        memory_mib,
        disk_mib,
        ..
    } = machine;
    if !(1..=MOST_CPUS).contains(&cpus) {
        Err(invalid(format!(
            "a microVM has 1 to {MOST_CPUS} processors, not {cpus}: change `cpus`"
        )))
    } else if memory_mib < LEAST_MEMORY_MIB {
        Err(invalid(format!(
            "a microVM needs {LEAST_MEMORY_MIB} MiB of memory, not {memory_mib}: raise `memory`"
        )))
    } else if memory_mib.max(disk_mib) > MOST_MIB {
        Err(invalid(
            "a microVM's memory and disk end at 8 TiB: lower `memory` or `disk`".into(),
        ))
    } else {
        Ok(())
    }
}

pub fn memory_bytes(machine: Machine) -> u64 {
    machine.memory_mib << 20
}

/// The guest cannot have more than its memory. During a capture Firecracker holds a second copy, in its jail.
pub fn limits(machine: Machine) -> Limits {
    let memory = memory_bytes(machine);
    let page_tables = memory / 64;
    Limits {
        cpus: machine.cpus,
        memory_bytes: 2 * memory + page_tables + OVERHEAD_BYTES,
        processes: u64::from(machine.cpus) + OTHER_THREADS,
    }
}

/// The drive for a filesystem of `filesystem_bytes`. envd grows it to the drive, and holds back what the guest may not
/// use. An image's filesystem is mostly empty, so it is grown only for a large `disk`.
pub fn drive_bytes(machine: Machine, filesystem_bytes: u64) -> u64 {
    let disk = machine.disk_mib << 20;
    // The filesystem's own tables take a sixty-fourth.
    let wanted = if disk <= FILESYSTEM_BYTES / 2 {
        FILESYSTEM_BYTES
    } else {
        FILESYSTEM_BYTES + disk + disk / 32
    };
    wanted.next_multiple_of(1 << 30).max(filesystem_bytes)
}

/// All that a guest within its limit can write to: its free blocks, those of the files that it booted with, the
/// filesystem's tables, and the journal and the bitmaps.
pub fn drive_quota(machine: Machine, drive_bytes: u64, data_bytes: u64) -> u64 {
    (machine.disk_mib << 20) + data_bytes + drive_bytes / 64 + drive_bytes / 256
}

/// A guest with no devices, whose envd gets these arguments.
pub fn bare_config(cpus: u32, memory_mib: u64, envd_arguments: &str) -> Value {
    let arguments = format!("{} {envd_arguments}", KERNEL_ARGUMENTS.join(" "));
    json!({
        "boot-source": {"kernel_image_path": file::KERNEL, "initrd_path": file::INITRAMFS, "boot_args": arguments.trim()},
        "machine-config": {"vcpu_count": cpus, "mem_size_mib": memory_mib, "track_dirty_pages": true},
        "drives": [],
    })
}

pub fn config(machine: Machine, tap: &str) -> Value {
    let arguments = format!(
        "-- --listen vsock:{ENVD_PORT} --root /dev/vda --disk-mib {}",
        machine.disk_mib
    );
    let mut config = bare_config(machine.cpus, machine.memory_mib, &arguments);
    config["drives"] =
        json!([{"drive_id": DRIVE, "path_on_host": file::DRIVE, "is_root_device": false}]);
    config["network-interfaces"] =
        json!([{"iface_id": INTERFACE, "host_dev_name": tap, "guest_mac": GUEST_MAC}]);
    config["vsock"] = json!({"guest_cid": 3, "uds_path": file::VSOCK});
    config["balloon"] =
        json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_that_cannot_be_made_names_what_to_change() {
        let usual = Machine::default();
        assert!(check(usual).is_ok());
        for (machine, setting) in [
            (Machine { cpus: 33, ..usual }, "`cpus`"),
            (
                Machine {
                    memory_mib: 64,
                    ..usual
                },
                "`memory`",
            ),
            (
                Machine {
                    disk_mib: u64::MAX,
                    ..usual
                },
                "`disk`",
            ),
        ] {
            assert!(check(machine).unwrap_err().to_string().contains(setting));
        }
    }

    #[test]
    fn a_drive_grows_for_a_large_disk_and_never_shrinks() {
        let usual = Machine::default();
        let large = Machine {
            disk_mib: 100 << 10,
            ..Machine::default()
        };
        assert_eq!(drive_bytes(usual, FILESYSTEM_BYTES), FILESYSTEM_BYTES);
        let grown = drive_bytes(large, FILESYSTEM_BYTES);
        assert!(grown > FILESYSTEM_BYTES + (100 << 30));
        assert_eq!(
            [drive_bytes(usual, grown), drive_bytes(large, grown)],
            [grown; 2]
        );
    }
}
