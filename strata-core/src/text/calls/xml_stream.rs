//! Reads a call in XML form, and meanwhile writes as much of its arguments as nothing that follows can change.
//!
//! The end of a value is held back while it may be closing tags. After a tag whose meaning depends on the rest of the
//! call, all is held back until the call ends.

use std::collections::HashSet;

use serde_json::Value;

use super::compact::CompactJson;
use super::xml::{self, Closed, FUNCTION, FUNCTION_END, MAX_NAME_BYTES, PARAMETER, PARAMETER_END, Tag};
use super::{Outcome, PartialCall, Reader};
use crate::text::format::ReplyFormat;
use crate::text::tools::{Signature, listed_types, new_call};

/// `false` and `False`. Longer text that starts like no other JSON is a string.
const LONGEST_WORD: usize = 5;
/// A shorter list or object is held back, so that it can still become a string if it proves to be no JSON.
const LONG_JSON: usize = 256;

pub struct XmlStream {
    format: &'static ReplyFormat,
    /// The index of the tool, and the offset after its name.
    head: Option<(usize, usize)>,
    call: Option<PartialCall>,
    keys: HashSet<String>,
    parameter: Option<Parameter>,
    is_held: bool,
}

/// The parameter that is being written. Offsets point into the text after the tool's name.
struct Parameter {
    key: String,
    start: usize,
    /// What lies before this is a part of the value.
    certain: usize,
    /// What lies before this is in the arguments, which hold this value from `json_start` on.
    copied: usize,
    json_start: usize,
    form: Form,
}

enum Form {
    Unknown,
    String,
    /// A list or an object, and whether it has ended.
    Json(CompactJson, bool),
    /// It is written once it is whole.
    Other,
}

impl Reader for XmlStream {
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        if let Some(closed) = xml::closed_by_last_character(text, self.format) {
            return Some(self.end(closed, tools));
        }
        // White space may always be the start of the closing tags.
        if !self.is_held && !text.ends_with(char::is_whitespace) {
            self.is_held = self.follow(text, tools).is_none();
        }
        None
    }

    fn finish(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        xml::closed_by_end(text, self.format).map(|closed| self.end(closed, tools))
    }

    fn partial_calls(&self) -> &[PartialCall] {
        self.call.as_slice()
    }
}

impl XmlStream {
    pub fn new(format: &'static ReplyFormat) -> Self {
        Self { format, head: None, call: None, keys: HashSet::new(), parameter: None, is_held: false }
    }

    /// Returns `None` where the rest must be held back.
    fn follow(&mut self, text: &str, tools: &[Signature]) -> Option<()> {
        let Some((tool, body)) = self.head else {
            if text.ends_with('>') {
                let (name, _) = xml::leading_name(text)?;
                self.head = Some((tools.iter().position(|tool| tool.name == name)?, text.len()));
            }
            return Some(());
        };
        let tool = &tools[tool];
        let body = &text[body..];
        let may_end_here = [FUNCTION_END, self.format.call_closers[0]].iter().any(|closer| text.ends_with(closer));
        if may_end_here && xml::closed(text, 2, self.format).is_some() {
            return None;
        }
        match last_tag(body) {
            Some(tag) if tag.may_open(Some(tool), self.keys.is_empty()) && !self.keys.contains(tag.key) => {
                let is_certain = match &self.parameter {
                    Some(_) => tag.follows_closer,
                    None => body[..tag.span.start].trim().is_empty(),
                };
                is_certain.then(|| self.open(body, &tag, tool))
            }
            _ => {
                if let (Some(parameter), Some(call)) = (&mut self.parameter, &mut self.call) {
                    parameter.grow(body, tool, self.format, &mut call.arguments);
                }
                Some(())
            }
        }
    }

    fn open(&mut self, body: &str, tag: &Tag, tool: &Signature) {
        let call = self.call.get_or_insert_with(|| PartialCall { name: tool.name.clone(), arguments: "{".into() });
        if let Some(last) = self.parameter.take() {
            let text = xml::without_closer(&body[last.start..tag.span.start]);
            let value = xml::value(text, &xml::schemas(Some(tool), &last.key));
            last.end(&value, &mut call.arguments);
            call.arguments.push(',');
        }
        call.arguments += &format!("{}:", Value::from(tag.key));
        self.keys.insert(tag.key.into());
        let start = tag.span.end;
        let json_start = call.arguments.len();
        let form = Form::Unknown;
        self.parameter =
            Some(Parameter { key: tag.key.into(), start, certain: start, copied: start, json_start, form });
    }

