//! Follows a reply token by token: what may come next, and what the tokens so far mean.

mod header;
mod parser;
mod stop;
#[cfg(test)]
mod tests;
mod utf8;

use std::collections::VecDeque;
use std::sync::Arc;

pub(super) use parser::Parser;
use stop::StopStrings;
use utf8::Utf8Decoder;

use super::grammar::Grammar;
use super::{Rules, Tokenizer};
use crate::Result;
use crate::chat::ToolCall;

/// A piece of a reply. Text comes in whole characters and is never empty.
#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    ToolCall(ToolCall),
    /// A streamed call with the start of its arguments, more of them, and its end.
    CallStart(ToolCall),
    Arguments(String),
    CallEnd,
}

/// For each row of a window in turn: [`Reply::restrict`] its logits, sample, and [`Reply::push`] the token.
/// Only accepted tokens are pushed, so drafts need no rollback.
pub struct Reply {
    tokenizer: Arc<Tokenizer>,
    decoder: Utf8Decoder,
    parser: Parser,
    stop: StopStrings,
    stop_tokens: Vec<u32>,
    keeps_stop: bool,
    /// How many more tokens must come before the reply may end.
    tokens_owed: usize,
    /// Applies from the end of the reasoning.
    grammar: Option<Grammar>,
    /// The tokens with which the model may yet open its reasoning, beside those that the grammar allows.
    opener: VecDeque<u32>,
    /// It has chosen to, and must write the rest of them.
    is_opening: bool,
    reasoning_budget: Option<usize>,
    reasoning_tokens: usize,
    /// The tokens that close the reasoning once its budget is spent.
    forced: VecDeque<u32>,
    single_call: bool,
    called_tool: bool,
    stopped: bool,
}

impl Reply {
    pub(super) fn new(
        tokenizer: Arc<Tokenizer>,
        mut parser: Parser,
        grammar: Option<Grammar>,
        rules: &Rules,
        single_call: bool,
    ) -> Result<Self> {
        parser.streams_calls = rules.streams_calls;
        let mut reply = Self {
            tokenizer,
            decoder: Utf8Decoder::default(),
            parser,
            stop: StopStrings::new(&rules.stop)?,
            stop_tokens: rules.stop_tokens.clone(),
            keeps_stop: rules.keeps_stop,
            tokens_owed: rules.min_tokens,
            grammar,
            opener: VecDeque::new(),
            is_opening: false,
            reasoning_budget: rules.reasoning_budget,
            reasoning_tokens: 0,
            forced: VecDeque::new(),
            single_call,
            called_tool: false,
            stopped: false,
        };
        reply.enforce_budget();
        Ok(reply)
    }

