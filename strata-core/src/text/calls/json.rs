//! Tool calls that are written as JSON.

use serde_json::{Map, Value, json};

use super::{Outcome, Reader};
use crate::Result;
use crate::chat::ToolCall;
use crate::input::parse_json;
use crate::text::grammar::{Layout, Rules, literal, schema_rule};
use crate::text::json::to_json;
use crate::text::tools::{Signature, new_call};

pub fn write(name: &str, arguments: &Value) -> String {
    to_json(&json!({"name": name, "arguments": arguments}))
}

pub fn grammar(rules: &mut Rules, tool: &Signature) -> Result<String> {
    let head = literal(&format!(r#"{{"name": {}, "arguments": "#, literal(&tool.name)));
    Ok(format!(r#"{head} {} "}}""#, schema_rule(rules, &tool.schema, Layout::OneLine)?))
}

/// Finds the end of a JSON object or list, and mends the slips that models make in one.
pub struct JsonReader {
    is_marked: bool,
    json: String,
    /// The brackets that are still owed, innermost last.
    owed: Vec<char>,
    in_string: bool,
    escaped: bool,
}

impl Reader for JsonReader {
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        let character = text.chars().next_back()?;
        let calls = parse(&self.push(character)?, tools, self.is_marked);
        // A closing tag may end the JSON in place of its last brackets.
        Some(Outcome { calls, length: text.len() - usize::from(character == '<') })
    }
}

impl JsonReader {
    pub fn new(opening_bracket: &str, is_marked: bool) -> Self {
        let closing = if opening_bracket == "{" { '}' } else { ']' };
        Self { is_marked, json: opening_bracket.to_owned(), owed: vec![closing], in_string: false, escaped: false }
    }

    /// The whole value, once this character ends it.
    fn push(&mut self, character: char) -> Option<String> {
        if self.in_string {
            self.push_in_string(character);
            return None;
        }
        match character {
            '"' => self.in_string = true,
            '{' => self.owed.push('}'),
            '[' => self.owed.push(']'),
            '}' | ']' => {
                self.owed.pop();
                self.json.truncate(self.json.trim_end().trim_end_matches(',').len());
            }
            '<' => return Some(self.json.chars().chain(self.owed.drain(..).rev()).collect()),
            _ => {}
        }
        self.json.push(character);
        self.owed.is_empty().then(|| std::mem::take(&mut self.json))
    }

    fn push_in_string(&mut self, character: char) {
        match character {
            '\0'..' ' if !self.escaped => self.json += &format!("\\u{:04x}", u32::from(character)),
            _ => self.json.push(character),
        }
        self.in_string = self.escaped || character != '"';
        self.escaped = !self.escaped && character == '\\';
    }
}

/// The calls in an object or a list of them. Without a marker before it, JSON is a call only if it names an offered tool.
fn parse(json: &str, tools: &[Signature], is_marked: bool) -> Option<Vec<ToolCall>> {
    let items = match parse_json(json).ok()? {
        Value::Array(items) => items,
        item => vec![item],
    };
    let call = |item: &Value| {
        let function = item.get("function").filter(|function| function.is_object()).unwrap_or(item);
        let name = function["name"].as_str().filter(|name| !name.is_empty())?;
        let arguments = match function.get("arguments").or(function.get("parameters")) {
            Some(Value::Object(arguments)) => arguments.clone(),
            Some(Value::String(text)) => serde_json::from_str(text).ok()?,
            Some(Value::Null) | None if is_marked => Map::new(),
            _ => return None,
        };
        (is_marked || tools.iter().any(|tool| tool.name == name)).then(|| new_call(name, arguments))
    };
    items.iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
