//! A request on its way to the queue: parsed, translated, rendered and tokenized on the caller's thread.

use serde_json::Value;

use super::parse_json;
use crate::engine::{Reservation, Source, demand};
use crate::text::Cancellation;
use crate::{Engine, Input, Prompt, Request, Result, Stream};

/// One request before it is queued, for a server that takes requests from others. Each step first reserves its share
/// of `request_memory_mib`, and fails if that is not to be had. What the queued request does not need stays reserved
/// until this is dropped.
pub struct Submission {
    engine: Engine,
    reservation: Reservation,
    cancellation: Cancellation,
}

impl Submission {
    /// It holds nothing yet.
    pub fn new(engine: &Engine) -> Self {
        Self { engine: engine.clone(), reservation: engine.reservation(), cancellation: Cancellation::default() }
    }

    /// Lets another thread end the work on it.
    pub fn cancellation(&self) -> Cancellation {
        self.cancellation.clone()
    }

    /// Reserves this much in all, for the request's text as it arrives.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.reservation.grow_to(bytes)
    }

    /// Parses the request's text, and drops it.
    pub fn parse(&mut self, text: impl AsRef<[u8]>) -> Result<Value> {
        self.cancellation.check()?;
        // The text may lie in a buffer that has doubled, and a byte that is no UTF-8 grows to three in each copy.
        let broken: usize = text.as_ref().utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
        self.reserve(2 * text.as_ref().len() + 16 * broken + demand::parsing(text.as_ref()))?;
        let json = parse_json("the request", text.as_ref())?;
        drop(text);
        self.cancellation.check()?;
        self.reserve(demand::translating(&json))?;
        Ok(json)
    }

    /// See [`Engine::render`].
    pub fn render(&mut self, request: &Request) -> Result<Prompt> {
        self.engine.render_source(source(request)?, request, &mut self.reservation, &self.cancellation)
    }

    /// See [`Engine::submit`].
    pub fn submit(&mut self, request: &Request) -> Result<Stream> {
        self.engine.submit_source(source(request)?, request, &mut self.reservation, &self.cancellation)
    }

    /// [`Submission::submit`] for a reader that builds a response: the RAM of the events stays reserved after they
    /// are read, until the stream is dropped.
    pub fn submit_for_response(&mut self, request: &Request) -> Result<Stream> {
        self.submit(request).map(Stream::reserved_until_dropped)
    }
}

fn source(request: &Request) -> Result<Source<'_>> {
    Ok(match &request.input {
        Input::Chat(_) | Input::Messages(_) => Source::Chat(request.conversation()?),
        Input::Text(text) => Source::Text(text),
        Input::Tokens(tokens) => Source::Tokens(tokens),
    })
}

/// A [`Request`] may hold OpenAI's JSON, so it enters the engine through this module.
impl Engine {
    /// The prompt that the model would read for a request.
    pub fn render(&self, request: &Request) -> Result<Prompt> {
        Submission::new(self).render(request)
    }

    /// Checks a request and queues it. The prompt is rendered and tokenized on this thread. It fails with
    /// [`ErrorKind::Busy`](crate::ErrorKind::Busy) while other requests fill the queue or `request_memory_mib`.
    pub fn submit(&self, request: &Request) -> Result<Stream> {
        Submission::new(self).submit(request)
    }
}
