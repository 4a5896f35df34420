//! Messages and tools as JSON, in the shape that the chat templates of transformers read.

use std::collections::{HashSet, VecDeque};

use serde_json::{Map, Value, json};

use super::{arguments, escape};
use crate::Result;
use crate::chat::{self, ContentPart, Role, Tool, ToolCall, join_parts};
use crate::error::ensure;
use crate::text::format::CallIds;
use crate::text::tokenizer::Markers;

/// What the model wrote, in a message of the assistant's.
const REPLY_FIELDS: [&str; 4] = ["content", "reasoning_content", "reasoning", "thinking"];

/// What Qwen's templates write for an image. The engine repeats the pad for each of its tokens.
const IMAGE: &str = "<|vision_start|><|image_pad|><|vision_end|>";

#[derive(Clone)]
pub(super) struct Message {
    /// Its place in the request, by which errors name it.
    pub index: usize,
    /// An object whose `content` is a string, and in which the arguments of each call are an object.
    pub fields: Value,
}

impl Message {
    pub fn new(index: usize, message: &chat::Message) -> Result<Self> {
        let chat::Message { role, reasoning, tool_calls, tool_call_id, name, template_fields, .. } = message;
        let may_call = *role == Role::Assistant || tool_calls.is_empty();
        ensure!(may_call, InvalidInput, "messages[{index}]: only the assistant can call tools");
        let calls = Vec::from_iter(tool_calls.iter().map(call_json));
        let fields = [
            ("role", role.name().into()),
            ("content", message.text().into()),
            ("reasoning_content", json!(reasoning)),
            // transformers fills it too, for gpt-oss.
            ("thinking", template_fields.get("thinking").cloned().unwrap_or_else(|| json!(reasoning))),
            ("tool_calls", (!calls.is_empty()).then_some(calls).into()),
            ("tool_call_id", json!(tool_call_id)),
            ("name", json!(name)),
        ];
        Ok(Self { index, fields: object(fields, template_fields) })
    }

    pub fn role(&self) -> &str {
        self.fields["role"].as_str().unwrap_or_default()
    }

    pub fn content(&self) -> &str {
        self.fields["content"].as_str().unwrap_or_default()
    }

    pub fn calls(&self) -> &[Value] {
        self.fields["tool_calls"].as_array().map_or(&[], Vec::as_slice)
    }

    /// Leaves markers only where the model wrote them. The arguments of its calls are data, so those stay text.
    pub fn escaped(self, markers: &Markers) -> Self {
        let field = |(key, value): (&String, &Value)| {
            let value = match (key.as_str(), value) {
                ("role", _) => value.clone(),
                ("tool_calls", _) => escape::with_tag_keys(value, markers),
                (key, Value::String(text)) if self.role() == "assistant" && REPLY_FIELDS.contains(&key) => {
                    escape::reply(text, markers).into()
                }
                _ => escape::value(value, markers),
            };
            (escape::text(key, markers), value)
        };
        Self { index: self.index, fields: self.fields.as_object().into_iter().flatten().map(field).collect() }
    }
}

/// A message's escaped texts with the markers of its images between them, if it has any.
pub(super) fn content_with_images(message: &chat::Message, markers: &Markers) -> Option<String> {
    let write = |part: ContentPart| part.text().map_or(IMAGE.into(), |text| escape::text(text, markers));
    message.images().next().map(|_| join_parts(message.content.iter().cloned(), "\n").into_iter().map(write).collect())
}

/// Gives the calls, and the results that follow them in order, ids of the form that the model knows.
pub(super) fn rename_calls(messages: &mut [Message], form: CallIds) {
    let mut taken = HashSet::new();
    let mut unanswered = VecDeque::new();
    for message in messages {
        if message.role() == "tool" {
            if let Some(id) = unanswered.pop_front() {
                message.fields["tool_call_id"] = Value::String(id);
            }
            continue;
        }
        unanswered.clear();
        for call in message.fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let given = call["id"].as_str().unwrap_or_default();
            let fits = given.len() == 9 && given.bytes().all(|byte| byte.is_ascii_alphanumeric());
            let id = match form {
                CallIds::Any => return,
                CallIds::NineCharacters if fits && !taken.contains(given) => given.to_owned(),
                CallIds::NineCharacters => format!("call{:05}", taken.len() % 100_000),
                CallIds::Numbered => {
                    format!("functions.{}:{}", call["function"]["name"].as_str().unwrap_or_default(), taken.len())
                }
            };
            call["id"] = id.clone().into();
            taken.insert(id.clone());
            unanswered.push_back(id);
        }
    }
}

pub(super) fn tool_json(Tool { name, description, parameters, template_fields, .. }: &Tool) -> Value {
    let function = [("name", json!(name)), ("description", json!(description)), ("parameters", json!(parameters))];
    Value::from_iter([("type", "function".into()), ("function", object(function, template_fields))])
}

fn call_json(ToolCall { id, name, arguments }: &ToolCall) -> Value {
    let function = Value::from_iter([("name", json!(name)), ("arguments", arguments::as_object(arguments).into())]);
    let id = (!id.is_empty()).then_some(id);
    object([("id", json!(id)), ("type", "function".into()), ("function", function)], &Map::new())
}

/// The fields that are set, and then those of `further` that have other names.
fn object<const N: usize>(fields: [(&str, Value); N], further: &Map<String, Value>) -> Value {
    let names = fields.each_ref().map(|(name, _)| *name);
    let further = further.iter().filter(|(name, _)| !names.contains(&name.as_str()));
    let fields = fields.into_iter().chain(further.map(|(name, value)| (name.as_str(), value.clone())));
    fields.filter(|(_, value)| !value.is_null()).collect()
}
