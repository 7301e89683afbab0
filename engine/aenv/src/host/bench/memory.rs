//! Keeps a virtual machine's free memory with it while a sample is taken.
//!
//! Its kernel may hand free blocks of 2 MiB back to the host within seconds, and whoever touches them next pays for
//! that, whichever side it is. A long sample would pay where a short one does not. So the memory is touched first, and
//! a little of each block is held: the rest is then free, is used before any whole block, and cannot be handed back.

use std::io::Error;

use anyhow::{Context, Result, ensure};

const BYTES_EACH: usize = 24 << 20;
/// One page in each of these is held. Pages that are taken in turn are mostly neighbours.
const STRIDE: usize = 512 << 10;

pub struct TouchedMemory {
    address: usize,
    bytes: usize,
}

impl TouchedMemory {
    /// Keep it until the sample has been taken.
    pub fn for_children(count: u32) -> Result<Self> {
        let bytes = (BYTES_EACH * count as usize).min(free_bytes()? / 2).max(STRIDE) / STRIDE * STRIDE;
        // SAFETY: the mapping is new, every range is inside it, and nothing else refers to it.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let start = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            ensure!(start != libc::MAP_FAILED, "cannot map {} MiB: {}", bytes >> 20, Error::last_os_error());
            let touched = Self { address: start as usize, bytes };
            // A huge page is not freed in part. A kernel that has none refuses this.
            libc::madvise(start, bytes, libc::MADV_NOHUGEPAGE);
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            (0..bytes).step_by(page).for_each(|offset| start.cast::<u8>().add(offset).write_volatile(1));
            for offset in (0..bytes).step_by(STRIDE) {
                let is_freed = libc::madvise(start.add(offset + page), STRIDE - page, libc::MADV_DONTNEED) == 0;
                ensure!(is_freed, "cannot free the touched memory: {}", Error::last_os_error());
            }
            Ok(touched)
        }
    }
}

impl Drop for TouchedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing else refers to it.
        unsafe { libc::munmap(self.address as *mut _, self.bytes) };
    }
}

fn free_bytes() -> Result<usize> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let kib = text.lines().find_map(|line| line.strip_prefix("MemFree:")?.split_whitespace().next());
    Ok(kib.context("/proc/meminfo has no MemFree")?.parse::<usize>()? << 10)
}
