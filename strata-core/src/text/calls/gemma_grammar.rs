//! The grammar of a tool's arguments in Gemma's notation.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::gemma::{PUNCTUATION, QUOTE, write, write_key};
use super::pairs_grammar::bare_string;
use crate::Result;
use crate::text::grammar::{Layout, Rules, literal, regex, schema_rule, with_definitions};
use crate::text::tools::{Signature, listed_types, listed_values, required_keys};

const TYPES: [&str; 6] = ["string", "array", "object", "number", "boolean", "null"];
/// What is left of these in an object's or a list's schema, once its references and unions are followed.
const UNENFORCED: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "prefixItems"];

pub fn arguments(rules: &mut Rules, tool: &Signature) -> Result<String> {
    let mut writer = Writer { rules, tool, names: HashMap::new(), pending: Vec::new() };
    let start = writer.rule(&tool.schema);
    while let Some((name, schema)) = writer.pending.pop() {
        let options = tool.alternatives(schema).into_iter().map(|schema| writer.values(schema));
        let options = options.collect::<Result<Vec<_>>>()?.concat();
        writer.rules.add(&name, &if options.is_empty() { literal("null") } else { options.join(" | ") })?;
    }
    Ok(start)
}

struct Writer<'a> {
    rules: &'a mut Rules,
    tool: &'a Signature,
    /// The rule for each part of the schema, by its address, as references may form cycles.
    names: HashMap<*const Value, String>,
    /// Parts that have a name and no rule yet.
    pending: Vec<(String, &'a Value)>,
}

impl<'a> Writer<'a> {
    fn rule(&mut self, schema: &'a Value) -> String {
        let name = self.names.entry(schema).or_insert_with(|| {
            let name = self.rules.new_name("value");
            self.pending.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    /// An expression for each way to write a value of `schema`.
    fn values(&mut self, schema: &'a Value) -> Result<Vec<String>> {
        if let Some(values) = listed_values(schema) {
            return Ok(values.iter().map(|value| literal(&write(value))).collect());
        }
        let mut types = listed_types(schema);
        if types.is_empty() {
            types = if schema["properties"].is_object() { vec!["object"] } else { TYPES.into() };
        }
        if types.contains(&"object") || types.contains(&"array") {
            for keyword in UNENFORCED.into_iter().filter(|keyword| schema.get(keyword).is_some()) {
                self.rules.warn(format!("{keyword} in the tool {} is not enforced", self.tool.name));
            }
        }
        types.into_iter().map(|name| self.of_type(name, schema)).collect()
    }

    fn of_type(&mut self, name: &str, schema: &'a Value) -> Result<String> {
        match name {
            "string" => {
                let text = bare_string(self.rules, schema, QUOTE, self.tool);
                self.rules.define("TEXT", &format!("{0} ({text}) {0}", literal(QUOTE)))
            }
            "array" => Ok(self.list(schema)),
            "object" => self.object(schema),
            _ => {
                let mut scalar = Value::Object(schema.as_object().cloned().unwrap_or_default());
                scalar["type"] = name.into();
                schema_rule(self.rules, &with_definitions(scalar, &self.tool.schema), Layout::OneLine)
            }
        }
    }

    fn list(&mut self, schema: &'a Value) -> String {
        let item = self.rule(&schema["items"]);
        let fewest = schema["minItems"].as_u64().unwrap_or(0);
        let more = match schema["maxItems"].as_u64() {
            Some(0) => return literal("[]"),
            Some(1) => String::new(),
            most => {
                let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
                format!(r#"("," {item}){{{},{most}}}"#, fewest.saturating_sub(1))
            }
        };
        format!(r#""[" ({item} {more}){} "]""#, if fewest == 0 { "?" } else { "" })
    }

    /// Properties come sorted, as the template writes them. The rules are built from the end.
    fn object(&mut self, schema: &'a Value) -> Result<String> {
        let others = &schema["additionalProperties"];
        let required: HashSet<&str> = required_keys(schema).collect();
        let declared = schema["properties"].as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
        let undeclared = required.iter().filter(|&&key| schema["properties"].get(key).is_none());
        let mut properties: Vec<(&str, &Value)> = declared.chain(undeclared.map(|&key| (key, others))).collect();
        properties.retain(|(_, value)| **value != false);
        properties.sort_by_cached_key(|&(key, _)| (key.to_lowercase(), key));
        if properties.is_empty() && others != false {
            let punctuation = regex_syntax::escape(&String::from_iter(PUNCTUATION));
            let member = format!("{} {}", regex(&format!(r"[^\s{punctuation}]+:")), self.rule(others));
            return Ok(format!(r#""{{" ({member} ("," {member})*)? "}}""#));
        }

        // The rule for one or more members from some property on, and the closing brace.
        let mut rest = None;
        let mut may_close = true;
        for (key, value) in properties.into_iter().rev() {
            let is_required = required.contains(key);
            let endings = [rest.as_ref().map(|rest| format!(r#""," {rest}"#)), may_close.then(|| literal("}"))];
            let endings = Vec::from_iter(endings.into_iter().flatten()).join(" | ");
            let mut body = format!("{} {} ({endings})", literal(&write_key(key)), self.rule(value));
            body.extend(rest.filter(|_| !is_required).map(|skipped| format!(" | {skipped}")));
            rest = Some(self.rules.define("members", &body)?);
            may_close &= !is_required;
        }
        let contents = Vec::from_iter(rest.into_iter().chain(may_close.then(|| literal("}"))));
        Ok(format!(r#""{{" ({})"#, contents.join(" | ")))
    }
}
