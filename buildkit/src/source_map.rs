//! Finds the lines that a failed step came from.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use buildkit_proto::google::rpc;
use buildkit_proto::moby::buildkit::v1::SolveRequest;
use buildkit_proto::moby::buildkit::v1::control_client::ControlClient;
use buildkit_proto::moby::buildkit::v1::frontend::llb_bridge_client::LlbBridgeClient;
use buildkit_proto::moby::buildkit::v1::frontend::{self, ReturnRequest};
use prost::Message;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::FRONTEND;
use crate::daemon::LARGEST_MESSAGE;

pub type Lines = RangeInclusive<u64>;

pub fn from_status(status: &Status) -> Option<Lines> {
    let details = rpc::Status::decode(status.details()).ok()?.details;
    let source = details
        .iter()
        .find(|detail| detail.type_url.ends_with("errdefs.Source+json"))?;
    let source: serde_json::Value = serde_json::from_slice(&source.value).ok()?;
    let line = |place: &serde_json::Value| place["line"].as_u64().or(place["Line"].as_u64());
    let ranges = source["ranges"].as_array()?;
    Some(line(&ranges.first()?["start"])?..=line(&ranges.last()?["end"])?)
}

/// Docker 20.10 sends errors without their details. So a second build in the same session only translates the
/// Dockerfile, which gives the same steps with their places, and is then called off.
pub async fn ask(
    channel: Channel,
    session: &str,
    options: HashMap<String, String>,
    step: &str,
) -> Option<Lines> {
    let id = format!("{session}-places");
    let mut control = ControlClient::new(channel.clone());
    let cache = Some(Default::default());
    let build = control.solve(SolveRequest {
        r#ref: id.clone(),
        session: session.into(),
        cache,
        ..Default::default()
    });
    let translate = async {
        let mut bridge = LlbBridgeClient::new(channel).max_decoding_message_size(LARGEST_MESSAGE);
        let request = frontend::SolveRequest {
            frontend: FRONTEND.into(),
            frontend_opt: options,
            allow_result_return: true,
            allow_result_array_ref: true,
            ..Default::default()
        };
        let translated = bridge.solve(within(&id, request)?).await;
        let error = rpc::Status {
            code: tonic::Code::Cancelled.into(),
            message: "called off".into(),
            details: vec![],
        };
        let _ = bridge
            .r#return(within(
                &id,
                ReturnRequest {
                    result: None,
                    error: Some(error),
                },
            )?)
            .await;
        translated.ok()?.into_inner().result?.result
    };
    let frontend::result::Result::Ref(result) = tokio::join!(build, translate).1? else {
        return None;
    };
    let source = result.def?.source?;
    let ranges = &source.locations.get(step)?.locations.first()?.ranges;
    Some(ranges.first()?.start?.line.try_into().ok()?..=ranges.last()?.end?.line.try_into().ok()?)
}

fn within<T>(build: &str, message: T) -> Option<Request<T>> {
    let mut request = Request::new(message);
    request
        .metadata_mut()
        .insert("buildkit-controlapi-buildid", build.parse().ok()?);
    Some(request)
}
