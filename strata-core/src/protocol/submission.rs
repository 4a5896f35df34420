//! A request on its way to the queue: parsed, translated, rendered and tokenized on the caller's thread.

use serde::Deserialize;
use serde_json::Value;

use super::json::{parse_json, read};
use super::openai::{Batch, Completion, Response};
use super::responses::{self, ResponseStore};
use super::{Api, ApiError, Encoder, anthropic};
use crate::engine::{Reservation, Source, demand};
use crate::error::ensure;
use crate::text::Cancellation;
use crate::{Engine, ErrorKind, Input, Prompt, Request, Result, Stream};

/// One request before it is queued, for a server that takes requests from others. Each step first reserves its share
/// of `request_memory_mib`, and fails if that is not to be had. What the queued request does not need stays reserved
/// until this is dropped.
pub struct Submission {
    pub(super) engine: Engine,
    pub(super) reservation: Reservation,
    pub(super) cancellation: Cancellation,
    store: ResponseStore,
}

/// How a client wants its answer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Delivery {
    stream: bool,
    stream_options: StreamOptions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StreamOptions {
    include_usage: bool,
}

impl Submission {
    /// It holds nothing yet.
    pub fn new(engine: &Engine) -> Self {
        Self {
            engine: engine.clone(),
            reservation: engine.reservation(),
            cancellation: Cancellation::default(),
            store: ResponseStore::new(0),
        }
    }

    /// Lets a request of [`Api::Responses`] go on from the responses in this store, and adds its own.
    pub fn with_store(self, store: ResponseStore) -> Self {
        Self { store, ..self }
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

    /// [`Api::request`], with the store's responses.
    pub fn read(&mut self, api: Api, json: Value) -> Result<Request> {
        match api {
            Api::Responses => responses::request(&json, &self.stored_items(&json)?).map(|(request, _)| request),
            _ => api.request(json),
        }
    }

    /// Reads a request and queues it. It gives a stream for each answer that the request asks for, and the encoder of
    /// their response. The RAM of the events stays reserved until the streams are dropped.
    pub fn answer(&mut self, api: Api, json: Value) -> Result<(Vec<Stream>, Encoder)> {
        let Delivery { stream, stream_options } = read("", &json)?;
        match api {
            Api::ChatCompletions | Api::Completions => {
                api.check_input(&json)?;
                self.answer_batch(Batch::read(json)?, stream, stream_options.include_usage)
            }
            Api::Messages => {
                let request = anthropic::request(&json)?;
                let response = anthropic::Response::new(self.engine.plan(), &json);
                drop(json);
                let answer = self.submit_for_response(&Request { stream_tool_calls: stream, ..request })?;
                Ok((vec![answer], Encoder::new(Box::new(response), stream, 1)))
            }
            Api::Responses => self.answer_with_store(json, stream),
        }
    }

    fn answer_batch(&mut self, batch: Batch, stream: bool, usage_apart: bool) -> Result<(Vec<Stream>, Encoder)> {
        let Batch { mut request, prompts, answers_each } = batch;
        let count = prompts.len() * answers_each;
        let capacity = self.engine.capacity();
        ensure!(
            count <= capacity,
            InvalidInput,
            "n and the prompts ask for {count} answers, but the queue holds {capacity}; raise max_queue"
        );
        let response = Response::of_prompts(&self.engine, &request, &prompts, answers_each);
        request.stream_tool_calls = stream;
        let seed = request.seed.unwrap_or_else(|| self.engine.default_seed());
        let mut streams = Vec::new();
        for prompt in prompts {
            request.input = prompt;
            for index in 0..answers_each {
                request.seed = Some(seed.wrapping_add(index as u64));
                streams.push(self.submit_for_response(&request)?);
            }
        }
        Ok((streams, Encoder::new(Box::new(Completion { response, usage_apart }), stream, count)))
    }

    fn answer_with_store(&mut self, json: Value, stream: bool) -> Result<(Vec<Stream>, Encoder)> {
        let items = self.stored_items(&json)?;
        let (request, tools) = responses::request(&json, &items)?;
        let response = responses::Response::new(&self.engine, &self.store, json, items, tools)?;
        let mut encoder = Encoder::new(Box::new(response), stream, 1);
        match self.submit_for_response(&Request { stream_tool_calls: stream, ..request }) {
            Ok(answer) => Ok((vec![answer], encoder)),
            // Codex recognises an overflow only as an event.
            Err(error) if stream && error.kind() == ErrorKind::ContextFull => {
                encoder.push_error(&ApiError::from(error));
                Ok((Vec::new(), encoder))
            }
            Err(error) => Err(error),
        }
    }

    fn stored_items(&mut self, json: &Value) -> Result<responses::Items> {
        let mut held = demand::translating(json);
        responses::Items::new(json, &self.store, self.engine.scope(), |text| {
            held += demand::parsing(text.as_bytes());
            self.reservation.grow_to(held)
        })
    }

    fn submit_for_response(&mut self, request: &Request) -> Result<Stream> {
        self.submit(request).map(Stream::reserved_until_dropped)
    }
}

impl Api {
    /// Reads a request for one answer. An error names the place of the fault, such as `messages[2].content[0]`.
    pub fn request(self, json: Value) -> Result<Request> {
        match self {
            Self::ChatCompletions | Self::Completions => {
                self.check_input(&json).and_then(|()| Request::from_value(json))
            }
            Self::Messages => anthropic::request(&json),
            Self::Responses => {
                let items = responses::Items::new(&json, &ResponseStore::new(0), Default::default(), |_| Ok(()))?;
                responses::request(&json, &items).map(|(request, _)| request)
            }
        }
    }

    /// OpenAI's two older routes share a reader, which takes the input of either.
    fn check_input(self, json: &Value) -> Result<()> {
        let other = if self == Self::Completions { Self::ChatCompletions } else { Self::Completions };
        let field = self.input_field();
        let is_misdirected = json[field].is_null() && !json[other.input_field()].is_null();
        ensure!(!is_misdirected, InvalidInput, "this route needs the field {field}");
        Ok(())
    }
}

pub(super) fn source(request: &Request) -> Result<Source<'_>> {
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
