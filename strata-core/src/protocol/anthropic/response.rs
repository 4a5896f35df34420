//! From events to an Anthropic-style message, whole or as a stream of content blocks.

use std::mem::take;

use serde::Serialize;
use serde_json::{Map, Value};

use super::request::keeps_all_thinking;
use crate::protocol::encoder::{Format, Output};
use crate::protocol::fields::{new_id, pack, to_string};
use crate::protocol::{Api, ApiError};
use crate::{Done, Event, FinishReason, Plan, Usage};

pub struct Response {
    id: String,
    model: String,
    context: usize,
    /// The reasoning then travels only in its block's signature.
    omits_thinking: bool,
    warnings: Vec<String>,
    has_started: bool,
    /// While streaming they stay empty, as their content has been sent.
    blocks: Vec<Block>,
    /// What the last block has omitted.
    omitted: String,
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: &'a [Block],
    #[serde(flatten)]
    ending: Ending<'a>,
    usage: WireUsage,
}

#[derive(Default, Serialize)]
struct Ending<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<&'a String>,
}

#[derive(Serialize)]
struct WireUsage {
    /// In this API, they leave out the cached ones.
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Thinking { thinking: String, signature: String },
    ToolUse { id: String, name: String, input: Map<String, Value> },
}

/// What an event adds to the last block.
#[derive(Serialize)]
#[serde(tag = "type")]
enum Delta<'a> {
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum StreamEvent<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: &'a Block },
    ContentBlockDelta { index: usize, delta: Delta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Ending<'a>, usage: WireUsage },
    MessageStop,
}

impl Response {
    pub fn new(plan: &Plan, request: &Value) -> Self {
        let mut edits = request["context_management"]["edits"].as_array().into_iter().flatten();
        let warning =
            edits.any(|edit| !keeps_all_thinking(edit)).then_some("context_management.edits were not applied");
        Self {
            id: format!("msg_{}", new_id()),
            model: plan.model.clone(),
            context: plan.context,
            omits_thinking: request["thinking"]["display"] == "omitted",
            warnings: Vec::from_iter(warning.map(String::from)),
            has_started: false,
            blocks: Vec::new(),
            omitted: String::new(),
        }
    }

    /// The empty block that an event begins, unless it continues the last.
    fn new_block(&self, event: &Event) -> Option<Block> {
        match (event, self.blocks.last()) {
            (Event::Text(_), Some(Block::Text { .. })) | (Event::Reasoning(_), Some(Block::Thinking { .. })) => None,
            (Event::Text(_), _) => Some(Block::Text { text: String::new() }),
            (Event::Reasoning(_), _) => Some(Block::Thinking { thinking: String::new(), signature: String::new() }),
            (Event::ToolCall(call) | Event::ToolCallStart(call), _) => {
                Some(Block::ToolUse { id: call.id.clone(), name: call.name.clone(), input: Map::new() })
            }
            _ => None,
        }
    }

    fn message<'a>(&'a self, usage: Usage, ending: Ending<'a>) -> Message<'a> {
        let Self { id, model, blocks, .. } = self;
        Message { id, r#type: "message", role: "assistant", model, content: blocks, ending, usage: usage.into() }
    }

    fn ending<'a>(&'a self, Done { reason, usage, stop_string, warnings, .. }: &'a Done) -> Ending<'a> {
        let stop_reason = match reason {
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Length if usage.prompt_tokens + usage.completion_tokens >= self.context => {
                "model_context_window_exceeded"
            }
            FinishReason::Length => "max_tokens",
            _ if stop_string.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        let warnings = self.warnings.iter().chain(warnings).collect();
        Ending { stop_reason: Some(stop_reason), stop_sequence: stop_string.as_deref(), warnings }
    }

    /// A thinking block is signed first, as clients drop one that has no signature.
    fn close_block(&mut self, out: &mut Output) {
        if let Some(Block::Thinking { .. }) = self.blocks.last() {
            let signature = &pack(&take(&mut self.omitted));
            self.grow_block(Delta::Signature { signature }, out);
        }
        if let Some(index) = self.blocks.len().checked_sub(1) {
            out.push_event(StreamEvent::ContentBlockStop { index });
        }
    }

    /// Sends the delta, or else does with it what a client would.
    fn grow_block(&mut self, delta: Delta, out: &mut Output) {
        let index = self.blocks.len() - 1;
        match (delta, &mut self.blocks[index]) {
            (delta, _) if out.is_streamed => out.push_event(StreamEvent::ContentBlockDelta { index, delta }),
            (Delta::Text { text: more }, Block::Text { text })
            | (Delta::Thinking { thinking: more }, Block::Thinking { thinking: text, .. })
            | (Delta::Signature { signature: more }, Block::Thinking { signature: text, .. }) => *text += more,
            // Only a stream has its calls in pieces.
            (Delta::Input { partial_json }, Block::ToolUse { input, .. }) => {
                *input = serde_json::from_str(partial_json).unwrap_or_default();
            }
            _ => {}
        }
    }
}

impl Format for Response {
    fn push(&mut self, event: &Event, out: &mut Output) {
        if let Some(block) = self.new_block(event) {
            self.close_block(out);
            out.push_event(StreamEvent::ContentBlockStart { index: self.blocks.len(), content_block: &block });
            self.blocks.push(block);
        }
        let delta = match event {
            Event::Text(text) => Delta::Text { text },
            Event::Reasoning(reasoning) if self.omits_thinking => {
                self.omitted += reasoning;
                Delta::Thinking { thinking: "" }
            }
            Event::Reasoning(thinking) => Delta::Thinking { thinking },
            Event::ToolCall(call) | Event::ToolCallStart(call) => Delta::Input { partial_json: &call.arguments },
            Event::ToolArguments(partial_json) => Delta::Input { partial_json },
            // An answer's first event tells how much of the prompt was cached.
            &Event::Progress { read, total } if !self.has_started => {
                self.has_started = true;
                let usage = Usage { prompt_tokens: total, cached_tokens: read, ..Usage::default() };
                return out.push_event(StreamEvent::MessageStart { message: self.message(usage, Ending::default()) });
            }
            Event::Done(done) => {
                self.close_block(out);
                if !out.is_streamed {
                    return out.push(to_string(self.message(done.usage, self.ending(done))));
                }
                out.push_event(StreamEvent::MessageDelta { delta: self.ending(done), usage: done.usage.into() });
                return out.push_event(StreamEvent::MessageStop);
            }
            Event::Progress { .. } | Event::Token(_) => return,
        };
        self.grow_block(delta, out);
    }

    fn push_error(&mut self, error: &ApiError, out: &mut Output) {
        out.push_event(error.body(Api::Messages));
    }

    fn keep_alive(&self) -> &'static str {
        "event: ping\ndata: {\"type\":\"ping\"}\n\n"
    }
}

impl From<Usage> for WireUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: usage.cached_tokens,
            output_tokens: usage.completion_tokens,
        }
    }
}
