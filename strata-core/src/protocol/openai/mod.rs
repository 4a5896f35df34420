//! OpenAI's chats and completions.

mod logprobs;
mod messages;
mod pieces;
mod request;
mod response;

pub use pieces::ResponseJson;
pub(super) use request::Batch;
pub use response::Response;

use super::encoder::{Format, Output};
use super::{Api, ApiError};
use crate::Event;

pub(super) struct Completion {
    pub response: Response,
    /// Whether the usage comes in a chunk of its own, without choices.
    pub usage_apart: bool,
}

impl Format for Completion {
    fn push(&mut self, event: &Event, out: &mut Output) {
        if !out.is_streamed {
            return self.response.collect_json(event).into_iter().for_each(|whole| out.push_pieces(whole.pieces()));
        }
        let Some(mut chunk) = self.response.chunk_json(event) else { return };
        let is_last = chunk.envelope.get("usage").is_some();
        let usage = (is_last && self.usage_apart).then(|| chunk.split_off_usage());
        for chunk in [Some(chunk), usage].into_iter().flatten() {
            out.push("data: ");
            out.push_pieces(chunk.pieces());
            out.push("\n\n");
        }
        if is_last {
            out.push("data: [DONE]\n\n");
        }
    }

    fn push_error(&mut self, error: &ApiError, out: &mut Output) {
        out.push(format!("data: {}\n\n", error.body(Api::ChatCompletions)));
    }
}
