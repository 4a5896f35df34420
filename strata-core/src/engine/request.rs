//! What a caller asks of an engine.

use serde_json::{Map, Value};

use crate::Result;
use crate::chat::{Conversation, NextTurn, ToolChoice};
use crate::decode::Sampling;
use crate::error::ensure;
use crate::text::{Chat, Constraint, Rules};

const MOST_TOP_LOGPROBS: usize = 256;
const MOST_STOP_TOKENS: usize = 256;
/// No grammar may be longer, so no RAM is reserved to compile one.
const LONGEST_GRAMMAR: usize = 4 << 20;

/// What the model continues.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Input {
    /// A conversation, which the model's chat template renders. Control strings within it stay text.
    Chat(Conversation),
    /// The same as OpenAI-style messages, which are read into a [`Conversation`] on submission.
    Messages(Vec<Value>),
    /// Raw text, in which control strings such as `<|im_end|>` count.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
}

impl Default for Input {
    fn default() -> Self {
        Self::Messages(Vec::new())
    }
}

/// An [`Input`] once any JSON in it has been read.
pub(crate) enum Source<'a> {
    Chat(Conversation),
    Text(&'a str),
    Tokens(&'a [u32]),
}

/// One prompt and how to answer it. A sampling option left at `None` takes the value that the model's file suggests.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The prompt.
    pub input: Input,
    /// What follows a conversation's last message.
    pub next_turn: NextTurn,
    /// The answer's text starts with the raw prompt, or with the message that it continues. With `logprobs`, a raw
    /// prompt's tokens come first, each with its log-probability.
    pub echo: bool,
    /// The most tokens in the answer. The end of the context limits it too. With 0, the prompt is only cached.
    pub max_tokens: Option<usize>,
    /// Neither an end token nor a stop string ends the answer before it has so many tokens.
    pub min_tokens: usize,
    /// The answer ends before the first of these strings.
    pub stop: Vec<String>,
    /// It also ends before any of these tokens.
    pub stop_tokens: Vec<u32>,
    /// The string or token that ends the answer is a part of its text.
    pub keep_stop: bool,
    /// Goes on past the model's end token, for benchmarks.
    pub ignore_eos: bool,

    /// 0 always picks the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens until their probabilities add up to this.
    pub top_p: Option<f32>,
    /// Keeps the tokens that are at least this share as likely as the best.
    pub min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the answer; 1 is off.
    pub repetition_penalty: Option<f32>,
    /// Subtracted from the logits of tokens in the answer.
    pub presence_penalty: Option<f32>,
    /// Subtracted from a token's logit for each time that it is in the answer.
    pub frequency_penalty: Option<f32>,
    /// With this, the three penalties count only the last so many tokens, of the prompt and the answer alike.
    pub penalty_window: Option<usize>,
    /// Added to these tokens' logits. Minus infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same answer. Without one it is random, or 0 with the setting `reproducible`.
    pub seed: Option<u64>,
    /// Asks for an [`Event::Token`](crate::Event::Token) for each token, with this many of the likeliest beside it.
    pub logprobs: Option<usize>,

    /// Tools besides those of an [`Input::Chat`], in OpenAI's style:
    /// `{"type": "function", "function": {"name", "description", "parameters"}}`.
    pub tools: Vec<Value>,
    /// Whether the model must call one.
    pub tool_choice: ToolChoice,
    /// Ends the answer after its first tool call.
    pub single_tool_call: bool,
    /// Asks for calls in pieces, from [`Event::ToolCallStart`](crate::Event::ToolCallStart) on.
    pub stream_tool_calls: bool,
    /// The tools came as OpenAI's older `functions`, so a [`Response`](crate::Response) has a `function_call`.
    pub(crate) has_functions: bool,
    /// Holds the answer to a JSON Schema, a regular expression or a grammar.
    pub constraint: Option<Constraint>,

    /// Turns reasoning on or off, where the chat template can.
    pub thinking: Option<bool>,
    /// How hard to reason, such as `low`, `medium` or `high`.
    pub reasoning_effort: Option<String>,
    /// The most tokens of reasoning, after which the model is made to answer.
    pub reasoning_budget: Option<usize>,
    /// Leaves the reasoning out of the events.
    pub hide_reasoning: bool,
    /// Further inputs of the chat template.
    pub template_variables: Map<String, Value>,

    /// The prompt shares cached prefixes only with those of the same salt, within the scope of the engine's handle
    /// ([`Engine::scoped`](crate::Engine::scoped)).
    pub cache_salt: Option<String>,
    /// Overrides the setting `pcie_frac` while this request is answered.
    pub pcie_frac: Option<f32>,
}

