//! Rewrites a chat for a template that lacks tools, calls, results or system messages, or that refuses their order, so
//! that the model still reads all of it. What a later message brings stays in its place, which keeps the prefix cached.

use serde_json::{Value, json};

use super::message::Message;
use crate::text::format::{ReplyFormat, Tags};
use crate::text::json::to_json;

/// What a template is given.
#[derive(Clone, Default)]
pub(super) struct Inputs {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
}

/// They apply in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fallback {
    /// Leaves `tools` and `documents` undefined where there are none. transformers makes them `none`.
    NoNulls,
    /// Gives a tool that lacks them an empty description and empty parameters.
    DescribeEveryTool,
    /// Puts each call, followed by its result, in a message of its own.
    SplitCalls,
    /// Makes the reasoning of a message that has both text and calls the start of that text.
    ReasoningBeforeContent,
    /// Writes the reasoning into the content, as the model would have.
    InlineReasoning,
    /// Describes the tools in the system message.
    DescribeTools,
    /// Writes calls into their message's content, as the model would have.
    InlineCalls,
    /// Writes the arguments of each call as a string of JSON.
    ArgumentsAsText,
    /// Joins the system messages that open the chat, and makes each later one a part of the turn where it stands.
    OneSystem,
    /// Also puts the first at the start of the user's first message.
    SystemFromUser,
    /// Has the user hand over the results.
    ResultsFromUser,
    /// Only those whose calls were cut out of the history.
    StrayResultsFromUser,
    /// Puts an empty message from the user before a history that lost its first question.
    OpenWithUser,
    /// Has the assistant acknowledge a result before the user speaks again.
    AnswerResults,
    /// Joins messages of one role in a row.
    JoinTurns,
}

impl Fallback {
    pub fn apply(self, inputs: &mut Inputs, format: &ReplyFormat) {
        let messages = &mut inputs.messages;
        match self {
            Self::NoNulls => {}
            Self::DescribeEveryTool => inputs.tools.iter_mut().for_each(describe_tool),
            Self::SplitCalls => split_calls(messages),
            Self::ReasoningBeforeContent => {
                let has_both = |message: &&mut Message| !message.calls().is_empty() && !message.content().is_empty();
                messages.iter_mut().filter(has_both).for_each(|message| inline_reasoning(message, "", "\n\n"));
            }
            Self::InlineReasoning => {
                let Tags { open, close } = format.reasoning;
                messages.iter_mut().for_each(|message| inline_reasoning(message, open, close));
            }
            Self::ArgumentsAsText => messages.iter_mut().for_each(arguments_as_text),
            Self::AnswerResults => answer_results(messages),
            Self::DescribeTools => describe_tools(messages, &std::mem::take(&mut inputs.tools), format),
            Self::InlineCalls => messages.iter_mut().for_each(|message| inline_calls(message, format)),
            Self::OneSystem => one_system(messages),
            Self::SystemFromUser => system_from_user(messages),
            Self::ResultsFromUser => results_from_user(messages, format.result, |_| true),
            Self::StrayResultsFromUser => results_from_user(messages, format.result, |before| {
                before.is_none_or(|before| before.role() != "tool" && before.calls().is_empty())
            }),
            Self::OpenWithUser => open_with_user(messages),
            Self::JoinTurns => join_turns(messages),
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

fn describe_tool(tool: &mut Value) {
    for (key, empty) in [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))] {
        if tool["function"].get(key).is_none() {
            tool["function"][key] = empty;
        }
    }
}

fn split_calls(messages: &mut Vec<Message>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let index = message.index;
        let calls = message.fields.get_mut("tool_calls").and_then(Value::as_array_mut);
        let later = calls.filter(|calls| calls.len() > 1).map(|calls| calls.split_off(1));
        messages.push(message);
        for call in later.into_iter().flatten() {
            messages.extend(rest.next_if(|next| next.role() == "tool"));
            messages.push(Message { index, fields: json!({"role": "assistant", "content": "", "tool_calls": [call]}) });
        }
    }
}

fn inline_reasoning(message: &mut Message, before: &str, after: &str) {
    let Some(fields) = message.fields.as_object_mut() else { return };
    let [reasoning, thinking] = ["reasoning_content", "thinking"].map(|key| fields.shift_remove(key));
    if let Some(Value::String(reasoning)) = reasoning.or(thinking)
        && !reasoning.is_empty()
    {
        message.fields["content"] = [before, &reasoning, after, message.content()].concat().into();
    }
}

fn arguments_as_text(message: &mut Message) {
    for call in message.fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        call["function"]["arguments"] = to_json(&call["function"]["arguments"]).into();
    }
}

fn answer_results(messages: &mut Vec<Message>) {
    for message in std::mem::take(messages) {
        if message.role() == "user" && messages.last().is_some_and(|last| last.role() == "tool") {
            messages.push(new_message(message.index, "assistant", "OK."));
        }
        messages.push(message);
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
/// `applies` is given the message before a result.
fn results_from_user(messages: &mut Vec<Message>, Tags { open, close }: Tags, applies: fn(Option<&Message>) -> bool) {
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        let is_result = message.role() == "tool" && applies(messages.last());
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

/// A late one starts no turn of its own if it can join another: at each new question, some templates drop the
/// reasoning of the turns before it.
fn one_system(messages: &mut Vec<Message>) {
    let mut awaits_question = false;
    for message in std::mem::take(messages) {
        let late = || format!("<system>\n{}\n</system>", message.content());
        let last_role = messages.last().map(Message::role);
        let (text, joins) = match (message.role(), last_role) {
            ("system", Some("system")) => (message.content().to_owned(), true),
            ("system", Some(role)) => (late(), role != "assistant"),
            ("user", _) if awaits_question => (message.content().to_owned(), true),
            _ => {
                messages.push(message);
                awaits_question = false;
                continue;
            }
        };
        match messages.last_mut() {
            Some(last) if joins => append(last, "\n\n", &text),
            _ => messages.push(new_message(message.index, "user", &text)),
        }
        awaits_question = message.role() == "system" && (awaits_question || !joins);
    }
}

fn system_from_user(messages: &mut Vec<Message>) {
    one_system(messages);
    let Some(first) = messages.first_mut().filter(|first| first.role() == "system") else { return };
    first.fields["role"] = "user".into();
    if messages.get(1).is_some_and(|second| second.role() == "user") {
        let question = messages.remove(1);
        append(&mut messages[0], "\n\n", question.content());
    }
}

fn open_with_user(messages: &mut Vec<Message>) {
    let first = messages.iter().take_while(|message| message.role() == "system").count();
    if messages.get(first).is_none_or(|message| message.role() != "user") {
        messages.insert(first, new_message(first, "user", ""));
    }
}

fn join_turns(messages: &mut Vec<Message>) {
    messages.dedup_by(|next, first| {
        let joins = next.role() == first.role() && first.role() != "tool" && first.calls().is_empty();
        if joins {
            append(first, "\n\n", next.content());
            if !next.calls().is_empty() {
                first.fields["tool_calls"] = next.fields["tool_calls"].take();
            }
        }
        joins
    });
}
