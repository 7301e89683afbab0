//! The parts of its memory that a guest is likely to want as it resumes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};

const PAGE: u64 = 4096;
const MOST_BYTES: u64 = 128 << 20;
/// The kernel cuts a longer request to read ahead short.
const PIECE_BYTES: u64 = 128 << 10;
const WINDOW_BYTES: u64 = 1 << 30;

pub struct WorkingSet(Vec<Range<u64>>);

impl WorkingSet {
    /// What the host holds in memory of a file. Of a snapshot's memory, that is what any of its guests has used, so it
    /// has the pages that a command needs even if this guest has run none.
    pub fn of(file: &File, size: u64) -> io::Result<Self> {
        let mut runs = Vec::new();
        for start in (0..size).step_by(WINDOW_BYTES as usize) {
            let flags = residency(file, start, WINDOW_BYTES.min(size - start) as usize)?;
            let mut offset = start;
            for alike in flags.chunk_by(|one, next| one & 1 == next & 1) {
                let end = offset + alike.len() as u64 * PAGE;
                if alike[0] & 1 == 1 {
                    runs.push(offset..end);
                }
                offset = end;
            }
        }
        Ok(Self::shortest(runs, MOST_BYTES))
    }

    /// Scattered pages each cost a fault and a wait, whereas the kernel reads ahead through a long run by itself.
    fn shortest(mut runs: Vec<Range<u64>>, mut room: u64) -> Self {
        runs.sort_by_key(|run| run.end - run.start);
        for run in &mut runs {
            run.end = run.end.min(run.start + room);
            room -= run.end - run.start;
        }
        runs.retain(|run| !run.is_empty());
        Self(runs)
    }

    /// Brings the same parts of another file into the host's cache, for as long as that is wanted. It blocks, with one
    /// request under way at a time, so that no running guest waits behind it.
    pub fn read_from(&self, file: &File, is_wanted: impl Fn() -> bool) -> io::Result<()> {
        let pieces = self.0.iter().flat_map(|run| {
            run.clone()
                .step_by(PIECE_BYTES as usize)
                .map(|start| start..run.end.min(start + PIECE_BYTES))
        });
        fadvise(file, 0, None, Advice::Random)?;
        for piece in pieces.take_while(|_| is_wanted()) {
            fadvise(
                file,
                piece.start,
                (piece.end - piece.start).try_into().ok(),
                Advice::WillNeed,
            )?;
            // This waits for the piece, without copying it.
            file.read_exact_at(&mut [0], piece.end - 1)?;
        }
        Ok(())
    }
}

/// A byte for each page, which is odd if the page is in memory.
fn residency(file: &File, start: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut flags = vec![0; length.div_ceil(PAGE as usize)];
    // SAFETY: the mapping is new, is never read and is gone by the end, and `flags` has a byte for each of its pages.
    unsafe {
        let anywhere = std::ptr::null_mut();
        let offset = start as libc::off_t;
        let mapping = libc::mmap(
            anywhere,
            length,
            libc::PROT_NONE,
            libc::MAP_PRIVATE,
            file.as_raw_fd(),
            offset,
        );
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let failure = (libc::mincore(mapping, length, flags.as_mut_ptr()) != 0)
            .then(io::Error::last_os_error);
        libc::munmap(mapping, length);
        failure.map_or(Ok(flags), Err)
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn the_pages_in_memory_are_found_in_every_window() {
        let file = File::from(memfd_create("memory", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(WINDOW_BYTES + (4 << 20)).unwrap();
        // Whole huge pages, in case the host gives those.
        let runs = [2 << 20..4 << 20, WINDOW_BYTES..WINDOW_BYTES + (4 << 20)];
        for run in &runs {
            file.write_all_at(&vec![1; (run.end - run.start) as usize], run.start)
                .unwrap();
        }
        assert_eq!(WorkingSet::of(&file, runs[1].end).unwrap().0, runs);
    }

    #[test]
    fn a_set_that_is_too_large_keeps_its_scattered_pages() {
        let runs = vec![0..100, 200..202, 300..350, 400..401];
        assert_eq!(
            WorkingSet::shortest(runs, 10).0,
            [400..401, 200..202, 300..307]
        );
    }
}
