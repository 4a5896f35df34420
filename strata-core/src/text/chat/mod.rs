//! Renders a conversation into a prompt by the model's own template.

mod arguments;
mod escape;
mod fallback;
mod jinja;
mod message;
mod prefill;
mod probe;
mod template;
#[cfg(test)]
mod tests;
mod trials;
mod variables;

use std::collections::HashSet;

use serde_json::{Map, Value};
pub use template::Template;

use super::tools::Signature;
use crate::Result;
use crate::chat::{Message, NextTurn, Tool, ToolChoice, check_counts};
use crate::error::{ensure, error};
use crate::images::Placement;

/// A conversation, with the options that bear on its prompt.
#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub next_turn: NextTurn,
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
    /// The text of the message that the reply goes on from.
    pub fn prefill(&self) -> Result<String> {
        Ok(prefill::split(&self.messages, self.next_turn)?.1.map(Message::text).unwrap_or_default())
    }

    fn is_thinking_off(&self) -> bool {
        !self.thinking.unwrap_or(self.effort.as_deref() != Some("none"))
    }

    /// The only tools that may be called, if the prompt lists others too.
    pub(super) fn allowed_names(&self) -> Option<&[String]> {
        let ToolChoice::Allowed { names, .. } = &self.tool_choice else { return None };
        let allowed: HashSet<&String> = names.iter().collect();
        self.tools.iter().any(|tool| !allowed.contains(&tool.name)).then_some(names)
    }

    /// The tools that `tool_choice` lets the reply call.
    pub(super) fn callable_tools(&self) -> Result<Vec<Signature>> {
        check_counts(self.messages.len(), self.tools.len())?;
        let parse = |(index, tool)| Signature::new(tool).map_err(|error| error.about(format!("tools[{index}]")));
        let mut tools = self.tools.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
        let names = match &self.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => None,
            ToolChoice::None => Some(&[][..]),
            ToolChoice::Named(name) => Some(std::slice::from_ref(name)),
            ToolChoice::Allowed { names, .. } => Some(&names[..]),
        };
        if let Some(names) = names {
            let known: HashSet<&String> = self.tools.iter().map(|tool| &tool.name).collect();
            if let Some(name) = names.iter().find(|name| !known.contains(name)) {
                return Err(error!(InvalidInput, "tool_choice names {name:.200}, which is not among the tools"));
            }
            let names: HashSet<&String> = names.iter().collect();
            tools.retain(|tool| names.contains(&tool.name));
        }
        let may_answer = !tools.is_empty() || !self.tool_choice.requires_call();
        ensure!(may_answer, InvalidInput, "tool_choice requires a call, but the request has no tools");
        Ok(tools)
    }
}

/// A chat as the model reads it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Prompt {
    /// What the template wrote. Encoding it again would turn the markers within messages into their tokens.
    pub text: String,
    /// The tokens, in which such strings stay text. An image has one pad for each token that it becomes.
    pub tokens: Vec<u32>,
    pub(crate) images: Vec<Placement>,
}
