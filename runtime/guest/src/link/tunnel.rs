//! The host's end of a tunnel to a guest's port. See [`aenv_wire::route::TUNNEL`] for its bytes.

use std::io;

use aenv_node_api::{Connection, Duplex};
use bytes::{Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

pub fn unframe(tunnel: impl Duplex + 'static) -> Connection {
    let (reader, writer) = tokio::io::split(tunnel);
    let pieces = futures::stream::try_unfold(reader, |mut reader| async move {
        // A capture closes a tunnel with no last piece. That is an error, so that a cut answer never looks whole.
        let mut piece = BytesMut::zeroed(reader.read_u16().await?.into());
        reader.read_exact(&mut piece).await?;
        io::Result::Ok((!piece.is_empty()).then(|| (Bytes::from(piece), reader)))
    });
    Box::pin(tokio::io::join(
        StreamReader::new(Box::pin(futures::StreamExt::fuse(pieces))),
        writer,
    ))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn an_empty_piece_ends_the_output_and_leaves_the_input_open() {
        let (ours, mut envd) = tokio::io::duplex(64);
        let mut tunnel = unframe(ours);
        let mut text = String::new();
        envd.write_all(b"\0\x03one\0\x04 two\0\0").await.unwrap();
        tunnel.read_to_string(&mut text).await.unwrap();
        tunnel.write_u8(7).await.unwrap();
        assert_eq!(
            (text.as_str(), envd.read_u8().await.unwrap()),
            ("one two", 7)
        );
    }

    #[tokio::test]
    async fn a_tunnel_that_is_cut_fails() {
        let (ours, mut envd) = tokio::io::duplex(64);
        envd.write_all(b"\0\x03one").await.unwrap();
        drop(envd);
        let error = unframe(ours)
            .read_to_end(&mut Vec::new())
            .await
            .unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}
