//! Streams bytes into a bucket as a ZFile, noting the digests that its [`Stub`] needs.

use std::collections::VecDeque;
use std::io::{self, Write};

use aenv_overlaybd::{Compression, ZFileOptions, ZFileWriter};
use object_store::multipart::PartId;
use sha2::{Digest as _, Sha256};

use super::s3::S3;
use super::{CHUNK, Origin, Pending, Stub};
use crate::oci::Digest;

const OPTIONS: ZFileOptions = ZFileOptions {
    compression: Compression::Zstd,
    block_size: 32 << 10,
    checksums: true,
};
/// Whole chunks. S3 takes 10,000 parts.
const PART: usize = 64 * CHUNK as usize;
const PARTS_AT_ONCE: usize = 3;

/// The blob gets a new name, so that two hosts which upload the same thing never write to one object.
pub fn upload(s3: &S3, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<Stub> {
    let key = format!("blobs/{:032x}", rand::random::<u128>());
    let mut blob = Blob {
        s3,
        key: &key,
        part: Vec::new(),
        length: 0,
        chunks: Vec::new(),
        multipart: None,
    };
    let mut plain = Hashing {
        out: ZFileWriter::new(&mut blob, OPTIONS)?,
        hash: Sha256::new(),
    };
    let written = write(&mut plain).and_then(|()| plain.out.finish().map(drop));
    let content = plain.hash.into();
    if let Err(error) = written.and_then(|()| blob.finish()) {
        let _ = blob.multipart.map(|multipart| s3.abort(&key, multipart.id));
        return Err(error);
    }
    let Blob { chunks, length, .. } = blob;
    Ok(Stub::new(
        Origin::Bucket {
            key,
            content,
            chunks,
        },
        0..length,
    ))
}

pub struct Hashing<W> {
    pub out: W,
    pub hash: Sha256,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out
            .write(bytes)
            .inspect(|length| self.hash.update(&bytes[..*length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

struct Blob<'a> {
    s3: &'a S3,
    key: &'a str,
    part: Vec<u8>,
    length: u64,
    chunks: Vec<Digest>,
    multipart: Option<Multipart>,
}

struct Multipart {
    id: String,
    sent: Vec<PartId>,
    sending: VecDeque<Pending<io::Result<PartId>>>,
}

impl Multipart {
    fn wait_until(&mut self, most_sending: usize) -> io::Result<()> {
        for part in self
            .sending
            .drain(..self.sending.len().saturating_sub(most_sending))
        {
            self.sent.push(part.wait()??);
        }
        Ok(())
    }
}

impl Blob<'_> {
    fn take_part(&mut self) -> Vec<u8> {
        self.chunks
            .extend(self.part.chunks(CHUNK as usize).map(Digest::of));
        self.length += self.part.len() as u64;
        std::mem::take(&mut self.part)
    }

    fn send_part(&mut self) -> io::Result<&mut Multipart> {
        let bytes = self.take_part();
        let multipart = match self.multipart.take() {
            Some(multipart) => multipart,
            None => Multipart {
                id: self.s3.begin(self.key)?,
                sent: Vec::new(),
                sending: VecDeque::new(),
            },
        };
        let multipart = self.multipart.insert(multipart);
        multipart.wait_until(PARTS_AT_ONCE - 1)?;
        let number = multipart.sent.len() + multipart.sending.len();
        multipart.sending.push_back(self.s3.put_part(
            self.key,
            multipart.id.clone(),
            number,
            bytes,
        ));
        Ok(multipart)
    }

    fn finish(&mut self) -> io::Result<()> {
        let s3 = self.s3;
        let key = self.key;
        if self.multipart.is_none() {
            return s3.put(key, self.take_part());
        }
        let multipart = self.send_part()?;
        multipart.wait_until(0)?;
        s3.complete(key, multipart.id.clone(), multipart.sent.clone())
    }
}

impl Write for Blob<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == PART {
            self.send_part()?;
        }
        let taken = bytes.len().min(PART - self.part.len());
        self.part.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
