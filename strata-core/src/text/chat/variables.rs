//! What a template is told besides the messages and the tools.

use serde_json::{Map, Value};

use super::{Chat, escape};
use crate::chat::NextTurn;
use crate::text::Tokenizer;
use crate::text::format::ReplyFormat;

pub(super) type Variables = Map<String, Value>;

/// `source` is the template's.
pub(super) fn of(chat: &Chat, source: &str, tokenizer: &Tokenizer) -> Variables {
    let mut variables = chat.variables.clone();
    if let Some(effort) = effort(chat, source, tokenizer.format) {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    if let Some(thinking) = chat.thinking.or(chat.is_thinking_off().then_some(false)) {
        variables.insert("enable_thinking".into(), thinking.into());
        // DeepSeek's and Granite's name for it.
        if !source.contains("enable_thinking") {
            variables.entry("thinking").or_insert(thinking.into());
        }
    }
    variables.values_mut().for_each(|value| *value = escape::value(value, tokenizer.markers()));
    variables.insert("add_generation_prompt".into(), (chat.next_turn != NextTurn::Unopened).into());
    variables.extend(["bos_token", "eos_token"].map(|name| (name.into(), "".into())));
    for &(name, token) in &tokenizer.named {
        variables.insert(format!("{name}_token"), String::from_utf8_lossy(tokenizer.bytes(token)).into());
    }
    variables
}

/// The nearest effort that the template knows. Qwen's has `xhigh` for the highest, and gpt-oss always reasons.
fn effort<'a>(chat: &'a Chat, source: &str, format: &ReplyFormat) -> Option<&'a str> {
    let knows_xhigh = source.contains("xhigh");
    match chat.effort.as_deref() {
        None | Some("none") if format.has_headers && chat.is_thinking_off() => Some("low"),
        None | Some("none") => None,
        Some("high" | "max") if knows_xhigh => Some("xhigh"),
        Some("xhigh" | "max") if format.has_headers && !knows_xhigh => Some("high"),
        Some("minimal") if knows_xhigh || format.has_headers => Some("low"),
        effort => effort,
    }
}
