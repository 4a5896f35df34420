//! Finds, once, the forms of a chat that a template refuses or cuts short although it knows of tools and calls.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::fallback::{Fallback, Inputs};
use super::message::Message;
use crate::Result;

/// They pass for Mistral's ids too.
const NAMES: [&str; 2] = ["987654321", "987654322"];

/// The fallbacks that every chat gets: each with which `render` shows the calls of a sample, and without which it does not.
pub(super) fn find(
    render: impl Fn(Inputs, &BTreeSet<Fallback>) -> Result<Option<String>>,
) -> Result<BTreeSet<Fallback>> {
    let mut found = BTreeSet::new();
    for (fallback, calls, described, said) in [
        (Fallback::NoNulls, 0, true, ""),
        (Fallback::ArgumentsAsText, 1, true, ""),
        (Fallback::DescribeEveryTool, 1, false, ""),
        (Fallback::ReasoningBeforeContent, 1, true, "Well"),
        (Fallback::SplitCalls, 2, true, ""),
    ] {
        let names = &NAMES[..calls];
        let shows_calls = |fallbacks: &BTreeSet<Fallback>| -> Result<bool> {
            let text = render(sample(names, described, said), fallbacks)?;
            Ok(text.is_some_and(|text| names.iter().all(|name| text.contains(&format!("f{name}")))))
        };
        if !shows_calls(&found)? && found.insert(fallback) && !shows_calls(&found)? {
            found.remove(&fallback);
        }
    }
    Ok(found)
}

/// A question, and the calls of these names with their results. The assistant thinks and says `said` before them.
fn sample(names: &[&str], described: bool, said: &str) -> Inputs {
    let mut messages = vec![json!({"role": "user", "content": "Hello"})];
    let mut tools = Vec::new();
    if !names.is_empty() {
        let call = |id| json!({"id": id, "type": "function", "function": {"name": format!("f{id}"), "arguments": {}}});
        let calls = Value::from_iter(names.iter().map(call));
        messages.push(
            json!({"role": "assistant", "content": said, "reasoning_content": said, "thinking": said, "tool_calls": calls}),
        );
        messages.extend(names.iter().map(|id| json!({"role": "tool", "content": "Done", "tool_call_id": id})));
        let mut function = json!({"name": "tool"});
        if described {
            function["description"] = "A tool".into();
            function["parameters"] = json!({"type": "object", "properties": {}});
        }
        tools.push(json!({"type": "function", "function": function}));
    }
    Inputs { messages: messages.into_iter().map(|fields| Message { index: 0, fields }).collect(), tools }
}
