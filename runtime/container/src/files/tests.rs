//! Random edits on a real overlayfs, captured again and again, must read back the same from the layers.

use std::collections::{BTreeMap, HashSet};
use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use super::*;

struct Mounted(PathBuf);

impl Mounted {
    fn new(target: PathBuf, layers: &[PathBuf], extra: &str) -> Self {
        fs::create_dir_all(&target).unwrap();
        let lower: Vec<_> = layers.iter().rev().map(|layer| layer.to_str().unwrap()).collect();
        let options =
            CString::new(format!("lowerdir={},index=off,metacopy=off,xino=on,{extra}", lower.join(":"))).unwrap();
        rustix::mount::mount("overlay", &target, "overlay", MountFlags::empty(), options.as_c_str()).unwrap();
        Self(target)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

fn listing(root: &Path) -> BTreeMap<PathBuf, (u32, i64, Vec<u8>)> {
    let entries = walkdir::WalkDir::new(root).into_iter().map(Result::unwrap);
    let describe = |entry: walkdir::DirEntry| {
        let status = entry.metadata().unwrap();
        let contents = if status.is_file() { fs::read(entry.path()).unwrap() } else { Vec::new() };
        (entry.path().strip_prefix(root).unwrap().to_owned(), (status.mode(), status.mtime_nsec(), contents))
    };
    entries.map(describe).collect()
}

/// Most attempts that make no sense simply fail.
fn edit(root: &Path, random: &mut StdRng) {
    let mut path = || {
        (0..random.random_range(1..4))
            .fold(root.to_owned(), |path, _| path.join(["a", "b", "c"][random.random_range(0..3)]))
    };
    let (first, second) = (path(), path());
    let _ = match random.random_range(0..9) {
        0 | 1 => fs::create_dir_all(first),
        2 | 3 => fs::write(first, random.random::<u64>().to_string()),
        4 => fs::remove_file(first),
        5 => fs::remove_dir_all(first),
        6 => fs::set_permissions(first, fs::Permissions::from_mode(random.random_range(0..0o1000))),
        _ => fs::rename(first, second),
    };
}

#[test]
fn captured_and_flattened_layers_read_like_the_live_tree() {
    if let Err(error) = crate::stage::unshare(libc::CLONE_FS | libc::CLONE_NEWNS) {
        return eprintln!("skipped: cannot make a mount namespace: {error}");
    }
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let mut increments = 0;
    for seed in 0..20 {
        let mut random = StdRng::seed_from_u64(seed);
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().join(name);
        for name in ["image", "upper", "work"] {
            fs::create_dir(at(name)).unwrap();
        }
        (0..40).for_each(|_| edit(&at("image"), &mut random));
        let writable =
            format!("upperdir={0}/upper,workdir={0}/work,redirect_dir=on,volatile", scratch.path().display());
        let live = Mounted::new(at("live"), &[at("image")], &writable);

        let (mut layers, mut baseline) = (vec![at("image")], Baseline::default());
        for round in 0..8 {
            (0..8).for_each(|_| edit(&live.0, &mut random));
            let layer = at(&format!("layer{round}"));
            baseline = match copy_changes(&at("upper"), &layer, &baseline, &HashSet::new()).unwrap() {
                Some(next) => next,
                None => {
                    fs::remove_dir_all(&layer).unwrap();
                    layers.truncate(1);
                    copy_changes(&at("upper"), &layer, &Baseline::default(), &HashSet::new()).unwrap().unwrap()
                }
            };
            increments += usize::from(layers.len() > 1);
            layers.push(layer);
            let view = Mounted::new(at("view"), &layers, "redirect_dir=follow");
            assert_eq!(listing(&view.0), listing(&live.0), "seed {seed}, round {round}");

            let flat = at(&format!("flat{round}"));
            flatten(&view.0, &layers[1..], &flat).unwrap();
            let merged = Mounted::new(at("merged"), &[at("image"), flat], "redirect_dir=follow");
            assert_eq!(listing(&merged.0), listing(&live.0), "seed {seed}, round {round}, flattened");
        }
    }
    assert!(increments > 80, "only {increments} of 140 captures were incremental");
}

#[test]
fn an_unchanged_file_is_copied_once_unless_it_is_mapped() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name: &str| scratch.path().join(name);
    fs::create_dir_all(at("upper/data")).unwrap();
    for name in ["still", "mapped", "edited"] {
        fs::write(at("upper/data").join(name), "one").unwrap();
    }
    let mapped = HashSet::from(["/data/mapped".into()]);
    let baseline = copy_changes(&at("upper"), &at("first"), &Baseline::default(), &mapped).unwrap().unwrap();
    fs::write(at("upper/data/edited"), "two").unwrap();
    copy_changes(&at("upper"), &at("second"), &baseline, &HashSet::new()).unwrap().unwrap();
    assert_eq!(
        listing(&at("second/data")).into_keys().collect::<Vec<_>>(),
        ["", "edited", "mapped"].map(PathBuf::from)
    );
}
