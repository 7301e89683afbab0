//! A checksum of files' contents, which costs nothing for holes and is the same whether or not a copy has kept them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

/// Part of the stored format.
const BLOCK: usize = 64 << 10;
static ZEROES: [u8; BLOCK] = [0; BLOCK];

/// The CRC-32C of each file's length, and of the offset and bytes of each block that is not all zeroes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checksum {
    pub crc: u32,
    /// The files' lengths, added up.
    pub bytes: u64,
}

impl Checksum {
    pub fn of_file(file: &File) -> io::Result<Self> {
        let mut checksum = Self::default();
        checksum.add_file(file).map(|()| checksum)
    }

    /// Adds something that is no file's content, such as a name.
    pub fn add_label(&mut self, label: &[u8]) {
        self.add_number(label.len() as u64);
        self.crc = crc32c::crc32c_append(self.crc, label);
    }

    pub fn add_file(&mut self, file: &File) -> io::Result<()> {
        let length = file.metadata()?.len();
        self.add_number(length);
        self.bytes = self.bytes.saturating_add(length);
        let mut buffer = vec![0; length.min(BLOCK as u64) as usize];
        let mut offset = 0;
        while offset < length {
            let block = &mut buffer[..(length - offset).min(BLOCK as u64) as usize];
            file.read_exact_at(block, offset)?;
            let end = offset + block.len() as u64;
            if *block == ZEROES[..block.len()] {
                offset = next_block_with_data(file, end)?.unwrap_or(length).max(end);
            } else {
                self.add_number(offset);
                self.crc = crc32c::crc32c_append(self.crc, block);
                offset = end;
            }
        }
        Ok(())
    }

    fn add_number(&mut self, number: u64) {
        self.crc = crc32c::crc32c_append(self.crc, &number.to_le_bytes());
    }
}

/// How a checksum is stored.
impl std::fmt::Display for Checksum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "crc32c:{:08x}:{}", self.crc, self.bytes)
    }
}

fn next_block_with_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    match rustix::fs::seek(file, SeekFrom::Data(from)) {
        Ok(data) => Ok(Some(data - data % BLOCK as u64)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checksum(length: u64, pieces: &[(u64, &[u8])]) -> Checksum {
        let file = tempfile::tempfile().unwrap();
        file.set_len(length).unwrap();
        pieces
            .iter()
            .for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
        Checksum::of_file(&file).unwrap()
    }

    #[test]
    fn holes_make_no_difference_and_everything_else_does() {
        let sparse = checksum(1 << 20, &[(300_000, b"data")]);
        assert_eq!(
            sparse,
            checksum(1 << 20, &[(0, &vec![0; 1 << 20]), (300_000, b"data")])
        );
        assert_ne!(sparse, checksum(1 << 20, &[(300_000, b"dato")]));
        assert_ne!(
            sparse,
            checksum(1 << 20, &[(300_000 + BLOCK as u64, b"data")])
        );
        assert_ne!(sparse.crc, checksum(1 << 19, &[(300_000, b"data")]).crc);
        assert_ne!(
            checksum(1 << 40, &[((1 << 40) - 1, b"x")]),
            checksum(1 << 40, &[])
        );
    }
}
