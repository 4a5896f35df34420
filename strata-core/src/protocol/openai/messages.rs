//! From OpenAI's messages and tools to a [`Conversation`].

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::chat::check_counts;
use crate::error::ensure;
use crate::protocol::content::{Content, reasoning_in, without_billing_header};
use crate::protocol::fields::as_text;
use crate::protocol::json::{check_spelling, read};
use crate::{ContentPart, Conversation, Input, Message, Request, Result, Role, Tool, ToolCall};

#[derive(Deserialize)]
struct WireMessage {
    role: String,
    content: Option<Content>,
    refusal: Option<String>,
    reasoning_content: Option<Content>,
    tool_calls: Option<Vec<WireCall>>,
    /// The API's older form of one call, which has no id.
    function_call: Option<Value>,
    tool_call_id: Option<Value>,
    name: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum WireCall {
    Custom {
        id: Option<Value>,
        custom: Function,
    },
    #[serde(rename = "an object")]
    Function {
        id: Option<Value>,
        function: Function,
    },
}

#[derive(Deserialize)]
struct Function {
    #[serde(default)]
    name: String,
    arguments: Option<Value>,
    input: Option<String>,
}

impl From<WireCall> for ToolCall {
    fn from(call: WireCall) -> Self {
        match call {
            WireCall::Custom { id, custom } => {
                Self::new(as_text(id), custom.name, json!({"input": custom.input}).to_string())
            }
            WireCall::Function { id, function } => Self::new(as_text(id), function.name, as_text(function.arguments)),
        }
    }
}

#[derive(Deserialize)]
struct WireTool {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Request {
    /// A chat of one message from the user.
    pub fn ask(question: &str) -> Self {
        let mut request = Self::default();
        request.add_message("user", question);
        request
    }

    /// Appends a message. A raw prompt that was set before is dropped. An unknown role is refused on submission.
    pub fn add_message(&mut self, role: &str, content: &str) {
        let message = || json!({"role": role, "content": content});
        match (&mut self.input, role.parse()) {
            (Input::Chat(conversation), Ok(role)) => conversation.messages.push(Message::new(role, content)),
            (Input::Messages(messages), _) => messages.push(message()),
            (input, _) => *input = Input::Messages(vec![message()]),
        }
    }

    /// The request's messages and all its tools as types. A raw prompt has no messages.
    pub fn conversation(&self) -> Result<Conversation> {
        let (mut conversation, messages) = match &self.input {
            Input::Chat(conversation) => (conversation.clone(), &[][..]),
            Input::Messages(messages) => (Conversation::default(), &messages[..]),
            Input::Text(_) | Input::Tokens(_) => Default::default(),
        };
        check_counts(messages.len(), self.tools.len())?;
        for (index, json) in messages.iter().enumerate() {
            conversation.messages.push(message(&format!("messages[{index}]"), json)?);
        }
        for (index, json) in self.tools.iter().enumerate() {
            conversation.tools.push(tool(index, json)?);
        }
        let system = conversation.messages.iter_mut().filter(|message| message.role == Role::System);
        for part in system.flat_map(|message| &mut message.content) {
            if let ContentPart::Text(text) = part
                && let Some(rest) = without_billing_header(text)
            {
                *text = rest;
            }
        }
        Ok(conversation)
    }
}

fn message(place: &str, json: &Value) -> Result<Message> {
    check_spelling(json, &["role", "content", "tool_calls", "tool_call_id"]).map_err(|error| error.about(place))?;
    let wire: WireMessage = read(place, json)?;
    let mut calls = wire.tool_calls.unwrap_or_default();
    // Some clients send a call in both forms, or an empty one in every message.
    let is_named = |call: &Value| call["name"].as_str().is_some_and(|name| !name.is_empty());
    if let Some(call) = wire.function_call.filter(|call| calls.is_empty() && is_named(call)) {
        calls.push(WireCall::Function { id: None, function: read(format_args!("{place}.function_call"), &call)? });
    }
    let reasoning = wire.reasoning_content.map(|parts| parts.joined("\n"));
    let parts = wire.content.unwrap_or_default().parts().chain(wire.refusal.map(ContentPart::Text));
    Ok(Message {
        role: wire.role.parse().map_err(|error: crate::Error| error.about(place))?,
        content: parts.collect(),
        reasoning: reasoning
            .or_else(|| json["reasoning"].as_str().map(Into::into))
            .or_else(|| reasoning_in(&json["content"])),
        tool_calls: calls.into_iter().map(Into::into).collect(),
        tool_call_id: wire.tool_call_id.map(|id| as_text(Some(id))),
        name: wire.name,
        template_fields: wire.others,
    })
}

/// Reads `{"type": "function", "function": {"name": ...}}`, or the inner object alone.
fn tool(index: usize, json: &Value) -> Result<Tool> {
    let is_function = json["type"].as_str().is_none_or(|kind| kind == "function");
    ensure!(
        is_function,
        InvalidInput,
        "tools[{index}] is of the type {:.60}, but must be a function",
        json["type"].to_string()
    );
    let (place, function) = match json.get("function") {
        Some(function) => (format!("tools[{index}].function"), function),
        None => (format!("tools[{index}]"), json),
    };
    check_spelling(function, &["name", "description", "parameters"]).map_err(|error| error.about(&place))?;
    let WireTool { name, description, parameters, others } = read(place, function)?;
    Ok(Tool { strict: function["strict"] == true, template_fields: others, ..Tool::new(name, description, parameters) })
}
