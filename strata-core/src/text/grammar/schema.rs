//! Turns a JSON Schema into rules.
//!
//! llguidance compiles schemas itself, but hashes the rest of an object's properties for each of them, and looks for
//! empty rules in as many passes. So the rules of a wide object, and of the way down to it, are written here.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::rules::{Rules, literal, regex};
use crate::Result;
use crate::error::{ensure, error};
use crate::text::tools::required_keys;

/// Bounds the recursion that compiles a schema, at 16 KiB a level. A reference is usually four to eight levels deep.
const MAX_REFERENCE_LEVELS: usize = 8192;
/// Up to this many properties, their square is no cost.
const WIDE: usize = 128;
const MAX_OBJECT_WORK: usize = 4096 * 4096;
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const ANNOTATIONS: [&str; 7] = ["title", "description", "default", "examples", "$comment", "$schema", "$id"];
/// The model chooses the layout, but cannot lose itself in endless white space.
const SPACE: &str = r" |\n[ \t]{0,32}";
/// Each key has one spelling, so that a declared one cannot pass for another.
const ANY_KEY: &str = r#""([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*""#;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// As the model likes.
    Free,
    /// As templates write earlier calls.
    OneLine,
}

/// The rule for JSON that fits `schema`, which stands alone.
pub fn rule(rules: &mut Rules, schema: &Value, layout: Layout) -> Result<String> {
    ensure!(
        reference_levels(schema, 1) <= MAX_REFERENCE_LEVELS,
        InvalidInput,
        "the depths of a schema's references add up to more than the limit of {MAX_REFERENCE_LEVELS}"
    );
    if !any_part(schema, &is_wide) || used_definitions(schema, schema).is_none() {
        return compiled_whole(rules, schema.clone(), layout);
    }
    let mut writer =
        Writer { rules: Rules::default(), root: schema, layout, names: HashMap::new(), pending: Vec::new() };
    writer.rules.object_work = rules.object_work;
    let start = writer.value(schema)?;
    writer.rules.add("start", &start)?;
    while let Some((name, definition)) = writer.pending.pop() {
        let body = writer.value(definition)?;
        writer.rules.add(&name, &body)?;
    }
    rules.object_work = writer.rules.object_work;
    let space = match layout {
        Layout::Free => format!("%llguidance {{\"ignore_once\": true}}\n%ignore {}\n", regex(SPACE)),
        Layout::OneLine => String::new(),
    };
    rules.define("json", &format!("%lark {{\n{space}{}}}", writer.rules.text))
}

/// A part of `root` as a schema that stands alone.
pub fn with_definitions(mut part: Value, root: &Value) -> Value {
    match used_definitions(&part, root) {
        Some(used) => used.into_iter().for_each(|(section, name)| part[section][name] = root[section][name].clone()),
        None => {
            DEFINITIONS.into_iter().filter(|&key| root[key].is_object()).for_each(|key| part[key] = root[key].clone())
        }
    }
    part
}

fn compiled_whole(rules: &mut Rules, schema: Value, layout: Layout) -> Result<String> {
    let mut schema = match schema {
        Value::Object(_) => schema,
        Value::Bool(true) => json!({}),
        _ => return Err(error!(InvalidInput, "a JSON Schema must be an object")),
    };
    schema["x-guidance"] = match layout {
        Layout::Free => json!({"whitespace_pattern": SPACE}),
        Layout::OneLine => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
    };
    // What is beyond llguidance then gives a warning, and no error.
    schema["x-guidance"]["lenient"] = true.into();
    let body = format!("%json {schema}");
    if !rules.has(&body) {
        rules.object_work = rules.object_work.saturating_add(object_work(&schema));
    }
    ensure!(
        rules.object_work <= MAX_OBJECT_WORK,
        InvalidInput,
        "the schemas have too many properties in objects that use allOf, patternProperties, minProperties, \
         maxProperties, or references to anything but $defs"
    );
    rules.define("json", &body)
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values))
}

fn any_part(schema: &Value, test: &impl Fn(&Value) -> bool) -> bool {
    test(schema) || children(schema).any(|child| any_part(child, test))
}

fn width(schema: &Value) -> usize {
    let own = children(&schema["properties"]).count().max(children(&schema["required"]).count());
    own + children(&schema["allOf"]).map(width).sum::<usize>()
}

fn is_wide(schema: &Value) -> bool {
    width(schema) > WIDE
}

/// The square of each object's width; the cube where llguidance writes the object out for each optional property.
fn object_work(schema: &Value) -> usize {
    let is_counted = schema.get("minProperties").or(schema.get("maxProperties")).is_some();
    let has_optional = children(&schema["required"]).count() < width(schema);
    let own = width(schema).saturating_pow(if is_counted && has_optional { 3 } else { 2 });
    children(schema).map(object_work).fold(own, usize::saturating_add)
}

/// The depths of all `$ref`s together, which no chain of them can exceed.
fn reference_levels(value: &Value, depth: usize) -> usize {
    children(value).map(|child| reference_levels(child, depth + 1)).sum::<usize>()
        + value.get("$ref").map_or(0, |_| depth)
}

/// The section and the name of the definition that `reference` names, if it is that simple.
fn definition<'a>(reference: &str, root: &'a Value) -> Option<(&'static str, &'a str)> {
    let (section, name) = reference.strip_prefix("#/")?.split_once('/')?;
    let section = DEFINITIONS.into_iter().find(|&known| known == section)?;
    Some((section, root[section].as_object()?.get_key_value(name)?.0))
}

