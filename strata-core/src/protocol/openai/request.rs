//! From an OpenAI-style chat or completion request to a [`Request`].

use serde::Deserialize;
use serde_json::Value;

use crate::error::{ensure, error};
use crate::protocol::fields::limit;
use crate::protocol::json::{parse_json, read};
use crate::protocol::options::options;
use crate::protocol::tool_choice::tool_choice;
use crate::{Input, Request, Result};

/// As at OpenAI.
const MOST_ANSWERS: i128 = 128;

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRequest {
    messages: Option<Vec<Value>>,
    prompt: Option<Value>,
    echo: bool,
    add_special_tokens: Option<bool>,
    n: Option<i128>,
    n_cmpl: Option<i128>,
    best_of: Option<i128>,
    logprobs: Option<Value>,
    top_logprobs: Option<i128>,
    n_probs: Option<i128>,
    tools: Vec<Value>,
    tool_choice: Value,
    functions: Vec<Value>,
    function_call: Value,
}

/// What a request asks for: some answers to each of some prompts.
pub struct Batch {
    /// All but the input.
    pub request: Request,
    pub prompts: Vec<Input>,
    pub answers_each: usize,
}

impl Batch {
    pub fn read(json: Value) -> Result<Self> {
        let wire: WireRequest = read("", &json)?;
        let options = options(&json)?;
        drop(json);
        let n = wire.n.or(wire.n_cmpl).unwrap_or(1);
        ensure!((1..=MOST_ANSWERS).contains(&n), InvalidInput, "n is {n}, but must be from 1 to {MOST_ANSWERS}");
        let picks_best = wire.best_of.is_some_and(|count| count != n && count != 1);
        ensure!(!picks_best, InvalidInput, "best_of is not supported; ask for n answers with logprobs, and pick one");
        let is_default = wire.add_special_tokens.is_none_or(|adds| adds == wire.prompt.is_some());
        ensure!(is_default, InvalidInput, "add_special_tokens is not supported; send token ids as the prompt");
        let has_functions = !wire.functions.is_empty();
        ensure!(
            !has_functions || wire.tools.is_empty(),
            InvalidInput,
            "a request cannot have both functions and tools"
        );
        let request = Request {
            echo: wire.echo,
            logprobs: logprobs(wire.logprobs, limit(wire.top_logprobs.or(wire.n_probs)))?,
            tools: if has_functions { wire.functions } else { wire.tools },
            tool_choice: match wire.tool_choice {
                Value::Null => tool_choice("function_call", &wire.function_call)?,
                choice => tool_choice("tool_choice", &choice)?,
            },
            single_tool_call: options.single_tool_call || has_functions,
            has_functions,
            ..options
        };
        let prompts = match (wire.messages, wire.prompt) {
            (Some(messages), None) => vec![Input::Messages(messages)],
            (None, Some(Value::Array(prompts))) if prompts.first().is_some_and(|first| !first.is_number()) => {
                let prompt = |(index, prompt)| raw_prompt(&format!("prompt[{index}]"), prompt);
                prompts.into_iter().enumerate().map(prompt).collect::<Result<_>>()?
            }
            (None, Some(prompt)) => vec![raw_prompt("prompt", prompt)?],
            _ => return Err(error!(InvalidInput, "a request needs either messages or a prompt")),
        };
        Ok(Self { request, prompts, answers_each: n as usize })
    }
}

impl Request {
    /// Reads an OpenAI-style request for one answer: a chat if it has `messages`, a completion if it has `prompt`.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_value(parse_json("the request", text.as_bytes())?)
    }

    /// [`Request::from_json`] for JSON that is already parsed.
    pub fn from_value(value: Value) -> Result<Self> {
        let Batch { request, mut prompts, answers_each } = Batch::read(value)?;
        ensure!(answers_each == 1, InvalidInput, "n must be 1 here; send one request for each answer");
        ensure!(prompts.len() == 1, InvalidInput, "prompt must be a single one here; send one request for each");
        Ok(Self { input: prompts.remove(0), ..request })
    }
}

fn raw_prompt(place: &str, prompt: Value) -> Result<Input> {
    match prompt {
        Value::String(text) => Ok(Input::Text(text)),
        Value::Array(_) => read(place, &prompt).map(Input::Tokens),
        _ => Err(error!(InvalidInput, "{place} must be a string or a list of token ids")),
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
