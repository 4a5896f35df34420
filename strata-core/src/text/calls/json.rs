//! Tool calls that are written as JSON.

use serde_json::{Map, Value, json};

use super::compact::CompactJson;
use super::{Outcome, PartialCall, Reader};
use crate::Result;
use crate::chat::ToolCall;
use crate::input::parse_json;
use crate::text::grammar::{Layout, Rules, literal, schema_rule};
use crate::text::json::to_json;
use crate::text::tools::{Signature, new_call};

pub fn write(key: &str, name: &str, arguments: &Value) -> String {
    to_json(&json!({"name": name, key: arguments}))
}

pub fn grammar(rules: &mut Rules, key: &str, tool: &Signature) -> Result<String> {
    let head = literal(&format!(r#"{{"name": {}, "{key}": "#, literal(&tool.name)));
    Ok(format!(r#"{head} {} "}}""#, schema_rule(rules, &tool.schema, Layout::OneLine)?))
}

/// Reads an object that is a call, or a list of them.
pub struct JsonReader {
    is_marked: bool,
    compact: CompactJson,
    json: String,
    /// The depth within a call's object: 2 if that lies in a list.
    call_depth: usize,
    /// How many calls have begun, and where the last did if its arguments are yet to come.
    count: usize,
    head: Option<usize>,
    partial_calls: Vec<PartialCall>,
    /// Whether the last of them is growing.
    in_arguments: bool,
}

impl Reader for JsonReader {
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        let character = text.chars().next_back()?;
        let calls = self.push(character, tools).then(|| parse(&self.json, tools, self.is_marked))?;
        Some(Outcome { calls, length: text.len() - usize::from(character == '<') })
    }

    fn partial_calls(&self) -> &[PartialCall] {
        &self.partial_calls
    }
}

impl JsonReader {
    pub fn new(opening_bracket: &str, is_marked: bool) -> Self {
        let mut reader = Self {
            is_marked,
            compact: CompactJson::default(),
            json: String::new(),
            call_depth: if opening_bracket == "{" { 1 } else { 2 },
            count: 0,
            head: None,
            partial_calls: Vec::new(),
            in_arguments: false,
        };
        opening_bracket.chars().for_each(|bracket| _ = reader.push(bracket, &[]));
        reader
    }

    /// Returns whether this character ends the whole value.
    fn push(&mut self, character: char, tools: &[Signature]) -> bool {
        let start = self.json.len();
        let opens_object = character == '{' && !self.compact.in_string();
        let has_ended = self.compact.push(character, &mut self.json);
        let depth = self.compact.depth();
        if let Some(call) = self.partial_calls.last_mut().filter(|_| self.in_arguments) {
            // A closing tag also brings the brackets around the arguments.
            call.arguments += &self.json[start..self.json.len() - self.call_depth.saturating_sub(depth)];
            self.in_arguments = depth > self.call_depth;
        } else if opens_object && depth == self.call_depth {
            self.count += 1;
            self.head = Some(self.json.len() - 1);
        } else if opens_object
            && let Some(head) = self.head.take().filter(|_| self.count == self.partial_calls.len() + 1)
            && let Some(tool) = called_tool(&self.json[head..], tools)
        {
            self.partial_calls.push(PartialCall { name: tool.name.clone(), arguments: "{".into() });
            self.in_arguments = true;
        }
        has_ended
    }
}

/// The tool in `{"name": NAME, "arguments": {`.
fn called_tool<'a>(head: &str, tools: &'a [Signature]) -> Option<&'a Signature> {
    let call: Value = serde_json::from_str(&format!("{head}}}}}")).ok()?;
    let has_arguments = call["arguments"].is_object() || call["parameters"].is_object();
    tools.iter().find(|tool| has_arguments && call["name"] == *tool.name)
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
        (is_marked || tools.iter().any(|tool| tool.name == name))
            .then(|| new_call(name, Value::Object(arguments).to_string()))
    };
    items.iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
