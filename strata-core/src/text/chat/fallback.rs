//! Rewrites a chat for a template that lacks tools, calls, results or system messages, so that the model still reads them.

use serde_json::{Value, json};

use super::message::Message;
use crate::text::format::{ReplyFormat, Tags};
use crate::text::json::to_json;

/// What a template is given.
#[derive(Clone)]
pub(super) struct Inputs {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
}

/// They apply in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fallback {
    /// Describes the tools in the system message.
    DescribeTools,
    /// Writes calls into their message's content, as the model would have.
    InlineCalls,
    /// Joins all system messages at the start.
    MergeSystem,
    /// Puts them at the start of the user's first message.
    SystemFromUser,
    /// Has the user hand over the results.
    ResultsFromUser,
}

impl Fallback {
    pub fn apply(self, inputs: &mut Inputs, format: &ReplyFormat) {
        let messages = &mut inputs.messages;
        match self {
            Self::DescribeTools => describe_tools(messages, &std::mem::take(&mut inputs.tools), format),
            Self::InlineCalls => messages.iter_mut().for_each(|message| inline_calls(message, format)),
            Self::ResultsFromUser => results_from_user(messages, format.result),
            Self::MergeSystem => merge_system(messages),
            Self::SystemFromUser => system_from_user(messages),
        }
    }
}

fn new_message(index: usize, role: &str, content: &str) -> Message {
    Message { index, fields: json!({"role": role, "content": content}) }
}

fn append(message: &mut Message, separator: &str, text: &str) {
    if let Value::String(content) = &mut message.fields["content"]
        && !text.is_empty()
    {
        content.extend([if content.is_empty() { "" } else { separator }, text]);
    }
}

fn describe_tools(messages: &mut Vec<Message>, tools: &[Value], format: &ReplyFormat) {
    if tools.is_empty() {
        return;
    }
    let tools: Vec<String> = tools.iter().map(|tool| to_json(&tool["function"])).collect();
    let description = format!(
        "You can call these tools, whose parameters are given as JSON Schemas:\n{}\n\n\
         To call one, write this and then wait for the result:\n{}\n\n\
         If you need no tool, answer as usual.",
        tools.join("\n"),
        format.calls.write([("TOOL_NAME", &json!({"PARAMETER_NAME": "VALUE"}))].into_iter()),
    );
    if messages.first().is_none_or(|first| first.role() != "system") {
        messages.insert(0, new_message(0, "system", ""));
    }
    append(&mut messages[0], "\n\n", &description);
}

fn inline_calls(message: &mut Message, format: &ReplyFormat) {
    if !message.calls().is_empty() {
        let functions = message.calls().iter().map(|call| &call["function"]);
        let calls = functions.map(|function| (function["name"].as_str().unwrap_or_default(), &function["arguments"]));
        append(message, "\n", &format.calls.write(calls));
    }
    if let Some(fields) = message.fields.as_object_mut() {
        fields.shift_remove("tool_calls");
    }
}

/// Results in a row, and what the user says next, share one message: some templates demand that roles alternate.
fn results_from_user(messages: &mut Vec<Message>, Tags { open, close }: Tags) {
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        let is_result = message.role() == "tool";
        if is_result {
            message = new_message(message.index, "user", &format!("{open}\n{}\n{close}", message.content()));
        }
        match messages.last_mut() {
            Some(last) if follows_result && message.role() == "user" => append(last, "\n", message.content()),
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
}

fn merge_system(messages: &mut Vec<Message>) {
    let mut system = messages.extract_if(.., |message| message.role() == "system");
    let Some(mut merged) = system.next() else { return };
    system.for_each(|message| append(&mut merged, "\n\n", message.content()));
    messages.insert(0, merged);
}

fn system_from_user(messages: &mut Vec<Message>) {
    merge_system(messages);
    let Some(first) = messages.first_mut().filter(|first| first.role() == "system") else { return };
    first.fields["role"] = "user".into();
    if messages.get(1).is_some_and(|second| second.role() == "user") {
        let question = messages.remove(1);
        append(&mut messages[0], "\n\n", question.content());
    }
}
