//! From a request for a response to a [`Request`].

use serde::Deserialize;
use serde_json::{Value, json};

use super::items::Items;
use super::tools::{CUSTOM_INPUT, Tools, WireTool};
use crate::chat::check_counts;
use crate::error::ensure;
use crate::protocol::content::{Content, text_of};
use crate::protocol::fields::{as_text, unpack};
use crate::protocol::json::read;
use crate::protocol::options::options;
use crate::protocol::tool_choice::{function_name, tool_choice};
use crate::{Conversation, Input, Message, NextTurn, Request, Result, Role, ToolCall};

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRequest {
    instructions: Option<Content>,
    tools: Vec<WireTool>,
    tool_choice: Value,
    include: Vec<String>,
    top_logprobs: Option<i128>,
    #[serde(rename = "store")]
    _store: Option<bool>,
    prompt: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Item {
    Reasoning {
        content: Option<Content>,
        summary: Option<Content>,
        encrypted_content: Option<String>,
    },
    FunctionCall(Call),
    CustomToolCall(Call),
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: Option<Value>,
        output: Option<Content>,
    },
    #[serde(alias = "tool_search_output")]
    AdditionalTools {
        tools: Vec<WireTool>,
    },
    /// A message, which may lack its type, or an item of a tool that is OpenAI's own.
    #[serde(rename = "an object")]
    Other(Value),
}

#[derive(Deserialize)]
struct Call {
    call_id: Option<Value>,
    name: String,
    namespace: Option<String>,
    arguments: Option<Value>,
    input: Option<String>,
}

#[derive(Deserialize)]
struct WireMessage {
    role: String,
    content: Option<Content>,
}

pub fn request(json: &Value, items: &Items) -> Result<(Request, Tools)> {
    let wire: WireRequest = read("", json)?;
    let mut request = options(json)?;
    ensure!(wire.prompt.is_none(), InvalidInput, "prompt is not supported on this route; send input");
    ensure!(!items.all.is_empty(), InvalidInput, "this route needs the field input");
    let wants_logprobs =
        wire.top_logprobs.unwrap_or(0) > 0 || wire.include.iter().any(|name| name.ends_with("logprobs"));
    ensure!(!wants_logprobs, InvalidInput, "top_logprobs and include: log-probabilities need /v1/chat/completions");

    let mut chat = Conversation::default();
    let mut tools = Tools::default();
    wire.tools.into_iter().for_each(|tool| tools.add(tool, None, &mut chat.tools));
    chat.messages.extend(wire.instructions.map(|text| Message::new(Role::System, text.joined("\n"))));
    for (index, item) in items.all.iter().enumerate() {
        let place =
            index.checked_sub(items.inherited).map_or("previous_response_id".into(), |index| format!("input[{index}]"));
        append(&place, item, &mut chat, &mut tools)?;
        check_counts(chat.messages.len(), chat.tools.len())?;
    }
    if json["context_management"].as_array().is_some_and(|edits| !edits.is_empty()) {
        tools.warnings.push("context_management was not applied".into());
    }
    if json["reasoning"]["context"] == "all_turns" {
        request.template_variables.entry("preserve_thinking").or_insert(true.into());
    }
    // A message that the model finished is no prefill.
    if request.next_turn == NextTurn::Auto && items.all.last().is_some_and(|item| item["status"] == "completed") {
        request.next_turn = NextTurn::New;
    }
    let tool_choice = tool_choice("tool_choice", &wire.tool_choice)?;
    Ok((Request { input: Input::Chat(chat), tool_choice, ..request }, tools))
}

fn append(place: &str, item: &Value, chat: &mut Conversation, tools: &mut Tools) -> Result<()> {
    let messages = &mut chat.messages;
    match read(place, item)? {
        Item::Reasoning { content, summary, encrypted_content } => {
            let [content, summary] = [content, summary].map(|parts| parts.map(|parts| parts.joined("\n\n")));
            let forms = [content, encrypted_content.as_deref().and_then(unpack), summary];
            if let Some(text) = forms.into_iter().flatten().find(|text| !text.is_empty()) {
                let turn = assistant_turn(messages, |turn| turn.content.is_empty() && turn.tool_calls.is_empty());
                let reasoning = turn.reasoning.get_or_insert_default();
                reasoning.extend([if reasoning.is_empty() { "" } else { "\n\n" }, &text]);
            }
        }
        Item::FunctionCall(call) => push_call(messages, as_text(call.arguments.clone()), call),
        Item::CustomToolCall(call) => push_call(messages, json!({CUSTOM_INPUT: call.input}).to_string(), call),
        Item::FunctionCallOutput { call_id, output } => {
            let content = output.unwrap_or_default().joined_parts("\n");
            messages.push(Message { content, ..Message::tool_result(as_text(call_id), "") });
        }
        Item::AdditionalTools { tools: more } => {
            more.into_iter().for_each(|tool| tools.add(tool, None, &mut chat.tools))
        }
        Item::Other(other) if other["type"].as_str().is_some_and(|kind| kind != "message") => {
            messages.push(Message::new(Role::System, text_of(&other)));
        }
        Item::Other(message) => {
            let WireMessage { role, content } = read(place, &message)?;
            let content = content.unwrap_or_default().joined_parts("\n");
            match role.parse().map_err(|error: crate::Error| error.about(place))? {
                Role::Assistant => {
                    let turn = assistant_turn(messages, |turn| turn.content.is_empty() || !turn.tool_calls.is_empty());
                    turn.content.extend(content);
                }
                role => messages.push(Message { content, ..Message::new(role, "") }),
            }
        }
    }
    Ok(())
}

/// The reasoning, the text and the calls of one turn are items of their own, but one message to the model.
fn assistant_turn(messages: &mut Vec<Message>, goes_on: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && goes_on(last)) {
        messages.push(Message { content: Vec::new(), ..Message::new(Role::Assistant, "") });
    }
    messages.last_mut().expect("there is one now")
}

fn push_call(messages: &mut Vec<Message>, arguments: String, call: Call) {
    let name = function_name(call.namespace.as_deref(), &call.name);
    assistant_turn(messages, |_| true).tool_calls.push(ToolCall::new(as_text(call.call_id), name, arguments));
}
