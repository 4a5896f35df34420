//! Tool calls that are a name, and then each key and each value between tags, as GLM writes them:
//!
//! ```text
//! NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
//! ```
//!
//! Values are not escaped, so a value's closing tag counts only before the next key or the end of the call.

use serde_json::Value;

use super::{MAX_HEADER_BYTES, Outcome, PartialCall, Reader, escaped, is_name, xml};
use crate::input::parse_json;
use crate::text::format::PairTags;
use crate::text::json::to_json;
use crate::text::tools::{Signature, new_call};

/// The call from its name on.
pub fn write(tags: &PairTags, name: &str, arguments: &Value) -> String {
    let pair = |(key, value): (&String, &Value)| {
        let value = match value {
            Value::String(text) => [tags.string_open, text].concat(),
            other => [tags.json_open, &to_json(other)].concat(),
        };
        [tags.key.open, key, tags.key.close, &value, tags.value_close].concat()
    };
    let pairs: String = arguments.as_object().into_iter().flatten().map(pair).collect();
    [name, tags.name.close, &pairs, tags.call_close].concat()
}

pub struct PairsReader {
    tags: &'static PairTags,
    place: Place,
    /// Where the text starts that is not yet in `call`.
    start: usize,
    call: PartialCall,
    /// The index of the tool, if it was offered.
    tool: Option<usize>,
}

enum Place {
    Name,
    Key,
    /// A value that can only be a string, which is copied as it grows.
    String,
    /// Any other value of this key.
    Value(String),
}

impl Reader for PairsReader {
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        let PairTags { key, value_close, call_close, .. } = *self.tags;
        let fresh = &text[self.start..];
        let before_next = fresh.strip_suffix(key.open).or(fresh.strip_suffix(call_close));
        let value = before_next.and_then(|before| before.trim_end().strip_suffix(value_close.trim()));
        match (&self.place, value) {
            (Place::Name | Place::Key, _) if fresh.len() > MAX_HEADER_BYTES => {
                return Some(Outcome { calls: None, length: self.start });
            }
            (Place::Name, _) => {
                if !self.open_call(before_next?, tools) {
                    return Some(Outcome::NO_CALL);
                }
            }
            (Place::Key, _) => {
                self.place = self.open_value(fresh, tools)?;
                self.start = text.len();
                return None;
            }
            (Place::String, Some(value)) => self.call.arguments += &(escaped(value) + "\""),
            (Place::String, None) => {
                self.copy_certain(fresh);
                return None;
            }
            (Place::Value(key), value) => {
                let schemas = xml::schemas(self.tool.map(|tool| &tools[tool]), key);
                self.call.arguments += &xml::typed(value?, &schemas).to_string();
            }
        }
        if !text.ends_with(call_close) {
            self.place = Place::Key;
            self.start = text.len();
            return None;
        }
        self.call.arguments.push('}');
        let arguments: Option<Value> = parse_json(&self.call.arguments).ok();
        let calls = arguments.map(|arguments| vec![new_call(&self.call.name, arguments.to_string())]);
        Some(Outcome { calls, length: text.len() })
    }

    fn partial_calls(&self) -> &[PartialCall] {
        if self.tool.is_some() { std::slice::from_ref(&self.call) } else { &[] }
    }
}

impl PairsReader {
    pub fn new(tags: &'static PairTags) -> Self {
        let call = PartialCall { name: String::new(), arguments: "{".into() };
        Self { tags, place: Place::Name, start: 0, call, tool: None }
    }

    /// Returns whether `head` names a tool.
    fn open_call(&mut self, head: &str, tools: &[Signature]) -> bool {
        let name = head.trim();
        let name = name.strip_prefix(self.tags.name.open).unwrap_or(name);
        let name = name.strip_suffix(self.tags.name.close.trim()).unwrap_or(name);
        self.call.name = name.into();
        self.tool = tools.iter().position(|tool| tool.name == name);
        is_name(name, tools)
    }

    /// What follows, if `text` is a key and the tag that opens its value.
    fn open_value(&mut self, text: &str, tools: &[Signature]) -> Option<Place> {
        let before = [self.tags.string_open, self.tags.json_open].map(|open| text.strip_suffix(open.trim()));
        let key = before[0].or(before[1])?.trim_end().strip_suffix(self.tags.key.close)?.trim();
        let schemas = xml::schemas(self.tool.map(|tool| &tools[tool]), key);
        let is_string = before[1].is_none() || xml::admit_only_strings(&schemas);
        let comma = if self.call.arguments == "{" { "" } else { "," };
        self.call.arguments += &format!("{comma}{}:{}", Value::from(key), if is_string { "\"" } else { "" });
        Some(if is_string { Place::String } else { Place::Value(key.into()) })
    }

    /// Copies a string up to what may be the tags that end it.
    fn copy_certain(&mut self, fresh: &str) {
        // White space decides nothing yet, and not looking again keeps a long run linear.
        if fresh.ends_with(char::is_whitespace) {
            return;
        }
        let close = self.tags.value_close.trim();
        let may_follow =
            |rest: &str| [self.tags.key.open, self.tags.call_close].iter().any(|tag| tag.starts_with(rest));
        let may_close = |text: &str| {
            close.starts_with(text) || text.strip_prefix(close).is_some_and(|rest| may_follow(rest.trim_start()))
        };
        let mut offsets = fresh.char_indices().map(|(offset, _)| offset);
        let certain = offsets.find(|&offset| may_close(&fresh[offset..])).unwrap_or(fresh.len());
        self.call.arguments += &escaped(&fresh[..certain]);
        self.start += certain;
    }
}
