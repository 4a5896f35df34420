//! The wire formats: OpenAI's and Anthropic's JSON, to and from the engine's types. No HTTP is spoken here, so a
//! program can serve these APIs over any transport.
//!
//! ```no_run
//! use strata_core::protocol::{Api, Submission};
//!
//! # let engine = strata_core::Engine::open(&strata_core::Config::load(None)?)?;
//! let mut submission = Submission::new(&engine);
//! let json = submission.parse(r#"{"messages": [{"role": "user", "content": "Hello"}], "stream": true}"#)?;
//! let (streams, mut encoder) = submission.answer(Api::Messages, json)?;
//! for stream in &streams {
//!     stream.read_all(|event| {
//!         encoder.push(event);
//!         Ok::<_, strata_core::Error>(())
//!     })?;
//! }
//! encoder.for_each(|text| print!("{text}"));
//! # Ok::<_, strata_core::Error>(())
//! ```

mod anthropic;
mod api;
mod content;
mod embeddings;
mod encoder;
mod error;
mod fields;
mod json;
mod openai;
mod options;
mod prompts;
mod responses;
mod routing;
mod submission;
#[cfg(test)]
mod tests;
mod to_json;
mod tokens;
mod tool_choice;
mod unsupported;

pub use api::Api;
pub use encoder::Encoder;
pub use error::ApiError;
pub use json::parse_json;
pub use openai::{Response, ResponseJson};
pub use responses::ResponseStore;
pub use routing::requested_model;
pub use submission::Submission;

pub use crate::text::Cancellation;
