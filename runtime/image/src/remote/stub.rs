//! Says where a ZFile is and how to check it. In the store it stands for a layer, and in a bucket it indexes a blob.

use std::io::{self, ErrorKind};
use std::ops::Range;

use aenv_node_api::Credentials;
use aenv_overlaybd::RangeRead;
use serde::{Deserialize, Serialize};

use super::{FORMAT, read_versioned};
use crate::oci::Digest;

/// The unit in which an object is fetched, checked and cached.
pub const CHUNK: u64 = 256 << 10;
const LARGEST_OBJECT: u64 = 1 << 40;
const WITH_HOLDERS: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stub {
    version: u32,
    pub origin: Origin,
    /// The ZFile's place in the object.
    pub place: Range<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// `content` is the digest of what was compressed, and `chunks` are those of the object's chunks.
    Bucket {
        key: String,
        content: Digest,
        chunks: Vec<Digest>,
    },
    /// Only the ZFile's own checksums guard it.
    Registry {
        reference: String,
        digest: Digest,
        credentials: Option<Credentials>,
    },
}

/// A stub in a bucket.
pub struct Index {
    pub stub: Stub,
    /// Its version keeps out the hosts that write no holds, so every host that uses it has one.
    pub has_holders: bool,
}

impl Index {
    pub fn encode(stub: &Stub) -> io::Result<Vec<u8>> {
        let version = WITH_HOLDERS;
        Stub {
            version,
            ..stub.clone()
        }
        .encode()
    }

    pub fn decode(json: &[u8]) -> io::Result<Self> {
        let mut fields: serde_json::Value = serde_json::from_slice(json)?;
        let has_holders = fields["version"] == WITH_HOLDERS;
        if has_holders {
            // In a store it is the same as ever, since the block server there may be an earlier release's.
            fields["version"] = FORMAT.into();
        }
        let stub = Stub::decode(&serde_json::to_vec(&fields)?)?;
        Ok(Self { stub, has_holders })
    }
}

impl Stub {
    pub fn new(origin: Origin, place: Range<u64>) -> Self {
        Self {
            version: FORMAT,
            origin,
            place,
        }
    }

    /// Absent if the file is a layer itself, which starts with a signature and never as JSON does.
    pub fn read(file: &dyn RangeRead) -> io::Result<Option<Self>> {
        let mut first = [0];
        if file.is_empty() || file.read_exact_at(&mut first, 0).map(|()| first != *b"{")? {
            return Ok(None);
        }
        let mut json = vec![0; file.len() as usize];
        file.read_exact_at(&mut json, 0)?;
        Self::decode(&json).map(Some)
    }

    pub fn decode(json: &[u8]) -> io::Result<Self> {
        let stub: Self = read_versioned(json)?;
        let is_whole = stub
            .digests()
            .is_none_or(|digests| digests.len() == stub.chunks());
        if stub.place.is_empty() || stub.place.end > LARGEST_OBJECT || !is_whole {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "its index does not match its size",
            ));
        }
        Ok(stub)
    }

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    pub fn content(&self) -> Option<&Digest> {
        match &self.origin {
            Origin::Bucket { content, .. } => Some(content),
            Origin::Registry { .. } => None,
        }
    }

    pub fn chunks(&self) -> usize {
        self.place
            .end
            .saturating_sub(self.place.start)
            .div_ceil(CHUNK) as usize
    }

    /// Where these chunks are in the object.
    pub fn span(&self, chunks: Range<usize>) -> Range<u64> {
        let at = |chunk| self.place.end.min(self.place.start + chunk as u64 * CHUNK);
        at(chunks.start)..at(chunks.end)
    }

    /// The reverse of [`Self::span`].
    pub fn chunks_in(&self, span: &Range<u64>) -> Range<usize> {
        let chunk = |at: u64| (at - self.place.start).div_ceil(CHUNK) as usize;
        chunk(span.start)..chunk(span.end)
    }

    /// Whether `bytes` are all of these chunks, as far as this can tell.
    pub fn matches(&self, chunks: Range<usize>, bytes: &[u8]) -> bool {
        let span = self.span(chunks.clone());
        let digests = self.digests().map_or(&[][..], |digests| &digests[chunks]);
        bytes.len() as u64 == span.end - span.start
            && digests
                .iter()
                .zip(bytes.chunks(CHUNK as usize))
                .all(|(digest, bytes)| *digest == Digest::of(bytes))
    }

    fn digests(&self) -> Option<&[Digest]> {
        match &self.origin {
            Origin::Bucket { chunks, .. } => Some(chunks),
            Origin::Registry { .. } => None,
        }
    }
}
