//! Hides secrets that an upstream sends back, as some do in an error. The length stays the same.

use axum::body::Bytes;
use futures::stream::{self, BoxStream, Stream, StreamExt};
use memchr::memmem;

/// A shorter one would turn up in answers by chance.
const SHORTEST: usize = 8;

pub struct Mask(Vec<Vec<u8>>);

impl Mask {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let long = secrets.filter(|it| it.len() >= SHORTEST);
        Self(long.map(|it| it.as_bytes().to_vec()).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn whole(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        for secret in &self.0 {
            for start in memmem::find_iter(bytes, secret) {
                masked[start..start + secret.len()].fill(b'*');
            }
        }
        masked
    }

    /// How many bytes at the end may yet turn out to begin a secret.
    fn undecided(&self, bytes: &[u8]) -> usize {
        let begun = |secret: &Vec<u8>| {
            (1..secret.len()).rfind(|length| bytes.ends_with(&secret[..*length]))
        };
        self.0.iter().filter_map(begun).max().unwrap_or(0)
    }

    pub fn stream<E>(
        self,
        chunks: BoxStream<'static, Result<Bytes, E>>,
    ) -> impl Stream<Item = Result<Bytes, E>> {
        stream::unfold(
            (self, chunks.fuse(), Vec::new()),
            |(mask, mut chunks, mut held)| async move {
                let ready = match chunks.next().await {
                    Some(Ok(chunk)) => {
                        held.extend_from_slice(&chunk);
                        let mut masked = mask.whole(&held);
                        held = masked.split_off(masked.len() - mask.undecided(&masked));
                        Ok(masked.into())
                    }
                    Some(Err(error)) => Err(error),
                    None if held.is_empty() => return None,
                    None => Ok(std::mem::take(&mut held).into()),
                };
                Some((ready, (mask, chunks, held)))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_secret_is_hidden_however_it_is_split_and_nothing_else_is_lost() {
        let text = b"bad key sk-sk-12345678, sk-1 sk-123";
        for size in 1..text.len() {
            let chunks: Vec<_> = text
                .chunks(size)
                .map(|it| Ok::<_, ()>(Bytes::from(it.to_vec())))
                .collect();
            let masked =
                Mask::new(["sk-12345678"].into_iter()).stream(stream::iter(chunks).boxed());
            let masked: Vec<_> = masked.map(Result::unwrap).collect().await;
            assert_eq!(masked.concat(), b"bad key sk-***********, sk-1 sk-123");
        }
    }
}