    fn end(&mut self, Closed { inner, length }: Closed, tools: &[Signature]) -> Outcome {
        let parsed = xml::parse(inner, tools);
        if let (Some((_, arguments)), Some(last), Some(call)) = (&parsed, self.parameter.take(), &mut self.call) {
            let value = arguments.get(&last.key).unwrap_or(&Value::Null);
            last.end(value, &mut call.arguments);
            for (key, value) in arguments.iter().skip(self.keys.len()) {
                call.arguments += &format!(",{}:{value}", Value::from(key.as_str()));
            }
            call.arguments.push('}');
        }
        let call = parsed.map(|(name, arguments)| new_call(name, Value::Object(arguments).to_string()));
        Outcome { calls: call.map(|call| vec![call]), length }
    }
}

impl Parameter {
    fn grow(&mut self, body: &str, tool: &Signature, format: &ReplyFormat, json: &mut String) {
        let before = self.certain;
        while !may_close(&body[self.certain..], format) {
            let rest = body[self.certain..].trim_start();
            self.certain = body.len() - rest.len() + rest.chars().next().map_or(0, char::len_utf8);
        }
        if self.certain == before {
            return;
        }
        if matches!(self.form, Form::Unknown) {
            self.form = form_of(&body[self.start..self.certain], &xml::schemas(Some(tool), &self.key));
        }
        let is_first = self.copied == self.start;
        let fresh = &body[self.copied..self.certain];
        match &mut self.form {
            Form::String => {
                let quoted = Value::from(fresh.strip_prefix('\n').filter(|_| is_first).unwrap_or(fresh)).to_string();
                *json += &quoted[usize::from(!is_first)..quoted.len() - 1];
            }
            Form::Json(compact, has_ended) if !is_first || fresh.len() >= LONG_JSON => {
                let fresh = if is_first { fresh.trim_start() } else { fresh };
                *has_ended = *has_ended || fresh.chars().any(|character| compact.push(character, json));
            }
            _ => return,
        }
        self.copied = self.certain;
    }

    /// Writes what is missing of the whole value.
    fn end(self, value: &Value, json: &mut String) {
        // JSON that has not ended was held back after a tag within one of its strings, or is no JSON.
        if !matches!(self.form, Form::Json(_, true)) {
            let whole = value.to_string();
            *json += whole.strip_prefix(&json[self.json_start..]).unwrap_or_default();
        }
    }
}

fn form_of(start: &str, schemas: &[&Value]) -> Form {
    let is_nested = |schema: &&Value| {
        let types = listed_types(schema);
        !types.is_empty() && !types.contains(&"string")
    };
    let start = start.trim();
    match start.chars().next() {
        _ if xml::admit_only_strings(schemas) => Form::String,
        Some('{' | '[') if !schemas.is_empty() && schemas.iter().all(is_nested) => {
            Form::Json(Default::default(), false)
        }
        Some('{' | '[' | '"' | '-' | '0'..='9') => Form::Other,
        _ if start.len() > LONGEST_WORD => Form::String,
        _ => Form::Unknown,
    }
}

/// The `<parameter=KEY>` that ends the text.
fn last_tag(body: &str) -> Option<Tag<'_>> {
    let before = body.strip_suffix('>')?.as_bytes();
    let distance = before.iter().rev().take(PARAMETER.len() + MAX_NAME_BYTES).position(|&byte| byte == b'<')?;
    let start = Some(before.len() - distance - 1).filter(|&start| body[start..].starts_with(PARAMETER))?;
    Tag::at(body, start).filter(|tag| tag.span.end == body.len())
}

/// Whether this could grow into the tags that end a value.
fn may_close(mut text: &str, format: &ReplyFormat) -> bool {
    let closers = [PARAMETER_END, FUNCTION_END, format.call_closers[0]];
    for tag in closers.iter().chain(format.call_openers).chain(&[FUNCTION]) {
        text = text.trim_start();
        if tag.starts_with(text) {
            return true;
        }
        text = text.strip_prefix(tag).unwrap_or(text);
    }
    let is_name = |key: &str| key.len() < MAX_NAME_BYTES && !key.contains('>');
    PARAMETER.starts_with(text) || text.strip_prefix(PARAMETER).is_some_and(is_name)
}
