//! From a [`Request`] back to OpenAI's JSON.

use serde_json::{Map, Value, json};

use crate::{Constraint, ContentPart, Input, Message, NextTurn, Request, Result, Tool, ToolCall, ToolChoice};

impl Request {
    /// The request as [`Request::from_json`] and the server read it, with only the fields that are set.
    pub fn to_json(&self) -> Result<Value> {
        let conversation = self.conversation()?;
        let input = match &self.input {
            Input::Chat(_) | Input::Messages(_) => ("messages", conversation.messages.iter().map(message).collect()),
            Input::Text(text) => ("prompt", json!(text)),
            Input::Tokens(tokens) => ("prompt", json!(tokens)),
        };
        let functions = conversation.tools.iter().map(function);
        let tools = match self.has_functions {
            true => ("functions", list(functions)),
            false => ("tools", list(functions.map(|function| json!({"type": "function", "function": function})))),
        };
        let constraint = self.constraint.as_ref().map(|constraint| match constraint {
            Constraint::JsonSchema(schema) => {
                ("response_format", json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}))
            }
            Constraint::Regex(regex) => ("regex", json!(regex)),
            Constraint::Grammar(grammar) => ("grammar", json!(grammar)),
        });
        let next_turn = match self.next_turn {
            NextTurn::Auto => None,
            NextTurn::New => Some(("add_generation_prompt", true.into())),
            NextTurn::Continue => Some(("continue_final_message", true.into())),
            NextTurn::Unopened => Some(("add_generation_prompt", false.into())),
        };
        let bias = |&(token, bias): &(u32, f32)| {
            json!([token, if bias == f32::NEG_INFINITY { false.into() } else { decimal(Some(bias)) }])
        };
        let variables = &self.template_variables;
        let fields = [
            input,
            tools,
            ("tool_choice", tool_choice(&self.tool_choice)),
            ("parallel_tool_calls", json!(self.single_tool_call.then_some(false))),
            ("echo", flag(self.echo)),
            ("max_tokens", json!(self.max_tokens)),
            ("min_tokens", json!(Some(self.min_tokens).filter(|&count| count > 0))),
            ("stop", list(self.stop.iter().cloned())),
            ("stop_token_ids", list(self.stop_tokens.iter().copied())),
            ("include_stop_str_in_output", flag(self.keep_stop)),
            ("ignore_eos", flag(self.ignore_eos)),
            ("temperature", decimal(self.temperature)),
            ("top_k", json!(self.top_k)),
            ("top_p", decimal(self.top_p)),
            ("min_p", decimal(self.min_p)),
            ("repetition_penalty", decimal(self.repetition_penalty)),
            ("presence_penalty", decimal(self.presence_penalty)),
            ("frequency_penalty", decimal(self.frequency_penalty)),
            ("repeat_last_n", json!(self.penalty_window)),
            ("logit_bias", list(self.logit_bias.iter().map(bias))),
            ("seed", json!(self.seed)),
            ("logprobs", flag(self.logprobs.is_some())),
            ("top_logprobs", json!(self.logprobs)),
            ("enable_thinking", json!(self.thinking)),
            ("reasoning_effort", json!(self.reasoning_effort)),
            ("reasoning_budget", json!(self.reasoning_budget)),
            ("include_reasoning", json!(self.hide_reasoning.then_some(false))),
            ("chat_template_kwargs", json!((!variables.is_empty()).then_some(variables))),
            ("cache_salt", json!(self.cache_salt)),
            ("pcie_frac", decimal(self.pcie_frac)),
        ];
        Ok(object(fields.into_iter().chain(constraint).chain(next_turn), &Map::new()))
    }
}

fn part(part: &ContentPart) -> Value {
    match part {
        ContentPart::Text(text) => json!({"type": "text", "text": text}),
        ContentPart::Image(image) => json!({"type": "image_url", "image_url": {"url": image.to_url()}}),
    }
}

fn message(message: &Message) -> Value {
    let content = match &message.content[..] {
        [] => Value::Null,
        [ContentPart::Text(text)] => json!(text),
        parts => parts.iter().map(part).collect(),
    };
    let call = |ToolCall { id, name, arguments }: &ToolCall| {
        let function = json!({"name": name, "arguments": arguments});
        json!({"id": id, "type": "function", "function": function})
    };
    let fields = [
        ("role", message.role.name().into()),
        ("content", content),
        ("reasoning_content", json!(message.reasoning)),
        ("tool_calls", list(message.tool_calls.iter().map(call))),
        ("tool_call_id", json!(message.tool_call_id)),
        ("name", json!(message.name)),
    ];
    object(fields, &message.template_fields)
}

fn function(tool: &Tool) -> Value {
    let fields = [
        ("name", json!(tool.name)),
        ("description", json!(tool.description)),
        ("parameters", json!(tool.parameters)),
        ("strict", flag(tool.strict)),
    ];
    object(fields, &tool.template_fields)
}

fn tool_choice(choice: &ToolChoice) -> Value {
    let named = |name: &String| json!({"type": "function", "function": {"name": name}});
    match choice {
        ToolChoice::Auto => Value::Null,
        ToolChoice::None => "none".into(),
        _ if *choice == ToolChoice::NO_CALL => "none".into(),
        ToolChoice::Required => "required".into(),
        ToolChoice::Named(name) => named(name),
        ToolChoice::Allowed { names, required } => {
            let mode = if *required { "required" } else { "auto" };
            let tools = Value::from_iter(names.iter().map(named));
            json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}})
        }
    }
}

/// The fields that are not null, and then those of `further` that have other names.
fn object(fields: impl IntoIterator<Item = (&'static str, Value)>, further: &Map<String, Value>) -> Value {
    let set = fields.into_iter().filter(|(_, value)| !value.is_null());
    let mut object = Map::from_iter(set.map(|(name, value)| (name.to_owned(), value)));
    further.iter().for_each(|(name, value)| _ = object.entry(name).or_insert_with(|| value.clone()));
    object.into()
}

/// Null unless it has items.
fn list(items: impl Iterator<Item: Into<Value>>) -> Value {
    Some(Vec::<Value>::from_iter(items.map(Into::into))).filter(|items| !items.is_empty()).into()
}

/// Null unless it is set.
fn flag(is_set: bool) -> Value {
    is_set.then_some(true).into()
}

/// With its shortest digits, as 0.7 would be 0.699999988 once it is widened. One that JSON lacks is a string.
fn decimal(number: Option<f32>) -> Value {
    number.map(|number| number.to_string()).map_or(Value::Null, |text| text.parse().unwrap_or(Value::String(text)))
}
