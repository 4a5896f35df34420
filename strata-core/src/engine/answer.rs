//! One answer as it is written: from logits to tokens, and from tokens to events.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::budget::Reservation;
use super::stream::Channel;
use super::{Done, Event, FinishReason, Request, Timings, Token, Usage};
use crate::Result;
use crate::backend::{Counters, MAX_WINDOW};
use crate::decode::{Logits, Output, Sampler, Tally, Writer, likeliest, log_probability};
use crate::model::Model;
use crate::prefill::Suspension;
use crate::text::{Language, Part, Reply};

pub struct Answer {
    pub channel: Arc<Channel>,
    pub pcie_share: Option<f32>,
    /// Text that is sent once the prompt is read.
    pub echo: String,
    /// Whether each token of the prompt gets an event, and so needs the logits before it.
    pub scores_prompt: bool,
    /// The backend's counters when its prompt had been read.
    pub counters: Counters,
    /// Set while it waits for memory in mid-answer.
    pub suspended: Option<(Suspension, Tally)>,
    language: Arc<Language>,
    sampler: Sampler,
    reply: Reply,
    /// Minus infinity for each token that the reply may not take next; empty if it is free.
    mask: Vec<f32>,
    logprobs: Option<usize>,
    ignore_eos: bool,
    hide_reasoning: bool,
    most_tokens: usize,
    /// Whether the model or a stop string has ended it.
    stopped: bool,
    events: Vec<Event>,
    usage: Usage,
    submitted: Instant,
    started: Instant,
    first_token: Option<Instant>,
    /// For all of this, and for the prompt.
    _reservation: Reservation,
}

impl Answer {
    pub fn new(
        request: &Request,
        language: Arc<Language>,
        sampler: Sampler,
        reply: Reply,
        context_left: usize,
        channel: Arc<Channel>,
        reservation: Reservation,
    ) -> Self {
        Self {
            channel,
            pcie_share: request.pcie_frac,
            echo: String::new(),
            scores_prompt: request.scores_prompt(),
            counters: Counters::default(),
            suspended: None,
            mask: vec![0.0; if reply.is_constrained() { language.tokenizer().vocabulary_size() } else { 0 }],
            language,
            sampler,
            reply,
            logprobs: request.logprobs,
            ignore_eos: request.ignore_eos,
            hide_reasoning: request.hide_reasoning,
            most_tokens: request.max_tokens.map_or(context_left, |most| most.min(context_left)),
            stopped: false,
            events: Vec::new(),
            usage: Usage::default(),
            submitted: Instant::now(),
            started: Instant::now(),
            first_token: None,
            _reservation: reservation,
        }
    }

    /// The request got its slot at `started`.
    pub fn start(&mut self, started: Instant, prompt_tokens: usize, cached_tokens: usize) {
        self.started = started;
        self.usage = Usage { prompt_tokens, cached_tokens, ..Usage::default() };
        self.report_progress(cached_tokens);
    }

    /// Those that it has written.
    pub fn tokens(&self) -> usize {
        self.usage.completion_tokens
    }

    /// Takes in a pass over these positions of the prompt. After the last, the model's first output is that of the
    /// prompt's last token.
    pub fn follow(&mut self, model: &mut Model, prompt: &[u32], pass: Range<usize>) -> Result<()> {
        if self.suspended.is_some() {
            return Ok(());
        }
        if self.scores_prompt {
            self.score(model, prompt, pass.clone())?;
        }
        self.report_progress(pass.end);
        if pass.end == prompt.len() && !self.echo.is_empty() {
            self.events.push(Event::Text(std::mem::take(&mut self.echo)));
        }
        if !self.events.is_empty() {
            self.flush();
        }
        Ok(())
    }