impl Request {
    /// A request for this prompt, with everything else at its default.
    pub fn new(input: Input) -> Self {
        Self { input, ..Self::default() }
    }

    pub(super) fn chat(&self, Conversation { messages, tools }: Conversation) -> Chat {
        // Small models answer far better without tools in sight. Only an agent's long prefix is worth showing them for.
        let hides_tools =
            self.tool_choice == ToolChoice::NO_CALL && messages.iter().all(|message| message.tool_calls.is_empty());
        Chat {
            messages,
            tools,
            tool_choice: if hides_tools { ToolChoice::None } else { self.tool_choice.clone() },
            next_turn: self.next_turn,
            single_call: self.single_tool_call,
            thinking: self.thinking,
            effort: self.reasoning_effort.clone(),
            variables: self.template_variables.clone(),
            context: None,
        }
    }

    pub(super) fn rules(&self) -> Rules {
        Rules {
            stop: self.stop.clone(),
            stop_tokens: self.stop_tokens.clone(),
            keeps_stop: self.keep_stop,
            min_tokens: self.min_tokens,
            streams_calls: self.stream_tool_calls,
            constraint: self.constraint.clone(),
            reasoning_budget: self.reasoning_budget,
        }
    }

    pub(super) fn sampling(&self, defaults: &Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            penalty_window: self.penalty_window,
            bias: self.logit_bias.clone(),
            seed: self.seed.unwrap_or(defaults.seed),
        }
    }

    /// Whether a raw prompt's tokens get log-probabilities too.
    pub(crate) fn scores_prompt(&self) -> bool {
        self.echo && self.logprobs.is_some() && matches!(self.input, Input::Text(_) | Input::Tokens(_))
    }

    /// Checks every number against its range, as submitting it does. `vocabulary` is that of the [`Plan`](crate::Plan).
    pub fn check(&self, vocabulary: usize) -> Result<()> {
        let numbers = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -100.0, 100.0),
            ("frequency_penalty", self.frequency_penalty, -100.0, 100.0),
            ("pcie_frac", self.pcie_frac, 0.0, 1.0),
        ];
        for (name, value, least, most) in numbers {
            let value = value.unwrap_or(least);
            ensure!(
                (least..=most).contains(&value),
                InvalidInput,
                "{name} is {value}, but must be from {least} to {most}"
            );
        }
        for &(token, bias) in &self.logit_bias {
            let known = (token as usize) < vocabulary;
            ensure!(known, InvalidInput, "logit_bias names token {token}, but the vocabulary has {vocabulary}");
            ensure!(bias <= 1e9, InvalidInput, "logit_bias is {bias} for token {token}, but must be at most 1e9");
        }
        if let Some(constraint @ (Constraint::Regex(source) | Constraint::Grammar(source))) = &self.constraint {
            let name = if matches!(constraint, Constraint::Regex(_)) { "regex" } else { "grammar" };
            let bytes = source.len();
            ensure!(
                bytes <= LONGEST_GRAMMAR,
                InvalidInput,
                "{name} has {bytes} bytes, more than the limit of {LONGEST_GRAMMAR}"
            );
        }
        let are_known = self.stop_tokens.iter().all(|&token| (token as usize) < vocabulary);
        ensure!(are_known, InvalidInput, "stop_token_ids names a token beyond the vocabulary of {vocabulary}");
        let are_few = self.stop_tokens.len() <= MOST_STOP_TOKENS;
        ensure!(are_few, InvalidInput, "stop_token_ids has more than the limit of {MOST_STOP_TOKENS} tokens");
        let can_be_met = self.max_tokens.is_none_or(|most| self.min_tokens <= most);
        ensure!(can_be_met, InvalidInput, "min_tokens is more than max_tokens");
        let top = self.logprobs.unwrap_or(0);
        ensure!(
            top <= MOST_TOP_LOGPROBS,
            InvalidInput,
            "{top} top logprobs are more than the limit of {MOST_TOP_LOGPROBS}"
        );
        Ok(())
    }
}
