//! From an Anthropic-style request to a [`Request`].

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::chat::{join, join_parts};
use crate::error::{ensure, error};
use crate::protocol::content::{Content, Part};
use crate::protocol::fields::{OneOrMany, as_text, unpack};
use crate::protocol::json::read;
use crate::protocol::options::options;
use crate::{ContentPart, Conversation, Input, Message, Request, Result, Role, Tool, ToolCall, ToolChoice};

const BETWEEN_BLOCKS: &str = "\n\n";

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRequest {
    system: Option<Content>,
    messages: Vec<Turn>,
    tools: Vec<WireTool>,
    tool_choice: Option<WireToolChoice>,
    output_config: OutputConfig,
    context_management: ContextManagement,
}

#[derive(Deserialize)]
struct Turn {
    role: Speaker,
    content: Option<OneOrMany<Block>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Speaker {
    User,
    Assistant,
    System,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Block {
    Thinking {
        thinking: Option<String>,
        signature: Option<String>,
    },
    RedactedThinking {},
    ToolUse {
        id: Option<Value>,
        name: String,
        input: Option<Value>,
    },
    ToolResult {
        tool_use_id: Option<Value>,
        content: Option<OneOrMany<ResultBlock>>,
        is_error: Option<bool>,
    },
    #[serde(rename = "an object", alias = "a string")]
    Other(Part),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ResultBlock {
    ToolReference {
        tool_name: String,
    },
    #[serde(rename = "an object", alias = "a string")]
    Other(Part),
}

#[derive(Deserialize)]
struct WireTool {
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    input_examples: Option<Value>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

#[derive(Deserialize)]
struct WireToolChoice {
    r#type: ChoiceType,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ChoiceType {
    Auto,
    Any,
    None,
    Tool,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContextManagement {
    edits: Vec<Value>,
}

pub fn request(json: &Value) -> Result<Request> {
    let wire: WireRequest = read("", json)?;
    let mut request = options(json)?;
    ensure!(!wire.messages.is_empty(), InvalidInput, "messages is empty; a chat needs at least one");
    let tools: Vec<Tool> = wire.tools.into_iter().enumerate().map(tool).collect::<Result<_>>()?;
    let are_all_deferred = !tools.is_empty() && tools.iter().all(|tool| tool.deferred);
    ensure!(!are_all_deferred, InvalidInput, "tools: at least one must be without defer_loading");

    let mut deferred = tools.iter().filter(|tool| tool.deferred).map(|tool| (tool.name.as_str(), tool)).collect();
    let mut messages =
        Vec::from_iter(wire.system.map(|system| Message::new(Role::System, system.joined(BETWEEN_BLOCKS))));
    wire.messages.into_iter().for_each(|turn| turn.append_to(&mut messages, &mut deferred));

    if wire.context_management.edits.iter().any(keeps_all_thinking) {
        request.template_variables.entry("preserve_thinking").or_insert(true.into());
    }
    let is_single = wire.tool_choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use) == Some(true);
    Ok(Request {
        input: Input::Chat(Conversation { messages, tools }),
        single_tool_call: request.single_tool_call || is_single,
        tool_choice: wire.tool_choice.map_or(Ok(ToolChoice::Auto), tool_choice)?,
        // In this API, reasoning is off unless it is asked for.
        thinking: request.thinking.or(Some(false)),
        reasoning_effort: wire.output_config.effort.or(request.reasoning_effort),
        ..request
    })
}

/// The one edit of `context_management` that leaves the history as it is.
pub fn keeps_all_thinking(edit: &Value) -> bool {
    let keep = &edit["keep"];
    edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"))
        && (keep == "all" || keep["type"] == "all")
}

impl Turn {
    /// A turn becomes one message, after one for each tool result in it. `deferred` are the tools that no result has
    /// described yet.
    fn append_to(self, messages: &mut Vec<Message>, deferred: &mut HashMap<&str, &Tool>) {
        let role = match self.role {
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
            Speaker::System => Role::System,
        };
        let mut parts = Vec::new();
        let mut thoughts = Vec::new();
        let mut tool_calls = Vec::new();
        let before = messages.len();
        for block in self.content.unwrap_or_default().into_vec() {
            match block {
                Block::Other(Part(part)) => parts.push(part),
                Block::Thinking { thinking, signature } => {
                    thoughts.extend(thinking.filter(|text| !text.is_empty()).or_else(|| unpack(&signature?)));
                }
                Block::RedactedThinking {} => {}
                Block::ToolUse { id, name, input } => tool_calls.push(ToolCall::new(as_text(id), name, as_text(input))),
                Block::ToolResult { tool_use_id, content, is_error } => {
                    let blocks = content.unwrap_or_default().into_vec().into_iter();
                    let mut content = join_parts(blocks.map(|block| block.part(deferred)), BETWEEN_BLOCKS);
                    if is_error == Some(true) && !content[0].text().is_some_and(|text| text.starts_with("Error")) {
                        content = join_parts([ContentPart::Text("Error: ".into())].into_iter().chain(content), "");
                    }
                    messages.push(Message { content, ..Message::tool_result(as_text(tool_use_id), "") });
                }
            }
        }
        let reasoning = Some(join(&thoughts, BETWEEN_BLOCKS)).filter(|reasoning| !reasoning.is_empty());
        if !parts.is_empty() || reasoning.is_some() || !tool_calls.is_empty() || messages.len() == before {
            let content = join_parts(parts, BETWEEN_BLOCKS);
            messages.push(Message { content, reasoning, tool_calls, ..Message::new(role, "") });
        }
    }
}

impl ResultBlock {
    fn part(self, deferred: &mut HashMap<&str, &Tool>) -> ContentPart {
        match self {
            Self::Other(Part(part)) => part,
            Self::ToolReference { tool_name } => ContentPart::Text(match deferred.remove(tool_name.as_str()) {
                Some(Tool { name, description, parameters, .. }) => {
                    let definition = json!({"name": name, "description": description, "parameters": parameters});
                    format!("You can now call this tool:\n{definition}")
                }
                None => format!("You can now call the tool {tool_name}."),
            }),
        }
    }
}

fn tool((index, wire): (usize, WireTool)) -> Result<Tool> {
    let has_schema = wire.input_schema.as_ref().is_some_and(Value::is_object);
    ensure!(has_schema, InvalidInput, "tools[{index}] needs an input_schema; built-in tools are not supported");
    let description = match wire.input_examples {
        Some(examples) => Some(format!("{}\nExamples of its input: {examples}", wire.description.unwrap_or_default())),
        None => wire.description,
    };
    Ok(Tool {
        strict: wire.strict == Some(true),
        deferred: wire.defer_loading == Some(true),
        ..Tool::new(wire.name, description, wire.input_schema)
    })
}

fn tool_choice(choice: WireToolChoice) -> Result<ToolChoice> {
    match (choice.r#type, choice.name) {
        (ChoiceType::Auto, _) => Ok(ToolChoice::Auto),
        (ChoiceType::Any, _) => Ok(ToolChoice::Required),
        (ChoiceType::None, _) => Ok(ToolChoice::NO_CALL),
        (ChoiceType::Tool, Some(name)) => Ok(ToolChoice::Named(name)),
        (ChoiceType::Tool, None) => Err(error!(InvalidInput, "tool_choice.name is missing")),
    }
}