/// The definitions that `part` leads to, or `None` if it refers to anything else.
fn used_definitions<'a>(part: &Value, root: &'a Value) -> Option<Vec<(&'static str, &'a str)>> {
    let mut used = Vec::new();
    let mut seen = HashSet::new();
    let mut pending = vec![part];
    while let Some(schema) = pending.pop() {
        pending.extend(children(schema));
        if let Some(reference) = schema["$ref"].as_str()
            && let (section, name) = definition(reference, root)?
            && seen.insert((section, name))
        {
            used.push((section, name));
            pending.push(&root[section][name]);
        }
    }
    Some(used)
}

fn is_keyword(key: &str) -> bool {
    !ANNOTATIONS.contains(&key) && !DEFINITIONS.contains(&key)
}

/// Each method returns an expression, and adds the rules that it refers to.
struct Writer<'a> {
    rules: Rules,
    root: &'a Value,
    layout: Layout,
    /// The rule for each reference.
    names: HashMap<&'a str, String>,
    /// Definitions that have a name and no rule yet.
    pending: Vec<(String, &'a Value)>,
}

impl<'a> Writer<'a> {
    fn value(&mut self, schema: &'a Value) -> Result<String> {
        let Some(fields) = schema.as_object() else {
            return compiled_whole(&mut self.rules, schema.clone(), self.layout);
        };
        let has_only = |known: &[&str]| fields.keys().all(|key| !is_keyword(key) || known.contains(&key.as_str()));
        // References are followed too, or each use would need a copy of its definitions.
        if any_part(schema, &|part| is_wide(part) || part["$ref"].is_string()) {
            if let Some(reference) = schema["$ref"].as_str().filter(|_| has_only(&["$ref"])) {
                return Ok(self.reference(reference));
            }
            for union in ["anyOf", "oneOf"].into_iter().filter(|&union| has_only(&[union]) && schema[union].is_array())
            {
                let options = children(&schema[union]).map(|option| self.value(option)).collect::<Result<Vec<_>>>()?;
                if !options.is_empty() {
                    return Ok(format!("({})", options.join(" | ")));
                }
            }
            if schema["type"] == "array" && schema["items"].is_object() && has_only(&["type", "items"]) {
                let item = self.value(&schema["items"])?;
                let item = self.rules.define("item", &item)?;
                return Ok(format!(r#"("[" ({item} ({} {item})*)? "]")"#, self.separator(',')));
            }
            // An object always fits a schema that has no type.
            let is_object = fields.get("type").is_none_or(|name| name == "object") && schema["properties"].is_object();
            if is_object && has_only(&["type", "properties", "required", "additionalProperties"]) {
                return self.object(schema);
            }
        }
        let keywords = fields.iter().filter(|(key, _)| is_keyword(key)).map(|(key, value)| (key, value.clone()));
        compiled_whole(&mut self.rules, with_definitions(keywords.collect(), self.root), self.layout)
    }

    fn reference(&mut self, reference: &'a str) -> String {
        let name = self.names.entry(reference).or_insert_with(|| {
            let name = self.rules.new_name("definition");
            let target =
                definition(reference, self.root).map(|(section, key)| (name.clone(), &self.root[section][key]));
            self.pending.extend(target);
            name
        });
        name.clone()
    }

    /// Properties come in their declared order, and any others after them. The rules are built from the end.
    fn object(&mut self, schema: &'a Value) -> Result<String> {
        let comma = self.separator(',');
        let colon = self.separator(':');
        let required: HashSet<&str> = required_keys(schema).collect();
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let declared = schema["properties"].as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
        let mut seen = HashSet::new();
        let undeclared =
            required_keys(schema).filter(|&key| schema["properties"].get(key).is_none() && seen.insert(key));
        let properties: Vec<(&str, &Value)> = declared.chain(undeclared.map(|key| (key, others))).collect();
        let quoted = |key: &str| literal(&literal(key));

        // The rule for one or more members from some property on, and the closing brace.
        let mut rest = None;
        let mut may_close = true;
        if others != false {
            let taken: Vec<String> = properties.iter().map(|(key, _)| quoted(key)).chain([literal("")]).collect();
            let key = self.rules.define("KEY", &format!("{} & ~({})", regex(ANY_KEY), taken.join(" | ")))?;
            let value = self.value(others)?;
            let member = self.rules.define("member", &format!("{key} {colon} {value}"))?;
            rest = Some(self.rules.define("members", &format!(r#"{member} ({comma} {member})* "}}""#))?);
        }
        for (key, value) in properties.into_iter().rev() {
            let is_required = required.contains(key);
            if value == false && !is_required {
                continue;
            }
            let member = format!("{} {colon} {}", quoted(key), self.value(value)?);
            let endings = [rest.as_ref().map(|rest| format!("{comma} {rest}")), may_close.then(|| literal("}"))];
            let mut body = format!("{member} ({})", endings.into_iter().flatten().collect::<Vec<_>>().join(" | "));
            body.extend(rest.filter(|_| !is_required).map(|skipped| format!(" | {skipped}")));
            rest = Some(self.rules.define("members", &body)?);
            may_close &= !is_required;
        }
        let contents: Vec<String> = rest.into_iter().chain(may_close.then(|| literal("}"))).collect();
        self.rules.define("object", &format!(r#""{{" ({})"#, contents.join(" | ")))
    }

    fn separator(&self, mark: char) -> String {
        literal(&if self.layout == Layout::Free { mark.into() } else { format!("{mark} ") })
    }
}
