//! The few fields of a body that say what a request does. The rest, such as a Secret's data, is never kept.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const PROTOBUF_MAGIC: &[u8] = b"k8s\0";

/// Any object that can be created.
#[derive(Deserialize, Message)]
pub(super) struct Created {
    #[prost(message, tag = "1")]
    pub(super) metadata: Option<Metadata>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metadata {
    #[prost(string, optional, tag = "1")]
    pub(super) name: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub(super) generate_name: Option<String>,
}

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct DeleteOptions {
    #[prost(string, repeated, tag = "5")]
    pub(super) dry_run: Vec<String>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase")]
pub(super) struct Eviction {
    #[prost(message, tag = "2")]
    pub(super) delete_options: Option<DeleteOptions>,
}

/// Kubernetes wraps each object in this when it sends it as protobuf.
#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

/// Returns `None` for a body that the API server might read otherwise, such as JSON that has a key twice.
pub(super) fn read<T: DeserializeOwned + Message + Default>(headers: &HeaderMap, body: &[u8]) -> Option<T> {
    let content_type = headers.get(CONTENT_TYPE).map_or(Ok(JSON), |value| value.to_str()).ok()?;
    match content_type.split(';').next()?.trim() {
        _ if headers.contains_key(CONTENT_ENCODING) => None,
        JSON => serde_json::from_slice(body).ok(),
        PROTOBUF => T::decode(&*Envelope::decode(body.strip_prefix(PROTOBUF_MAGIC)?).ok()?.raw).ok(),
        _ => None,
    }
}
