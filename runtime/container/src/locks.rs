//! Finding a container's locks on files. `/proc/locks` will not do: it names who took a lock, and not who has it now.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_backend::Cgroup;

/// Whether a process of the cgroup has a lock on the filesystem of one of these folders.
pub fn any_is_held_in<'a>(cgroup: &Cgroup, folders: impl Iterator<Item = &'a Path>) -> bool {
    let folders = folders.filter_map(|folder| folder.metadata().ok());
    let devices: Vec<_> = folders.map(|folder| folder.dev()).collect();
    let mut processes = cgroup.processes().into_iter();
    !devices.is_empty() && processes.any(|pid| has_lock_on(pid, &devices))
}

fn has_lock_on(pid: i32, devices: &[u64]) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter();
    descriptors.flatten().flatten().any(|descriptor| {
        let details = fs::read_to_string(descriptor.path()).unwrap_or_default();
        let file = Path::new(&format!("/proc/{pid}/fd")).join(descriptor.file_name());
        details.lines().any(|line| line.starts_with("lock:"))
            && file.metadata().is_ok_and(|it| devices.contains(&it.dev()))
    })
}
