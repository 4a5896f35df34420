//! From an Anthropic-style request to a [`Request`].

use serde::Deserialize;
use serde_json::Value;

use crate::chat::join;
use crate::error::{ensure, error};
use crate::protocol::content::{Content, Part};
use crate::protocol::fields::{AnswerFormat, Strings, TemplateVariables, as_text, limit, seed, top_k};
use crate::protocol::json::read;
use crate::{Constraint, Conversation, Input, Message, Request, Result, Role, Tool, ToolCall, ToolChoice};

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRequest {
    system: Option<Content>,
    messages: Vec<Turn>,
    tools: Vec<WireTool>,
    tool_choice: Option<WireToolChoice>,
    max_tokens: Option<i128>,
    stop_sequences: Strings,
    temperature: Option<f32>,
    top_k: Option<i128>,
    top_p: Option<f32>,
    thinking: Thinking,
    output_config: OutputConfig,

    // The engine's own.
    min_p: Option<f32>,
    seed: Option<i128>,
    chat_template_kwargs: TemplateVariables,
    cache_salt: Option<String>,
    pcie_frac: Option<f32>,
}

#[derive(Deserialize)]
struct Turn {
    role: Speaker,
    content: Option<Content<Block>>,
}

#[derive(PartialEq, Deserialize)]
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
    },
    RedactedThinking {},
    ToolUse {
        id: Option<Value>,
        name: String,
        input: Option<Value>,
    },
    ToolResult {
        tool_use_id: Option<Value>,
        content: Option<Content>,
        is_error: Option<bool>,
    },
    #[serde(rename = "an object", alias = "a string")]
    Other(Part),
}

impl From<String> for Block {
    fn from(text: String) -> Self {
        Self::Other(Part(text))
    }
}

#[derive(Deserialize)]
struct WireTool {
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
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
struct Thinking {
    r#type: Option<String>,
    budget_tokens: Option<i128>,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<AnswerFormat>,
}

pub fn request(json: &Value) -> Result<Request> {
    let wire: WireRequest = read("", json)?;
    let ends_well = wire.messages.last().is_some_and(|turn| turn.role != Speaker::Assistant);
    ensure!(ends_well, InvalidInput, "messages must end with one from the user");
    let mut messages = Vec::from_iter(wire.system.map(|system| Message::new(Role::System, paragraphs(system.texts()))));
    wire.messages.into_iter().for_each(|turn| turn.append_to(&mut messages));
    let tools = wire.tools.into_iter().enumerate().map(tool).collect::<Result<_>>()?;
    // In this API, reasoning is off unless it is asked for.
    let thinks = wire.thinking.r#type.is_some_and(|kind| kind != "disabled");
    Ok(Request {
        max_tokens: limit(wire.max_tokens),
        stop: wire.stop_sequences.into(),
        temperature: wire.temperature,
        top_k: top_k(wire.top_k),
        top_p: wire.top_p,
        min_p: wire.min_p,
        seed: seed(wire.seed),
        single_tool_call: wire.tool_choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use) == Some(true),
        tool_choice: wire.tool_choice.map_or(Ok(ToolChoice::Auto), tool_choice)?,
        constraint: AnswerFormat::schema(wire.output_config.format, "output_config.format")?
            .map(Constraint::JsonSchema),
        thinking: wire.chat_template_kwargs.enable_thinking.or(Some(thinks)),
        reasoning_effort: wire.output_config.effort,
        reasoning_budget: limit(wire.thinking.budget_tokens),
        template_variables: wire.chat_template_kwargs.others,
        cache_salt: wire.cache_salt,
        pcie_frac: wire.pcie_frac,
        ..Request::new(Input::Chat(Conversation { messages, tools }))
    })
}

impl Turn {
    /// A turn becomes one message, after one for each tool result in it.
    fn append_to(self, messages: &mut Vec<Message>) {
        let role = match self.role {
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
            Speaker::System => Role::System,
        };
        let mut texts = Vec::new();
        let mut thoughts = Vec::new();
        let mut tool_calls = Vec::new();
        let before = messages.len();
        for block in self.content.unwrap_or_default().parts() {
            match block {
                Block::Other(Part(text)) => texts.push(text),
                Block::Thinking { thinking } => thoughts.extend(thinking),
                Block::RedactedThinking {} => {}
                Block::ToolUse { id, name, input } => tool_calls.push(ToolCall::new(as_text(id), name, as_text(input))),
                Block::ToolResult { tool_use_id, content, is_error } => {
                    let mut text = paragraphs(content.unwrap_or_default().texts());
                    if is_error == Some(true) && !text.starts_with("Error") {
                        text.insert_str(0, "Error: ");
                    }
                    messages.push(Message::tool_result(as_text(tool_use_id), text));
                }
            }
        }
        let reasoning = Some(paragraphs(thoughts)).filter(|reasoning| !reasoning.is_empty());
        if !texts.is_empty() || reasoning.is_some() || !tool_calls.is_empty() || messages.len() == before {
            messages.push(Message { reasoning, tool_calls, ..Message::new(role, paragraphs(texts)) });
        }
    }
}

fn paragraphs(texts: Vec<String>) -> String {
    join(&texts, "\n\n")
}

fn tool((index, WireTool { name, description, input_schema }): (usize, WireTool)) -> Result<Tool> {
    let has_schema = input_schema.as_ref().is_some_and(Value::is_object);
    ensure!(has_schema, InvalidInput, "tools[{index}] needs an input_schema; built-in tools are not supported");
    Ok(Tool::new(name, description, input_schema))
}

fn tool_choice(choice: WireToolChoice) -> Result<ToolChoice> {
    match (choice.r#type, choice.name) {
        (ChoiceType::Auto, _) => Ok(ToolChoice::Auto),
        (ChoiceType::Any, _) => Ok(ToolChoice::Required),
        (ChoiceType::None, _) => Ok(ToolChoice::None),
        (ChoiceType::Tool, Some(name)) => Ok(ToolChoice::Named(name)),
        (ChoiceType::Tool, None) => Err(error!(InvalidInput, "tool_choice.name is missing")),
    }
}
