//! The Connect protocol's errors and stream framing, with the JSON codec.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const UNARY_TYPE: &str = "application/json";
pub const STREAM_TYPE: &str = "application/connect+json";

/// The largest request message. Files do not travel in messages.
pub const MAX_MESSAGE: usize = 32 << 20;

const HEADER: usize = 5;
const END_OF_STREAM: u8 = 2;
const MOVING: &str = "aenv-moving";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    Unauthenticated,
    #[serde(other)]
    Unknown,
}

impl Code {
    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition | Self::OutOfRange => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists => 409,
            Self::ResourceExhausted => 429,
            Self::Internal | Self::Unknown => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub code: Code,
    #[serde(default)]
    pub message: String,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }
}

/// The last frame of a stream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndOfStream {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, Vec<String>>,
}

impl EndOfStream {
    /// Whether the sandbox goes on elsewhere, so that the stream can too.
    pub fn is_for_move(&self) -> bool {
        self.metadata.contains_key(MOVING)
    }
}

/// One message of a stream with its header: a flag byte and a big-endian length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame(Bytes);

impl Frame {
    pub fn message(message: &impl Serialize) -> Self {
        Self::encode(0, message)
    }

    pub fn end(error: Option<Failure>) -> Self {
        let metadata = BTreeMap::new();
        Self::encode(END_OF_STREAM, &EndOfStream { error, metadata })
    }

    pub fn end_for_move(failure: Failure) -> Self {
        let end = EndOfStream {
            error: Some(failure),
            metadata: [(MOVING.to_owned(), vec!["1".to_owned()])].into(),
        };
        Self::encode(END_OF_STREAM, &end)
    }

    fn encode(flags: u8, message: &impl Serialize) -> Self {
        let mut bytes = vec![flags, 0, 0, 0, 0];
        serde_json::to_writer(&mut bytes, message).expect("wire types have only string keys");
        let length = (bytes.len() - HEADER) as u32;
        bytes[1..HEADER].copy_from_slice(&length.to_be_bytes());
        Self(bytes.into())
    }

    /// Takes the first frame off a buffer, if all of it is there.
    pub fn take(buffer: &mut BytesMut) -> Result<Option<Self>, Failure> {
        let Some(mut header) = buffer.get(..HEADER) else {
            return Ok(None);
        };
        let flags = header.get_u8();
        let length = header.get_u32() as usize;
        if flags & !END_OF_STREAM != 0 {
            return Err(Failure::invalid("expected an uncompressed Connect frame"));
        }
        if length > MAX_MESSAGE {
            return Err(too_large());
        }
        Ok((buffer.len() >= HEADER + length)
            .then(|| Self(buffer.split_to(HEADER + length).freeze())))
    }

    /// The one message in the body of a request for a stream.
    pub fn only<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
        Self::take(&mut body.into())?
            .ok_or_else(|| Failure::invalid("the request's frame is incomplete"))?
            .parse()
    }

    pub fn is_end(&self) -> bool {
        self.0[0] == END_OF_STREAM
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        parse(&self.0[HEADER..])
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

/// Reads a message. No bytes at all are a message with no fields.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Failure> {
    let json = if json.is_empty() { b"{}" } else { json };
    serde_json::from_slice(json)
        .map_err(|error| Failure::invalid(format!("malformed message: {error}")))
}

pub fn too_large() -> Failure {
    Failure::invalid(format!(
        "a message may have at most {} MiB: send it in parts",
        MAX_MESSAGE >> 20
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Empty;

    #[test]
    fn frames_arrive_whole_however_they_are_split() {
        let frames = [
            Frame::message(&Empty {}),
            Frame::end(Some(Failure::invalid("no"))),
        ];
        let mut buffer = BytesMut::new();
        let mut taken = Vec::new();
        for byte in frames.iter().flat_map(|frame| frame.clone().into_bytes()) {
            buffer.extend([byte]);
            taken.extend(Frame::take(&mut buffer).unwrap());
        }
        assert_eq!(taken, frames);
        assert_eq!(taken[0].clone().into_bytes(), b"\0\0\0\0\x02{}"[..]);
        assert!(taken[1].is_end());
    }

    #[test]
    fn oversized_and_compressed_frames_are_refused_from_their_header() {
        for header in [b"\0\xff\xff\xff\xff", b"\x01\0\0\0\x02"] {
            assert_eq!(
                Frame::take(&mut header[..].into()).unwrap_err().code,
                Code::InvalidArgument
            );
        }
    }
}
