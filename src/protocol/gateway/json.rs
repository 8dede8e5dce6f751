//! Protobuf's JSON mapping, with the options that etcd uses.

use bytes::Bytes;
use prost::Message;
use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::json;

use crate::protocol::etcd::status::{Code, Status};

pub fn to_protobuf(descriptor: &MessageDescriptor, object: &[u8]) -> Result<Bytes, Status> {
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let mut parser = serde_json::Deserializer::from_slice(object);
    match DynamicMessage::deserialize_with_options(descriptor.clone(), &mut parser, &options) {
        Ok(message) => Ok(message.encode_to_vec().into()),
        // The parser quotes the text that it refuses, which may be megabytes.
        Err(error) => Err(Status::new(Code::InvalidArgument, format_args!("{:.500}", error.to_string()))),
    }
}

/// The message's JSON, between `before` and `after`.
pub fn from_protobuf(
    descriptor: &MessageDescriptor,
    message: Bytes,
    before: &str,
    after: &str,
) -> Result<Vec<u8>, Status> {
    let mut text = Vec::with_capacity(message.len() * 3 / 2 + 256);
    text.extend_from_slice(before.as_bytes());
    let options = SerializeOptions::new().use_proto_field_name(true);
    DynamicMessage::decode(descriptor.clone(), message)
        .map_err(|error| Status::new(Code::Internal, error))?
        .serialize_with_options(&mut serde_json::Serializer::new(&mut text), &options)
        .map_err(|error| Status::new(Code::Internal, error))?;
    text.extend_from_slice(after.as_bytes());
    Ok(text)
}

fn describe(status: &Status) -> serde_json::Value {
    json!({ "code": status.code as u32, "message": status.message })
}

pub fn failure(status: &Status) -> Vec<u8> {
    describe(status).to_string().into_bytes()
}

/// A failure as a stream reports it.
pub fn failure_line(status: &Status) -> Vec<u8> {
    format!("{}\n", json!({ "error": describe(status) })).into_bytes()
}
