//! Takes the guest's kernel, and the few modules that it needs, out of Debian's package.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_firecracker::{BOOT_MODULES, Kernel, NESTING_MODULES};
use anyhow::{Context, Result};

use super::downloads;
use crate::host::setup::apt::{self, Private, run};
use crate::output::note;
use crate::settings::Settings;

const SUITE: &str = "trixie";
/// It depends on the suite's latest kernel.
const PACKAGE: &str = "linux-image-cloud-amd64";
const IMAGE: &str = "vmlinux";

pub fn installed(settings: &Settings) -> PathBuf {
    downloads(settings).join("kernel").join(IMAGE)
}

/// One that an earlier release installed lacks some modules.
pub fn is_whole(settings: &Settings) -> bool {
    Kernel::nesting_modules_of(&installed(settings)).is_dir()
}

pub fn install(settings: &Settings) -> Result<()> {
    apt::install(&["xz-utils"])?;
    note!("Downloading Debian's kernel, for microVMs");
    fs::create_dir_all(downloads(settings))?;
    let work = tempfile::tempdir_in(downloads(settings))?;
    let apt = Private::open("deb", SUITE, settings.debian_mirror.as_deref(), work.path())?;
    let depends = apt.run("apt-cache", &["depends", PACKAGE])?;
    let package = depends
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "));
    apt.run(
        "apt-get",
        &[
            "download",
            package.with_context(|| format!("{PACKAGE} names no kernel"))?,
        ],
    )?;

    let tree = work.path().join("tree");
    let draft = work.path().join("kernel");
    let archive = files_in(work.path()).find(|file| file.extension().is_some_and(|it| it == "deb"));
    run(Command::new("dpkg-deb")
        .arg("-x")
        .arg(archive.context("apt downloaded nothing")?)
        .arg(&tree))?;
    let files: Vec<_> = files_in(&tree).collect();
    let is_image = |file: &&PathBuf| {
        file.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
    };
    let image = draft.join(IMAGE);
    fs::create_dir(&draft)?;
    fs::write(
        &image,
        uncompress(&fs::read(
            files
                .iter()
                .find(is_image)
                .context("the package has no kernel")?,
        )?)?,
    )?;
    fs::set_permissions(&image, fs::Permissions::from_mode(0o644))?;
    Kernel::open(&image)?;

    let mut modules = Modules {
        packed: files.into_iter().filter_map(module_entry).collect(),
        written: 0,
    };
    let folder = Kernel::modules_of(&image);
    let for_nesting = Kernel::nesting_modules_of(&image);
    fs::create_dir_all(&for_nesting)?;
    BOOT_MODULES
        .iter()
        .try_for_each(|name| modules.write(name, &folder))?;
    NESTING_MODULES
        .iter()
        .try_for_each(|name| modules.write(name, &for_nesting))?;

    let target = installed(settings).with_file_name("");
    let _ = fs::remove_dir_all(&target);
    Ok(fs::rename(draft, target)?)
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    entries
        .filter(|entry| entry.file_type().is_file())
        .map(walkdir::DirEntry::into_path)
}

/// The ELF image inside a bzImage. The offsets are those of x86's boot protocol.
fn uncompress(image: &[u8]) -> Result<Vec<u8>> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        image
            .get((usize::from(*image.get(0x1f1)?) + 1) * 512 + word(0x248)?..)?
            .get(..word(0x24c)?)
    };
    let mut elf = Vec::new();
    let mut decoder =
        zstd::Decoder::new(payload().context("the kernel is not a bzImage")?)?.single_frame();
    decoder
        .read_to_end(&mut elf)
        .context("cannot uncompress the kernel")?;
    Ok(elf)
}

/// To the kernel, `-` and `_` in a module's name are the same.
fn module_entry(file: PathBuf) -> Option<(String, PathBuf)> {
    Some((
        file.file_name()?
            .to_str()?
            .strip_suffix(".ko.xz")?
            .replace('-', "_"),
        file,
    ))
}

struct Modules {
    /// Those not yet written.
    packed: HashMap<String, PathBuf>,
    written: u32,
}

impl Modules {
    /// Writes a module after those that it needs, numbered in that order. One that has no file is built in.
    fn write(&mut self, name: &str, folder: &Path) -> Result<()> {
        let Some(packed) = self.packed.remove(&name.replace('-', "_")) else {
            return Ok(());
        };
        run(Command::new("xz").arg("-d").arg(&packed))?;
        let module = fs::read(packed.with_extension(""))?;
        let needs = module
            .split(|byte| *byte == 0)
            .find_map(|text| text.strip_prefix(b"depends="));
        for needed in String::from_utf8_lossy(needs.unwrap_or_default()).split(',') {
            self.write(needed, folder)?;
        }
        self.written += 1;
        Ok(fs::write(
            folder.join(format!("{:02}-{name}.ko", self.written)),
            module,
        )?)
    }
}
