//! Brings messages as clients send them into the one shape that templates expect.

use serde_json::{Value, json};

use super::jinja::to_json;
use crate::Result;
use crate::error::{ensure, error};
use crate::input::check_spelling;
use crate::text::marker;
use crate::text::tools::CallSyntax;

/// Afterwards `content` is a string, and the arguments of each call are an object.
pub(super) fn normalise(message: &Value) -> Result<Value> {
    let mut fields = message.as_object().cloned().ok_or_else(|| error!(InvalidInput, "a message must be an object"))?;
    fields.retain(|_, value| !value.is_null());
    check_spelling(&fields, &["role", "content", "tool_calls", "tool_call_id"])?;
    let mut message = Value::Object(fields);
    match message["role"].as_str().map(|role| role.trim().to_ascii_lowercase()).as_deref() {
        Some(role @ ("system" | "user" | "assistant" | "tool")) => message["role"] = role.into(),
        Some("developer") => message["role"] = "system".into(),
        _ => return Err(error!(InvalidInput, "the role must be system, developer, user, assistant or tool")),
    }
    message["content"] = content_text(&message["content"])?.into();
    if message["reasoning"].is_string() && message["reasoning_content"].is_null() {
        message["reasoning_content"] = message["reasoning"].clone();
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let calls = calls.as_array_mut().ok_or_else(|| error!(InvalidInput, "tool_calls must be a list"))?;
        for (index, call) in calls.iter_mut().enumerate() {
            normalise_call(call).map_err(|error| error.about(format!("tool_calls[{index}]")))?;
        }
    }
    Ok(message)
}

fn content_text(content: &Value) -> Result<String> {
    let part_text = |(index, part): (usize, &Value)| match part.as_str().or(part["text"].as_str()) {
        Some(text) => Ok(text.to_owned()),
        None => Err(error!(InvalidInput, "content[{index}] has the type {}, but only text is supported", part["type"])),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => parts.iter().enumerate().map(part_text).collect(),
        _ => Err(error!(InvalidInput, "content must be a string or a list of text parts")),
    }
}

fn normalise_call(call: &mut Value) -> Result<()> {
    ensure!(call["function"]["name"].is_string(), InvalidInput, "function.name is missing");
    let arguments = &mut call["function"]["arguments"];
    if let Some(text) = arguments.as_str() {
        let text = if text.trim().is_empty() { "{}" } else { text };
        *arguments =
            serde_json::from_str(text).map_err(|cause| error!(InvalidInput, "the arguments are not JSON: {cause}"))?;
    }
    if arguments.is_null() {
        *arguments = json!({});
    }
    ensure!(arguments.is_object(), InvalidInput, "the arguments must be a JSON object");
    Ok(())
}

/// Writes a message's calls into its content as the model would have, for a template that ignores them.
pub(super) fn inline_calls(mut message: Value, syntax: CallSyntax) -> Value {
    let essence = |call: &Value| json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
    let calls: Vec<Value> = message["tool_calls"].as_array().into_iter().flatten().map(essence).collect();
    if let Value::String(content) = &mut message["content"]
        && !calls.is_empty()
    {
        let tagged = |call| format!("{}\n{}\n{}", marker::CALL, to_json(call, None), marker::CALL_END);
        *content += &match syntax {
            CallSyntax::JsonList => format!("{}{}", marker::CALL_LIST, to_json(&calls.into(), None)),
            CallSyntax::JsonObject | CallSyntax::Xml => calls.iter().map(tagged).collect::<Vec<_>>().join("\n"),
        };
    }
    message
}

/// The chat with all its system messages joined at the start, unless that changes nothing.
pub(super) fn merge_system(messages: &[Value]) -> Option<Vec<Value>> {
    let is_system = |message: &&Value| message["role"] == "system";
    messages.iter().skip(1).find(is_system)?;
    let (system, others): (Vec<&Value>, Vec<&Value>) = messages.iter().partition(is_system);
    let texts: Vec<&str> = system.iter().filter_map(|message| message["content"].as_str()).collect();
    let merged = json!({"role": "system", "content": texts.join("\n\n")});
    Some([merged].into_iter().chain(others.into_iter().cloned()).collect())
}
