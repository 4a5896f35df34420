//! From a caller's inputs to a batch of embeddings in the queue.

use std::sync::mpsc::sync_channel;

use super::budget::Reservation;
use super::pooling::Embedding;
use super::queue::Task;
use super::request::Source;
use super::{Engine, Input, Request, demand};
use crate::Result;
use crate::error::{ensure, error};
use crate::text::Cancellation;

/// As at OpenAI.
const MOST_INPUTS: usize = 2048;
/// A value as a float, and as JSON in a buffer that doubles.
const VALUE_BYTES: usize = 36;

/// What [`Engine::embed`] does to each pooled vector.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Keeps only the first so many values, for a model that was trained to allow that.
    pub dimensions: Option<usize>,
    /// Then scales the vector to a length of 1. It is on by default.
    pub normalize: bool,
}

impl Default for EmbedOptions {
    fn default() -> Self {
        Self { dimensions: None, normalize: true }
    }
}

/// The embeddings of some inputs.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Embeddings {
    /// One for each input, in their order.
    pub vectors: Vec<Vec<f32>>,
    /// The tokens of all inputs.
    pub prompt_tokens: usize,
}

impl Engine {
    /// An embedding for each [`Input::Text`] or [`Input::Tokens`]. A text gets the start and end tokens that the
    /// file asks for, and control strings within it stay text. The inputs take turns with other requests.
    pub fn embed(&self, inputs: &[Input], options: EmbedOptions) -> Result<Embeddings> {
        self.embed_until(inputs, options, &mut self.reservation(), &Cancellation::default())
    }

    pub(crate) fn embed_until(
        &self,
        inputs: &[Input],
        options: EmbedOptions,
        reservation: &mut Reservation,
        cancellation: &Cancellation,
    ) -> Result<Embeddings> {
        let info = self.info();
        let (pooling, width) = info.pooling.zip(info.embedding_dimensions).ok_or_else(|| {
            error!(
                InvalidInput,
                "{} gives no embeddings, as its file names no pooling; use an embedding model, or set pooling",
                info.name
            )
        })?;
        let count = inputs.len();
        ensure!((1..=MOST_INPUTS).contains(&count), InvalidInput, "input has {count} items, not 1 to {MOST_INPUTS}");
        let dimensions = options.dimensions.unwrap_or(width);
        ensure!((1..=width).contains(&dimensions), InvalidInput, "dimensions is {dimensions}, not 1 to {width}");

        let mut held = count * dimensions * VALUE_BYTES;
        let mut prompts = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            let prompt = self.embedding_prompt(input, cancellation, |bytes| reservation.grow_to(held + bytes));
            let prompt = prompt.map_err(|error| error.about(format_args!("input[{index}]")))?;
            held += prompt.capacity() * size_of::<u32>();
            prompts.push(prompt);
        }
        reservation.grow_to(held)?;

        let prompt_tokens = prompts.iter().map(Vec::len).sum();
        let first = prompts.remove(0);
        let (reply, vectors) = sync_channel(1);
        let embedding = Embedding::new(pooling, dimensions, options.normalize, prompts, cancellation.clone(), reply);
        self.enqueue(self.scope, first, Default::default(), Task::Embed(Box::new(embedding)))?;
        let Ok(vectors) = vectors.recv() else {
            cancellation.check()?;
            return Err(self.inner.thread.queue.wait_for_closing());
        };
        Ok(Embeddings { vectors: vectors?, prompt_tokens })
    }

    fn embedding_prompt(
        &self,
        input: &Input,
        cancellation: &Cancellation,
        reserve: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer();
        let tokens = match input {
            Input::Text(text) => {
                ensure!(!text.is_empty(), InvalidInput, "the text is empty");
                tokenizer.check_length(text, self.plan().context)?;
                reserve(demand::rendering(&Source::Text(text), &Request::default(), usize::MAX))?;
                let mut tokens = tokenizer.with_bos(tokenizer.encode_until(text, false, cancellation)?);
                if self.info().keys.get("tokenizer.ggml.add_eos_token").is_some_and(|adds| adds == true) {
                    tokens.extend(tokenizer.end_tokens().first());
                }
                tokens
            }
            Input::Tokens(tokens) => tokens.clone(),
            Input::Chat(_) | Input::Messages(_) => return Err(error!(InvalidInput, "a chat cannot be embedded")),
        };
        self.check_prompt(&tokens, 0).map(|()| tokens)
    }
}
