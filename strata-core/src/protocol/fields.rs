//! The fields that several wire formats have in common.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Result;
use crate::error::error;

/// Tells reasoning that this server packed from another's ciphertext. It is base64 too.
const PACKED: &str = "Strata01";

/// A list, for which a lone item may stand.
#[derive(Deserialize)]
pub enum OneOrMany<T> {
    #[serde(rename = "a string")]
    Text(T),
    #[serde(rename = "a list")]
    List(Vec<T>),
    #[serde(rename = "an object")]
    Object(T),
}

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

impl<T> OneOrMany<T> {
    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::Text(item) | Self::Object(item) => vec![item],
            Self::List(items) => items,
        }
    }
}

/// The form of the answer.
#[derive(Deserialize)]
pub struct AnswerFormat {
    r#type: FormatType,
    json_schema: Option<NamedSchema>,
    schema: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Value>,
}

impl AnswerFormat {
    /// The JSON Schema that it asks for. `place` names the field.
    pub fn schema(format: Option<Self>, place: &str) -> Result<Option<Value>> {
        let Some(Self { r#type, json_schema, schema }) = format else { return Ok(None) };
        match (r#type, json_schema.and_then(|named| named.schema).or(schema)) {
            (FormatType::Text, _) => Ok(None),
            (_, Some(schema)) => Ok(Some(schema)),
            (FormatType::JsonObject, None) => Ok(Some(json!({"type": "object"}))),
            (FormatType::JsonSchema, None) => Err(error!(InvalidInput, "{place} of type json_schema needs a schema")),
        }
    }
}

/// A count, for which a negative number means that there is none.
pub fn limit(count: Option<i128>) -> Option<usize> {
    count.filter(|&count| count >= 0).map(|count| count.try_into().unwrap_or(usize::MAX))
}

/// A call's id, or its arguments. Clients send these as a string or as any other JSON.
pub fn as_text(value: Option<Value>) -> String {
    match value {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(other) => other.to_string(),
    }
}

/// What follows the prefix of a response's id.
pub fn new_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// In seconds since the epoch.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn to_value(value: impl Serialize) -> Value {
    serde_json::to_value(value).expect("the keys of the wire types are strings")
}

pub fn to_string(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("the keys of the wire types are strings")
}

/// Reasoning for a field that clients send back unread. It is no secret from them, so it is not encrypted.
pub fn pack(reasoning: &str) -> String {
    format!("{PACKED}{}", STANDARD.encode(reasoning))
}

pub fn unpack(packed: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(packed.strip_prefix(PACKED)?).ok()?).ok()
}
