//! OpenAI's `tool_choice`. Chats nest its parts in further objects, and responses do not.

use serde::Deserialize;
use serde_json::Value;

use super::json::read;
use crate::error::error;
use crate::{Result, ToolChoice};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Auto,
    None,
    Required,
    AllowedTools,
    #[serde(rename = "an object")]
    Named,
}

#[derive(Deserialize)]
struct AllowedTools {
    mode: Mode,
    tools: Vec<Value>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Auto,
    Required,
}

/// Reads the field at `place`, which may be null.
pub fn tool_choice(place: &str, choice: &Value) -> Result<ToolChoice> {
    let name = |tool: &Value| match tool.get("function").unwrap_or(tool)["name"].as_str() {
        Some(name) => Ok(function_name(tool["namespace"].as_str(), name)),
        None => Err(error!(InvalidInput, "{place}: the name of a function is missing")),
    };
    Ok(match read(place, choice)? {
        None | Some(Kind::Auto) => ToolChoice::Auto,
        Some(Kind::None) => ToolChoice::NO_CALL,
        Some(Kind::Required) => ToolChoice::Required,
        Some(Kind::Named) => ToolChoice::Named(name(choice)?),
        Some(Kind::AllowedTools) => {
            let AllowedTools { mode, mut tools } = read(place, choice.get("allowed_tools").unwrap_or(choice))?;
            // OpenAI's built-in tools are not offered to the model.
            tools.retain(|tool| tool["type"].as_str().is_none_or(|kind| kind == "function" || kind == "custom"));
            let names = tools.iter().map(name).collect::<Result<_>>()?;
            ToolChoice::Allowed { names, required: mode == Mode::Required }
        }
    })
}

/// What the model knows a tool as.
pub fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace:.256}.{name}"))
}
