//! The helper process that turns one tar layer into one overlaybd layer of ext4, with no mount.
//!
//! It is run as `FORMAT LENGTH OUTPUT first|above`, reads up to `LENGTH` bytes of the layer from standard input, and
//! answers with the digest of the uncompressed tar. It opens its files and confines itself before it reads the
//! layer.

mod confine;
mod disk;
mod ext4;
mod inode;
pub mod lower;
mod tar_reader;
mod tree;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read};
use std::path::Path;
use std::process::ExitCode;

use sha2::{Digest as _, Sha256};

use self::disk::Disk;
use self::ext4::Filesystem;
use self::lower::Parent;
use self::tar_reader::TarReader;
use self::tree::Tree;
use crate::oci::{Digest, decompressed};
use crate::store::at;

/// Part of every converted layer's id. A layer holds only on the exact bytes below it, so this must change whenever
/// the same tar would give other bytes.
pub const FORMAT: &str = "ext4-1";

pub const EXIT_BAD_LAYER: u8 = 65;
pub const EXIT_DISK_FULL: u8 = 73;

pub fn main(args: Vec<OsString>) -> ExitCode {
    match run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(match error.kind() {
                ErrorKind::InvalidInput => EXIT_BAD_LAYER,
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => EXIT_DISK_FULL,
                _ => 1,
            })
        }
    }
}

fn run(args: &[OsString]) -> io::Result<()> {
    let usage = || io::Error::other("expected FORMAT LENGTH OUTPUT first|above");
    let [format, length, output, place] = args else {
        return Err(usage());
    };
    if format != FORMAT {
        return Err(io::Error::other(
            "aenv was replaced while its server ran: restart the server",
        ));
    }
    let length = length
        .to_str()
        .and_then(|text| text.parse().ok())
        .ok_or_else(usage)?;
    let output = Path::new(output);
    let parent = Parent::connect()?;
    let disk = Disk::new(
        Parent::connect()?,
        tempfile::tempfile_in(output.parent().ok_or_else(usage)?)?,
    );
    let output = File::create(output).map_err(|error| at(output, error))?;
    confine::confine()?;

    let mut tree = if place == "first" {
        Tree::empty(Filesystem::create(disk)?)
    } else {
        Tree::existing(Filesystem::open(disk)?)
    }?;
    let input = Hashing {
        input: decompressed(io::stdin().lock().take(length))?,
        hash: Sha256::new(),
    };
    let mut input = BufReader::with_capacity(1 << 16, input);
    let mut tar = TarReader::new(&mut input);
    while let Some(member) = tar.next_member()? {
        let shown = member.path[..member.path.len().min(300)].escape_ascii();
        tree.apply(&member, &mut tar)
            .map_err(|error| io::Error::new(error.kind(), format!("{shown}: {error}")))?;
    }
    io::copy(&mut input, &mut io::sink())?;
    tree.finish()?.close()?.seal(BufWriter::new(output))?;
    parent.answer(&Digest::from(input.into_inner().hash).to_string())
}

struct Hashing<R> {
    input: R,
    hash: Sha256,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self
            .input
            .read(buffer)
            .map_err(|error| match error.raw_os_error() {
                Some(_) => error,
                None => invalid(format!("the compressed data is damaged: {error}")),
            })?;
        self.hash.update(&buffer[..length]);
        Ok(length)
    }
}

/// An error that is the layer's fault.
fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message.into())
}
