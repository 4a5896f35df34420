//! Tool calls in Qwen's XML form. The reader takes the text that follows `<function=`:
//!
//! ```text
//! NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! </tool_call>
//! ```
//!
//! Values are not escaped, so a tag counts only where its neighbours and the tool's schema say that it is one.
//! Models sometimes leave out a closing tag or the line breaks.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::{Map, Value};

use super::{Outcome, Reader};
use crate::chat::ToolCall;
use crate::text::format::ReplyFormat;
use crate::text::json::to_json;
use crate::text::tools::{Signature, listed_types, listed_values, new_call};

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
const MAX_NAME_BYTES: usize = 256;

pub fn write(name: &str, arguments: &Value) -> String {
    let parameter = |(key, value): (&String, &Value)| {
        let bare = value.as_str().map_or_else(|| to_json(value), str::to_owned);
        format!("{PARAMETER}{key}>\n{bare}\n{PARAMETER_END}\n")
    };
    let parameters: String = arguments.as_object().into_iter().flatten().map(parameter).collect();
    format!("{FUNCTION}{name}>\n{parameters}{FUNCTION_END}")
}

pub struct XmlReader(pub &'static ReplyFormat);

impl Reader for XmlReader {
    /// A call is over after all its closing tags, or after most of them and the start of the next call.
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        if text.ends_with(self.0.call_closer) {
            return self.closed(text, 3, tools);
        }
        let before = text.strip_suffix(FUNCTION)?.trim_end();
        let call = self.0.call_openers.iter().find_map(|opener| before.strip_suffix(opener));
        self.closed(call.unwrap_or(before), 2, tools)
    }

    fn finish(&self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        let ends = [self.0.call_closer, FUNCTION_END].map(|closer| Some(text.rfind(closer)? + closer.len()));
        self.closed(&text[..ends.into_iter().flatten().max()?], 2, tools)
    }
}

impl XmlReader {
    /// The call, if `text` ends in at least this many closing tags. One without parameters needs no `</parameter>`.
    fn closed(&self, text: &str, closers: usize, tools: &[Signature]) -> Option<Outcome> {
        let mut inner = text;
        let mut count = 0;
        for closer in [self.0.call_closer, FUNCTION_END, PARAMETER_END] {
            if let Some(rest) = inner.trim_end().strip_suffix(closer) {
                inner = rest;
                count += 1;
            }
        }
        let is_bare = leading_name(inner).is_some_and(|(_, rest)| rest.trim_end().is_empty());
        let is_closed = count + usize::from(is_bare) >= closers;
        is_closed.then(|| Outcome { calls: parse(inner, tools).map(|call| vec![call]), length: text.len() })
    }
}

/// Splits `NAME>rest`.
fn leading_name(text: &str) -> Option<(&str, &str)> {
    let end = text.bytes().take(MAX_NAME_BYTES).position(|byte| byte == b'>')?;
    let name = text[..end].trim().trim_matches(['"', '\'']);
    (!name.is_empty() && !name.contains(['<', '\n'])).then_some((name, &text[end + 1..]))
}

fn parse(text: &str, tools: &[Signature]) -> Option<ToolCall> {
    let (name, body) = leading_name(text)?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let tags = parameter_tags(body, tool);
    if !body[..tags.first().map_or(body.len(), |tag| tag.span.start)].trim().is_empty() {
        return None;
    }
    let mut arguments = Map::new();
    for (index, tag) in tags.iter().enumerate() {
        let value = match tags.get(index + 1) {
            Some(next) => {
                let value = &body[tag.span.end..next.span.start];
                value.trim_end().strip_suffix(PARAMETER_END).unwrap_or(value)
            }
            None => &body[tag.span.end..],
        };
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let schemas = tool.and_then(|tool| Some(tool.alternatives(tool.parameter(tag.key)?)));
        arguments.insert(tag.key.to_owned(), typed(value, &schemas.unwrap_or_default()));
    }
    Some(new_call(name, arguments))
}

struct Tag<'a> {
    key: &'a str,
    span: Range<usize>,
    /// It comes first, or right after a closing tag.
    follows_closer: bool,
    starts_line: bool,
}

/// The `<parameter=KEY>` tags that open a parameter, as opposed to lying within a value.
fn parameter_tags<'a>(body: &'a str, tool: Option<&Signature>) -> Vec<Tag<'a>> {
    let tag_at = |(start, _)| {
        let (key, rest) = leading_name(&body[start + PARAMETER.len()..])?;
        let before: &str = &body[..start];
        let follows_closer = before.trim_end().is_empty() || before.trim_end().ends_with(PARAMETER_END);
        Some(Tag { key, span: start..body.len() - rest.len(), follows_closer, starts_line: before.ends_with('\n') })
    };
    let mut tags: Vec<Tag> = body.match_indices(PARAMETER).filter_map(tag_at).collect();
    let well_placed: HashSet<&str> = tags.iter().filter(|tag| tag.follows_closer).map(|tag| tag.key).collect();
    let mut seen = HashSet::new();
    tags.retain(|tag| {
        let declared = tool.is_none_or(|tool| tool.parameter(tag.key).is_some());
        let opens = match tag.follows_closer {
            true => declared || tag.starts_line || seen.is_empty(),
            false => declared && tag.starts_line && !well_placed.contains(tag.key),
        };
        opens && seen.insert(tag.key)
    });
    tags
}

/// Strings are written bare and all else as JSON, so only the schema tells `"42"` from `42`.
fn typed(text: &str, schemas: &[&Value]) -> Value {
    let admitted = |value: &Value| schemas.is_empty() || schemas.iter().any(|schema| admits(schema, value));
    let parse = |text: &str| match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str::<Value>(json).ok(),
    };
    let string = Value::from(text);
    match parse(text) {
        Some(value) if !value.is_string() && (admitted(&value) || !admitted(&string)) => value,
        Some(Value::String(quoted)) if !admitted(&string) => parse(&quoted).filter(admitted).unwrap_or(quoted.into()),
        _ => string,
    }
}

fn admits(schema: &Value, value: &Value) -> bool {
    let has_type = |name: &&str| match *name {
        "string" => value.is_string(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "number" => value.is_number(),
        "boolean" => value.is_boolean(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        _ => value.is_null(),
    };
    let types = listed_types(schema);
    listed_values(schema).map_or(types.is_empty() || types.iter().any(has_type), |values| values.contains(value))
}
