//! One copy of Firecracker for all the guests of a snapshot.
//!
//! The jailer gives each jail a copy of its own, so that no two share a page. Guests of one snapshot already share its
//! memory, so for them that buys nothing, and it costs each a few MiB and the time to fill them.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_image::LayerId;
use anyhow::{Context, Result};
use parking_lot::Mutex;

/// By the top layer of a snapshot's memory. Running guests keep theirs after it is removed.
pub struct Copies {
    directory: PathBuf,
    copying: Mutex<()>,
}

impl Copies {
    /// Starts with none, since they are never synced.
    pub fn open(directory: PathBuf) -> Result<Self> {
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).with_context(|| directory.display().to_string())?;
        Ok(Self {
            directory,
            copying: Mutex::default(),
        })
    }

    /// It blocks.
    pub fn get(&self, memory: &LayerId, firecracker: &Path) -> io::Result<PathBuf> {
        let copy = self.directory.join(memory.as_str());
        let _copying = self.copying.lock();
        if !copy.exists() {
            let copied = fs::copy(firecracker, &copy);
            let shown =
                copied.and_then(|_| fs::set_permissions(&copy, fs::Permissions::from_mode(0o555)));
            shown.inspect_err(|_| self.remove(memory))?;
        }
        Ok(copy)
    }

    /// Gives `to` the copy that `from` has, if it has one.
    pub fn share(&self, from: &LayerId, to: &LayerId) {
        let _ = fs::hard_link(
            self.directory.join(from.as_str()),
            self.directory.join(to.as_str()),
        );
    }

    pub fn remove(&self, memory: &LayerId) {
        let _ = fs::remove_file(self.directory.join(memory.as_str()));
    }
}

/// What the jailer copies and starts instead: an x86-64 program that becomes `path`, with its own arguments.
pub fn launcher(path: &str) -> Vec<u8> {
    const ADDRESS: u64 = 0x40_0000;
    const HEADERS_BYTES: u64 = 64 + 56;
    const CODE: &[&[u8]] = &[
        &[0x59],                            // pop rcx, the number of arguments
        &[0x48, 0x89, 0xe6],                // mov rsi, rsp
        &[0x48, 0x8d, 0x54, 0xce, 0x08],    // lea rdx, [rsi + 8 * rcx + 8], the variables
        &[0x48, 0x8d, 0x3d, 0x13, 0, 0, 0], // lea rdi, [rip + 19], the path
        &[0xb8, 59, 0, 0, 0, 0x0f, 0x05],   // execve
        &[0xbf, 127, 0, 0, 0],              // mov edi, 127
        &[0xb8, 60, 0, 0, 0, 0x0f, 0x05],   // exit
    ];
    let body = [&CODE.concat(), path.as_bytes(), &[0]].concat();
    let size = HEADERS_BYTES + body.len() as u64;
    let wide = |numbers: &[u64]| {
        numbers
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect::<Vec<_>>()
    };
    [
        // A 64-bit executable for x86-64, its entry, and where its one segment is described.
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0"[..],
        &wide(&[ADDRESS + HEADERS_BYTES, 64, 0]),
        &[0, 0, 0, 0, 64, 0, 56, 0, 1, 0, 0, 0, 0, 0, 0, 0],
        // The segment is the whole file, to be read and run.
        &[1, 0, 0, 0, 5, 0, 0, 0],
        &wide(&[0, ADDRESS, ADDRESS, size, size, 4096]),
        &body,
    ]
    .concat()
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_launcher_passes_on_its_arguments_and_variables() {
        let folder = tempfile::tempdir().unwrap();
        let run = |path| {
            // Installed by another process, since a test that forks meanwhile would hold it open for writing.
            let draft = folder.path().join("draft");
            let program = folder.path().join("launcher");
            fs::write(&draft, launcher(path)).unwrap();
            assert!(
                Command::new("install")
                    .args([&draft, &program])
                    .status()
                    .unwrap()
                    .success()
            );
            Command::new(program)
                .args(["-c", "echo $0 $GIVEN", "word"])
                .env("GIVEN", "value")
                .output()
                .unwrap()
        };
        assert_eq!(run("/bin/sh").stdout, b"word value\n");
        assert_eq!(run("/absent").status.code(), Some(127));
    }
}
