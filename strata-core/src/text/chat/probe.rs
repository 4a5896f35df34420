//! Finds what a template would leave out of a chat, by rendering a copy in which every text is a numbered label.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Value, json};

use super::fallback::{Fallback, Inputs};
use super::message::Message;
use crate::error::error;
use crate::{Error, Result};

/// Digits, which pass unchanged through whatever a template does to text.
const LABEL_START: &str = "9876543";
const LABEL_DIGITS: usize = 8;
/// Stands for what the user and the assistant say.
const SPEECH: &str = "1357924";

/// Something that the model must get to read.
#[derive(Clone, Copy)]
enum Kind {
    Tools,
    Call,
    Result,
    System,
    /// A system message after the start. A template that moves it to the front would spoil the cached prefix.
    LateSystem,
}

impl Kind {
    /// The mildest first.
    fn fallbacks(self) -> &'static [Fallback] {
        match self {
            Self::Tools => &[Fallback::DescribeTools, Fallback::SystemFromUser],
            Self::Call => &[Fallback::InlineCalls],
            Self::Result => &[Fallback::ResultsFromUser],
            Self::System | Self::LateSystem => &[Fallback::OneSystem, Fallback::SystemFromUser],
        }
    }

    fn refusal(self, index: usize) -> Error {
        let what = match self {
            Self::Tools => return error!(InvalidInput, "tools: the model's chat template has no place for them"),
            Self::Call => "its tool calls",
            Self::Result => "this tool result",
            Self::System | Self::LateSystem => "this system message",
        };
        error!(InvalidInput, "messages[{index}]: the model's chat template has no place for {what}")
    }
}

#[derive(Default)]
pub(super) struct Probe {
    inputs: Inputs,
    /// What each label stands for, and in which message.
    labels: Vec<(Kind, usize)>,
    /// The labels that have replaced the ids of calls.
    ids: HashMap<String, Value>,
    /// Whether the user or the assistant has said anything yet.
    has_speech: bool,
}

impl Probe {
    pub fn new(chat: &Inputs) -> Self {
        let mut probe = Self::default();
        if let Some(tool) = chat.tools.first() {
            let mut tool = tool.clone();
            tool["function"]["name"] = probe.label(Kind::Tools, 0);
            probe.inputs.tools.push(tool);
        }
        without_repeats(&chat.messages).flatten().for_each(|message| probe.add(message));
        probe
    }

