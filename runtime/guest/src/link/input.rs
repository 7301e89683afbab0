//! `StreamInput`, as one `SendInput` for each message, so that a capture can come between any two.

use aenv_wire::connect::{self, Code, Failure, Frame, STREAM_TYPE};
use aenv_wire::process::{SendInputRequest, StreamInputMessage};
use aenv_wire::{Empty, route};
use axum::body::Body;
use http::Response;

use super::{Link, forward};
use crate::message::{self, Frames};

pub async fn stream_input(link: &Link, body: Body) -> Response<Body> {
    let frames = match feed(link, Frames::new(body)).await {
        Ok(()) => [
            Frame::message(&Empty {}).into_bytes(),
            Frame::end(None).into_bytes(),
        ]
        .concat()
        .into(),
        Err(failure) => Frame::end(Some(failure)).into_bytes(),
    };
    forward::respond(STREAM_TYPE, frames.into())
}

async fn feed(link: &Link, mut frames: Frames) -> Result<(), Failure> {
    let mut selected = None;
    while let Some(frame) = frames
        .next()
        .await
        .map_err(|error| Failure::invalid(error.message))?
    {
        match frame.parse()? {
            StreamInputMessage::Start { process } => selected = Some(process),
            StreamInputMessage::Keepalive(_) => {}
            StreamInputMessage::Data { input } => {
                let process = selected
                    .clone()
                    .ok_or_else(|| Failure::invalid("the first message must be start"))?;
                let refusal = send(link, &SendInputRequest { process, input }).await;
                if let Some(refusal) =
                    refusal.map_err(|error| Failure::new(Code::Unavailable, error.message))?
                {
                    return Err(connect::parse(&refusal)?);
                }
            }
        }
    }
    Ok(())
}

/// Returns the body of a refusal.
async fn send(link: &Link, request: &SendInputRequest) -> aenv_model::Result<Option<bytes::Bytes>> {
    let (head, body) = message::unary(route::SEND_INPUT, request)?.into_parts();
    let response = forward::unary(link, &head, message::read(body).await?).await?;
    if response.status().is_success() {
        Ok(None)
    } else {
        message::read(response.into_body()).await.map(Some)
    }
}
