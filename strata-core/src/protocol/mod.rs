//! The wire formats: OpenAI's and Anthropic's JSON, to and from the engine's types. No HTTP is spoken here, so a
//! program can serve these APIs over any transport.
//!
//! ```no_run
//! use strata_core::protocol::{Api, Submission};
//!
//! # let engine = strata_core::Engine::open(&strata_core::Config::load(None)?)?;
//! let mut submission = Submission::new(&engine);
//! let json = submission.parse(r#"{"messages": [{"role": "user", "content": "Hello"}], "stream": true}"#)?;
//! let (request, mut encoder) = Api::Messages.accept(&engine, json)?;
//! submission.submit(&request)?.read_all(|event| {
//!     encoder.push(event);
//!     encoder.by_ref().for_each(|text| print!("{text}"));
//!     Ok::<_, strata_core::Error>(())
//! })?;
//! # Ok::<_, strata_core::Error>(())
//! ```

mod anthropic;
mod content;
mod encoder;
mod fields;
mod json;
mod openai;
mod submission;
#[cfg(test)]
mod tests;

pub use encoder::Encoder;
pub use json::parse_json;
pub use openai::{Response, ResponseJson};
pub use submission::Submission;

pub use crate::text::Cancellation;

use serde::Deserialize;
use serde_json::Value;

use self::encoder::Format;
use crate::error::ensure;
use crate::{Engine, Request, Result};

/// A kind of request, with the form of its responses and errors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// OpenAI's `/v1/chat/completions`.
    ChatCompletions,
    /// OpenAI's `/v1/completions`.
    Completions,
    /// Anthropic's `/v1/messages`.
    Messages,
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

impl Api {
    /// Reads a request. An error names the place of the fault, such as `messages[2].content[0]`.
    pub fn request(self, json: Value) -> Result<Request> {
        let input = match self {
            Self::ChatCompletions => "messages",
            Self::Completions => "prompt",
            Self::Messages => return anthropic::request(&json),
        };
        let has_input = !json[input].is_null();
        let request = Request::from_value(json)?;
        ensure!(has_input, InvalidInput, "this route needs the field {input}");
        Ok(request)
    }

    /// Reads a request, and makes the encoder of its answer: whole, or streamed if the request asks for that.
    pub fn accept(self, engine: &Engine, json: Value) -> Result<(Request, Encoder)> {
        let Delivery { stream, stream_options } = json::read("", &json)?;
        let request = self.request(json)?;
        let format: Box<dyn Format> = match self {
            Self::ChatCompletions | Self::Completions => {
                let response = Response::new(engine, &request);
                Box::new(openai::Completion { response, usage_apart: stream_options.include_usage })
            }
            Self::Messages => Box::new(anthropic::Response::new(engine.plan())),
        };
        Ok((request, Encoder::new(format, stream)))
    }

    /// The body of an error with this HTTP status. OpenAI's clients tell errors apart by their `code`.
    pub fn error(self, status: u16, code: Option<&str>, message: &str) -> Value {
        let kind = match status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 if self == Self::Messages => "request_too_large",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            _ if self == Self::Messages => "api_error",
            _ => "server_error",
        };
        match self {
            Self::ChatCompletions | Self::Completions => openai::error(kind, code, message),
            Self::Messages => anthropic::error(kind, message),
        }
    }
}
