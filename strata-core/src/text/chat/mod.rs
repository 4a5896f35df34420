//! Renders a conversation into a prompt by the model's own template.

mod arguments;
mod escape;
mod fallback;
mod jinja;
mod message;
mod probe;
mod template;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value};
pub use template::Template;

use super::tools::Signature;
use crate::Result;
use crate::chat::{Message, Tool, ToolChoice, check_counts};
use crate::error::ensure;

/// A conversation, with the options that bear on its prompt.
#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The reply ends after its first tool call.
    pub single_call: bool,
    /// `None` leaves it to the template, as does no `effort`.
    pub thinking: Option<bool>,
    pub effort: Option<String>,
    /// Further inputs of the template, such as `preserve_thinking`.
    pub variables: Map<String, Value>,
    /// The context that the prompt must fit in, if it is to be answered.
    pub context: Option<usize>,
}

impl Chat {
    /// The tools that `tool_choice` lets the reply call.
    pub(super) fn callable_tools(&self) -> Result<Vec<Signature>> {
        check_counts(self.messages.len(), self.tools.len())?;
        let parse = |(index, tool)| Signature::new(tool).map_err(|error| error.about(format!("tools[{index}]")));
        let mut tools = self.tools.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
        match &self.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::None => tools.clear(),
            ToolChoice::Required => {
                ensure!(!tools.is_empty(), InvalidInput, "tool_choice requires a call, but the request has no tools");
            }
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.name == *name);
                ensure!(!tools.is_empty(), InvalidInput, "tool_choice names {name}, which is not among the tools");
            }
        }
        Ok(tools)
    }
}

/// A chat as the model reads it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Prompt {
    /// What the template wrote. Encoding it again would turn the markers within messages into their tokens.
    pub text: String,
    /// The tokens, in which such strings stay text.
    pub tokens: Vec<u32>,
}
