//! The grammar of a call whose keys and values stand between tags, from the tool's name on.

use std::collections::HashSet;

use serde_json::Value;

use super::ANY_TEXT;
use crate::Result;
use crate::text::format::PairTags;
use crate::text::grammar::{Layout, Rules, in_sequence, literal, regex, schema_rule, with_definitions};
use crate::text::tools::{Signature, listed_types, listed_values, required_keys};

pub fn grammar(rules: &mut Rules, tags: &PairTags, tool: &Signature) -> Result<String> {
    let mut sequence = vec![literal(&[&tool.name, tags.name.close].concat())];
    let required: HashSet<&str> = required_keys(&tool.schema).collect();
    for (key, schema) in tool.parameters() {
        let values = tool.alternatives(schema).into_iter().map(|schema| values(rules, tags, schema, tool));
        let values = values.collect::<Result<Vec<_>>>()?.concat().join(" | ");
        let optional = if required.contains(key.as_str()) { "" } else { "?" };
        sequence.push(format!("({} ({values})){optional}", literal(&[tags.key.open, key, tags.key.close].concat())));
    }
    sequence.push(literal(tags.call_close));
    Ok(sequence.join(" "))
}

pub fn any_arguments(rules: &mut Rules, tags: &PairTags, name: &str) -> Result<String> {
    let last = &tags.value_close[tags.value_close.floor_char_boundary(tags.value_close.len() - 1)..];
    let [first, last, close] = [tags.key.open, last, tags.call_close].map(regex_syntax::escape);
    let arguments = rules.define_lazy(&format!("({first}{ANY_TEXT}{last})?{close}"))?;
    Ok(format!("{} {arguments}", literal(&[name, tags.name.close].concat())))
}

/// The ways to write a value of `schema` and its tags: strings bare, and all else as JSON.
fn values(rules: &mut Rules, tags: &PairTags, schema: &Value, tool: &Signature) -> Result<Vec<String>> {
    let close = tags.value_close;
    if let Some(values) = listed_values(schema) {
        let (strings, others) = values.iter().partition::<Vec<_>, _>(|value| value.is_string());
        let bare = |value: &&Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let one_of = |(open, values): (&str, Vec<&Value>)| {
            let values = Vec::from_iter(values.iter().map(|value| literal(&(bare(value) + close))));
            Ok(format!("{} {}", in_sequence(open), rules.define("VALUE", &values.join(" | "))?))
        };
        let kinds = [(tags.string_open, strings), (tags.json_open, others)];
        return kinds.into_iter().filter(|(_, values)| !values.is_empty()).map(one_of).collect();
    }
    let types = listed_types(schema);
    let mut values = Vec::new();
    if types.is_empty() || types.contains(&"string") {
        let text = bare_string(rules, schema, close.trim_end(), tool);
        let text = rules.define("TEXT", &format!("({text}) {}", literal(close)))?;
        values.push(format!("{} {text}", in_sequence(tags.string_open)));
    }
    let others: Vec<&str> = types.into_iter().filter(|&name| name != "string").collect();
    if !others.is_empty() {
        let mut schema = schema.clone();
        schema["type"] = others.into();
        let json = schema_rule(rules, &with_definitions(schema, &tool.schema), Layout::OneLine)?;
        values.push(format!("{} {json} {}", in_sequence(tags.json_open), literal(close)));
    }
    Ok(values)
}

/// Text of the schema's length and pattern, which does not hold `end`.
pub fn bare_string(rules: &mut Rules, schema: &Value, end: &str, tool: &Signature) -> String {
    if let Some(format) = schema["format"].as_str() {
        rules.warn(format!("the format {format} in the tool {} is not enforced", tool.name));
    }
    let shortest = schema["minLength"].as_u64().unwrap_or(0);
    let longest = schema["maxLength"].as_u64().map(|length| length.to_string()).unwrap_or_default();
    let mut conditions = vec![
        regex(&format!("(?s:.{{{shortest},{longest}}})")),
        format!("~{}", regex(&format!("{ANY_TEXT}{}{ANY_TEXT}", regex_syntax::escape(end)))),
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
