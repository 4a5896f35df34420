//! The fields that several wire formats have in common.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Result;
use crate::error::error;

/// A list of strings, for which a lone one may stand.
#[derive(Default, Deserialize)]
pub enum Strings {
    #[default]
    #[serde(skip)]
    None,
    #[serde(rename = "a string")]
    One(String),
    #[serde(rename = "a list")]
    List(Vec<String>),
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::None => Vec::new(),
            Strings::One(string) => vec![string],
            Strings::List(strings) => strings,
        }
    }
}

/// `chat_template_kwargs`.
#[derive(Default, Deserialize)]
pub struct TemplateVariables {
    pub enable_thinking: Option<bool>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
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

/// A negative count keeps all tokens, as 0 does.
pub fn top_k(count: Option<i128>) -> Option<usize> {
    count.map(|count| count.try_into().unwrap_or(0))
}

/// -1 asks for a random one.
pub fn seed(seed: Option<i128>) -> Option<u64> {
    seed.filter(|&seed| seed != -1).map(|seed| seed as u64)
}

/// A call's id, or its arguments. Clients send these as a string or as any other JSON.
pub fn as_text(value: Option<Value>) -> String {
    match value {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(other) => other.to_string(),
    }
}