    /// Lets the model reason before an answer that the grammar shapes. That starts with the gap after the reasoning.
    pub(super) fn allow_reasoning(&mut self) -> Result<()> {
        let format = self.tokenizer.format;
        self.opener = self.tokenizer.encode_reply(&[format.lead, format.reasoning.open].concat()).into();
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.skip(format.gap))
    }

    /// Whether [`Reply::restrict`] can ever change a logit.
    pub fn is_constrained(&self) -> bool {
        self.grammar.is_some() || self.reasoning_budget.is_some() || self.tokens_owed > 0
    }

    /// What the request's schemas demand and the reply is not held to.
    pub fn warnings(&self) -> &[String] {
        self.grammar.as_ref().map_or(&[], |grammar| &grammar.warnings)
    }

    /// Sets the logit of every token that may not come next to minus infinity.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<()> {
        if let Some(&forced) = self.forced.front().or(self.opener.front().filter(|_| self.is_opening)) {
            logits.fill(f32::NEG_INFINITY);
            logits[forced as usize] = 0.0;
            return Ok(());
        }
        let is_reasoning = self.parser.is_reasoning();
        if let Some(grammar) = self.grammar.as_mut().filter(|_| !is_reasoning) {
            let opener = self.opener.front().map(|&token| (token as usize, logits[token as usize]));
            grammar.restrict(logits)?;
            if let Some((token, logit)) = opener {
                logits[token] = logit;
            }
        }
        if self.tokens_owed > 0 || is_reasoning && self.parser.constrained {
            let ends = [self.tokenizer.end_tokens(), &self.stop_tokens].concat();
            if (0..).zip(&*logits).any(|(token, logit)| logit.is_finite() && !ends.contains(&token)) {
                let known = ends.into_iter().filter(|&end| (end as usize) < self.tokenizer.vocabulary_size());
                known.for_each(|end| logits[end as usize] = f32::NEG_INFINITY);
            }
        }
        Ok(())
    }

    /// Takes the next token, and returns the parts that are now certain. An end token adds nothing.
    pub fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        let was_reasoning = self.parser.is_reasoning();
        self.forced.pop_front();
        if was_reasoning {
            self.reasoning_tokens += 1;
        } else {
            self.advance_grammar(token)?;
        }
        let is_stop = self.stop_tokens.contains(&token);
        let bytes = if is_stop && !self.keeps_stop { &[] } else { self.tokenizer.reply_bytes(token) };
        for character in self.decoder.push(bytes).chars() {
            // The rest of a token that closes the reasoning has not passed the grammar.
            if was_reasoning && self.parser.constrained && !self.parser.is_reasoning() {
                break;
            }
            self.parser.push(character);
        }
        self.enforce_budget();
        let mut parts = self.take_parts();
        if !parts.is_empty() {
            self.opener.clear();
        }
        self.tokens_owed = self.tokens_owed.saturating_sub(1);
        if is_stop {
            parts.extend(self.finish());
            self.stopped = true;
        }
        Ok(parts)
    }

    /// Ends the reply, for whatever reason, and returns what was held back.
    pub fn finish(&mut self) -> Vec<Part> {
        self.decoder.finish().chars().for_each(|character| self.parser.push(character));
        self.parser.finish();
        let mut parts = self.take_parts();
        parts.extend(text_part(self.stop.flush()));
        parts
    }

    /// Whether the reply has ended by itself: at a stop string or token, or after the only call that it may make.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.stop.met.as_deref()
    }

    pub fn called_tool(&self) -> bool {
        self.called_tool
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    fn advance_grammar(&mut self, token: u32) -> Result<()> {
        let Some(grammar) = &mut self.grammar else { return Ok(()) };
        if self.opener.pop_front() != Some(token) {
            self.opener.clear();
        } else if self.is_opening || self.opener.is_empty() || !grammar.allows(token)? {
            self.is_opening = true;
            self.parser.may_reason = true;
            return grammar.restart();
        }
        grammar.advance(token)
    }

    fn enforce_budget(&mut self) {
        if !self.parser.is_reasoning() {
            self.forced.clear();
        } else if self.forced.is_empty() && self.reasoning_budget.is_some_and(|budget| self.reasoning_tokens >= budget)
        {
            let format = self.tokenizer.format;
            self.forced = self.tokenizer.encode_reply(&[format.padding, format.reasoning.close].concat()).into();
        }
    }

    fn take_parts(&mut self) -> Vec<Part> {
        let mut parts = Vec::new();
        for part in self.parser.take_parts() {
            match part {
                _ if self.stopped => break,
                Part::Reasoning(_) | Part::Arguments(_) => parts.push(part),
                Part::Text(_) if self.tokens_owed > 0 => parts.push(part),
                Part::Text(text) => {
                    let (mut certain, stopped) = self.stop.push(&text);
                    certain.extend(self.stop.met.as_deref().filter(|_| self.keeps_stop));
                    parts.extend(text_part(certain));
                    self.stopped = stopped;
                }
                Part::ToolCall(_) | Part::CallStart(_) => {
                    self.called_tool = true;
                    self.stopped = self.single_call && matches!(part, Part::ToolCall(_));
                    parts.extend(text_part(self.stop.flush()));
                    parts.push(part);
                }
                Part::CallEnd => self.stopped = self.single_call,
            }
        }
        parts
    }
}

fn text_part(text: String) -> Option<Part> {
    (!text.is_empty()).then_some(Part::Text(text))
}
