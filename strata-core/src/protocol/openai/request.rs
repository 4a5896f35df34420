//! From an OpenAI-style chat or completion request to a [`Request`].

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::error::{ensure, error};
use crate::protocol::fields::{AnswerFormat, Strings, TemplateVariables, limit, seed, top_k};
use crate::protocol::json::{parse_json, read};
use crate::{Constraint, Input, Request, Result, ToolChoice};

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRequest {
    messages: Option<Vec<Value>>,
    prompt: Option<Value>,
    max_completion_tokens: Option<i128>,
    max_tokens: Option<i128>,
    n_predict: Option<i128>,
    stop: Strings,
    ignore_eos: bool,
    temperature: Option<f32>,
    top_k: Option<i128>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    repeat_penalty: Option<f32>,
    repeat_last_n: Option<i128>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<Value>,
    seed: Option<i128>,
    logprobs: Option<Value>,
    top_logprobs: Option<i128>,
    tools: Vec<Value>,
    tool_choice: Option<WireToolChoice>,
    parallel_tool_calls: Option<bool>,
    response_format: Option<AnswerFormat>,
    json_schema: Option<Value>,
    regex: Option<String>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<String>,
    reasoning_budget: Option<i128>,
    thinking_budget: Option<i128>,
    chat_template_kwargs: TemplateVariables,
    cache_salt: Option<String>,
    pcie_frac: Option<f32>,

    // These are refused unless they ask for nothing.
    n: Option<i128>,
    best_of: Option<i128>,
    echo: bool,
    suffix: String,

    // These do not bear on the answer, but a slip for one is still pointed out.
    #[serde(rename = "model")]
    _model: IgnoredAny,
    #[serde(rename = "stream")]
    _stream: IgnoredAny,
    #[serde(rename = "stream_options")]
    _stream_options: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum WireToolChoice {
    Auto,
    None,
    Required,
    #[serde(rename = "an object")]
    Named {
        function: Named,
    },
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Request {
    /// Reads an OpenAI-style request: a chat if it has `messages`, a completion if it has `prompt`.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_value(parse_json("the request", text.as_bytes())?)
    }

    /// [`Request::from_json`] for JSON that is already parsed.
    pub fn from_value(value: Value) -> Result<Self> {
        let wire: WireRequest = read("", &value)?;
        drop(value);
        for (name, count) in [("n", wire.n), ("best_of", wire.best_of)] {
            ensure!(count.unwrap_or(1) == 1, InvalidInput, "{name} must be 1; send one request for each answer");
        }
        ensure!(!wire.echo, InvalidInput, "echo is not supported");
        ensure!(wire.suffix.is_empty(), InvalidInput, "suffix is not supported");
        let schema = AnswerFormat::schema(wire.response_format, "response_format")?.or(wire.json_schema);
        let is_held_twice = schema.is_some() && wire.regex.is_some();
        ensure!(!is_held_twice, InvalidInput, "an answer cannot be held to both a schema and a regex");
        Ok(Self {
            input: match (wire.messages, wire.prompt) {
                (Some(messages), None) => Input::Messages(messages),
                (None, Some(prompt)) => raw_prompt(prompt)?,
                _ => return Err(error!(InvalidInput, "a request needs either messages or a prompt")),
            },
            max_tokens: limit(wire.max_completion_tokens.or(wire.max_tokens).or(wire.n_predict)),
            stop: wire.stop.into(),
            ignore_eos: wire.ignore_eos,
            temperature: wire.temperature,
            top_k: top_k(wire.top_k),
            top_p: wire.top_p,
            min_p: wire.min_p,
            repetition_penalty: wire.repetition_penalty.or(wire.repeat_penalty),
            presence_penalty: wire.presence_penalty,
            frequency_penalty: wire.frequency_penalty,
            penalty_window: wire.repeat_last_n.map(|count| limit(Some(count)).unwrap_or(usize::MAX)),
            logit_bias: wire.logit_bias.map_or(Ok(Vec::new()), logit_bias)?,
            seed: seed(wire.seed),
            logprobs: logprobs(wire.logprobs, limit(wire.top_logprobs))?,
            tools: wire.tools,
            tool_choice: match wire.tool_choice {
                None | Some(WireToolChoice::Auto) => ToolChoice::Auto,
                Some(WireToolChoice::None) => ToolChoice::None,
                Some(WireToolChoice::Required) => ToolChoice::Required,
                Some(WireToolChoice::Named { function }) => ToolChoice::Named(function.name),
            },
            single_tool_call: wire.parallel_tool_calls == Some(false),
            constraint: schema.map(Constraint::JsonSchema).or(wire.regex.map(Constraint::Regex)),
            thinking: wire.enable_thinking.or(wire.chat_template_kwargs.enable_thinking),
            reasoning_effort: wire.reasoning_effort,
            reasoning_budget: limit(wire.reasoning_budget.or(wire.thinking_budget)),
            template_variables: wire.chat_template_kwargs.others,
            cache_salt: wire.cache_salt,
            pcie_frac: wire.pcie_frac,
        })
    }
}

fn raw_prompt(prompt: Value) -> Result<Input> {
    match prompt {
        Value::String(text) => Ok(Input::Text(text)),
        // A batch of one.
        Value::Array(mut items) if items.len() == 1 && !items[0].is_number() => raw_prompt(items.remove(0)),
        Value::Array(_) => read("prompt", &prompt).map(Input::Tokens),
        _ => Err(error!(InvalidInput, "prompt must be a string or a list of token ids")),
    }
}

/// `{"id": bias}`, or `[[id, bias]]`, where `false` bans the token.
fn logit_bias(biases: Value) -> Result<Vec<(u32, f32)>> {
    let pair = |token: &Value, bias: &Value| {
        let bias = if bias == false { f32::NEG_INFINITY } else { read("each bias in logit_bias", bias)? };
        Ok((read("each key of logit_bias", token)?, bias))
    };
    match &biases {
        Value::Object(entries) => entries.iter().map(|(token, bias)| pair(&token.as_str().into(), bias)).collect(),
        Value::Array(pairs) => pairs.iter().map(|entry| pair(&entry[0], &entry[1])).collect(),
        _ => Err(error!(InvalidInput, "logit_bias must be an object from token ids to numbers")),
    }
}

/// Chats send a flag and `top_logprobs`; completions send the count itself.
fn logprobs(logprobs: Option<Value>, top: Option<usize>) -> Result<Option<usize>> {
    let Some(value) = logprobs else { return Ok(top.filter(|&top| top > 0)) };
    match read::<u32>("logprobs", &value) {
        Ok(count) => Ok(top.or(Some(count as usize))),
        Err(_) => Ok(read::<bool>("logprobs", &value)?.then(|| top.unwrap_or(0))),
    }
}
