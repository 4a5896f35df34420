//! From events to an OpenAI-style response, whole or in chunks.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::ResponseJson;
use super::logprobs::{Logprobs, Scored, spell};
use crate::protocol::fields::{new_id, now};
use crate::{Done, Engine, Event, FinishReason, Input, Request, ToolCall, Usage};

/// Turns one request's events into OpenAI-style JSON. Give each event in turn to [`Response::chunk_json`] for a
/// streamed response, or to [`Response::collect_json`] for a whole one.
pub struct Response {
    engine: Engine,
    id: String,
    created: u64,
    is_chat: bool,
    has_functions: bool,
    wants_logprobs: bool,
    scores_prompt: bool,
    /// For each prompt, whether its first token is a BOS that its text lacks.
    hidden_starts: Vec<bool>,
    answers_each: usize,
    answer: Answer,
    // The answers before it.
    choices: Vec<Value>,
    logprobs: Vec<Arc<Logprobs>>,
    usage: Usage,
}

/// The answer whose events are coming.
#[derive(Default)]
struct Answer {
    index: usize,
    prompt_tokens: usize,
    // What has come since the last chunk.
    text: String,
    reasoning: String,
    calls: Vec<Call>,
    tokens: Vec<Scored>,
    // What has come in all.
    has_chunks: bool,
    call_count: usize,
    token_count: usize,
    last_token: Option<u32>,
    characters_scored: usize,
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// A whole message of only calls has null, where a delta has no such field.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<Function>,
}

