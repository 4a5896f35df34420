//! One item of a response's output as it grows, and the events that tell of it.

use serde::Serialize;
use serde_json::{Value, json};

use super::tools::{CUSTOM_INPUT, Target};
use crate::input::parse_json;
use crate::protocol::fields::pack;

/// Text that stays undecoded for longer than the two escapes of a surrogate pair and a token is past the string's end.
const LONGEST_PIECE: usize = 4096;

pub enum Kind {
    Message,
    /// As a summary, it is what Codex shows. `is_packed` adds `encrypted_content`.
    Reasoning {
        is_summary: bool,
        is_packed: bool,
    },
    Call {
        call_id: String,
        target: Target,
    },
}

pub struct Item {
    id: String,
    pub kind: Kind,
    /// The text, or a call's arguments.
    text: String,
    /// A custom tool's input, and the bytes of the arguments that it was decoded from.
    input: String,
    decoded: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

impl Item {
    /// Its id names its response: `KIND_RESPONSE_INDEX`.
    pub fn new(kind: Kind, response_id: &str, index: usize) -> Self {
        let prefix = match &kind {
            Kind::Message => "msg",
            Kind::Reasoning { .. } => "rs",
            Kind::Call { target, .. } if target.is_custom => "ctc",
            Kind::Call { .. } => "fc",
        };
        let id = format!("{prefix}_{}_{index}", response_id.trim_start_matches("resp_"));
        Self { id, kind, text: String::new(), input: String::new(), decoded: 0 }
    }

    /// Returns what the client's view of the item gains.
    pub fn push(&mut self, more: &str) -> String {
        self.text += more;
        if !self.is_custom() {
            return more.into();
        }
        let opening = format!("{{\"{CUSTOM_INPUT}\":\"");
        let pending = self.text.strip_prefix(&opening).map(|rest| &rest[self.decoded..]);
        // It fails within an escape, and from the closing quote on.
        let decode = |raw: &str| Some((raw.len(), serde_json::from_str::<String>(&format!("\"{raw}\"")).ok()?));
        let Some((length, piece)) = pending.filter(|raw| raw.len() <= LONGEST_PIECE).and_then(decode) else {
            return String::new();
        };
        self.decoded += length;
        self.input += &piece;
        piece
    }

    /// Returns the rest of a custom tool's input. A model may have given its one parameter another name.
    pub fn finish(&mut self) -> String {
        let Some(Ok(arguments)) = self.is_custom().then(|| parse_json(&self.text)) else { return String::new() };
        let first = arguments.as_object().and_then(|fields| fields.values().next());
        let input =
            arguments.get(CUSTOM_INPUT).or(first).map(|input| input.as_str().map_or(input.to_string(), String::from));
        let rest = input.unwrap_or_default().strip_prefix(&self.input).unwrap_or_default().to_owned();
        self.input += &rest;
        rest
    }

    fn is_custom(&self) -> bool {
        matches!(&self.kind, Kind::Call { target, .. } if target.is_custom)
    }

    /// `status` is that of text, as a call shows by itself whether it was cut off.
    pub fn to_json(&self, status: Status) -> Value {
        let Self { id, text, input, .. } = self;
        let parts = Vec::from_iter(self.part().filter(|_| status != Status::InProgress));
        match &self.kind {
            Kind::Message => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": parts})
            }
            &Kind::Reasoning { is_summary, is_packed } => {
                let mut item = json!({"type": "reasoning", "id": id, "summary": [], "content": []});
                if is_packed && !parts.is_empty() {
                    item["encrypted_content"] = pack(text).into();
                }
                item[if is_summary { "summary" } else { "content" }] = parts.into();
                item
            }
            Kind::Call { call_id, target: Target { name, namespace, is_custom } } => {
                let status = match status {
                    Status::InProgress => status,
                    _ if parse_json(text).is_ok() => Status::Completed,
                    _ => Status::Incomplete,
                };
                let (kind, field, text) = if *is_custom {
                    ("custom_tool_call", "input", input)
                } else {
                    ("function_call", "arguments", text)
                };
                let mut item =
                    json!({"type": kind, "id": id, "status": status, "call_id": call_id, "name": name, field: text});
                if let Some(namespace) = namespace {
                    item["namespace"] = json!(namespace);
                }
                item
            }
        }
    }

    fn part(&self) -> Option<Value> {
        let text = &self.text;
        match self.kind {
            Kind::Message => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
            Kind::Reasoning { is_summary: true, .. } => Some(json!({"type": "summary_text", "text": text})),
            Kind::Reasoning { is_summary: false, .. } => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Call { .. } => None,
        }
    }

    /// The event for the item's one part, if it has one, whose `stage` is `added` or `done`.
    pub fn part_event(&self, stage: &str) -> Option<Value> {
        let is_summary = matches!(self.kind, Kind::Reasoning { is_summary: true, .. });
        let name = if is_summary { "reasoning_summary_part" } else { "content_part" };
        self.part().map(|part| self.event(name, stage, json!({"part": part})))
    }

    /// The event for more of the text, or with `None` for all of it.
    pub fn text_event(&self, delta: Option<&str>) -> Value {
        let (name, whole) = match &self.kind {
            Kind::Message => ("output_text", ("text", &self.text)),
            Kind::Reasoning { is_summary: true, .. } => ("reasoning_summary_text", ("text", &self.text)),
            Kind::Reasoning { is_summary: false, .. } => ("reasoning_text", ("text", &self.text)),
            Kind::Call { .. } if self.is_custom() => ("custom_tool_call_input", ("input", &self.input)),
            Kind::Call { .. } => ("function_call_arguments", ("arguments", &self.text)),
        };
        let mut event = match delta {
            Some(delta) => self.event(name, "delta", json!({"delta": delta})),
            None => self.event(name, "done", json!({whole.0: whole.1})),
        };
        if matches!(self.kind, Kind::Message) {
            event["logprobs"] = json!([]);
        }
        event
    }

    fn event(&self, name: &str, stage: &str, mut event: Value) -> Value {
        event["type"] = format!("response.{name}.{stage}").into();
        event["item_id"] = self.id.as_str().into();
        match self.kind {
            Kind::Reasoning { is_summary: true, .. } => event["summary_index"] = 0.into(),
            Kind::Reasoning { .. } | Kind::Message => event["content_index"] = 0.into(),
            Kind::Call { .. } => {}
        }
        event
    }
}
