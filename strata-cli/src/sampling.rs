//! The flags that say how to answer. Each is named as the field of a request is.

use clap::Args;
use clap::builder::BoolishValueParser;
use strata_core::Request;

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct Sampling {
    /// The most tokens in an answer
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The fewest
    #[arg(long, value_name = "N")]
    min_tokens: Option<usize>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// End the answer at these tokens too
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    stop_token_ids: Vec<u32>,
    /// Go on past the model's own end
    #[arg(long, value_name = "on|off", num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    ignore_eos: Option<bool>,
    /// 0 always picks the likeliest token [default: the run config's, else the model's]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Keep so many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens until their probabilities add up to this
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens that are at least this share as likely as the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the answer; 1 is off
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Subtracted from the logits of tokens in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtracted for each time that a token is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// The penalties count only the last so many tokens
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<usize>,
    /// Add to a token's logit, where -inf bans it; several take commas
    #[arg(long, value_name = "ID=BIAS", value_delimiter = ',', value_parser = token_and_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same answer
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Reason before answering, where the model can
    #[arg(long, value_name = "on|off", num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// The same as --thinking=off
    #[arg(long, conflicts_with = "thinking")]
    no_thinking: bool,
    /// How hard to reason, such as low, medium or high
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// The most tokens of reasoning
    #[arg(long, value_name = "N")]
    reasoning_budget: Option<usize>,
}

fn token_and_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let pair = text.split_once('=').and_then(|(token, bias)| token.trim().parse().ok().zip(bias.trim().parse().ok()));
    pair.ok_or("expected a token's id, = and a number")
}

impl Sampling {
    /// Overrides what the flags set, and leaves the rest.
    pub fn apply(&self, request: &mut Request) {
        request.max_tokens = self.max_tokens.or(request.max_tokens);
        request.min_tokens = self.min_tokens.unwrap_or(request.min_tokens);
        request.ignore_eos = self.ignore_eos.unwrap_or(request.ignore_eos);
        request.temperature = self.temperature.or(request.temperature);
        request.top_k = self.top_k.or(request.top_k);
        request.top_p = self.top_p.or(request.top_p);
        request.min_p = self.min_p.or(request.min_p);
        request.repetition_penalty = self.repetition_penalty.or(request.repetition_penalty);
        request.presence_penalty = self.presence_penalty.or(request.presence_penalty);
        request.frequency_penalty = self.frequency_penalty.or(request.frequency_penalty);
        request.penalty_window = self.repeat_last_n.or(request.penalty_window);
        request.seed = self.seed.or(request.seed);
        let by_effort = self.reasoning_effort.as_ref().map(|effort| effort != "none");
        request.thinking = self.no_thinking.then_some(false).or(self.thinking).or(by_effort).or(request.thinking);
        request.reasoning_effort = self.reasoning_effort.clone().or(request.reasoning_effort.take());
        request.reasoning_budget = self.reasoning_budget.or(request.reasoning_budget);
        if !self.stop.is_empty() {
            request.stop.clone_from(&self.stop);
        }
        if !self.stop_token_ids.is_empty() {
            request.stop_tokens.clone_from(&self.stop_token_ids);
        }
        if !self.logit_bias.is_empty() {
            request.logit_bias.clone_from(&self.logit_bias);
        }
    }
}
