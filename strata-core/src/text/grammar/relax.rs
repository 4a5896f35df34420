//! Rewrites a JSON Schema into the keywords that a grammar can enforce, and names those that it cannot.

use serde_json::{Map, Value, json};

use super::pattern::enforceable;
use super::rules::Rules;
use crate::text::tools::{listed_types, listed_values, referenced};

/// Keywords whose value is a schema or a list of them, and those whose value is an object of them.
const HOLD_SCHEMAS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
const HOLD_NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const BEYOND_A_GRAMMAR: [&str; 14] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// Those that llguidance knows.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The sets of so many values are listed in every order, which makes 326 lists.
const MAX_SET_VALUES: usize = 5;
/// Bounds the text that one schema's listed sets and keys add to it.
const MAX_ADDED_BYTES: usize = 1 << 18;

/// `subject` names the schema in the warnings.
pub fn relax(rules: &mut Rules, root: &Value, subject: &str) -> Value {
    let mut schema = root.clone();
    Relaxer { rules, root, subject, spare_bytes: MAX_ADDED_BYTES }.visit(&mut schema, "#");
    schema
}

struct Relaxer<'a> {
    rules: &'a mut Rules,
    root: &'a Value,
    subject: &'a str,
    spare_bytes: usize,
}

impl Relaxer<'_> {
    fn visit(&mut self, schema: &mut Value, place: &str) {
        let fields = match schema {
            Value::Object(fields) => fields,
            Value::Array(list) => {
                return (0..).zip(list).for_each(|(index, item)| self.visit(item, &format!("{place}/{index}")));
            }
            _ => return,
        };
        // Zod writes `undefined` as the schema that nothing fits.
        let options = fields.get_mut("anyOf").and_then(Value::as_array_mut).into_iter().flatten();
        options.filter(|option| **option == json!({"not": {}})).for_each(|option| *option = json!({"enum": []}));
        for (key, value) in fields.iter_mut() {
            if HOLD_SCHEMAS.contains(&key.as_str()) {
                self.visit(value, &format!("{place}/{key}"));
            } else if HOLD_NAMED_SCHEMAS.contains(&key.as_str()) {
                let named = value.as_object_mut().into_iter().flatten();
                named.for_each(|(name, value)| self.visit(value, &format!("{place}/{key}/{name:.100}")));
            }
        }
        let mut unenforced = Vec::from_iter(BEYOND_A_GRAMMAR.into_iter().filter(|key| take(schema, key).is_some()));
        let rewritten = [
            ("uniqueItems", self.unique_items(schema)),
            ("propertyNames", self.property_names(schema)),
            ("pattern", pattern(schema)),
            ("format", format(schema)),
        ];
        unenforced.extend(rewritten.into_iter().filter(|(_, is_enforced)| !is_enforced).map(|(keyword, _)| keyword));
        for keyword in unenforced {
            self.rules.warn(format!("{keyword} at {place} in {} is not fully enforced", self.subject));
        }
    }

    /// Like the other rewrites, it returns whether all that its keyword demands is now enforced.
    fn unique_items(&mut self, schema: &mut Value) -> bool {
        if take(schema, "uniqueItems") != Some(true.into()) || schema["maxItems"].as_u64().is_some_and(|most| most < 2)
        {
            return true;
        }
        let is_plain = schema.get("prefixItems").is_none() && schema.get("enum").is_none();
        let items = referenced(&schema["items"], self.root).unwrap_or(&schema["items"]);
        let values = listed_values(items).filter(|values| values.len() <= MAX_SET_VALUES);
        let Some(values) = values.filter(|_| is_plain && listed_types(schema) == ["array"]) else { return false };
        let mut sets = vec![Vec::new()];
        for index in 0.. {
            let Some(set) = sets.get(index).cloned() else { break };
            let longer = values.iter().filter(|value| !set.contains(value));
            sets.extend(longer.map(|value| [&set[..], &[value]].concat()));
        }
        let bytes: usize = values.iter().map(|value| value.to_string().len()).sum();
        let fits = self.spend(bytes * sets.len());
        if fits {
            schema["enum"] = json!(sets);
        }
        fits
    }

    fn property_names(&mut self, schema: &mut Value) -> bool {
        let Some(names) = take(schema, "propertyNames") else { return true };
        let names = referenced(&names, self.root).unwrap_or(&names);
        let demands =
            ["enum", "const", "pattern", "minLength", "maxLength", "format", "anyOf", "oneOf", "allOf", "not"];
        let demands = Vec::from_iter(demands.into_iter().filter(|keyword| names.get(keyword).is_some()));
        let values = schema.get("additionalProperties").cloned().unwrap_or(true.into());
        if demands.is_empty() {
            return *names != false;
        } else if values == false || schema.get("properties").or(schema.get("patternProperties")).is_some() {
            return false;
        }
        let (key_pattern, is_complete) = if let Some(keys) = listed_values(names) {
            if !self.spend(keys.len() * values.to_string().len()) {
                return false;
            }
            schema["properties"] = keys.iter().filter_map(Value::as_str).map(|key| (key, values.clone())).collect();
            (None, true)
        } else if let Some(pattern) = names["pattern"].as_str() {
            let (patterns, is_complete) = enforceable(pattern);
            let is_complete = is_complete && patterns.len() == 1 && demands == ["pattern"];
            let Some(first) = patterns.into_iter().next() else { return false };
            (Some(first), is_complete)
        } else {
            let longest = names["maxLength"].as_u64().map(|length| length.to_string()).unwrap_or_default();
            let pattern = format!("^(?s:.{{{},{longest}}})$", names["minLength"].as_u64().unwrap_or(0));
            (Some(pattern), demands.iter().all(|keyword| keyword.ends_with("Length")))
        };
        if let Some(pattern) = key_pattern {
            schema["patternProperties"] = Map::from_iter([(pattern, values)]).into();
        }
        schema["additionalProperties"] = false.into();
        is_complete
    }

    fn spend(&mut self, bytes: usize) -> bool {
        self.spare_bytes.checked_sub(bytes).map(|left| self.spare_bytes = left).is_some()
    }
}

fn take(schema: &mut Value, keyword: &str) -> Option<Value> {
    schema.as_object_mut()?.shift_remove(keyword)
}

/// One pattern stays in its place. Several go into `allOf`.
fn pattern(schema: &mut Value) -> bool {
    let Some((patterns, is_complete)) = schema["pattern"].as_str().map(enforceable) else { return true };
    take(schema, "pattern");
    if let [pattern] = &patterns[..] {
        schema["pattern"] = pattern.as_str().into();
    } else if !patterns.is_empty() {
        let others = schema["allOf"].as_array().into_iter().flatten().cloned();
        schema["allOf"] = others.chain(patterns.iter().map(|pattern| json!({"pattern": pattern}))).collect();
    }
    is_complete
}

/// That of a number, such as `int32`, demands nothing.
fn format(schema: &mut Value) -> bool {
    if schema["format"].as_str().is_none_or(|name| FORMATS.contains(&name)) {
        return true;
    }
    take(schema, "format");
    !listed_types(schema).contains(&"string")
}
