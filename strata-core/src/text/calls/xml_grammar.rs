//! The grammar of a call in Qwen's XML form, from the tool's name on.

use std::collections::HashSet;

use serde_json::Value;

use super::xml::{FUNCTION_END, PARAMETER, PARAMETER_END};
use crate::Result;
use crate::text::grammar::{Layout, Rules, literal, regex, schema_rule, with_definitions};
use crate::text::tools::{Signature, listed_types, listed_values, required_keys};

const ANY_TEXT: &str = "(?s:.*)";

pub fn grammar(rules: &mut Rules, tool: &Signature) -> Result<String> {
    let mut sequence = vec![literal(&format!("{}>\n", tool.name))];
    let required: HashSet<&str> = required_keys(&tool.schema).collect();
    for (key, schema) in tool.parameters() {
        let values = tool.alternatives(schema).into_iter().map(|schema| values(rules, schema, tool));
        let values = values.collect::<Result<Vec<_>>>()?.concat().join(" | ");
        let optional = if required.contains(key.as_str()) { "" } else { "?" };
        sequence.push(format!("({} ({values})){optional}", literal(&format!("{PARAMETER}{key}>\n"))));
    }
    sequence.push(literal(FUNCTION_END));
    Ok(sequence.join(" "))
}

pub fn any_arguments(rules: &mut Rules, name: &str) -> Result<String> {
    let arguments = rules.define_lazy(&format!("({ANY_TEXT}\n)?{FUNCTION_END}"))?;
    Ok(format!("{} {arguments}", literal(&format!("{name}>\n"))))
}

/// The ways to write a value of `schema` and its closing tag: strings bare, and all else as JSON.
fn values(rules: &mut Rules, schema: &Value, tool: &Signature) -> Result<Vec<String>> {
    let close = format!("\n{PARAMETER_END}\n");
    if let Some(values) = listed_values(schema) {
        let bare = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let values: Vec<String> = values.iter().map(|value| literal(&(bare(value) + &close))).collect();
        return Ok(if values.len() < 2 { values } else { vec![rules.define("VALUE", &values.join(" | "))?] });
    }
    let types = listed_types(schema);
    let mut values = Vec::new();
    if types.is_empty() || types.contains(&"string") {
        if let Some(format) = schema["format"].as_str() {
            rules.warn(format!("the format {format} in the tool {} is not enforced", tool.name));
        }
        values.push(rules.define("TEXT", &format!("({}) {}", bare_string(schema), literal(&close)))?);
    }
    let others: Vec<&str> = types.into_iter().filter(|&name| name != "string").collect();
    if !others.is_empty() {
        let mut schema = schema.clone();
        schema["type"] = others.into();
        let json = schema_rule(rules, &with_definitions(schema, &tool.schema), Layout::OneLine)?;
        values.push(format!("{json} {}", literal(&close)));
    }
    Ok(values)
}

/// Text of the schema's length and pattern, in which no line starts with the closing tag.
fn bare_string(schema: &Value) -> String {
    let shortest = schema["minLength"].as_u64().unwrap_or(0);
    let longest = schema["maxLength"].as_u64().map(|length| length.to_string()).unwrap_or_default();
    let mut conditions = vec![
        regex(&format!("(?s:.{{{shortest},{longest}}})")),
        format!("~{}", regex(&format!("{ANY_TEXT}\n{PARAMETER_END}{ANY_TEXT}"))),
    ];
    let parts = schema["allOf"].as_array().into_iter().flatten();
    for pattern in parts.chain([schema]).filter_map(|part| part["pattern"].as_str()) {
        // In JSON Schema a pattern may match anywhere, unless it is anchored.
        let (before, pattern) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
        let unanchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (pattern, after) = unanchored.map_or((pattern, ANY_TEXT), |rest| (rest, ""));
        conditions.push(regex(&format!("{before}(?:{pattern}){after}")));
    }
    conditions.join(" & ")
}
