//! Writes the grammar of a reply, in llguidance's dialect of Lark.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::Constraint;
use crate::Result;
use crate::error::{ensure, error};
use crate::text::marker::{CALL, CALL_END, CALL_LIST, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, THINK_GAP};
use crate::text::tools::{CallSyntax, Tool, listed_types, listed_values};

const MAX_SOURCE_BYTES: usize = 4 << 20;
/// Bounds the recursion that compiles a schema, at 16 KiB a level. A reference is usually four to eight levels deep.
const MAX_REFERENCE_LEVELS: usize = 8192;
const ANY_TEXT: &str = "(?s:.*)";

/// The tool calls that a reply may make.
pub(in crate::text) struct Calls<'a> {
    pub tools: &'a [Tool],
    pub syntax: CallSyntax,
    /// Calls are all that it may make.
    pub required: bool,
    pub several: bool,
}

/// The grammar of what follows the reasoning, or `None` if the reply is free.
pub(in crate::text) fn source(
    constraint: Option<&Constraint>,
    calls: Option<Calls>,
    after_reasoning: bool,
) -> Result<Option<String>> {
    let calls = calls.filter(|calls| !calls.tools.is_empty());
    let mut rules = Rules::default();
    let mut options = Vec::new();
    match constraint {
        _ if calls.as_ref().is_some_and(|calls| calls.required) => {}
        Some(Constraint::JsonSchema(schema)) => options.push(rules.answer(schema)?),
        Some(Constraint::Regex(pattern)) => options.push(regex(pattern)),
        None => return Ok(None),
    }
    options.extend(calls.map(|calls| rules.calls(&calls)).transpose()?);
    let gap = if after_reasoning { literal(THINK_GAP) } else { String::new() };
    let answer = rules.define("answer", &options.join(" | "))?;
    Ok(Some(format!("start: {gap} {answer}\n{}", rules.text)))
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn regex(pattern: &str) -> String {
    if pattern.is_empty() { literal("") } else { format!("/{}/", regex_to_lark(pattern, "")) }
}

/// The depths of all `$ref`s together, which no chain of them can exceed.
fn reference_levels(value: &Value, depth: usize) -> usize {
    let below = |value| reference_levels(value, depth + 1);
    match value {
        Value::Array(items) => items.iter().map(below).sum(),
        Value::Object(fields) => fields.values().map(below).sum::<usize>() + fields.get("$ref").map_or(0, |_| depth),
        _ => 0,
    }
}

/// Each method adds what rules it needs, and returns an expression that refers to them.
#[derive(Default)]
struct Rules {
    text: String,
    count: usize,
}

impl Rules {
    /// A `prefix` in capitals makes a terminal.
    fn define(&mut self, prefix: &str, body: &str) -> Result<String> {
        self.count += 1;
        let name = format!("{prefix}_{}", self.count);
        self.text += &format!("{name}: {body}\n");
        let fits = self.text.len() <= MAX_SOURCE_BYTES;
        ensure!(
            fits,
            InvalidInput,
            "the schemas or the regex make a grammar larger than the limit of {MAX_SOURCE_BYTES} bytes"
        );
        Ok(name)
    }

    fn json(&mut self, schema: &Value, mut options: Value) -> Result<String> {
        let mut schema = match schema {
            Value::Object(_) => schema.clone(),
            Value::Bool(true) => json!({}),
            _ => return Err(error!(InvalidInput, "a JSON Schema must be an object")),
        };
        ensure!(
            reference_levels(&schema, 1) <= MAX_REFERENCE_LEVELS,
            InvalidInput,
            "the depths of a schema's references add up to more than the limit of {MAX_REFERENCE_LEVELS}"
        );
        options["coerce_one_of"] = true.into();
        schema["x-guidance"] = options;
        self.define("json", &format!("%json {schema}"))
    }

    /// The model chooses the layout, but cannot lose itself in endless white space.
    fn answer(&mut self, schema: &Value) -> Result<String> {
        self.json(schema, json!({"whitespace_pattern": r" |\n[ \t]{0,32}"}))
    }

    /// Laid out as templates write earlier calls.
    fn arguments(&mut self, schema: &Value) -> Result<String> {
        self.json(schema, json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}))
    }

    fn calls(&mut self, &Calls { tools, syntax, several, .. }: &Calls) -> Result<String> {
        let one = |tool| if syntax == CallSyntax::Xml { self.xml_call(tool) } else { self.json_call(tool) };
        let options = tools.iter().map(one).collect::<Result<Vec<_>>>()?;
        let call = self.define("call", &options.join(" | "))?;
        let (open, separator, close) = match syntax {
            CallSyntax::JsonList => (format!("{CALL_LIST}["), ", ".to_owned(), "]".to_owned()),
            _ => (format!("{CALL}\n"), format!("\n{CALL_END}\n{CALL}\n"), format!("\n{CALL_END}")),
        };
        let more = if several { format!("({} {call})*", literal(&separator)) } else { String::new() };
        Ok(format!("{} {call} {more} {}", literal(&open), literal(&close)))
    }

    fn json_call(&mut self, tool: &Tool) -> Result<String> {
        let head = literal(&format!(r#"{{"name": {}, "arguments": "#, literal(&tool.name)));
        Ok(format!(r#"{head} {} "}}""#, self.arguments(&tool.schema)?))
    }

    fn xml_call(&mut self, tool: &Tool) -> Result<String> {
        let mut sequence = vec![literal(&format!("{FUNCTION}{}>\n", tool.name))];
        for (key, schema) in tool.parameters() {
            let values = tool.alternatives(schema).into_iter().map(|schema| self.xml_values(schema, tool));
            let values = values.collect::<Result<Vec<_>>>()?.concat().join(" | ");
            let optional = if tool.requires(key) { "" } else { "?" };
            sequence.push(format!("({} ({values})){optional}", literal(&format!("{PARAMETER}{key}>\n"))));
        }
        sequence.push(literal(FUNCTION_END));
        Ok(sequence.join(" "))
    }

    /// The ways to write a value of `schema` and its closing tag: strings bare, and all else as JSON.
    fn xml_values(&mut self, schema: &Value, tool: &Tool) -> Result<Vec<String>> {
        let close = format!("\n{PARAMETER_END}\n");
        if let Some(values) = listed_values(schema) {
            let bare = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            return Ok(values.iter().map(|value| literal(&(bare(value) + &close))).collect());
        }
        let types = listed_types(schema);
        let mut values = Vec::new();
        if types.is_empty() || types.contains(&"string") {
            values.push(self.define("TEXT", &format!("({}) {}", bare_string(schema), literal(&close)))?);
        }
        let others: Vec<&str> = types.into_iter().filter(|&name| name != "string").collect();
        if !others.is_empty() {
            let mut schema = schema.clone();
            schema["type"] = others.into();
            for key in ["$defs", "definitions"].into_iter().filter(|&key| tool.schema[key].is_object()) {
                schema[key] = tool.schema[key].clone();
            }
            values.push(format!("{} {}", self.arguments(&schema)?, literal(&close)));
        }
        Ok(values)
    }
}

/// Text of the schema's length and pattern, in which no line starts with the closing tag.
fn bare_string(schema: &Value) -> String {
    let shortest = schema["minLength"].as_u64().unwrap_or(0);
    let longest = schema["maxLength"].as_u64().map(|length| length.to_string()).unwrap_or_default();
    let mut conditions = vec![
        regex(&format!("(?s:.{{{shortest},{longest}}})")),
        format!("~{}", regex(&format!("{ANY_TEXT}\n{PARAMETER_END}{ANY_TEXT}"))),
    ];
    if let Some(pattern) = schema["pattern"].as_str() {
        // In JSON Schema a pattern may match anywhere, unless it is anchored.
        let (before, pattern) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
        let unanchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (pattern, after) = unanchored.map_or((pattern, ANY_TEXT), |rest| (rest, ""));
        conditions.push(regex(&format!("{before}(?:{pattern}){after}")));
    }
    conditions.join(" & ")
}
