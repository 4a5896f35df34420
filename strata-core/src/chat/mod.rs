//! A conversation as types. Every wire format is translated into these, and the chat template renders them.

mod pairing;

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::error::{ensure, error};
use crate::{Error, Image, Result};
pub(crate) use pairing::order_results;

const MAX_MESSAGES: usize = 1 << 16;
const MAX_TOOLS: usize = 4096;

/// What has been said so far, and the tools that the model may call in its next turn.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// The messages, oldest first.
    pub messages: Vec<Message>,
    /// The tools on offer.
    pub tools: Vec<Tool>,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new() }
    }
}

/// Refuses a conversation of too many messages or tools.
pub(crate) fn check_counts(messages: usize, tools: usize) -> Result<()> {
    ensure!(messages <= MAX_MESSAGES, InvalidInput, "a chat has a limit of {MAX_MESSAGES} messages");
    ensure!(tools <= MAX_TOOLS, InvalidInput, "{tools} tools are more than the limit of {MAX_TOOLS}");
    Ok(())
}

/// Who a message is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the model.
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

impl Role {
    /// The word that chat templates know.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl FromStr for Role {
    type Err = Error;

    /// Reads a role's name in any case. `developer` stands for `system`, and `function` for `tool`.
    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "system" | "developer" => Ok(Self::System),
            "user" => Ok(Self::User),
            "assistant" => Ok(Self::Assistant),
            "tool" | "function" => Ok(Self::Tool),
            _ => Err(error!(InvalidInput, "the role must be system, developer, user, assistant or tool")),
        }
    }
}

/// A piece of a message.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContentPart {
    /// Text. Control strings such as `<|im_end|>` within it stay text.
    Text(String),
    /// A picture, for a model that has the setting `mmproj`.
    Image(Image),
}

impl ContentPart {
    pub(crate) fn text(&self) -> Option<&String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// Joins the texts that stand next to each other, and drops those that are empty.
pub(crate) fn join_parts(parts: impl IntoIterator<Item = ContentPart>, separator: &str) -> Vec<ContentPart> {
    let mut joined = Vec::new();
    for part in parts.into_iter().filter(|part| !part.text().is_some_and(String::is_empty)) {
        match (joined.last_mut(), part) {
            (Some(ContentPart::Text(last)), ContentPart::Text(text)) => last.extend([separator, &text]),
            (_, part) => joined.push(part),
        }
    }
    if joined.is_empty() { vec![ContentPart::Text(String::new())] } else { joined }
}

/// What the model reads in place of an attachment that it cannot take.
pub(crate) fn unseen(what: &str) -> String {
    format!("[{what} was attached here. You cannot see it, as you read only text.]")
}

/// One message of a conversation.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// What it says. The model reads a line break between two texts.
    pub content: Vec<ContentPart>,
    /// The reasoning that led the assistant to this message.
    pub reasoning: Option<String>,
    /// The calls that the assistant made in this message.
    pub tool_calls: Vec<ToolCall>,
    /// The id of the call that a tool's result answers.
    pub tool_call_id: Option<String>,
    /// The name of the speaker, or of the tool that a result is from.
    pub name: Option<String>,
    /// Further fields, for a chat template that reads them.
    pub template_fields: Map<String, Value>,
}

impl Message {
    /// A message of one text.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self {
            role,
            content: vec![ContentPart::Text(text.into())],
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
            template_fields: Map::new(),
        }
    }

    /// The result of the call with this id.
    pub fn tool_result(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, text) }
    }

    /// The same message with these images before all that it says.
    pub fn after_images(mut self, images: impl IntoIterator<Item = Image>) -> Self {
        self.content.splice(0..0, images.into_iter().map(ContentPart::Image));
        self
    }

    /// Its texts, with a line break between them, as in llama.cpp and vLLM.
    pub fn text(&self) -> String {
        join(self.content.iter().filter_map(ContentPart::text), "\n")
    }

    /// Its images, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.content.iter().filter_map(|part| if let ContentPart::Image(image) = part { Some(image) } else { None })
    }
}

/// Joins the texts that are not empty.
pub(crate) fn join<'a>(texts: impl IntoIterator<Item = &'a String>, separator: &str) -> String {
    Vec::from_iter(texts.into_iter().map(String::as_str).filter(|text| !text.is_empty())).join(separator)
}

/// A function that the model may call.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// The name by which the model calls it.
    pub name: String,
    /// Tells the model what it is for.
    pub description: Option<String>,
    /// The JSON Schema of its arguments. Without one it takes none.
    pub parameters: Option<Value>,
    /// Its calls are held to `parameters` even where the model is free not to call.
    pub strict: bool,
    /// It can be called, but the prompt does not list it. A message may describe it, which keeps the prefix cached.
    pub deferred: bool,
    /// Further fields, for a chat template that reads them.
    pub template_fields: Map<String, Value>,
}

impl Tool {
    /// A tool with no further fields.
    pub fn new(name: impl Into<String>, description: Option<String>, parameters: Option<Value>) -> Self {
        Self { name: name.into(), description, parameters, strict: false, deferred: false, template_fields: Map::new() }
    }
}

/// A call that the model made.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Ties the tool's result to this call. It is empty if a client sent the call back without one.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// A call from an earlier turn.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }
}

/// Whether the model must call a tool.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    /// The reply is one or more calls that fit their schemas.
    Required,
    /// The reply is one call of this tool that fits its schema.
    Named(String),
    /// The model is told of all tools, which keeps the prefix cached, but may call only these.
    Allowed {
        /// The tools' names.
        names: Vec<String>,
        /// Whether it must call one.
        required: bool,
    },
}

impl ToolChoice {
    /// What the APIs mean by `none`. Agents send it with a long history, whose prefix must stay cached.
    pub(crate) const NO_CALL: Self = Self::Allowed { names: Vec::new(), required: false };

    pub(crate) fn requires_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Allowed { required: true, .. })
    }
}

/// What follows a conversation's last message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NextTurn {
    /// `Continue` if it is the assistant's and has no calls, and else `New`.
    #[default]
    Auto,
    /// A new turn of the assistant's.
    New,
    /// The rest of that message, which is the assistant's: a prefill.
    Continue,
    /// Whatever the model writes, as the prompt opens no turn.
    Unopened,
}