    fn score(&mut self, model: &mut Model, prompt: &[u32], pass: Range<usize>) -> Result<()> {
        if pass.start == 0 {
            self.events.push(Event::Token(Token { id: prompt[0], logprob: f32::NAN, top: Vec::new() }));
        }
        for (row, &id) in prompt[pass.start + 1..].iter().take(pass.len()).enumerate() {
            if row > 0 && row % MAX_WINDOW == 0 {
                model.more_logits(row..pass.len().min(row + MAX_WINDOW))?;
            }
            self.report_token(&mut Output::new(model.backend(), row % MAX_WINDOW)?, id)?;
        }
        if pass.end == prompt.len() { model.more_logits(pass.len() - 1..pass.len()) } else { Ok(()) }
    }

    fn report_token(&mut self, logits: &mut dyn Logits, id: u32) -> Result<()> {
        if let Some(count) = self.logprobs {
            let token = Token { id, logprob: log_probability(logits, id)?, top: likeliest(logits, count)? };
            self.events.push(Event::Token(token));
        }
        Ok(())
    }

    fn report_parts(&mut self, parts: Vec<Part>) {
        self.events.extend(parts.into_iter().filter_map(|part| match part {
            Part::Reasoning(text) => (!self.hide_reasoning).then_some(Event::Reasoning(text)),
            Part::Text(text) => Some(Event::Text(text)),
            Part::ToolCall(call) => Some(Event::ToolCall(call)),
            Part::CallStart(call) => Some(Event::ToolCallStart(call)),
            Part::Arguments(text) => Some(Event::ToolArguments(text)),
            Part::CallEnd => None,
        }));
    }

    fn report_progress(&self, read: usize) {
        self.channel.send([Event::Progress { read, total: self.usage.prompt_tokens }], self.usage);
    }

    /// Sends what was held back, and returns the last event.
    pub fn finish(&mut self, tally: Tally) -> Done {
        let parts = self.reply.finish();
        self.report_parts(parts);
        self.flush();
        let reason = match (self.stopped || self.reply.is_stopped(), self.reply.called_tool()) {
            (true, true) => FinishReason::ToolCalls,
            (true, false) => FinishReason::Stop,
            (false, _) if self.remaining() == 0 => FinishReason::Length,
            (false, _) => FinishReason::Cancelled,
        };
        let first_token = self.first_token.unwrap_or_else(Instant::now);
        let Tally { windows, drafts_offered, drafts_accepted, verifying, sampling, drafting } = tally;
        let timings = Timings {
            queued: self.started - self.submitted,
            prompt: first_token - self.started,
            decode: first_token.elapsed(),
            verifying,
            sampling,
            drafting,
            windows,
            drafts_offered,
            drafts_accepted,
        };
        let stop_string = self.reply.stop_string().map(str::to_owned);
        Done { reason, stop_string, usage: self.usage, timings, warnings: self.reply.warnings().to_vec() }
    }

    fn pick(&mut self, logits: &mut dyn Logits, position: usize) -> Result<u32> {
        let token = self.sampler.pick(logits, position)?;
        if self.mask.is_empty() {
            return Ok(token);
        }
        self.mask.fill(0.0);
        self.reply.restrict(&mut self.mask)?;
        let allowed = |token: u32| self.mask.get(token as usize) == Some(&0.0);
        if allowed(token) { Ok(token) } else { self.sampler.pick_among(logits, position, &allowed) }
    }
}

impl Writer for Answer {
    fn write(&mut self, logits: &mut dyn Logits, position: usize) -> Result<u32> {
        self.first_token.get_or_insert_with(Instant::now);
        let id = self.pick(logits, position)?;
        self.sampler.accept(id);
        self.report_token(logits, id)?;
        let parts = self.reply.push(id)?;
        self.report_parts(parts);
        self.usage.completion_tokens += 1;
        self.usage.reasoning_tokens = self.reply.reasoning_tokens();
        self.stopped = self.reply.is_stopped() || !self.ignore_eos && self.language.tokenizer().is_end(id);
        Ok(id)
    }

    fn remaining(&self) -> usize {
        if self.stopped { 0 } else { self.most_tokens - self.usage.completion_tokens }
    }

    fn sampler(&mut self) -> &mut Sampler {
        &mut self.sampler
    }

    fn flush(&mut self) {
        self.channel.send(self.events.drain(..), self.usage);
    }
}
