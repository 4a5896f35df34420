//! A response or a chunk that is ready to be written.

use std::fmt;
use std::iter::once;
use std::sync::Arc;

use serde_json::{Value, json};

use super::logprobs::Logprobs;

/// Marks the place of the log-probabilities in an envelope's text. Within a string, its quotes would be escaped.
const PLACE: &str = "\"logprobs\":null";

/// An OpenAI-style response or chunk. It keeps log-probabilities as numbers and writes their text piece by piece, so
/// it takes far less memory than that text. Format it with `{}`, or send its [`ResponseJson::pieces`].
pub struct ResponseJson {
    /// All but the log-probabilities.
    pub(super) envelope: Value,
    /// Those of each choice, or none.
    pub(super) logprobs: Vec<Arc<Logprobs>>,
}

impl ResponseJson {
    /// The JSON text. Each piece is made when it is asked for, and has the log-probabilities of one token at most.
    pub fn pieces(&self) -> impl Iterator<Item = String> + Send + use<> {
        let text = self.envelope.to_string();
        let mut between = Vec::from_iter(text.splitn(self.logprobs.len() + 1, PLACE).map(String::from)).into_iter();
        let head = between.next();
        let rest = self.logprobs.clone().into_iter().zip(between).flat_map(|(logprobs, after)| {
            once(PLACE.trim_end_matches("null").to_owned()).chain(logprobs.pieces()).chain(once(after))
        });
        head.into_iter().chain(rest)
    }

    /// Moves the usage of the last chunk into one more, without choices, as `stream_options.include_usage` asks.
    pub(super) fn split_off_usage(&mut self) -> Self {
        let mut envelope = self.envelope.clone();
        envelope["choices"] = json!([]);
        self.envelope["usage"] = Value::Null;
        Self { envelope, logprobs: Vec::new() }
    }

    pub(super) fn into_value(mut self) -> Value {
        for (index, logprobs) in self.logprobs.iter().enumerate() {
            self.envelope["choices"][index]["logprobs"] = logprobs.to_value();
        }
        self.envelope
    }
}

impl fmt::Display for ResponseJson {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.pieces().try_for_each(|piece| formatter.write_str(&piece))
    }
}
