//! Keeps the markers in a template's inputs apart from those that the template writes.
//!
//! Each one in an input gets an escape character after its first character, which the template copies along with it.
//! So a template that searches a message for `</think>` does not find it, and the tokenizer reads it as text.

use std::ops::Range;

use serde_json::Value;

use crate::text::tokenizer::Markers;

/// A noncharacter: Unicode reserves it for uses such as this. One in an input is doubled.
pub(super) const ESCAPE: char = '\u{FDD0}';
/// Templates look these up, so they stay as they are even where a marker has the same name.
const SCHEMA_KEYS: [&str; 9] =
    ["type", "function", "name", "description", "parameters", "arguments", "properties", "required", "items"];

/// Escapes every string in `value`, keys included.
pub(super) fn value(value: &Value, markers: &Markers) -> Value {
    map_strings(value, &|string| text(string, markers), &|key| text(key, markers))
}

/// Also escapes a key such as `/tool_call`, as some templates write the keys of tools and arguments as tags.
pub(super) fn with_tag_keys(value: &Value, markers: &Markers) -> Value {
    let key = |key: &str| {
        let is_tag = markers.is_name(key) && !SCHEMA_KEYS.contains(&key);
        escape(key, is_tag.then_some(0).into_iter().chain(markers.starts(key).map(|(start, _)| start)))
    };
    map_strings(value, &|string| text(string, markers), &key)
}

pub(super) fn text(text: &str, markers: &Markers) -> String {
    escape(text, markers.starts(text).map(|(start, _)| start))
}

/// For what the model wrote: the markers that a reply can hold stay markers.
pub(super) fn reply(text: &str, markers: &Markers) -> String {
    escape(text, markers.starts(text).filter(|(_, in_replies)| !in_replies).map(|(start, _)| start))
}

fn map_strings(value: &Value, string: &impl Fn(&str) -> String, key: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => string(text).into(),
        Value::Array(items) => items.iter().map(|item| map_strings(item, string, key)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, item)| (key(name), map_strings(item, string, key))).collect()
        }
        other => other.clone(),
    }
}

/// `starts` do not fall.
fn escape(text: &str, starts: impl Iterator<Item = usize>) -> String {
    let doubled = |text: &str| text.replace(ESCAPE, "\u{FDD0}\u{FDD0}");
    let mut escaped = String::with_capacity(text.len());
    let mut copied = 0;
    for end in starts.map(|start| text.ceil_char_boundary(start + 1)) {
        if end > copied {
            escaped += &doubled(&text[copied..end]);
            escaped.push(ESCAPE);
            copied = end;
        }
    }
    escaped + &doubled(&text[copied..])
}

/// What a template wrote, without the escapes.
pub(super) struct Unescaped {
    pub text: String,
    /// The offsets at which they stood, in rising order.
    escapes: Vec<usize>,
}

impl Unescaped {
    pub fn new(rendered: &str) -> Self {
        let mut text = String::with_capacity(rendered.len());
        let mut escapes = Vec::new();
        let mut rest = rendered;
        while let Some(start) = rest.find(ESCAPE) {
            text += &rest[..start];
            let run = rest[start..].chars().take_while(|&character| character == ESCAPE).count();
            escapes.extend((run % 2 == 1).then_some(text.len()));
            text.extend(std::iter::repeat_n(ESCAPE, run / 2));
            rest = &rest[start + run * ESCAPE.len_utf8()..];
        }
        text += rest;
        Self { text, escapes }
    }

    /// Whether no character in this part of the text was escaped.
    pub fn is_marker(&self, range: Range<usize>) -> bool {
        let next = self.escapes.partition_point(|&offset| offset <= range.start);
        self.escapes.get(next).is_none_or(|&offset| offset > range.end)
    }
}
