//! gRPC for a browser, which cannot speak it: a request is JSON, and each reply a line of JSON.

use axum::{
    body::Body,
    extract::{Path, Request, State},
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions};
use runyard_proto::MAX_MESSAGE_BYTES;
use tonic::{
    Status, Streaming,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
};

use super::{Page, Refusal};
use crate::{api::grpc::guard::describe, error::Error};

const AS_IN_THE_PROTO: SerializeOptions = SerializeOptions::new()
    .use_proto_field_name(true)
    .skip_default_fields(false)
    .stringify_64_bit_integers(false);

/// The last line is `{"end": true}` or an error, so that a reply which broke off is not taken for a
/// whole one.
pub(super) async fn call(
    State(page): State<Page>,
    Path((service, method)): Path<(String, String)>,
    request: Request,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    // Authenticate before reading the body.
    page.web.authenticator.http_user(&head.headers).await?;
    let json = axum::body::to_bytes(body, MAX_MESSAGE_BYTES).await;
    let json = json.map_err(|_| Error::invalid("the request broke off, or is too large"))?;
    let mut replies = page
        .call(&head.headers, &format!("{service}/{method}"), &json)
        .await?;
    let lines = async_stream::stream! {
        loop {
            match replies.message().await {
                Ok(Some(reply)) => yield line(&reply),
                Ok(None) => {
                    yield Ok(b"{\"end\":true}\n".into());
                    break;
                }
                Err(status) => {
                    yield Ok(format!("{}\n", Refusal(status).json()).into());
                    break;
                }
            }
        }
    };
    // `x-accel-buffering` tells nginx not to hold lines back.
    let headers = [
        (header::CONTENT_TYPE.as_str(), "application/x-ndjson"),
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(lines)).into_response())
}

fn line(reply: &DynamicMessage) -> serde_json::Result<Vec<u8>> {
    let mut reply =
        reply.serialize_with_options(serde_json::value::Serializer, &AS_IN_THE_PROTO)?;
    // A map comes in another order each time, which would shuffle what is on the screen.
    reply.sort_all_objects();
    Ok(format!("{{\"reply\":{reply}}}\n").into())
}

impl Page {
    /// `name` is as in `Runs/GetRun`.
    pub(super) async fn call(
        &self,
        headers: &HeaderMap,
        name: &str,
        json: &[u8],
    ) -> Result<Streaming<DynamicMessage>, Status> {
        let unknown = || Status::unimplemented("this scheduler has no such call; reload the page");
        let method: MethodDescriptor = describe(name)
            .filter(|method| !method.is_client_streaming())
            .ok_or_else(unknown)?;
        let mut deserializer = serde_json::Deserializer::from_slice(json);
        let message = DynamicMessage::deserialize(method.input(), &mut deserializer)
            .map_err(|error| Error::invalid(format!("the request does not fit {name}: {error}")))?;

        let mut forwarded = HeaderMap::new();
        if let Some(token) = headers.get(header::AUTHORIZATION) {
            forwarded.insert(header::AUTHORIZATION, token.clone());
        }
        let metadata = MetadataMap::from_headers(forwarded);
        let request = tonic::Request::from_parts(metadata, tonic::Extensions::default(), message);

        let path = format!("/runyard.v1.{name}")
            .parse()
            .map_err(|_| unknown())?;
        let mut client = tonic::client::Grpc::new(self.services.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(client
            .server_streaming(request, path, AnyMessage(method.output()))
            .await?
            .into_inner())
    }
}

/// A codec for dynamic messages. It holds the type of the replies.
#[derive(Clone)]
struct AnyMessage(MessageDescriptor);

impl Codec for AnyMessage {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for AnyMessage {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, to: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message
            .encode(to)
            .map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for AnyMessage {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        DynamicMessage::decode(self.0.clone(), from)
            .map(Some)
            .map_err(|error| Status::internal(error.to_string()))
    }
}
