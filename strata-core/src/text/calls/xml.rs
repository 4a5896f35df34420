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

use crate::text::format::{PairTags, ReplyFormat, Tags};
use crate::text::tools::{Signature, listed_types, listed_values};

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
pub const MAX_NAME_BYTES: usize = 256;

/// How such a call is written. Reading one needs more care than other pairs, as none of its tags is a token.
pub const TAGS: PairTags = PairTags {
    name: Tags { open: FUNCTION, close: ">\n" },
    key: Tags { open: PARAMETER, close: ">\n" },
    string_open: "",
    json_open: "",
    value_close: "\n</parameter>\n",
    call_close: FUNCTION_END,
};

/// The first `length` bytes of a text are a call, of which `inner` is all but the closing tags.
pub struct Closed<'a> {
    pub inner: &'a str,
    pub length: usize,
}

/// A call is over after all its closing tags, or after most of them and the start of the next call.
pub fn closed_by_last_character<'a>(text: &'a str, format: &ReplyFormat) -> Option<Closed<'a>> {
    if text.ends_with(format.call_closers[0]) {
        return closed(text, 3, format);
    }
    let before = text.strip_suffix(FUNCTION)?.trim_end();
    let call = format.call_openers.iter().find_map(|opener| before.strip_suffix(opener));
    closed(call.unwrap_or(before), 2, format)
}

/// The end of the reply does for one closing tag.
pub fn closed_by_end<'a>(text: &'a str, format: &ReplyFormat) -> Option<Closed<'a>> {
    let ends = [format.call_closers[0], FUNCTION_END].map(|closer| Some(text.rfind(closer)? + closer.len()));
    closed(&text[..ends.into_iter().flatten().max()?], 2, format)
}

/// The call, if `text` ends in at least this many closing tags. One without parameters needs no `</parameter>`.
pub fn closed<'a>(text: &'a str, closers: usize, format: &ReplyFormat) -> Option<Closed<'a>> {
    let mut inner = text;
    let mut count = 0;
    for closer in [format.call_closers[0], FUNCTION_END, PARAMETER_END] {
        if let Some(rest) = inner.trim_end().strip_suffix(closer) {
            inner = rest;
            count += 1;
        }
    }
    let is_bare = leading_name(inner).is_some_and(|(_, rest)| rest.trim_end().is_empty());
    (count + usize::from(is_bare) >= closers).then_some(Closed { inner, length: text.len() })
}

/// Splits `NAME>rest`.
pub fn leading_name(text: &str) -> Option<(&str, &str)> {
    let end = text.bytes().take(MAX_NAME_BYTES).position(|byte| byte == b'>')?;
    let name = text[..end].trim().trim_matches(['"', '\'']);
    (!name.is_empty() && !name.contains(['<', '\n'])).then_some((name, &text[end + 1..]))
}

/// A call's name and arguments.
pub fn parse<'a>(text: &'a str, tools: &[Signature]) -> Option<(&'a str, Map<String, Value>)> {
    let (name, body) = leading_name(text)?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let tags = parameter_tags(body, tool);
    if !body[..tags.first().map_or(body.len(), |tag| tag.span.start)].trim().is_empty() {
        return None;
    }
    let argument = |(index, tag): (usize, &Tag)| {
        let text = match tags.get(index + 1) {
            Some(next) => without_closer(&body[tag.span.end..next.span.start]),
            None => &body[tag.span.end..],
        };
        (tag.key.to_owned(), value(text, &schemas(tool, tag.key)))
    };
    Some((name, tags.iter().enumerate().map(argument).collect()))
}

pub fn without_closer(text: &str) -> &str {
    text.trim_end().strip_suffix(PARAMETER_END).unwrap_or(text)
}

/// The schemas of which a parameter's value must fit one; none if nothing is known of it.
pub fn schemas<'a>(tool: Option<&'a Signature>, key: &str) -> Vec<&'a Value> {
    tool.and_then(|tool| Some(tool.alternatives(tool.parameter(key)?))).unwrap_or_default()
}

/// What stands between a parameter's tags.
pub fn value(text: &str, schemas: &[&Value]) -> Value {
    let text = text.strip_prefix('\n').unwrap_or(text);
    typed(text.strip_suffix('\n').unwrap_or(text), schemas)
}

pub struct Tag<'a> {
    pub key: &'a str,
    pub span: Range<usize>,
    /// It comes first, or right after a closing tag.
    pub follows_closer: bool,
    starts_line: bool,
}

impl<'a> Tag<'a> {
    pub fn at(body: &'a str, start: usize) -> Option<Self> {
        let (key, rest) = leading_name(&body[start + PARAMETER.len()..])?;
        let before = &body[..start];
        let follows_closer = before.trim_end().is_empty() || before.trim_end().ends_with(PARAMETER_END);
        Some(Self { key, span: start..body.len() - rest.len(), follows_closer, starts_line: before.ends_with('\n') })
    }

    /// Whether it opens a parameter, unless that has another tag.
    pub fn may_open(&self, tool: Option<&Signature>, is_first: bool) -> bool {
        let declared = tool.is_none_or(|tool| tool.parameter(self.key).is_some());
        if self.follows_closer { declared || self.starts_line || is_first } else { declared && self.starts_line }
    }
}

/// The `<parameter=KEY>` tags that open a parameter, as opposed to lying within a value.
fn parameter_tags<'a>(body: &'a str, tool: Option<&Signature>) -> Vec<Tag<'a>> {
    let mut tags: Vec<Tag> = body.match_indices(PARAMETER).filter_map(|(start, _)| Tag::at(body, start)).collect();
    let well_placed: HashSet<&str> = tags.iter().filter(|tag| tag.follows_closer).map(|tag| tag.key).collect();
    let mut seen = HashSet::new();
    tags.retain(|tag| {
        let is_best = tag.follows_closer || !well_placed.contains(tag.key);
        is_best && tag.may_open(tool, seen.is_empty()) && seen.insert(tag.key)
    });
    tags
}

/// Strings are written bare and all else as JSON, so only the schema tells `"42"` from `42`.
pub fn typed(text: &str, schemas: &[&Value]) -> Value {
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

pub fn admit_only_strings(schemas: &[&Value]) -> bool {
    !schemas.is_empty()
        && schemas.iter().all(|schema| listed_types(schema) == ["string"] && listed_values(schema).is_none())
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
