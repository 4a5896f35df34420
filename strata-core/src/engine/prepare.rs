//! From a request to a job in the queue. It is rendered and tokenized on the caller's thread, within the RAM budget.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::answer::Answer;
use super::budget::Reservation;
use super::queue::Task;
use super::request::Source;
use super::stream::Channel;
use super::{Engine, Inner, Request, Stream, demand};
use crate::Result;
use crate::decode::Sampler;
use crate::images::Placement;
use crate::text::{Cancellation, Chat, Prompt, Reply, ScopeId};

/// An answer without `max_tokens` reserves RAM for this many tokens at first, and more as it goes.
const EXPECTED_TOKENS: usize = 32_768;

impl Engine {
    /// An empty share of the RAM for requests.
    pub(crate) fn reservation(&self) -> Reservation {
        Reservation::empty(self.inner.budget.clone())
    }

    /// The seed of a request that names none.
    pub(crate) fn default_seed(&self) -> u64 {
        if self.inner.reproducible { 0 } else { RandomState::new().hash_one(()) }
    }

    /// The most requests that can be active or waiting.
    pub(crate) fn capacity(&self) -> usize {
        self.inner.thread.queue.capacity
    }

    pub(crate) fn render_source(
        &self,
        source: Source,
        request: &Request,
        reservation: &mut Reservation,
        cancellation: &Cancellation,
    ) -> Result<Prompt> {
        reservation.grow_to(demand::rendering(&source, request, usize::MAX))?;
        self.info().render_source(source, request, cancellation)
    }

    /// The queued job takes what it needs out of `reservation`.
    pub(crate) fn submit_source(
        &self,
        source: Source,
        request: &Request,
        reservation: &mut Reservation,
        cancellation: &Cancellation,
    ) -> Result<Stream> {
        let Inner { thread, plan, info, longest_token, .. } = &*self.inner;
        let language = self.language();
        request.check(plan.vocabulary)?;
        if let Source::Text(text) = source {
            language.tokenizer().check_length(text, plan.context)?;
        }
        thread.queue.check_capacity()?;
        let rules = demand::rules(&source, request, plan.vocabulary);
        reservation.grow_to(rules + demand::rendering(&source, request, (plan.context + 1) * longest_token))?;
        let scope = self.salted_scope(request.cache_salt.as_deref());
        let (prompt, placements, reply, echo) = self.prepare(source, request, scope.id(), cancellation)?;
        cancellation.check()?;
        self.check_prompt(&prompt, usize::from(request.max_tokens != Some(0)))?;

        let images = self.read_images(scope, placements, cancellation)?;

        let context_left = plan.context - prompt.len();
        let expected_tokens = request.max_tokens.unwrap_or(EXPECTED_TOKENS).min(context_left);
        let answering = rules + demand::answering(request, prompt.len()) + echo.len();
        let echoed_tokens = if request.echo { prompt.len() } else { 0 };
        let events = demand::events(request, prompt.len(), echoed_tokens + expected_tokens);
        reservation.grow_to(answering + events)?;
        let channel = Arc::new(Channel::new(reservation.split_off(events)));
        let sampler = Sampler::new(request.sampling(&info.sampling(self.default_seed())), &prompt);
        let reservation = reservation.split_off(answering);
        let mut answer =
            Answer::new(request, language.clone(), sampler, reply, context_left, channel.clone(), reservation);
        answer.echo = echo;
        self.enqueue(scope, prompt, images, Task::Answer(Box::new(answer)))?;
        Ok(Stream::new(channel, self.clone()))
    }

    /// The prompt, its images, the reader of its reply, and the text to echo.
    fn prepare(
        &self,
        source: Source,
        request: &Request,
        scope: &ScopeId,
        cancellation: &Cancellation,
    ) -> Result<(Vec<u32>, Vec<Placement>, Reply, String)> {
        let rules = request.rules();
        let (tokens, echo) = match source {
            Source::Chat(conversation) => {
                let (chat, mut images) = self.info().chat(request, conversation)?;
                let chat = Chat { context: Some(self.plan().context), ..chat };
                let (tokens, reply) = self.language().chat_until(&chat, &rules, Some(scope), cancellation)?;
                let tokens = self.info().place_images(tokens, &mut images)?;
                return Ok((tokens, images, reply, if request.echo { chat.prefill()? } else { String::new() }));
            }
            Source::Text(text) => (
                self.tokenizer().encode_prompt_until(text, Some(scope), cancellation)?,
                request.echo.then(|| text.to_owned()),
            ),
            Source::Tokens(tokens) if request.echo => {
                self.check_prompt(tokens, 0)?;
                (tokens.into(), Some(self.tokenizer().decode(tokens, true)?))
            }
            Source::Tokens(tokens) => (tokens.into(), None),
        };
        Ok((tokens, Vec::new(), self.language().completion_until(&rules, cancellation)?, echo.unwrap_or_default()))
    }
}
