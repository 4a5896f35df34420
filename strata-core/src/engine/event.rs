//! What a request's stream yields.

use std::time::Duration;

use crate::chat::ToolCall;

/// One step of an answer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Prefill has advanced through the prompt.
    Progress {
        /// Tokens prefilled so far, the cached ones included.
        read: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// A token, ahead of any text that it completes. Sent only if the request sets `logprobs`.
    Token(Token),
    /// More of the model's reasoning, in whole characters.
    Reasoning(String),
    /// More of the answer, in whole characters.
    Text(String),
    /// A complete call of a tool.
    ToolCall(ToolCall),
    /// A call that is still being written, with the start of its arguments. Sent only if the request sets
    /// `stream_tool_calls`, and then in place of that call's [`Event::ToolCall`].
    ToolCallStart(ToolCall),
    /// More of that call's arguments. They stay incomplete if the answer ends within them.
    ToolArguments(String),
    /// The last event.
    Done(Done),
}

/// A token of the answer. Log-probabilities are the model's own, before temperature, penalties and filters.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The token's id.
    pub id: u32,
    /// Its natural log-probability; not a number for the first token of an echoed prompt.
    pub logprob: f32,
    /// The likeliest tokens at its place with their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
}

/// How an answer ended, and what it took.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Done {
    /// Why it ended.
    pub reason: FinishReason,
    /// The stop string that it reached, if that is why.
    pub stop_string: Option<String>,
    /// Its token counts.
    pub usage: Usage,
    /// Where its time went.
    pub timings: Timings,
    /// What the request's schemas demand and the answer was not held to.
    pub warnings: Vec<String>,
}

/// Why an answer ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or it reached a stop string.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
    /// The model called tools and waits for their results.
    ToolCalls,
    /// The caller cancelled it.
    Cancelled,
}

impl FinishReason {
    /// The word in an OpenAI-style response.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A request's token counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that came from the prefix cache, and needed no prefill.
    pub cached_tokens: usize,
    /// The whole answer, with its reasoning and its end token.
    pub completion_tokens: usize,
    /// The part of the answer that was reasoning.
    pub reasoning_tokens: usize,
}

/// Where a request's time went. A window that several requests share counts in full for each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timings {
    /// From submission until a slot was free.
    pub queued: Duration,
    /// From then until the first token.
    pub prompt: Duration,
    /// From the first token until the last.
    pub decode: Duration,
    /// Of that, in the model's passes over windows.
    pub verifying: Duration,
    /// Of that, in picking tokens and turning them into events.
    pub sampling: Duration,
    /// Of that, in making drafts.
    pub drafting: Duration,
    /// Verify windows.
    pub windows: usize,
    /// Drafts that joined a window.
    pub drafts_offered: usize,
    /// Drafts that were right.
    pub drafts_accepted: usize,
}

impl Done {
    /// Prompt tokens prefilled per second, without the cached ones.
    pub fn prompt_speed(&self) -> f64 {
        per_second(self.usage.prompt_tokens - self.usage.cached_tokens, self.timings.prompt)
    }

    /// Tokens per second after the first.
    pub fn decode_speed(&self) -> f64 {
        per_second(self.usage.completion_tokens.saturating_sub(1), self.timings.decode)
    }
}

fn per_second(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}
