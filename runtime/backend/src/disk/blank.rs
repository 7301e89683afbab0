//! Empty filesystems, formatted once for each size and kept as the few blocks that are not zero.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, SeekFrom};

const BLOCK: usize = 4096;
/// No backups, so that a blank is a dozen blocks. The journal is what lets a disk be sealed while it is mounted, and
/// what frees, in each copy, the files that were deleted but still open.
const FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,has_journal,huge_file,\
                        large_file,metadata_csum,metadata_csum_seed,sparse_super,sparse_super2";
const MOST_BLANKS: usize = 32;
const SUPERBLOCK: std::ops::Range<usize> = 1024..2048;
const UUID: std::ops::Range<usize> = 0x68..0x78;

/// Runs of blocks, by offset. The first has the superblock.
type Blank = Vec<(u64, Vec<u8>)>;

pub struct Blanks {
    directory: PathBuf,
    /// By size in MiB.
    made: Mutex<HashMap<u64, Arc<Blank>>>,
}

/// The device for a disk of that size, whose journal does not count towards it.
pub fn device_bytes(mib: u64) -> u64 {
    mib.saturating_add(journal_mib(mib)).saturating_mul(1 << 20)
}

fn journal_mib(mib: u64) -> u64 {
    (mib / 64).clamp(4, 64)
}

impl Blanks {
    pub fn open(directory: PathBuf) -> Result<Self> {
        // Formatted in, these share one block group. Made later, each would have the kernel set up a group of its own.
        for name in ["fs", "work"] {
            fs::create_dir_all(directory.join("blank").join(name))?;
        }
        Ok(Self {
            directory,
            made: Mutex::default(),
        })
    }

    /// Formats a device that reads as zeroes. It blocks.
    pub fn write(&self, mib: u64, device: &File) -> Result<()> {
        for (offset, mut blocks) in Blank::clone(&*self.blank(mib)?) {
            if offset == 0 {
                give_new_uuid(&mut blocks[SUPERBLOCK]);
            }
            device.write_all_at(&blocks, offset)?;
        }
        Ok(())
    }

    fn blank(&self, mib: u64) -> Result<Arc<Blank>> {
        let mut made = self.made.lock();
        if let Some(blank) = made.get(&mib) {
            return Ok(blank.clone());
        }
        if made.len() == MOST_BLANKS {
            made.clear();
        }
        let blank = Arc::new(blocks_in_use(&self.format(mib)?)?);
        made.insert(mib, blank.clone());
        Ok(blank)
    }

    fn format(&self, mib: u64) -> Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(
            &self.directory,
            flags,
            Mode::RUSR | Mode::WUSR,
        )?);
        file.set_len(device_bytes(mib))
            .context("the home's filesystem cannot hold a file of that size")?;

        let mut command = aenv_programs::e2fsprogs("mke2fs");
        command.args([
            "-q", "-F", "-O", FEATURES, "-b", "4096", "-I", "256", "-i", "8192", "-m", "0",
        ]);
        command.args(["-J", &format!("size={}", journal_mib(mib))]);
        command.args([
            "-E",
            "num_backup_sb=0,lazy_itable_init=1,lazy_journal_init=1,nodiscard",
        ]);
        command.arg("-d").arg(self.directory.join("blank"));
        let output = command
            .arg("/proc/self/fd/0")
            .stdin(Stdio::from(file.try_clone()?))
            .output();
        let output = output.context("cannot run mke2fs: install e2fsprogs")?;
        if !output.status.success() {
            let printed = String::from_utf8_lossy(&output.stderr);
            return Err(crate::program_error(
                format!("mke2fs: {}", printed.trim()),
                &printed,
            ));
        }
        Ok(file)
    }
}

fn blocks_in_use(file: &File) -> Result<Blank> {
    let mut blank = Blank::new();
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => return Ok(blank),
            start => start? / BLOCK as u64 * BLOCK as u64,
        };
        let mut block = vec![0; BLOCK];
        file.read_exact_at(&mut block, start)?;
        match blank.last_mut() {
            _ if block == [0; BLOCK] => {}
            Some((offset, run)) if *offset + run.len() as u64 == start => run.extend(block),
            _ => blank.push((start, block)),
        }
        end = start + BLOCK as u64;
    }
}

/// overlayfs finds a copied file's origin, and so its inode number, by the UUID of the layer that it came from.
fn give_new_uuid(superblock: &mut [u8]) {
    superblock[UUID].copy_from_slice(&rand::random::<[u8; 16]>());
    let (fields, checksum) = superblock.split_at_mut(superblock.len() - 4);
    checksum.copy_from_slice(&(!crc32c::crc32c(fields)).to_le_bytes());
}