/// A delta that continues a call has only the index and the arguments.
#[derive(Default, Serialize)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl Response {
    /// An empty response to `request`.
    pub fn new(engine: &Engine, request: &Request) -> Self {
        Self::of_prompts(engine, request, std::slice::from_ref(&request.input), 1)
    }

    pub(crate) fn of_prompts(engine: &Engine, request: &Request, prompts: &[Input], answers_each: usize) -> Self {
        let is_chat = matches!(prompts[0], Input::Chat(_) | Input::Messages(_));
        let tokenizer = engine.tokenizer();
        let bos = tokenizer.with_bos(Vec::new()).first().map(|&bos| spell(tokenizer, bos)).unwrap_or_default();
        let hides_start = |prompt: &Input| matches!(prompt, Input::Text(text) if !text.starts_with(&*bos));
        Self {
            engine: engine.clone(),
            id: format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, new_id()),
            created: now(),
            is_chat,
            has_functions: request.has_functions,
            wants_logprobs: request.logprobs.is_some(),
            scores_prompt: request.echo && !is_chat,
            hidden_starts: prompts.iter().map(hides_start).collect(),
            answers_each,
            answer: Answer::default(),
            choices: Vec::new(),
            logprobs: Vec::new(),
            usage: Usage::default(),
        }
    }

    /// [`Response::collect_json`] as a [`Value`], which takes a kilobyte for each of a chat's top log-probabilities.
    pub fn collect(&mut self, event: &Event) -> Option<Value> {
        self.collect_json(event).map(ResponseJson::into_value)
    }

    /// [`Response::chunk_json`] as a [`Value`].
    pub fn chunk(&mut self, event: &Event) -> Option<Value> {
        self.chunk_json(event).map(ResponseJson::into_value)
    }

    /// Takes in an event. For [`Event::Done`] it returns the whole response.
    pub fn collect_json(&mut self, event: &Event) -> Option<ResponseJson> {
        self.add(event);
        let Event::Done(done) = event else { return None };
        self.answer.calls.iter_mut().for_each(|call| call.index = None);
        let content = Some(take(&mut self.answer.text)).filter(|text| !text.is_empty() || self.answer.calls.is_empty());
        let message = Message { role: Some("assistant"), content: Some(content), ..self.take_message() };
        self.push_choice("message", message, Some(done));
        let usage = self.end_answer(done)?;
        Some(self.envelope("chat.completion", Some((done, usage))))
    }

    /// The chunk for an event, if it makes one. The last chunk has the finish reason, the usage and the timings.
    pub fn chunk_json(&mut self, event: &Event) -> Option<ResponseJson> {
        self.add(event);
        let done = match event {
            Event::Progress { .. } | Event::Token(_) => return None,
            Event::Done(done) => Some(done),
            _ => None,
        };
        let role = (!std::mem::replace(&mut self.answer.has_chunks, true)).then_some("assistant");
        let delta = Message { role, ..self.take_message() };
        self.push_choice("delta", delta, done);
        let end = done.and_then(|done| Some((done, self.end_answer(done)?)));
        Some(self.envelope("chat.completion.chunk", end))
    }

    fn add(&mut self, event: &Event) {
        let answer = &mut self.answer;
        match event {
            Event::Progress { total, .. } => answer.prompt_tokens = *total,
            Event::Text(text) => answer.text += text,
            Event::Reasoning(text) => answer.reasoning += text,
            Event::ToolCall(call) | Event::ToolCallStart(call) => {
                let ToolCall { id, name, arguments } = call.clone();
                let function = Function { name: Some(name), arguments };
                let index = Some(answer.call_count);
                answer.calls.push(Call { index, id: Some(id), r#type: Some("function"), function });
                answer.call_count += 1;
            }
            Event::ToolArguments(more) => {
                let mut call =
                    answer.calls.pop().unwrap_or(Call { index: answer.call_count.checked_sub(1), ..Call::default() });
                call.function.arguments += more;
                answer.calls.push(call);
            }
            Event::Token(token) => {
                let tokenizer = self.engine.tokenizer();
                let is_echoed = self.scores_prompt && answer.token_count < answer.prompt_tokens;
                // An echo lacks the spaces that the tokenizer adds.
                let previous = answer.last_token.replace(token.id);
                let bytes =
                    if is_echoed { tokenizer.bytes_after(previous, token.id) } else { tokenizer.bytes(token.id) };
                if is_echoed || !tokenizer.is_end(token.id) {
                    answer.tokens.push(Scored { token: token.clone(), offset: answer.characters_scored });
                }
                if !(is_echoed && answer.token_count == 0 && self.hidden_starts[answer.index / self.answers_each]) {
                    answer.characters_scored += String::from_utf8_lossy(bytes).chars().count();
                }
                answer.token_count += 1;
            }
            Event::Done(_) => {}
        }
    }

    /// What has come since the last chunk, as a delta.
    fn take_message(&mut self) -> Message {
        let mut tool_calls = take(&mut self.answer.calls);
        Message {
            role: None,
            content: Some(take(&mut self.answer.text)).filter(|text| !text.is_empty()).map(Some),
            reasoning_content: take(&mut self.answer.reasoning),
            function_call: tool_calls.pop_if(|_| self.has_functions).map(|call| call.function),
            tool_calls,
        }
    }

    /// A chat has the message in `field`, and a completion has only its text.
    fn push_choice(&mut self, field: &str, message: Message, done: Option<&Done>) {
        let (field, body) = match self.is_chat {
            true => (field, json!(message)),
            false => ("text", message.content.flatten().unwrap_or_default().into()),
        };
        let finish_reason = done.map(|done| match done.reason {
            FinishReason::ToolCalls if self.has_functions => "function_call",
            reason => reason.name(),
        });
        // `ResponseJson` fills in the log-probabilities.
        let index = self.answer.index;
        self.choices.push(json!({"index": index, field: body, "logprobs": null, "finish_reason": finish_reason}));
        if self.wants_logprobs {
            let tokens = take(&mut self.answer.tokens);
            self.logprobs.push(Logprobs::new(self.engine.language().clone(), self.is_chat, tokens));
        }
    }

    /// Turns to the next answer. After the last, it returns the usage of all, in which each prompt counts once.
    fn end_answer(&mut self, Done { usage, .. }: &Done) -> Option<Usage> {
        let mut total = self.usage;
        if self.answer.index.is_multiple_of(self.answers_each) {
            total.prompt_tokens += usage.prompt_tokens;
            total.cached_tokens += usage.cached_tokens;
        }
        total.completion_tokens += usage.completion_tokens;
        total.reasoning_tokens += usage.reasoning_tokens;
        let index = self.answer.index + 1;
        if index == self.hidden_starts.len() * self.answers_each {
            return Some(total);
        }
        self.usage = total;
        self.answer = Answer { index, ..Answer::default() };
        None
    }

    fn envelope(&mut self, chat_object: &'static str, end: Option<(&Done, Usage)>) -> ResponseJson {
        let object = if self.is_chat { chat_object } else { "text_completion" };
        let model = &self.engine.plan().model;
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": model});
        envelope["choices"] = take(&mut self.choices).into();
        if let Some((done, total)) = end {
            envelope["usage"] = usage(total);
            envelope["timings"] = timings(done);
            if !done.warnings.is_empty() {
                envelope["warnings"] = json!(done.warnings);
            }
        }
        ResponseJson { envelope, logprobs: take(&mut self.logprobs) }
    }
}

fn usage(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

fn timings(done @ Done { timings, .. }: &Done) -> Value {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    json!({
        "queue_ms": milliseconds(timings.queued),
        "prompt_ms": milliseconds(timings.prompt),
        "decode_ms": milliseconds(timings.decode),
        "prompt_tok_s": done.prompt_speed(),
        "decode_tok_s": done.decode_speed(),
        "windows": timings.windows,
        "drafts_offered": timings.drafts_offered,
        "drafts_accepted": timings.drafts_accepted,
    })
}
