//! Downloads that go on after a capture, by asking for the rest as a range.

use std::ops::Range;
use std::sync::Arc;

use aenv_model::Result;
use aenv_wire::route::header;
use axum::body::{Body, BodyDataStream};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::request::Parts as Head;
use http::{Request, Response, StatusCode};

use super::gate::Epoch;
use super::session::Session;
use super::{CALL_TIMEOUT, Link, forward, within};
use crate::message::{self, internal};

pub async fn download(link: &Link, mut head: Head) -> Result<Response<Body>> {
    let permit = link.gate.enter(None).await?;
    let response = within(
        CALL_TIMEOUT,
        link.send_with(&permit, Request::from_parts(head.clone(), Body::empty())),
    )
    .await?;
    let (Some(id), Some(rest)) = (response.headers().get(header::FILE_ID), range(&response)) else {
        return forward::hold(permit, response).await;
    };
    head.headers.insert(header::FILE_ID, id.clone());
    Ok(response.map(|body| {
        let link = link.clone();
        let chunks = body.into_data_stream();
        let download = Download {
            link,
            head,
            epoch: permit.epoch,
            session: permit.session.clone(),
            chunks,
            rest,
        };
        Body::from_stream(stream::try_unfold(download, Download::next))
    }))
}

/// The bytes of the file that a response carries.
fn range(response: &Response<Body>) -> Option<Range<u64>> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let start: u64 = match header("content-range") {
        Some(range) => range
            .strip_prefix("bytes ")?
            .split_once('-')?
            .0
            .parse()
            .ok()?,
        None => 0,
    };
    Some(start..start.checked_add(header("content-length")?.parse().ok()?)?)
}

struct Download {
    link: Link,
    head: Head,
    epoch: Epoch,
    session: Arc<Session>,
    chunks: BodyDataStream,
    rest: Range<u64>,
}

impl Download {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>> {
        while !self.rest.is_empty() {
            match self.chunks.next().await {
                Some(Ok(chunk)) => {
                    self.rest.start = self.rest.start.saturating_add(chunk.len() as u64);
                    return Ok(Some((chunk, self)));
                }
                _ if self.session.ended.is_cancelled() => self.resume().await?,
                _ => {
                    return Err(self
                        .link
                        .gate
                        .explain(self.epoch, "the file could not be read to its end")
                        .await);
                }
            }
        }
        Ok(None)
    }

    async fn resume(&mut self) -> Result<()> {
        let permit = self.link.gate.enter(Some(self.epoch)).await?;
        let mut request = Request::from_parts(self.head.clone(), Body::empty());
        let wanted = format!("bytes={}-{}", self.rest.start, self.rest.end - 1);
        request
            .headers_mut()
            .insert("range", wanted.try_into().map_err(internal)?);
        let response = within(CALL_TIMEOUT, self.link.send_with(&permit, request)).await?;
        let fits = response.status() == StatusCode::PARTIAL_CONTENT
            && range(&response).as_ref() == Some(&self.rest);
        let body = message::check(response).await?;
        if !fits {
            return Err(internal("the file shrank during its download"));
        }
        self.chunks = body.into_data_stream();
        self.session = permit.session.clone();
        Ok(())
    }
}
