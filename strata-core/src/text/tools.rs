//! The tools that a model may call, and what their schemas say about arguments.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use crate::Result;
use crate::chat::{Tool, ToolCall};
use crate::error::{ensure, error};

/// Bounds the search through `$ref` and `anyOf`, which may form cycles.
const MAX_SCHEMA_STEPS: usize = 256;
const MAX_PARAMETERS: usize = 4096;

/// A call that the model has just made, with an id of its own.
pub(super) fn new_call(name: &str, arguments: String) -> ToolCall {
    let id = format!("call_{:016x}", RandomState::new().hash_one(name));
    ToolCall::new(id, name, arguments)
}

/// What a call of a tool must fit.
#[derive(Debug, Clone)]
pub struct Signature {
    pub name: String,
    /// The JSON Schema of the arguments: an object.
    pub schema: Value,
    /// Whether that holds even for a call that the model was free not to make.
    pub strict: bool,
}

impl Signature {
    pub fn new(Tool { name, parameters, strict, .. }: &Tool) -> Result<Self> {
        let is_plain = !name.is_empty() && !name.contains(['<', '>', '\n']) && name.trim() == name;
        ensure!(is_plain, InvalidInput, "the name {name:?} is empty, padded, or holds `<`, `>` or a line break");
        let mut schema = match parameters {
            None | Some(Value::Null) => json!({"additionalProperties": false}),
            Some(schema @ Value::Object(_)) => schema.clone(),
            _ => return Err(error!(InvalidInput, "the parameters of {name} must be a JSON Schema object")),
        };
        schema["type"] = "object".into();
        let tool = Self { name: name.to_owned(), schema, strict: *strict };
        let parameters = tool.parameters().count().max(tool.schema["required"].as_array().map_or(0, Vec::len));
        ensure!(parameters <= MAX_PARAMETERS, InvalidInput, "a tool has a limit of {MAX_PARAMETERS} parameters");
        Ok(tool)
    }

    pub fn parameters(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.schema["properties"].as_object().into_iter().flatten()
    }

    pub fn parameter(&self, key: &str) -> Option<&Value> {
        self.schema["properties"].get(key)
    }

    /// The schemas of which a parameter's value must fit one, found by following references and unions.
    pub fn alternatives<'a>(&'a self, parameter: &'a Value) -> Vec<&'a Value> {
        let mut pending = vec![parameter];
        let mut found = Vec::new();
        for _ in 0..MAX_SCHEMA_STEPS {
            let Some(schema) = pending.pop() else { break };
            let target = referenced(schema, &self.schema);
            let only_part = schema["allOf"].as_array().filter(|parts| parts.len() == 1);
            match (target, schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(only_part)) {
                (Some(target), _) => pending.push(target),
                (None, Some(options)) if schema.get("type").is_none() => pending.extend(options),
                _ => found.push(schema),
            }
        }
        found
    }
}

/// The part of `root` that a schema's `$ref` names.
pub(super) fn referenced<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

pub(super) fn required_keys(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The values that a schema lists, if it admits no others.
pub(super) fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The type names that a schema lists; none if it admits any type.
pub(super) fn listed_types(schema: &Value) -> Vec<&str> {
    match &schema["type"] {
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        name => name.as_str().into_iter().collect(),
    }
}