    fn add(&mut self, message: &Message) {
        let index = message.index;
        let copy =
            |(key, value): (&String, &Value)| (key.clone(), if key == "content" { Value::Null } else { value.clone() });
        let mut fields: Value = message.fields.as_object().into_iter().flatten().map(copy).collect();
        fields["content"] = match message.role() {
            "tool" => self.label(Kind::Result, index),
            _ if message.content().is_empty() => json!(""),
            "system" => self.label(if self.has_speech { Kind::LateSystem } else { Kind::System }, index),
            _ => {
                self.has_speech = true;
                SPEECH.into()
            }
        };
        for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            call["function"]["name"] = self.label(Kind::Call, index);
            // Kimi's template shows the name only within the id.
            if let Some(id) = call["id"].as_str().filter(|id| id.starts_with("functions.")) {
                self.ids.insert(id.to_owned(), call["function"]["name"].clone());
                call["id"] = call["function"]["name"].clone();
            }
        }
        if let Some(id) = fields["tool_call_id"].as_str().and_then(|id| self.ids.get(id)) {
            fields["tool_call_id"] = id.clone();
        }
        self.inputs.messages.push(Message { index, fields });
    }

    fn label(&mut self, kind: Kind, index: usize) -> Value {
        self.labels.push((kind, index));
        format!("{LABEL_START}{:0LABEL_DIGITS$}", self.labels.len() - 1).into()
    }

    /// The fallbacks with which `render` shows every label, or `None` if the template refuses the chat all the same.
    /// They start from `fallbacks`, and `refusals` are tried one more at a time while it does.
    pub fn fallbacks(
        &self,
        mut fallbacks: BTreeSet<Fallback>,
        refusals: &[Fallback],
        render: impl Fn(Inputs, &BTreeSet<Fallback>) -> Result<Option<String>>,
    ) -> Result<Option<BTreeSet<Fallback>>> {
        let mut roles = self.inputs.messages.iter().map(Message::role).zip(["user", "assistant"].into_iter().cycle());
        let alternates = !self.inputs.messages.is_empty() && roles.all(|(role, usual)| role == usual);
        if self.labels.is_empty() && alternates {
            return Ok(Some(fallbacks));
        }
        loop {
            let rendered = render(self.inputs.clone(), &fallbacks)?;
            let checks_order = !fallbacks.contains(&Fallback::OneSystem);
            let mut add_one_of = |options: &[Fallback]| options.iter().any(|&option| fallbacks.insert(option));
            if let Some(text) = rendered {
                let Some((kind, index)) = self.first_missing(&text, checks_order) else { break };
                if !add_one_of(kind.fallbacks()) {
                    return Err(kind.refusal(index));
                }
            } else if !add_one_of(refusals) {
                return Ok(None);
            }
        }
        Ok(Some(fallbacks))
    }

    fn first_missing(&self, text: &str, checks_order: bool) -> Option<(Kind, usize)> {
        let number =
            |(start, _): (usize, &str)| text.get(start + LABEL_START.len()..)?.get(..LABEL_DIGITS)?.parse().ok();
        let places: HashMap<usize, usize> =
            text.rmatch_indices(LABEL_START).filter_map(|found| Some((number(found)?, found.0))).collect();
        let first_speech = text.find(SPEECH).filter(|_| checks_order).unwrap_or(0);
        let is_missing = |number: &usize| match self.labels[*number].0 {
            Kind::LateSystem => places.get(number).is_none_or(|&place| place < first_speech),
            _ => !places.contains_key(number),
        };
        (0..self.labels.len()).find(is_missing).map(|number| self.labels[number])
    }
}

/// Each of the assistant's messages with those up to its next, but for the turns that would show nothing new: those
/// before the last two that have an earlier one's form, and that end in the role that they follow.
fn without_repeats(messages: &[Message]) -> impl Iterator<Item = &[Message]> {
    let turns = Vec::from_iter(messages.chunk_by(|_, next| next.role() != "assistant"));
    let recent = turns.len().saturating_sub(2);
    let mut seen = HashSet::new();
    let mut last_role = "";
    turns.into_iter().enumerate().filter_map(move |(index, turn)| {
        let before = std::mem::replace(&mut last_role, turn.last()?.role());
        let is_new = seen.insert((before, Vec::from_iter(turn.iter().map(form))));
        (is_new || index >= recent || before != last_role).then_some(turn)
    })
}

/// A message's role, its number of calls, and its fields that are not empty.
fn form(message: &Message) -> (&str, usize, Vec<&String>) {
    let filled = message.fields.as_object().into_iter().flatten().filter(|(_, value)| *value != "");
    (message.role(), message.calls().len(), filled.map(|(key, _)| key).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_chat_is_probed_by_one_turn_of_each_form() {
        let mut roles = [&["user"][..], &["assistant", "tool"].repeat(500)].concat();
        roles.insert(501, "system");
        let message = |(index, role)| Message { index, fields: json!({"role": role, "content": "a"}) };
        let chat = Inputs { messages: roles.into_iter().enumerate().map(message).collect(), tools: Vec::new() };
        let probed = Vec::from_iter(Probe::new(&chat).inputs.messages.iter().map(|message| message.index));
        assert_eq!(probed, [0, 1, 2, 3, 4, 499, 500, 501, 502, 503, 998, 999, 1000, 1001]);
    }
}
