//! The tools of a response as the functions that a model knows.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::Tool;
use crate::protocol::tool_choice::function_name;

/// A custom tool takes any text, which the model writes as this one parameter.
pub const CUSTOM_INPUT: &str = "input";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WireTool {
    Function {
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        strict: Option<bool>,
    },
    Custom {
        name: String,
        description: Option<String>,
        format: Option<CustomFormat>,
    },
    Namespace {
        name: String,
        tools: Vec<WireTool>,
    },
    /// One of OpenAI's own, such as `web_search`, which Codex always offers.
    #[serde(rename = "an object")]
    BuiltIn {
        r#type: String,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CustomFormat {
    Text,
    Grammar { syntax: String, definition: String },
}

/// What the client knows a function as.
#[derive(Clone)]
pub struct Target {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    targets: HashMap<String, Target>,
    pub warnings: Vec<String>,
}

impl Tools {
    /// Appends a tool's functions. One whose name is taken is left out.
    pub fn add(&mut self, tool: WireTool, namespace: Option<&str>, functions: &mut Vec<Tool>) {
        let (function, is_custom) = match tool {
            WireTool::Function { name, description, parameters, strict } => {
                (Tool { strict: strict == Some(true), ..Tool::new(name, description, parameters) }, false)
            }
            WireTool::Custom { name, description, format } => (self.custom(name, description, format), true),
            WireTool::Namespace { name, tools } => {
                return tools.into_iter().for_each(|tool| self.add(tool, Some(&name), functions));
            }
            WireTool::BuiltIn { r#type: kind } => {
                return self.warnings.push(format!("the built-in tool {kind:.100} is not offered to the model"));
            }
        };
        let name = function_name(namespace, &function.name);
        if !self.targets.contains_key(&name) {
            let namespace = namespace.map(|namespace| format!("{namespace:.256}"));
            self.targets.insert(name.clone(), Target { name: function.name.clone(), namespace, is_custom });
            functions.push(Tool { name, ..function });
        }
    }

    fn custom(&mut self, name: String, description: Option<String>, format: Option<CustomFormat>) -> Tool {
        let mut input = json!({"type": "string"});
        match format {
            None | Some(CustomFormat::Text) => {}
            Some(CustomFormat::Grammar { syntax, definition }) if syntax == "regex" => {
                input["pattern"] = format!("^(?:{definition})$").into();
            }
            Some(CustomFormat::Grammar { syntax, definition }) => {
                input["description"] = format!("Text in this {syntax} grammar:\n{definition}").into();
                self.warnings.push(format!("the grammar of the tool {name} is shown to the model, but not enforced"));
            }
        }
        let strict = input.get("pattern").is_some();
        let properties = json!({CUSTOM_INPUT: input});
        let schema = json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT], "additionalProperties": false});
        Tool { strict, ..Tool::new(name, description, Some(schema)) }
    }

    /// A model may also call a function that was not offered.
    pub fn target(&self, function: &str) -> Target {
        let unknown = || Target { name: function.into(), namespace: None, is_custom: false };
        self.targets.get(function).cloned().unwrap_or_else(unknown)
    }
}
