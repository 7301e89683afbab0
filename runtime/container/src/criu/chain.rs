//! A dump stores only the pages that differ from its parent images. This keeps the chain of parents worth having.

use std::path::Path;
use std::{fs, io};

use aenv_backend::{PartId, Parts};

/// Each is opened for every task by every restore.
const MOST_PARENTS: usize = 15;
/// A chain may store twice what the guest has in memory, and this much more.
const SLACK_BYTES: u64 = 64 << 20;

/// Gives the images in `directory` a parent from `chain`, and returns all that they then stand on, oldest first.
pub fn link(
    parts: &Parts,
    directory: &Path,
    chain: &[PartId],
    processes: &[i32],
) -> io::Result<Vec<PartId>> {
    let sizes = chain
        .iter()
        .map(|part| stored_bytes(&parts.path(part)))
        .collect::<io::Result<Vec<_>>>()?;
    let kept = &chain[..worth_keeping(
        &sizes,
        processes
            .iter()
            .filter_map(|pid| anonymous_bytes(*pid))
            .sum(),
    )];
    if let Some(name) = kept
        .last()
        .map(|parent| parts.path(parent))
        .as_deref()
        .and_then(Path::file_name)
    {
        // Parts keep their names on every host.
        std::os::unix::fs::symlink(Path::new("..").join(name), directory.join("parent"))?;
    }
    Ok(kept.to_vec())
}

/// How many of the oldest images to build on. A chain that has grown too long or too large is cut after an early one
/// that outweighs all the later, which the next dump then replaces.
fn worth_keeping(sizes: &[u64], in_memory: u64) -> usize {
    let fits = |sizes: &[u64]| sizes.iter().sum::<u64>() <= 2 * in_memory + SLACK_BYTES;
    if sizes.len() <= MOST_PARENTS && fits(sizes) {
        return sizes.len();
    }
    let is_good_cut = |count: &usize| {
        let (kept, replaced) = sizes.split_at(*count);
        fits(kept) && kept.iter().sum::<u64>() >= replaced.iter().sum::<u64>().min(in_memory / 2)
    };
    (1..=sizes.len().min(MOST_PARENTS / 2))
        .rev()
        .find(is_good_cut)
        .unwrap_or(0)
}

/// The pages that a dump wrote.
pub fn stored_bytes(images: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(images)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"pages-") {
            bytes += entry.metadata()?.len();
        }
    }
    Ok(bytes)
}

fn anonymous_bytes(pid: i32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))?
        .split_whitespace()
        .next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(sizes_mib: &[u64], in_memory_mib: u64) -> usize {
        worth_keeping(
            &sizes_mib.iter().map(|mib| mib << 20).collect::<Vec<_>>(),
            in_memory_mib << 20,
        )
    }

    #[test]
    fn a_chain_is_cut_when_it_is_long_or_mostly_dead() {
        assert_eq!(kept(&[], 1024), 0);
        assert_eq!(kept(&[3, 1024, 16], 1024), 3);
        assert_eq!(kept(&[&[3, 1024], &[16; 14][..]].concat(), 1024), 7);
        assert_eq!(kept(&[3, 1024, 1000, 1000], 1024), 3);
        assert_eq!(kept(&[1024, 1], 10), 0);
    }
}
