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
    pub id: String,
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

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WireItem<'a> {
    Message {
        id: &'a str,
        status: Status,
        role: &'static str,
        content: Vec<Part<'a>>,
    },
    Reasoning {
        id: &'a str,
        summary: Vec<Part<'a>>,
        content: Vec<Part<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        encrypted_content: Option<String>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Call<'a>,
        arguments: &'a str,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Call<'a>,
        input: &'a str,
    },
}

#[derive(Serialize)]
pub struct Call<'a> {
    id: &'a str,
    status: Status,
    call_id: &'a str,
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub enum Part<'a> {
    #[serde(rename = "output_text")]
    Output { text: &'a str, annotations: [(); 0], logprobs: [(); 0] },
    #[serde(rename = "reasoning_text")]
    Reasoning { text: &'a str },
    #[serde(rename = "summary_text")]
    Summary { text: &'a str },
}

impl Kind {
    pub fn id_prefix(&self) -> &'static str {
        match self {
            Self::Message => "msg",
            Self::Reasoning { .. } => "rs",
            Self::Call { target, .. } if target.is_custom => "ctc",
            Self::Call { .. } => "fc",
        }
    }
}

impl Item {
    pub fn new(id: String, kind: Kind) -> Self {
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

    /// Whether it is a call that was not cut off.
    pub fn is_whole_call(&self) -> bool {
        matches!(self.kind, Kind::Call { .. }) && parse_json(&self.text).is_ok()
    }

    fn is_custom(&self) -> bool {
        matches!(&self.kind, Kind::Call { target, .. } if target.is_custom)
    }

    pub fn to_wire(&self, status: Status) -> WireItem<'_> {
        let Self { id, text, input, .. } = self;
        let parts = Vec::from_iter(self.part().filter(|_| status != Status::InProgress));
        match &self.kind {
            Kind::Message => WireItem::Message { id, status, role: "assistant", content: parts },
            &Kind::Reasoning { is_summary, is_packed } => {
                let encrypted_content = (is_packed && !parts.is_empty()).then(|| pack(text));
                let [summary, content] = if is_summary { [parts, Vec::new()] } else { [Vec::new(), parts] };
                WireItem::Reasoning { id, summary, content, encrypted_content }
            }
            Kind::Call { call_id, target } => {
                let call = Call { id, status, call_id, name: &target.name, namespace: target.namespace.as_deref() };
                match target.is_custom {
                    true => WireItem::CustomToolCall { call, input },
                    false => WireItem::FunctionCall { call, arguments: text },
                }
            }
        }
    }

    fn part(&self) -> Option<Part<'_>> {
        let text = &self.text;
        match self.kind {
            Kind::Message => Some(Part::Output { text, annotations: [], logprobs: [] }),
            Kind::Reasoning { is_summary: true, .. } => Some(Part::Summary { text }),
            Kind::Reasoning { is_summary: false, .. } => Some(Part::Reasoning { text }),
            Kind::Call { .. } => None,
        }
    }

    /// The event for the item's one part, if it has one, whose `stage` is `added` or `done`.
    pub fn part_event(&self, stage: &str) -> Option<Value> {
        let name = if matches!(self.part()?, Part::Summary { .. }) { "reasoning_summary_part" } else { "content_part" };
        Some(self.event(name, stage, json!({"part": self.part()})))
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
        match self.part() {
            Some(Part::Summary { .. }) => event["summary_index"] = 0.into(),
            Some(_) => event["content_index"] = 0.into(),
            None => {}
        }
        event
    }
}
