//! From Linux 6.0 to 6.11, making a VM moves a thread between cgroups, which waits for every processor in turn.
//!
//! The cgroups' `favordynmods` option ends that wait, as before 6.0. Unlike `kvm.nx_huge_pages=never`, which does too,
//! it can be undone, and turns off no defence.

use std::fs;
use std::process::Command;

const OPTION: &str = "favordynmods";

/// Why microVMs are slow to start on this host and what to do, if they are.
pub fn complaint() -> Option<&'static str> {
    let remedy = |mounts: &str| match unified_mount(mounts) {
        Some(_) => {
            "each start is slow on this kernel until `aenv setup` or the server has set cgroups' favordynmods"
        }
        None => {
            "each start is slow on this kernel: mount cgroup v2, or boot with cgroup_favordynmods=true"
        }
    };
    mounts_if_slow().as_deref().map(remedy)
}

/// It lasts until the host restarts. After a failure there is still a [`complaint`].
pub fn quicken() {
    // A remount drops the options that it does not repeat.
    if let Some((path, options)) = mounts_if_slow().as_deref().and_then(unified_mount) {
        let _ = Command::new("mount")
            .args(["-o", &format!("remount,{options},{OPTION}"), path])
            .output();
    }
}

fn mounts_if_slow() -> Option<String> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let release = read("/proc/sys/kernel/osrelease");
    let mounts = read("/proc/self/mounts");
    is_slow(
        &release,
        &read("/sys/module/kvm/parameters/nx_huge_pages"),
        &mounts,
    )
    .then_some(mounts)
}

fn is_slow(release: &str, nx_huge_pages: &str, mounts: &str) -> bool {
    let mut numbers = release.split('.').map(str::parse::<u32>);
    let is_affected = matches!(
        (numbers.next(), numbers.next()),
        (Some(Ok(6)), Some(Ok(0..=11)))
    );
    is_affected && nx_huge_pages.trim() != "never" && !mounts.contains(OPTION)
}

/// Its path and its options. The option reaches the hierarchies of v1 too.
fn unified_mount(mounts: &str) -> Option<(&str, &str)> {
    mounts
        .lines()
        .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup2", options, ..] => Some((path, options)),
            _ => None,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str =
        "proc /proc proc rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n";

    #[test]
    fn only_an_affected_kernel_with_neither_remedy_is_slow() {
        assert!(
            is_slow("6.1.0-40-cloud-amd64", "N\n", MOUNTS)
                && is_slow("6.8.0-45-generic", "Y\n", MOUNTS)
        );
        assert!(!is_slow("6.1.0", "never\n", MOUNTS));
        assert!(!is_slow(
            "6.1.0",
            "N\n",
            &MOUNTS.replace("nsdelegate", "nsdelegate,favordynmods")
        ));
        for release in ["5.15.0-1", "6.12.43+deb12-cloud-amd64", "7.1.0", ""] {
            assert!(!is_slow(release, "N\n", MOUNTS), "{release}");
        }
    }

    #[test]
    fn the_mount_is_found_with_its_options() {
        assert_eq!(
            unified_mount(MOUNTS),
            Some(("/sys/fs/cgroup", "rw,nsdelegate"))
        );
        assert_eq!(
            unified_mount("cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n"),
            None
        );
    }
}
