//! Keeps the control strings in a template's inputs apart from those that the template writes.
//!
//! Each one in an input gets an escape character in front, which the template copies along with it.

use serde_json::Value;

use crate::text::Tokenizer;

/// A noncharacter: Unicode reserves it for uses such as this. One in an input is escaped too.
const ESCAPE: char = '\u{FDD0}';

/// Escapes every string in `value`, keys included.
pub(super) fn apply(value: Value, tokenizer: &Tokenizer) -> Value {
    match value {
        Value::String(text) => escape(&text, tokenizer).into(),
        Value::Array(items) => items.into_iter().map(|item| apply(item, tokenizer)).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, value)| (escape(&key, tokenizer), apply(value, tokenizer))).collect()
        }
        other => other,
    }
}

fn escape(text: &str, tokenizer: &Tokenizer) -> String {
    let mut controls = tokenizer.control_offsets(text).peekable();
    let mut escaped = String::with_capacity(text.len());
    for (offset, character) in text.char_indices() {
        if controls.next_if_eq(&offset).is_some() || character == ESCAPE {
            escaped.push(ESCAPE);
        }
        escaped.push(character);
    }
    escaped
}

/// The text without its escapes, and the offsets in it of what they shielded, in rising order.
pub(super) fn remove(rendered: &str) -> (String, Vec<usize>) {
    let (mut text, mut shielded) = (String::with_capacity(rendered.len()), Vec::new());
    let mut characters = rendered.chars();
    while let Some(character) = characters.next() {
        if character == ESCAPE {
            shielded.push(text.len());
            text.extend(characters.next());
        } else {
            text.push(character);
        }
    }
    (text, shielded)
}
