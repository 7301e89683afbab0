//! The layers under the one being made. They may be remote, so the confined helper reads them through its parent.
//!
//! The helper's standard output is a socket. It sends an offset and a length, and gets those bytes of the disk. A length
//! of zero ends that, and the rest of the stream is its answer.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use aenv_overlaybd::RangeRead;

const LONGEST_READ: usize = 1 << 16;
const LONGEST_ANSWER: u64 = 1024;

/// The helper's end.
pub struct Parent(File);

impl Parent {
    pub fn connect() -> io::Result<Self> {
        Ok(Self(io::stdout().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.ask(offset, buffer.len())?;
        (&self.0).read_exact(buffer)
    }

    pub fn answer(self, text: &str) -> io::Result<()> {
        self.ask(0, 0)?;
        (&self.0).write_all(text.as_bytes())
    }

    fn ask(&self, offset: u64, length: usize) -> io::Result<()> {
        (&self.0).write_all([offset.to_le_bytes(), (length as u64).to_le_bytes()].as_flattened())
    }
}

/// The parent's end. Gives the helper's answer, which is empty if it ended early.
pub fn serve(disk: &dyn RangeRead, mut helper: UnixStream) -> io::Result<String> {
    let mut request = [[0; 8]; 2];
    let mut buffer = vec![0; LONGEST_READ];
    let mut answer = String::new();
    while helper.read_exact(request.as_flattened_mut()).is_ok() {
        let [offset, length] = request.map(u64::from_le_bytes);
        if length == 0 {
            let _ = helper.take(LONGEST_ANSWER).read_to_string(&mut answer);
            break;
        }
        let bytes = buffer
            .get_mut(..length as usize)
            .ok_or_else(|| io::Error::other("the converter asked too much"))?;
        disk.read_exact_at(bytes, offset)?;
        if helper.write_all(bytes).is_err() {
            break;
        }
    }
    Ok(answer)
}
