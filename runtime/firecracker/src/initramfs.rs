//! The archive that a guest boots from: envd, and the kernel's modules.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};

use crate::Kernel;

const DIRECTORY: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const CHARACTER_DEVICE: u32 = 0o020_600;
const CONSOLE: (u32, u32) = (5, 1);

/// It is not compressed, and the same inputs give the same bytes.
pub fn build(kernel: &Kernel, envd: &[u8], is_nesting: bool) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    archive.add("dev", DIRECTORY, &[]);
    archive.add("dev/console", CHARACTER_DEVICE, &[]);
    archive.add("init", PROGRAM, envd);
    let always = ("modules", Kernel::modules_of(&kernel.path));
    let for_nesting = ("modules/nesting", Kernel::nesting_modules_of(&kernel.path));
    for (name, folder) in [always]
        .into_iter()
        .chain(is_nesting.then_some(for_nesting))
    {
        archive.add(name, DIRECTORY, &[]);
        let mut files = match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            listed => listed.and_then(|all| {
                all.map(|entry| Ok(entry?.file_name()))
                    .collect::<io::Result<Vec<_>>>()
            }),
        }
        .with_context(|| format!("cannot list {}", folder.display()))?;
        files.sort();
        for file in files
            .iter()
            .filter_map(|file| file.to_str())
            .filter(|file| file.ends_with(".ko"))
        {
            let path = folder.join(file);
            let module =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            archive.add(&format!("{name}/{file}"), PROGRAM, &module);
        }
    }
    archive.add("TRAILER!!!", 0, &[]);
    Ok(archive.bytes)
}

pub fn store(archive: &[u8], path: &Path) -> Result<()> {
    if fs::read(path).is_ok_and(|stored| stored == archive) {
        return Ok(());
    }
    let draft = path.with_extension("partial");
    fs::write(&draft, archive).context("writing the guests' initramfs")?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
    Ok(fs::rename(draft, path)?)
}

/// cpio's "newc" format.
#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    entries: u32,
}

impl Archive {
    fn add(&mut self, name: &str, mode: u32, data: &[u8]) {
        self.entries += 1;
        let (major, minor) = if mode == CHARACTER_DEVICE {
            CONSOLE
        } else {
            (0, 0)
        };
        let fields = [
            self.entries,
            mode,
            0,
            0,
            1,
            0,
            data.len() as u32,
            0,
            0,
            major,
            minor,
            name.len() as u32 + 1,
            0,
        ];
        let header = format!(
            "070701{}{name}\0",
            fields.map(|field| format!("{field:08x}")).concat()
        );
        for piece in [header.as_bytes(), data] {
            self.bytes.extend_from_slice(piece);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
